"""Who waits for whom in one group, folded into a few boxes.

In a mesh of 16,384 ranks nearly every rank waits for a different peer, so no drawing of the edges can be read.
What matters is how far each is from the culprit, and in which call it waits. So the ranks are put into columns
by the length of their shortest way to a rank that waits for nobody, and into one box for each call.
"""

from collections.abc import Iterable
from typing import NamedTuple

from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.model.incident import WaitBox
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.view import Worker
from heartbeat.core.text import fold, natural
from heartbeat.system.loop import in_turns

_COLUMNS = 4
_BOXES = 3  # In a column.
_EXAMPLES = 3


class Waiter(NamedTuple):
    name: str
    state: State | None
    where: str
    waiting_for: tuple[str, ...]

    @classmethod
    def of_member(cls, member: Member) -> "Waiter":
        report = member.report
        inside = [channel for channel in report.stance.channels if channel.operation and channel.is_open]
        call = inside[0] if inside and member.verdict.waiting_for else None
        where = _where(call.operation, call.location) if call else _where(report.phase, report.location)
        return cls(member.name, member.verdict.state, where, member.verdict.waiting_for)

    @classmethod
    def of_worker(cls, worker: Worker) -> "Waiter":
        return cls(worker.name, worker.state, _where(worker.phase, worker.location), worker.waiting_for)


def wait_chain(workers: Iterable[Waiter]) -> tuple[WaitBox, ...]:
    """Column by column, beginning with those who are waited for. Empty if nobody waits."""
    known = {worker.name: worker for worker in with_breaks(workers)}
    waiters: dict[str, list[Waiter]] = {}
    for worker in with_breaks(known.values()):
        for awaited in worker.waiting_for:
            waiters.setdefault(awaited, []).append(worker)
    first = [known.get(name) or Waiter(name, None, "not seen", ()) for name in waiters]
    levels = [[worker for worker in first if not worker.waiting_for]]
    placed: set[str] = set()
    while levels[-1]:
        placed.update(worker.name for worker in levels[-1])
        behind = {
            w.name: w for ahead in levels[-1] for w in waiters.get(ahead.name, ()) if w.name not in placed
        }
        levels.append(list(behind.values()))
    levels[_COLUMNS - 1 :] = [[worker for level in levels[_COLUMNS - 1 :] for worker in level]]
    columns = [level for level in levels if level]
    boxes = [box for number, level in enumerate(columns) for box in _boxes(level, number)]
    circle = [worker for worker in known.values() if worker.waiting_for and worker.name not in placed]
    return (*boxes, *_boxes(circle, len(columns), circle=True))


async def paced_wait_chain(workers: Iterable[Waiter]) -> tuple[WaitBox, ...]:
    """The same for a group of any size, without holding up the pings."""
    return await in_turns(lambda: wait_chain(workers), "heartbeat-wait-chain")


def _boxes(workers: list[Waiter], column: int, *, circle: bool = False) -> list[WaitBox]:
    alike: dict[tuple[State | None, str], list[str]] = {}
    for worker in with_breaks(workers):
        alike.setdefault((worker.state, worker.where), []).append(worker.name)
    kinds = sorted(alike.items(), key=lambda kind: -len(kind[1]))
    if len(kinds) > _BOXES:
        rest = kinds[_BOXES - 1 :]
        kinds[_BOXES - 1 :] = [((rest[0][0][0], "in other places"), [n for _, names in rest for n in names])]
    return [
        WaitBox(
            column=column,
            circle=circle,
            state=state,
            location=where,
            count=len(names),
            name=fold(names, 3),
            workers=tuple(sorted(names[: 8 * _EXAMPLES], key=natural)[:_EXAMPLES]),
        )
        for (state, where), names in kinds
    ]


def _where(call: str, location: str) -> str:
    return " ".join(filter(None, (call and f"in {call}", location and f"at {location}")))
