"""A run context together with the image loader and the result builder of one public function's call."""

import copy
from collections.abc import Iterable
from typing import Any

from ...export import Layer
from ..results.result import SkippedFile
from ..results.run_writer import check_open_run
from ..runtime.model import Model
from .image_loader import ImageLoader
from .result_builder import ResultBuilder
from .run_context import Controls, RunContext, validate_controls


class PipelineContext(RunContext):
    """For the steps that read `images` or add to the `result`. All other steps take a plain `RunContext`."""

    def __init__(self, command: str, model: Model | Any, controls: Controls) -> None:
        validate_controls(command, controls)
        super().__init__(model, controls)
        check_open_run(command, self.model.network.sha256)
        self.images = ImageLoader(copy.copy(self))  # a reference cycle would keep the model's sessions alive
        self.command, self.result = command, ResultBuilder()

    def resolve_and_verify_layers(
        self, names: str | Iterable[str] | None, *, calibrate_grids: bool = True
    ) -> list[Layer]:
        """Return the layers `names` in network order, with gradients checked. Call before reading images.

        `calibrate_grids` also locates each feature map's positions in the input, as spatial maps require.
        """
        layers = self.model.resolve_layers(names)
        self.result.settings["layers"] = [layer.name for layer in layers]
        for layer in self.track_items("checking gradients", layers):
            self.result.gradient_checks[layer.name] = self.model.check_gradient(layer).outcome
            if (caveat := self.model.network.get_caveat(layer)) and caveat not in self.result.caveats:
                self.result.caveats.append(caveat)
        return [self.model.calibrate_grid(layer) for layer in layers] if calibrate_grids else layers

    def build_result_fields(self) -> dict[str, Any]:
        """Return the fields that every `Result` has, regardless of its sections."""
        return {
            "command": self.command,
            "provenance": self.result.build_provenance(self),
            "timings": self.get_timings(),
            "skipped": [SkippedFile(path=path, reason=reason) for path, reason in sorted(self.images.skipped.items())],
            "arrays": self.result.arrays,
            "pictures": self.result.thumbnails,
        }
