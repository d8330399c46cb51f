"""Suppression of decoders' warnings about malformed files, which users can't act on and which may quote DICOM tags."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

_FILTER = ("ignore", None, Warning, re.compile(r"(PIL|pydicom|tifffile)\b"), 0)

# Without any handler, `logging` prints a record to stderr. An application's own handlers still receive it.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@contextlib.contextmanager
def ignore_decoder_warnings() -> Iterator[None]:
    """Ignore the decoders' warnings. Unlike `warnings.catch_warnings`, threads may enter and leave in any order."""
    filters: Any = warnings.filters
    filters.insert(0, _FILTER)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the application reset the filters
            filters.remove(_FILTER)
