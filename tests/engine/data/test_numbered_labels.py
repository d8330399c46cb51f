"""Class lookup for labels that start with a number."""

from conceptrt.engine.data.classes import ClassNames


def test_class_lookup_ignores_index_prefix_only():
    assert ClassNames(["0 cat", "1 hot dog"]).find_index("hot_dog") == 1
    assert ClassNames(["2 wheel bike", "1 wheel unicycle"]).find_index("wheel bike") is None
