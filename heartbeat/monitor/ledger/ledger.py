"""The accounts of all groups. Like the core that it reads, it has no clock: it is given the time.

Stretches that have ended go to the history's table. All that is still going on is stored as one fact for each group,
so that a restarted monitor carries on with it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import msgspec

from heartbeat.core.fleet.core import MonitorCore
from heartbeat.core.fleet.entries import WorkerGroup
from heartbeat.core.fleet.episodes import Subject
from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import State
from heartbeat.core.model.view import Group
from heartbeat.monitor.history.stretches import Stretch
from heartbeat.monitor.ledger.account import Account
from heartbeat.monitor.ledger.book import Book
from heartbeat.monitor.ledger.setback import Scene
from heartbeat.system.saved_rows import Facts

_PREFIX = "ledger/1/"  # The number is the version of the format.
_REVIEW_EVERY = 1.0
_PAUSE = 15.0  # With no review for so long, the daemon was not watching.
_HEARD_WITHIN = 15.0  # Of a start. Sidecars need this long to dial again.
# Groups that failed and are no longer listed are expected back for so long, and so many of them.
_AWAITED_FOR, _MOST_AWAITED = 7 * 86400.0, 1000


class Store(Facts, Protocol):
    def add_stretches(self, stretches: Sequence[Stretch]) -> None: ...


class Ledger:
    """`stopped_at` is the Unix time up to which the daemon's last run watched.

    `on_fault` is told of an exception in the work on a group, which costs no other group its account.
    """

    def __init__(
        self,
        core: MonitorCore,
        store: Store,
        retention: Callable[[str], float],
        now: float,
        stopped_at: float,
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self._on_fault = on_fault
        self._core, self._store, self._retention = core, store, retention
        self._started_at = self._reviewed_at = now + core.verdicts.epoch
        self._stopped_at = min(stopped_at, self._started_at)
        self._accounts: dict[str, Account] = {}
        self._shown: dict[str, Group] = {}  # The groups as they were at their last review.
        self._awaited: dict[str, float] = {}  # When each was last listed, the oldest first.
        for value in store.recall_all(_PREFIX).values():
            try:
                account = msgspec.convert(value, Account)
            except msgspec.ValidationError:
                continue
            account.lose_sight(self._stopped_at)
            self._accounts[account.book.group] = account

    def step(self, changed: Iterable[Subject], now: float) -> None:
        """Call it after each step of the core, with the subjects whose episodes have changed."""
        now += self._core.verdicts.epoch
        if now - self._reviewed_at > _PAUSE:
            for account in self._accounts.values():
                account.lose_sight(self._reviewed_at)
        groups, episodes = self._core.roster.groups, self._core.verdicts.episodes
        for subject in changed:
            if group := groups.get(subject.group):
                with self._scene(group, now) as (account, scene):
                    account.follow(scene, episodes.of(group.name), [subject])
        if not 0 <= now - self._reviewed_at < _REVIEW_EVERY:
            self._review(now)

    def close(self, now: float) -> None:
        self._review(now + self._core.verdicts.epoch)

    def unstored(self) -> list[Stretch]:
        """Copies of the stretches that the history's table may not have yet."""
        return [
            msgspec.structs.replace(stretch)
            for account in self._accounts.values()
            for stretch in (*account.book.unstored, *account.going_on())
        ]

    def totals(self, now: float) -> Iterator[tuple[str, dict[str, float]]]:
        """For each listed group, the seconds that it has lost to each cause since it was first listed."""
        for name in list(self._core.verdicts.groups):
            account = self._account(name)
            yield name, account.book.totals(account.going_on(), now + self._core.verdicts.epoch)

    def out_of_sight_since(self, group: str) -> float | None:
        """If nothing is heard of the group now, as it may be for minutes after a restart."""
        if group and self._core.scheduler.restoring and group not in self._core.roster.groups:
            return self._stopped_at
        account = self._accounts.get(group)
        return account.blind_since if account else None

    def with_sight(self, incident: Incident) -> Incident:
        """An incident that has just ended, with `last_seen` if nobody saw it end."""
        if incident.ended is None:
            return incident
        unseen = self.out_of_sight_since(incident.group)
        group = self._core.roster.groups.get(incident.group)
        if incident.time < self._started_at and incident.ended < self._started_at + _HEARD_WITHIN:
            last_seen = self._stopped_at
        elif unseen is not None and incident.state is not State.UNREACHABLE:
            last_seen = unseen
        elif incident.group and not (group and _lists_any(group, incident.culprits)):
            last_seen = incident.ended
        else:
            return incident
        return dataclasses.replace(incident, last_seen=min(max(last_seen, incident.time), incident.ended))

    def _review(self, now: float) -> None:
        self._reviewed_at, verdicts, groups = now, self._core.verdicts, self._core.roster.groups
        before, self._shown = self._shown, verdicts.groups.copy()
        for name, shown in self._shown.items():
            account = self._account(name)
            if (account.is_busy or shown is not before.get(name)) and (group := groups.get(name)):
                self._awaited.pop(name, None)
                with self._scene(group, now) as (account, scene):
                    account.review(scene, verdicts.episodes.of(name))
        if not self._core.scheduler.restoring:
            for name in self._accounts.keys() - groups.keys() - self._awaited.keys():
                self._let_go(name, now)
        while self._awaited:
            name, left_at = next(iter(self._awaited.items()))
            if now - left_at < _AWAITED_FOR and len(self._awaited) <= _MOST_AWAITED:
                break
            self._drop(name, now)
        for account in self._accounts.values():
            if account.book.changed:
                self._save(account)

    def _let_go(self, name: str, now: float) -> None:
        account = self._accounts[name]
        account.leave(now)
        if account.setbacks:
            self._awaited[name] = max((one.ended or now for one in account.going_on()), default=now)
        else:
            self._drop(name, now)

    def _drop(self, name: str, now: float) -> None:
        account = self._accounts.pop(name)
        self._awaited.pop(name, None)
        for setback in account.setbacks.values():
            setback.end(account.book, now)
        self._store.add_stretches(account.book.unstored)
        self._store.remember(_PREFIX + name, None)

    def _save(self, account: Account) -> None:
        book = account.book
        book.settle(account.going_on())
        self._store.add_stretches(book.unstored)
        self._store.remember(_PREFIX + book.group, account)
        book.unstored, book.changed = [], False

    def _account(self, name: str) -> Account:
        if name not in self._accounts:
            self._accounts[name] = Account(Book(name))
        return self._accounts[name]

    @contextlib.contextmanager
    def _scene(self, group: WorkerGroup, now: float) -> Iterator[tuple[Account, Scene]]:
        account, epoch = self._account(group.name), self._core.verdicts.epoch
        try:
            yield account, Scene(account.book, group, epoch, now, self._retention(group.name))
        except Exception as error:
            self._on_fault(group.name, error)


def _lists_any(group: WorkerGroup, culprits: Sequence[str]) -> bool:
    """Whether a recovery could be seen. That of a job shows in all its ranks."""
    return group.lockstep or not culprits or any(name in group.entries for name in culprits)
