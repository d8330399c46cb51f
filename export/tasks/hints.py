"""What is known of a model's outputs besides its graph and its options."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import ModelError
from ..labels import read_labels
from .custom import CustomDecoder
from .postprocessing import Postprocessing


@dataclass(frozen=True)
class LayoutHints:
    """`labels` is the option of that name, and `embedded_labels` are the label lists in the model's file.

    `decoder` returns a detector's boxes and scores. `postprocessing` is that detector's, or what an export stored.
    """

    labels: str | Sequence[str] | None = None
    embedded_labels: Sequence[Sequence[str]] = ()
    postprocessing: Postprocessing | None = None
    decoder: CustomDecoder | None = None

    def has_labels(self, count: int) -> bool:
        """Return whether `labels`, or without them one of `embedded_labels`, has `count` labels."""
        if self.labels is None:
            return count in map(len, self.embedded_labels)
        try:
            return bool(read_labels(self.labels, count).names)
        except ModelError:
            return False
