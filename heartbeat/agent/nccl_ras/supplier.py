"""Decides when to ask NCCL's RAS service, and adds its channels to the observations of the ranks that have none.

An answer makes every process of the job work, so it is asked for only while all of a job's ranks on this host stand
still. The counts are not taken at one moment, so they are believed only when two answers agree. The asking is done in a
thread, and the agent's loop never waits for it.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from heartbeat.agent.nccl_ras import service
from heartbeat.agent.nccl_ras.channels import waits_in
from heartbeat.agent.stacks.thread_ids import innermost_id
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import Observation
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED
from heartbeat.core.model.waits import Waits
from heartbeat.system.tasks import in_thread

# Each host's agent asks for itself, so the work for a job grows with the square of its size.
MOST_RANKS = 512
_BETWEEN_ANSWERS = 0.5
_MOST_QUESTIONS = 4  # Two jobs on one host share the port, and either may answer.
_AGAIN_AFTER = 60.0


@dataclass
class _Standstill:
    since: Mapping[str, float | None]  # For each rank, by incarnation.
    asked_at: float = -math.inf
    waits: Mapping[str, Waits] = field(default_factory=dict)


class RasSupplier:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._standstills: dict[str, _Standstill] = {}  # By group.
        self._have_counts: set[str] = set()
        self._asking: asyncio.Future[dict[str, Waits]] | None = None

    @property
    def busy(self) -> bool:
        return self._asking is not None

    def add_to(self, observations: Sequence[Observation]) -> Sequence[Observation]:
        self._have_counts = {seen.incarnation for seen in observations if seen.waits}
        known = {rank: waits for one in self._standstills.values() for rank, waits in one.waits.items()}
        if not known:
            return observations
        return [
            replace(seen, waits=known[seen.incarnation])
            if seen.incarnation in known and not seen.waits
            else seen
            for seen in observations
        ]

    def review(self, reports: Sequence[Report], now: float) -> None:
        """After each poll. What was heard in one standstill does not hold for the next."""
        living = [report for report in reports if report.pid and report.state not in ENDED]
        jobs: dict[str, list[Report]] = {}
        for report in living:
            if report.lockstep:
                jobs.setdefault(report.group, []).append(report)
        before, self._standstills = self._standstills, {}
        for group, ranks in jobs.items():
            if not self._is_worth_asking(ranks):
                continue
            since = {rank.incarnation: rank.stance.since for rank in ranks}
            same = group in before and before[group].since == since
            standstill = self._standstills[group] = before[group] if same else _Standstill(since)
            if not self.busy and now - standstill.asked_at >= _AGAIN_AFTER:
                standstill.asked_at = now
                self._ask(
                    standstill, {rank.pid: rank.incarnation for rank in ranks}, {one.pid for one in living}
                )

    def _is_worth_asking(self, ranks: Sequence[Report]) -> bool:
        return any(rank.stance.examined for rank in ranks) and all(
            rank.stance.since is not None
            and rank.stance.doing is not Doing.WORKING
            and rank.incarnation not in self._have_counts
            and rank.world_size <= MOST_RANKS
            for rank in ranks
        )

    def _ask(self, standstill: _Standstill, ranks: Mapping[int, str], watched: Collection[int]) -> None:
        def take(asked: asyncio.Future[dict[str, Waits]]) -> None:
            self._asking = None
            standstill.waits = {} if asked.cancelled() or asked.exception() else asked.result()
            if standstill.waits:
                self._wake()

        self._asking = in_thread(lambda: agreed_waits(ranks, watched), "heartbeat-nccl-ras")
        self._asking.add_done_callback(take)


def agreed_waits(ranks: Mapping[int, str], watched: Collection[int]) -> dict[str, Waits]:
    """What two answers in a row say of these ranks, which are given by pid. It blocks."""
    address = next(filter(None, (service.address_of(pid, watched) for pid in ranks)), None)
    ours = {innermost_id(pid, pid): incarnation for pid, incarnation in ranks.items()}
    if address is None or len(ours) < len(ranks):  # Ranks in containers of their own cannot be told apart.
        return {}
    first = None
    for _ in range(_MOST_QUESTIONS):
        if (answer := service.ask(address)) is None:
            return {}
        if (waits := waits_in(answer, ours, service.is_local)) is None:
            continue
        if first is not None or not waits:
            return waits if waits == first else {}
        first = waits
        time.sleep(_BETWEEN_ANSWERS)
    return {}
