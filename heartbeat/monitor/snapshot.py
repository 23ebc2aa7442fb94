"""The fleet at one moment. Every reader is served from one, so no two of them disagree."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from heartbeat.core.errors import NotFoundError
from heartbeat.core.fleet.entries import Row
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.states import ENDED, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.view import Group, Selection, Worker, trouble_first
from heartbeat.core.text import quote

_STANDING_STILL = ENDED | OUT_OF_TOUCH | {State.WAITING}


class Snapshot:
    """Taking one copies references; a worker is built only when it is read."""

    def __init__(self, membership: Membership, sequence: int) -> None:
        board = membership.board
        self._epoch = board.epoch
        self._rows = board.rows.copy()
        self._troubled = list(board.troubled.values())
        self._groups = list(board.groups.values())
        self._samples = {link: link.sample for link in membership.links.values()}
        self.sequence = sequence
        self.fleet_event = membership.mass_loss.summary
        self.size = len(self._rows)

    @cached_property
    def groups(self) -> list[Group]:
        return sorted(self._groups, key=trouble_first)

    def workers(self, selection: Selection | None = None) -> Iterator[Worker]:
        """In no set order."""
        rows: Iterable[Row] = self._rows.values()
        if selection is not None and selection != Selection():
            rows = (r for r in rows if selection.allows(r.group, r.name, r.verdict.state, r.verdict.flags))
        return map(self._worker, rows)

    def troubled(self) -> Iterator[Worker]:
        """Those that are failing or flagged."""
        return map(self._worker, self._troubled)

    def worker(self, group: str, name: str) -> Worker:
        if (row := self._rows.get((group, name))) is None:
            raise NotFoundError(f"there is no worker {quote(name)} in {quote(group)}; see 'heartbeat status'")
        return self._worker(row)

    def _worker(self, row: Row) -> Worker:
        verdict, report, seen_at = row.verdict, row.report, row.seen_at
        sample = self._samples.get(row.link)
        if sample and sample.at > seen_at and (latest := sample.reports.get(report.incarnation)):
            report, seen_at = latest, sample.at
        worker = report.as_worker(row.link.target.name, row.link.host, seen_at + self._epoch)
        agrees = verdict.state is report.state
        worker.name, worker.restarts, worker.since = row.name, row.restarts, row.since + self._epoch
        worker.state, worker.flags, worker.waiting_for = verdict.state, verdict.flags, verdict.waiting_for
        worker.reason = verdict.reason or (report if agrees else row.report).reason
        worker.actionable = agrees and report.actionable and Flag.HELD not in verdict.flags
        worker.straggler_factor = row.straggler_factor
        if verdict.state in _STANDING_STILL:
            worker.steps_per_second = 0.0
        return worker
