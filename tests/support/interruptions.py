"""Interception of changes to the file system, to simulate a kill or a full disk."""

import contextlib
import io
import itertools
import os
from functools import partial

import pytest

ALLOCATING_CALLS = [(io, "open"), (os, "mkdir"), (os, "link"), (os, "fsync")]
OTHER_CALLS = [(os, "replace"), (os, "unlink"), (os, "rmdir")]


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@contextlib.contextmanager
def intercept_calls(callback):
    """Call `callback(call_index, allocates_space)` before each change to the file system."""
    counter, is_in_callback = itertools.count(), False

    def call_function(function, allocates_space, *arguments, **keywords):
        nonlocal is_in_callback
        is_reading = function.__name__ == "open" and arguments[1] in ("r", "rb")
        if not (is_in_callback or is_reading):
            is_in_callback = True
            try:
                callback(next(counter), allocates_space)
            finally:
                is_in_callback = False
        return function(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for module, name in ALLOCATING_CALLS + OTHER_CALLS:
            patch.setattr(
                module, name, partial(call_function, getattr(module, name), (module, name) in ALLOCATING_CALLS)
            )
        yield
