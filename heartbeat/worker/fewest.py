"""How much a count grows in a step, so that ranks can be compared within one."""

from __future__ import annotations

_RECENT_STEPS = 8
_NONE_YET = 2**62


class Fewest:
    """The fewest that a growing count has gained in one recent, whole step."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._steps = 0
        self._earlier = self._lately = _NONE_YET  # Two spans of steps, of which the later is being filled.

    def at_step(self, count: int) -> int:
        before, self._count = self._count, count
        if before is None:
            return -1
        self._steps += 1
        if not self._steps % _RECENT_STEPS:
            self._earlier, self._lately = self._lately, count - before
        elif count - before < self._lately:
            self._lately = count - before
        return self._lately if self._lately < self._earlier else self._earlier
