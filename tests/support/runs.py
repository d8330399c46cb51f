"""Small settings and result comparison for tests that run whole analyses."""

SMALL_SETTINGS = {"clusters": 6, "levels": (15, 50), "examples": 10, "random_sets": 4, "null_draws": 99}


def dump_findings(result):
    """Return the fields of `result` that must be independent of the machine, time and execution options."""
    return result.without_photos().model_dump(mode="json", exclude={"timings", "provenance", "skipped"})
