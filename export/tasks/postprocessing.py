"""What the host needs to know to turn dense logits into detections or masks."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Postprocessing:
    """The conventions of a detector's or segmenter's dense outputs.

    grid: a segmenter's output (height, width), which covers the whole input. None for a detector.
    iou_threshold: of a detector's non-maximum suppression, or None if it has none.
    is_class_agnostic: whether a box also suppresses boxes of other classes.
    is_multilabel: whether an anchor or a pixel may have several classes, and not only its best.
    """

    grid: tuple[int, int] | None = None
    iou_threshold: float | None = None
    is_class_agnostic: bool = False
    is_multilabel: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Postprocessing:
        """Return the instance for `fields`, the parsed JSON of its dictionary."""
        grid, iou_threshold = fields["grid"], fields["iou_threshold"]
        return cls(
            None if grid is None else (int(grid[0]), int(grid[1])),
            None if iou_threshold is None else float(iou_threshold),
            bool(fields["is_class_agnostic"]),
            bool(fields["is_multilabel"]),
        )
