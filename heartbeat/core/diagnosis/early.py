"""Naming the rank that hangs in a large job without reading the reports of all the others.

A culprit is a rank that is overdue, is waited for, and waits for nobody. Its own report shows the first and the
last, and the report of one peer in one of its channels shows the second. So the wait-for graph of that rank and
a few of its peers names it as surely as the whole graph would, at a cost that does not grow with the job.
"""

from collections.abc import Sequence
from itertools import chain, islice

from heartbeat.core.diagnosis import evidence, summary
from heartbeat.core.diagnosis.finding import is_waiting
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Diagnosis, Member
from heartbeat.core.text import natural

_PEERS = 8  # Of each channel.
_JUST_NOW = 2.0


def may_be_culprit(rank: Member) -> bool:
    """It has only just passed its deadline, in code of its own. One that waited until now is left alone."""
    report = rank.report
    overdue = report.lockstep and report.state is State.STALLED and report.state_age < _JUST_NOW
    in_view = report.waits is not None and not rank.held and rank.outage is None
    return overdue and in_view and not is_waiting(rank)


def some_peers(rank: Member) -> set[int]:
    """The numbers of a few members of each of its channels."""
    channels = rank.report.waits.channels if rank.report.waits else ()
    return {number for channel in channels for number in islice(chain(*channel.runs()), _PEERS)}


def diagnose_early(suspects: Sequence[Member], peers: Sequence[Member], now: float) -> Diagnosis | None:
    """None unless the counts of the peers show that they wait for one of the suspects."""
    graph = evidence.build([*suspects, *peers])
    awaited = {rank.name for wait in graph.waits if wait.number for rank in wait.awaited}
    if not (culprits := [rank for rank in suspects if rank.name in awaited]):
        return None
    return Diagnosis(
        state=State.STALLED,
        summary=f"{summary.failures(culprits, now)}; its peers are waiting",
        culprits=tuple(sorted((rank.name for rank in culprits), key=natural)),
        unsettled=True,
    )
