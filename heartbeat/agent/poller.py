"""Asks every source what it sees, keeping each one's faults from the rest."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from heartbeat.agent.assembly.found import Found, Joiner
from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.assembly.pools import Pools
from heartbeat.agent.sources.base import Source
from heartbeat.core.model.observation import Observation
from heartbeat.core.model.origin import Origin
from heartbeat.core.privacy import sealed
from heartbeat.core.progress.parents import Parents
from heartbeat.system.logs import Repeats
from heartbeat.system.resources import out_of_descriptors

_NONE_FOUND = Found()


class Poller:
    """What the other sources see of a process is merged into the worker of the source that watches its pid."""

    def __init__(self, sources: Sequence[Source], merger: Merger) -> None:
        self._merger = merger
        ordered = sorted(sources, key=lambda source: not source.WATCHES_PID)
        self._last: dict[Source, Sequence[Observation]] = dict.fromkeys(ordered, ())
        self._parents, self._pools = Parents(), Pools()
        self.joiner = Joiner()
        self._repeats = Repeats()

    def start(self, wake: Callable[[], None]) -> None:
        self.tell_all(lambda source: source.start(wake))

    def poll(self, now: float, found: Found = _NONE_FOUND) -> tuple[Sequence[Observation], set[str]]:
        """The workers that were seen, and the incarnations of those whose source failed.

        `found` is what the outside view has found beneath them.
        """
        processes: list[Observation] = []
        others: list[Observation] = []
        failed: set[str] = set()
        for source, last in self._last.items():
            try:
                last = self._last[source] = [sealed(seen) for seen in source.poll(now)]
            except Exception:
                self._complain(source)
                failed.update(seen.incarnation for seen in last)
            if last and source.NEEDS_DESCRIPTORS and out_of_descriptors():
                last = [replace(seen, blind="the sidecar has no descriptor left") for seen in last]
            (processes if source.WATCHES_PID else others).extend(last)
        over = bool(processes) and all(process.ending for process in processes)
        others = self._pools.fold(self._parents.relate(others), now, over=over)
        merged = self.joiner.join(self._merger.merge(processes, others, now), found)
        for source in self._last:
            with self._guarded(source):
                merged = source.amend(merged, now)
        if not failed:
            return merged, failed
        # Progress that could not be read must not pass for a stall.
        unseen = set(map(self._worker_of, failed)) & {seen.incarnation for seen in merged if not seen.ending}
        return [seen for seen in merged if seen.incarnation not in unseen], unseen

    def origins(self) -> dict[str, Origin]:
        """By incarnation: what the next agent must `resume`, so that these workers stay the same ones."""
        return self._pools.origins() | self.joiner.origins()

    def resume(self, incarnation: str, origin: Origin, *, ended: bool) -> None:
        if origin.place:
            self._pools.resume(incarnation, origin, ended=ended)
        else:
            self.joiner.resume(incarnation, origin)

    def forget(self, incarnations: Sequence[str]) -> None:
        settled, replaced = set(incarnations), self._pools.replaced
        for source, part in self._parts() if settled or replaced else ():
            if part in replaced or self._worker_of(part) in settled:
                with self._guarded(source):
                    source.forget(part)

    def request_stop(self, incarnations: Sequence[str]) -> bool:
        """Returns whether any of these workers will hear it."""
        heard, told = False, set(incarnations)
        for source, part in self._parts() if told else ():
            if part not in self._pools.replaced and self._worker_of(part, or_evidence=True) in told:
                self._pools.told_to_stop(part)
                with self._guarded(source):
                    heard |= source.request_stop(part)
        return heard

    def tell_all(self, call: Callable[[Source], object]) -> None:
        for source in self._last:
            with self._guarded(source):
                call(source)

    def close(self) -> None:
        self.tell_all(lambda source: source.close())

    def _parts(self) -> list[tuple[Source, str]]:
        """The incarnations as the sources know them."""
        return [(source, seen.incarnation) for source, last in self._last.items() for seen in last]

    def _worker_of(self, part: str, or_evidence: bool = False) -> str:
        """The incarnation of the worker into which one of those has gone."""
        whole = self._merger.went_into(self._pools.went_into(part), or_evidence=or_evidence)
        return self.joiner.went_into(whole)

    @contextlib.contextmanager
    def _guarded(self, source: Source) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._complain(source)

    def _complain(self, source: Source) -> None:
        self._repeats.warn(id(source), f"a fault in {type(source).__name__}; the others go on", trace=True)
