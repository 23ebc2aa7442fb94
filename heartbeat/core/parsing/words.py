"""Words from a fixed list, as people type them."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import TypeVar

from heartbeat.core.errors import UsageError
from heartbeat.core.text import quote

E = TypeVar("E", bound=StrEnum)


def parse_members(kind: type[E], texts: Iterable[str]) -> frozenset[E]:
    """States or flags. Each text may list several with commas, in any case, with dashes for underscores."""
    words = {word.strip().lower().replace("-", "_") for text in texts for word in text.split(",")} - {""}
    if unknown := words.difference(kind):
        raise UsageError(f"{quote(min(unknown))} is not a {kind.__name__.lower()}; use {', '.join(kind)}")
    return frozenset(map(kind, words))


def nearest(word: str, valid: Collection[str], cutoff: float = 0.6) -> str:
    """The end of a message about a word that is none of the valid ones."""
    import difflib  # Only a mistake needs it, and a sidecar would hold it for good.

    close = difflib.get_close_matches(word[:80].lower().replace("_", "-"), valid, n=1, cutoff=cutoff)
    return f"did you mean {quote(close[0])}?" if close else f"use one of {', '.join(valid)}"
