"""Parsing of enumerated option values."""

import re
from collections.abc import Mapping, Sequence

from ...export.errors import InputError


def parse_choice(option: str, name: str, choices: Sequence[str], aliases: Mapping[str, str] | None = None) -> str:
    """Return the choice that matches `name`, ignoring case and separators. Errors refer to it as `option`."""

    def normalize_spelling(text: str) -> str:
        return re.sub(r"[\W_]", "", str(text)).casefold()

    for spelling, choice in [*zip(choices, choices, strict=True), *(aliases or {}).items()]:
        if normalize_spelling(spelling) == normalize_spelling(name):
            return choice
    raise InputError(f"Unknown {option} {name!r}. Use one of: {', '.join(choices)}.")
