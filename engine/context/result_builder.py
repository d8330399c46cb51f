"""Collecting the provenance and the attachments of a run's result."""

import datetime
import functools
from dataclasses import asdict
from importlib import metadata
from typing import Any

import numpy as np

from ..results.archive import Attachments
from ..results.result import Provenance, RecordedModelOptions
from ..results.settings import RunSettings
from ..runtime.session import runtime_version
from .run_context import RunContext


class ResultBuilder:
    """The parts of a result that several steps add to."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.thumbnails: dict[str, bytes] = {}
        self.settings: RunSettings = {}
        self.gradient_checks: dict[str, str] = {}
        self.caveats: list[str] = []

    def add_attachments(self, attachments: Attachments) -> None:
        self.arrays |= attachments.arrays
        self.thumbnails |= attachments.pictures

    def build_provenance(self, context: RunContext) -> Provenance:
        """Return the model, device, settings and library versions of the run so far."""
        model = context.model
        reduced_precisions = (name for name in self.settings.get("precisions", {}).values() if name != "fp32")
        reason = model.network.unverified_reason
        import_caveats = [f"The model couldn't be verified: {reason}."] if reason else []
        options: dict[str, Any] = model.network.options | (
            {"window": model.window} if model.window != "declared" else {}
        )
        return Provenance(
            model_path=model.network.source,
            model_sha256=model.network.sha256,
            model_options=RecordedModelOptions(**options),
            model_identity={key: value for key, value in model.identity.items() if isinstance(value, str)},
            preprocessing=asdict(model.preprocessing),
            device=str(model.device),
            precision="fp16" if "fp16" in model.session_precisions else next(reduced_precisions, "fp32"),
            tf32=model.device.tf32,
            gradient_checks=self.gradient_checks,
            caveats=import_caveats + self.caveats,
            date=datetime.date.today().isoformat(),
            seed=int(context.seed),
            versions=_get_library_versions(),
            settings=self.settings,
        )


@functools.cache
def _get_library_versions() -> dict[str, str]:
    names = ("conceptrt", "onnx", "numpy", "numba", "scikit-learn", "pillow")
    return {name: metadata.version(name) for name in names} | {"onnxruntime": runtime_version}
