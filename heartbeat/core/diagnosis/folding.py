"""Makes the stacks of many workers short enough to read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from heartbeat.core.errors import UsageError
from heartbeat.core.model.stacks import Frame, Stacks
from heartbeat.core.text import natural, quote


@dataclass(frozen=True, slots=True)
class Fold:
    """One stack, and all the threads that are in it."""

    frames: tuple[Frame, ...]
    workers: tuple[str, ...]
    thread_names: tuple[str, ...]
    threads: int


def only_threads(stacks: Iterable[Stacks], regex: str) -> list[Stacks]:
    """The same stacks with only the threads in whose name `regex` is found."""
    try:
        pattern = re.compile(regex)
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(f"--thread {quote(regex)} is not a regular expression: {error}") from None
    return [
        replace(one, threads=tuple(thread for thread in one.threads if pattern.search(thread.name)))
        for one in stacks
    ]


def fold_stacks(stacks: Iterable[Stacks]) -> list[Fold]:
    """Equal stacks together. Those of the fewest workers come first, since the odd one out is the news."""
    places: dict[tuple[Frame, ...], list[tuple[str, str]]] = {}
    for one in stacks:
        # A command that holds a whole job has several ranks beneath it.
        own = one.processes[0].rank if one.processes else None
        ranks = {p.pid: f"{one.worker} rank-{p.rank}" for p in one.processes if p.rank not in (own, None)}
        for thread in one.threads:
            places.setdefault(thread.frames, []).append((ranks.get(thread.pid, one.worker), thread.name))
    folds = [
        Fold(
            frames,
            workers=tuple(sorted({worker for worker, _ in found}, key=natural)),
            thread_names=tuple(sorted({name for _, name in found if name}, key=natural)),
            threads=len(found),
        )
        for frames, found in places.items()
    ]
    return sorted(
        folds, key=lambda f: (len(f.workers), "MainThread" not in f.thread_names, natural(f.workers[0]))
    )
