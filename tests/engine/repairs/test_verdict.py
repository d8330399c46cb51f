"""The rules that accept or refuse a repair."""

import pytest

from conceptrt.engine.repairs.verdict import Evidence
from conceptrt.engine.results.repair import Accuracies, AccuracyChange, RepairCheck


def make_change(gain, before=0.5, margin=0.04):
    fields = {"before": before, "before_interval": (before - 0.1, before + 0.1), "after": before + gain}
    return AccuracyChange(image_count=20, interval=(gain - margin, gain + margin), **fields)


def make_check(overall, conflicting=None, aligned=0):
    """Return a check with the given changes in accuracy, whose intervals reach 0.04 each way."""
    accuracies = Accuracies(accuracy=1, by_class={}, groups=[], worst_group=1)
    return RepairCheck(
        photos=100,
        before=accuracies,
        after=accuracies,
        gain_interval=(overall - 0.04, overall + 0.04),
        conflicting=None if conflicting is None else make_change(conflicting),
        aligned=make_change(aligned),
    )


def make_uncertain_check(gain, before=0.1):
    """Return a significant loss, with a `gain` on the conflicting images that isn't significant."""
    return make_check(-0.1, None, -0.15).model_copy(update={"conflicting": make_change(gain, before, margin=0.5)})


GAIN, PAID_LOSS = make_check(0, 0.4), make_check(-0.1, 0.4, -0.15)
NO_CHANGE, NO_CHANGE_WITH_CONFLICTS = make_check(0), make_check(0, 0)
LOSS, LOSS_WITH_CONFLICTS = make_check(-0.1, None, -0.1), make_check(-0.1, 0.02, -0.15)
DEFAULTS = {"edited": GAIN, "real": NO_CHANGE, "test": None}
DEFAULTS |= {"is_significant": True, "is_on_object": False, "has_large_edit_area": False}


@pytest.mark.parametrize(
    ("fields", "gain_source"),
    [
        ({}, "edited"),
        ({"test": NO_CHANGE}, "edited"),
        ({"test": NO_CHANGE_WITH_CONFLICTS}, "edited"),
        ({"real": PAID_LOSS, "test": LOSS}, "real"),
        ({"real": PAID_LOSS, "edited": None}, "real"),
        ({"real": LOSS, "test": GAIN, "has_large_edit_area": True}, "test"),
        ({"real": GAIN, "is_on_object": True}, "real"),
        ({"real": make_uncertain_check(0.1)}, "edited"),
        ({"real": make_uncertain_check(0.3), "has_large_edit_area": True}, "edited"),
    ],
)
def test_repair_with_gain_and_no_unpaid_loss_is_accepted(fields, gain_source):
    evidence = Evidence(**DEFAULTS | fields)
    assert (evidence.get_rejection_reason(), evidence.find_gain_source()) == (None, gain_source)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"is_significant": False}, "isn't shown to rely"),
        ({"edited": NO_CHANGE_WITH_CONFLICTS}, "don't clearly gain"),
        ({"edited": make_check(0, 0.1, -0.2)}, "don't clearly gain"),
        ({"edited": make_check(0, 0.5, -0.5), "test": make_check(0, 0.5, -0.47)}, "don't clearly gain"),
        ({"edited": None}, "don't clearly gain"),
        ({"real": LOSS}, "on your images, and no real images show a gain"),
        ({"test": LOSS}, "on the test images, and no real images show a gain"),
        ({"real": PAID_LOSS, "test": LOSS_WITH_CONFLICTS}, "on the test images, and no real images show a gain"),
        ({"real": GAIN, "test": make_check(0, -0.1)}, "test images that contradict"),
        ({"real": PAID_LOSS, "is_on_object": True}, "part of the object"),
        ({"real": make_uncertain_check(0)}, "no real images show a gain"),
        ({"real": make_uncertain_check(0.3, before=0.45)}, "no real images show a gain"),
        ({"real": make_uncertain_check(0.3), "edited": None}, "no real images show a gain"),
        ({"real": make_uncertain_check(0.1), "has_large_edit_area": True}, "no real images show a gain"),
        ({"is_on_object": True}, "part of the object"),
        ({"has_large_edit_area": True}, "too much of an image"),
    ],
)
def test_repair_is_refused_with_reason(fields, reason):
    assert reason in Evidence(**DEFAULTS | fields).get_rejection_reason()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, False),
        ({"real": LOSS}, True),
        ({"real": LOSS, "test": make_check(0, -0.1)}, False),
        ({"is_significant": False}, False),
    ],
)
def test_images_are_requested_only_if_they_could_change_verdict(fields, expected):
    assert Evidence(**DEFAULTS | fields).needs_more_images() == expected
