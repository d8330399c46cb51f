"""Resolve the revision of a Hugging Face repository, whose content can change under the same name."""

import logging
from collections.abc import Sequence
from pathlib import Path

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 3


def fetch_current_revision(repository: str, filename: str) -> str | None:
    """Return the commit hash that loading would use: the hub's or, offline, the last one downloaded."""
    name, _, branch = repository.partition("@")
    try:
        import huggingface_hub as hub
    except ImportError:  # a cached export must load with the base installation
        return None
    try:
        url = hub.hf_hub_url(name, filename, revision=branch or None)
        return hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).commit_hash
    except Exception as error:  # the client uses custom types for network, access and lookup errors
        logger.debug("Can't fetch the revision of %s from the hub: %s", repository, error)
    return _find_downloaded_revision(repository, filename)


def select_downloaded_file(repository: str, filenames: Sequence[str]) -> str:
    """Return the first of `filenames` that was downloaded from `repository`, or else the last one."""
    return next((name for name in filenames if _find_downloaded_revision(repository, name)), filenames[-1])


def _find_downloaded_revision(repository: str, filename: str) -> str | None:
    import huggingface_hub as hub

    name, _, branch = repository.partition("@")
    path = hub.try_to_load_from_cache(name, filename, revision=branch or None)
    return Path(path).parents[filename.count("/")].name if isinstance(path, str) else None
