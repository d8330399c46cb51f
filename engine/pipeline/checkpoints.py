"""Checkpoints of partial results, from which an interrupted run resumes."""

import contextlib
import hashlib
import json
import logging
import zipfile
from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from ...export.files import atomic_write
from ..context.pipeline_context import PipelineContext
from ..results import archive
from ..results.archive import Attachments

logger = logging.getLogger(__name__)


_RECORD_KEY = "record"


def compute_with_checkpoint[Value: BaseModel](
    context: PipelineContext, value_type: type[Value], inputs: object, compute: Callable[[], tuple[Value, Attachments]]
) -> tuple[Value, Attachments]:
    """Load a value and its attachments from a checkpoint, or call `compute` and save its result as one.

    `inputs` must be JSON-serializable and hold everything that the value depends on, apart from the model,
    device, seed and library versions.
    """
    if context.cache_dir is None:
        return compute()
    provenance = context.result.build_provenance(context).model_dump(include={"device", "seed", "versions"})
    cache_key = [value_type.__name__, context.model.fingerprint, context.model.precision, provenance, inputs]
    path = context.cache_dir / "checkpoints" / f"{hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()}.npz"
    # A missing or corrupt file is a cache miss.
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        arrays, thumbnails = archive.unpack_attachments(path.read_bytes())
        value = value_type.model_validate_json(arrays.pop(_RECORD_KEY).tobytes())
        return value, Attachments(arrays, thumbnails)
    value, attachments = compute()
    arrays = attachments.arrays | {_RECORD_KEY: np.frombuffer(value.model_dump_json().encode(), np.uint8)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(path, archive.pack_attachments(arrays, attachments.pictures))
    except OSError as error:
        logger.warning("Can't save a checkpoint in %s: %s", path.parent, error.strerror)
    return value, attachments
