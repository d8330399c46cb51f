"""The rules that accept or refuse a repair. It is accepted only on positive evidence."""

import math
from dataclasses import dataclass

from ..results.repair import MIN_CONFLICTING_IMAGES, CheckName, RepairCheck


@dataclass(frozen=True)
class Evidence:
    """The checks of a repair, and what is known of its shortcuts.

    `is_significant` is whether the original model was shown to rely on one. If one `is_on_object`, the model may be
    right to use it. If one `has_large_edit_area`, a gain on `edited` images doesn't predict one on real images.
    """

    edited: RepairCheck | None
    real: RepairCheck
    test: RepairCheck | None
    is_significant: bool
    is_on_object: bool
    has_large_edit_area: bool

    def get_rejection_reason(self) -> str | None:
        """Return the reason to refuse the repair, or None to accept it."""
        if not self.is_significant:
            return "the model isn't shown to rely on it"
        if _shows_harm(self.test):
            return "it is significantly less accurate on the test images that contradict the shortcut"
        has_real_gain = self._shows_real_gain(self.test) or (
            self._shows_real_gain(self.real) and not _disputes_gain(self.test)
        )
        for check, description in ((self.test, "the test images"), (self.real, "your images")):
            if check and check.gain_interval[1] < 0 and (self.is_on_object or not has_real_gain):
                cause = (
                    "what it removes seems to be part of the object, not a shortcut"
                    if self.is_on_object
                    else "no real images show a gain that pays for the loss"
                )
                return f"it is significantly less accurate on {description}, and {cause}"
        if has_real_gain:
            return None
        if not shows_gain(self.edited):
            return "the images that contradict the shortcut don't clearly gain more than the others lose"
        if self.is_on_object:
            return "only edited images show a gain, and what it removes seems to be part of the object"
        if self.has_large_edit_area:
            return "only edited images show a gain, and the edits change too much of an image to be trusted alone"
        return None

    def needs_more_images(self) -> bool:
        """Return whether the repair is refused for lack of evidence, and not because the evidence is against it."""
        is_refuted = not self.is_significant or self.is_on_object or _shows_harm(self.test)
        return not is_refuted and self.get_rejection_reason() is not None

    def find_gain_source(self) -> CheckName:
        """Return the most trustworthy check that shows a gain or, if none does, that could have shown one."""
        checks: dict[CheckName, RepairCheck | None] = {"test": self.test, "real": self.real, "edited": self.edited}
        is_accepted = self.get_rejection_reason() is None
        for name, check in checks.items():
            if shows_gain(check) if is_accepted else _is_telling(check):
                return name
        return "edited" if self.edited else "real"

    def _shows_real_gain(self, check: RepairCheck | None) -> bool:
        """Return whether the real images of `check` show a gain, alone or in agreement with the edited ones.

        A dozen conflicting images can rarely make a gain significant. They confirm that of the edited images if the
        original model is significantly worse on them than on the others, and they gain too.
        """
        if shows_gain(check):
            return True
        if not (check and check.conflicting and check.aligned and shows_gain(self.edited)) or self.is_on_object:
            return False
        gain = _compute_net_gain(check) if self.has_large_edit_area else check.conflicting.gain
        return gain > 0 and check.conflicting.before_interval[1] < check.aligned.before_interval[0]


def shows_gain(check: RepairCheck | None) -> bool:
    """Return whether the images that contradict the shortcut gain significantly, and more than the others lose.

    If that loss is significant, the difference must be too. A layer that only reverses the shortcut gains as much as it
    loses, and would otherwise pass half of the time.
    """
    if not (check and check.conflicting and check.conflicting.interval[0] > 0):
        return False
    if not (check.aligned and check.aligned.interval[1] < 0):
        return _compute_net_gain(check) > 0
    return _compute_net_gain(check) > math.hypot(*(x.gain - x.interval[0] for x in (check.conflicting, check.aligned)))


def _shows_harm(check: RepairCheck | None) -> bool:
    return bool(check and check.conflicting and check.conflicting.interval[1] < 0)


def _disputes_gain(check: RepairCheck | None) -> bool:
    return check is not None and _is_telling(check) and _compute_net_gain(check) < 0


def _is_telling(check: RepairCheck | None) -> bool:
    return bool(check and check.conflicting and check.conflicting.image_count >= MIN_CONFLICTING_IMAGES)


def _compute_net_gain(check: RepairCheck) -> float:
    """Return twice the change in accuracy on a set in which half of the images contradict the shortcut."""
    return sum(change.gain for change in (check.conflicting, check.aligned) if change)
