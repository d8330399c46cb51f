"""The output files of a repair: the repaired model, its last layer and its counterfactuals."""

import re
from collections.abc import Sequence
from pathlib import Path

import cv2
from safetensors.numpy import save

from ...export import Network
from ...export.errors import InputError
from ...export.files import translate_write_errors
from ...export.last_layer import LayerParameters
from ...export.weight_patching import REPAIRED_KEY, WeightPatcher
from ..context.run_context import RunContext
from ..results.run_writer import HEAD_FILE, MODEL_FILE, RunWriter
from ..runtime.threads import map_parallel
from .labeled_images import NO_CLASS, get_class_name
from .shortcuts import Counterfactual

_COUNTERFACTUAL_DIRECTORY = "counterfactuals"


class RepairFiles:
    """Stages a repair's files in `writer`. The constructor rejects a directory or network that can't be written."""

    def __init__(self, writer: RunWriter, network: Network, layer_names: list[str]) -> None:
        self._writer, self._network = writer, network
        if Path(network.source).resolve() == (model_path := writer.directory / MODEL_FILE).resolve():
            raise InputError(f"{model_path} is the model that is being repaired. Choose another directory.")
        writer.check_names(MODEL_FILE, HEAD_FILE)
        writer.check_model(network.sha256)
        self._patcher = WeightPatcher(network, layer_names)

    def stage_model(self, last_layers: LayerParameters) -> tuple[Path, Path]:
        """Stage the model with `last_layers`, and those layers' tensors. Return the paths of both staged files."""
        state = {}
        for index, layer in enumerate(self._network.copy_with_last_layers(last_layers).find_last_layers()):
            state |= {f"{index}.{name}" if name in state else name: x for name, x in layer.to_state_dict().items()}
        model_path, head_path = (self._writer.stage_path(name, is_shareable=True) for name in (MODEL_FILE, HEAD_FILE))
        with translate_write_errors(self._writer.directory):
            self._patcher.write_patched_model(last_layers, model_path)
            head_path.write_bytes(save(state, {REPAIRED_KEY: self._network.sha256}))
        return model_path, head_path

    def stage_counterfactuals(self, context: RunContext, edits: Sequence[Counterfactual]) -> None:
        """Stage `edits` as PNG files in a directory for each class, named after the digests of their source images."""
        labels = *self._network.labels, get_class_name(context, NO_CLASS)  # NO_CLASS indexes the last
        names = [re.sub(r"[^\w ,()-]+", "_", label).strip()[:80] for label in labels]
        keys = [name.casefold() for name in names]

        def encode_edit(edit: Counterfactual) -> bytes:
            return cv2.imencode(".png", cv2.cvtColor(edit.render_pixels(), cv2.COLOR_RGB2BGR))[1].tobytes()

        contents = context.track_items("writing counterfactuals", map_parallel(encode_edit, edits), total=len(edits))
        for number, (edit, content) in enumerate(zip(edits, contents, strict=True)):
            index = edit.image.record.class_index or 0
            directory = names[index] if names[index] and keys.count(keys[index]) == 1 else index
            name = f"{_COUNTERFACTUAL_DIRECTORY}/{directory}/{edit.image.record.digest[:16]}-{number}.png"
            self._writer.stage_bytes(name, content)
