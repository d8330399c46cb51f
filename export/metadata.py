"""Metadata stored in a model file: preprocessing, labels, task, head and layer names."""

import importlib.metadata
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from .errors import ModelError
from .options import RESIZE_OPTIONS, check_options
from .tasks.postprocessing import Postprocessing

FORMAT_VERSION = 1
METADATA_KEY = "conceptrt"
LAST_UNVERIFIED_VERSION = "0.2.0"  # the last release that did not compare an import with its source
_STORED_OPTIONS = ("scale", "mean", "std", "size", "channels", "task", "head", "labels", "output", *RESIZE_OPTIONS)


@dataclass(frozen=True)
class Metadata:
    """`options` holds defaults for the model options; `layers` maps layer names to tensor names.

    `version` is the release that wrote the file. `unverified_reason` says why its import was not verified, if so.
    `postprocessing` is a detector's or a segmenter's.
    """

    options: dict[str, Any] = field(default_factory=dict)
    synsets: list[str] | None = None
    layers: dict[str, str] = field(default_factory=dict)
    unverified_reason: str | None = None
    version: str = field(default_factory=lambda: importlib.metadata.version("conceptrt"))
    postprocessing: Postprocessing | None = None

    @classmethod
    def from_model(cls, model: ir.Model) -> Metadata:
        """Parse the metadata of `model`. The result is empty for a third-party file."""
        if METADATA_KEY not in model.metadata_props:
            return cls()
        try:
            stored = json.loads(model.metadata_props[METADATA_KEY])
            if stored["format"] <= FORMAT_VERSION:
                options = {name: stored["options"].get(name) for name in _STORED_OPTIONS}
                # A string would be opened as a path, which an untrusted file must not control.
                if not isinstance(options["labels"], list | None):
                    raise TypeError("labels must be a list")
                return cls(
                    check_options(options),
                    [str(synset) for synset in stored["synsets"]] if stored["synsets"] else None,
                    {str(name): str(tensor) for name, tensor in stored["layers"].items()},
                    str(stored["unverified_reason"]) if stored.get("unverified_reason") else None,
                    # Files record their version from 0.4.0 on, and the option `crop_pct` from 0.3.0 on.
                    str(stored.get("version", "0.3.0" if "crop_pct" in stored["options"] else LAST_UNVERIFIED_VERSION)),
                    Postprocessing.from_json(stored["postprocessing"]) if stored.get("postprocessing") else None,
                )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelError(f"The model's conceptrt metadata is damaged ({error}). Export it again.") from error
        raise ModelError(
            f"The model was exported by a newer conceptrt (format {stored['format']}; this version reads "
            f"up to {FORMAT_VERSION}). Upgrade conceptrt."
        )

    def to_properties(self) -> dict[str, str]:
        """Return the metadata as an ONNX `metadata_props` entry."""
        return {METADATA_KEY: json.dumps({"format": FORMAT_VERSION, **asdict(self)})}

    def write_to_model(self, model: ir.Model) -> None:
        model.metadata_props.update(self.to_properties())
