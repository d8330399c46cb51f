"""English plurals and lists for messages and reports."""

from collections.abc import Iterable

_MAX_LISTED_NAMES = 4


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` followed by `singular` if it is 1, and otherwise by `plural`.

    `plural` defaults to the regular plural of `singular`'s last word. Pass both to inflect a verb too, as in
    `format_count(2, "file was", "files were")`.
    """
    return f"{count} {singular if count == 1 else plural or _make_regular_plural(singular)}"


def join_names(names: Iterable[str]) -> str:
    """Return "a, b and c". Of many `names`, return the first few and the number of the others."""
    listed = list(names)
    if len(listed) > _MAX_LISTED_NAMES:
        listed[_MAX_LISTED_NAMES - 1 :] = [f"{len(listed) - _MAX_LISTED_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))


def _make_regular_plural(noun: str) -> str:
    if noun.endswith(("s", "x", "ch", "sh")):
        return f"{noun}es"
    return f"{noun[:-1]}ies" if noun.endswith("y") and noun[-2] not in "aeiou" else f"{noun}s"
