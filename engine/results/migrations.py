"""Upgrades of stored results to the current format. No other module knows about earlier formats.

A migration keeps every stored value, and makes explicit what the earlier format implied. Its formulas and
constants are frozen copies, because the meaning of a stored file must not follow later changes to the engine.
"""

from typing import Any

import numpy as np

from .result import FORMAT_VERSION, UNRECORDED

Fields = dict[str, Any]
Arrays = dict[str, np.ndarray]


def migrate_result(fields: Fields, arrays: Arrays) -> None:
    """Upgrade the parsed results.json `fields` and their `arrays` to FORMAT_VERSION, in place.

    `arrays` is empty for a result that was saved with `without_photos`.
    """
    while fields["format"] < FORMAT_VERSION:
        _MIGRATIONS[fields["format"]](fields, arrays)
        fields["format"] += 1


def _migrate_format_1(fields: Fields, arrays: Arrays) -> None:
    """Upgrade a result of 0.1.0 to 0.3.0.

    0.3.0 added fields without raising the format, and wrote their defaults when it saved an earlier result again.
    So an empty value means the same as a missing key.
    """
    provenance = fields["provenance"]
    provenance["model_identity"] = _build_model_identity(provenance)
    # Before 0.3.0, these options didn't exist.
    resize_options = {"crop_pct": 1.0, "interpolation": "bicubic", "rounding": "nearest"}
    provenance["preprocessing"] = resize_options | provenance["preprocessing"]
    if discovery := fields.get("ace"):
        # ACE was the only method before 0.3.0, and every audit included TCAV.
        provenance["settings"]["ace"] = {"method": "ace", "full": True} | provenance["settings"]["ace"]
        for class_fields in discovery["classes"]:
            if class_fields["concepts"] and not class_fields.get("bank"):
                _migrate_class_before_shares(class_fields, arrays)
    if not fields.get("ranking"):  # since 0.3.0, an explanation is either ranked or marked as a mistake
        for explanation in (fields.get("explanations") or []) + (discovery or {}).get("mistakes", []):
            explanation["picture_is_resized"] = explanation.get("is_mistake") is None
    localization = fields.get("localization")
    if localization and not localization.get("cells") and localization["heat"] in arrays:
        # Before 0.3.0, a feature map covered the input uniformly.
        steps = [1 / length for length in arrays[localization["heat"]].shape[1:]]
        localization["cells"] = {"first": [step / 2 for step in steps], "step": steps}


def _build_model_identity(provenance: Fields) -> dict[str, str]:
    if identity := provenance.get("model_identity"):  # the head determined the target
        return {"target": "SoftmaxTarget" if identity["head"] == "softmax" else "SigmoidTarget"} | identity
    window = provenance["model_options"].get("window", "stretch")  # the default before 0.3.0
    return {
        "weights": provenance["model_sha256"],
        "window": window if isinstance(window, str) else str(tuple(map(float, window))),
    } | dict.fromkeys(("labels", "head", "output", "target"), UNRECORDED)


def _migrate_class_before_shares(class_fields: Fields, arrays: Arrays) -> None:
    """Mark the verdicts of a class of 0.1.0 or 0.2.0 as removal tests, and give it a bank."""
    class_fields["bank"] = f"ace/{class_fields['index']}/{class_fields['layer']}/bank"
    for concept in class_fields["concepts"]:
        concept["verdict_from_removal"] = True
    if arrays:
        # The channel weights weren't stored, but an outlier channel also shows in the centroids.
        std = np.std([arrays[concept["examples"]["centre"]] for concept in class_fields["concepts"]], axis=0)
        reference_std = np.percentile(std, 90)
        is_outlier = (std > 12 * reference_std) & (reference_std > 0)
        weights = np.divide(reference_std, std, out=np.ones(len(std), np.float32), where=is_outlier)
        arrays[f"{class_fields['bank']}/weights"] = weights


_MIGRATIONS = {1: _migrate_format_1}  # by the format that each one reads
