"""Finds the waits that no thread or task will end, although others of the same worker keep running.

`graph.py` excuses a wait as long as anything that it might be waiting for is awake. That includes a heartbeat, a
progress bar and an idle health server. Here the program's source narrows it down. Each wait has a `Need`, and each
thread or task has the code that is still `Ahead` of it. A wait is **forsaken** if nobody who can go on has its need
ahead. A join is forsaken if none of those that it waits for will finish.

Source text is too weak a proof to wake anybody, so whatever is found here is shown as a stall and never confirmed.
"""

from collections.abc import Iterator, Sequence

from heartbeat.agent.outside.graph import Node
from heartbeat.agent.outside.parties import Party, is_certain, parties_of
from heartbeat.agent.outside.snapshot import Call, Need, Rounds, Spot
from heartbeat.agent.outside.waits import Mode, outward
from heartbeat.agent.outside.worker import Worker
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.stance import Sighting

# When a standstill began, and the parties whose lines explain it.
_Finding = tuple[float, Sequence[Party]]


def forsaken(worker: Worker) -> Sighting | None:
    """The oldest of the forsaken waits, and of the loops that poll or spin in vain."""
    if worker.subject.lockstep or not any(map(_is_of_interest, worker.nodes)):
        return None
    scene = _Scene(worker)
    found = min((*scene.forsaken_waits(), *scene.loops_in_vain()), key=lambda one: one[0], default=None)
    if found is None:
        return None
    since, parties = found
    return Sighting(
        doing=Doing.STILL,
        what=", and ".join(_tell(worker, party) for party in parties),
        location=next(filter(None, (party.location for party in parties)), ""),
        since=since,
        deadline=worker.patience.alone,
        standstill=Standstill.LIMITED,
    )


class _Scene:
    """The parties of one worker, and which of them can go on."""

    def __init__(self, worker: Worker) -> None:
        self._parties = parties = parties_of(worker)
        first = (party for party in parties if party.node.thread.id == worker.lead.thread.id)
        self._lead = next(
            (p for p in first if p.place.is_main or p.place.stopping or not p.node.thread.tasks), None
        )
        # When each idle thread of a pool last ran, which may have been for the very task that is waited for.
        self._pools = [node.since for node in worker.nodes if node.thread.place and node.thread.place.pooled]
        self._awaited = {party: self._awaited_by(party) for party in parties if party.joins}
        self._live: set[Party] = set()
        self._unmet = {
            need
            for party in parties
            for need in (party.need, _order_to_stop(party), _consumer(party))
            if need
        }
        # Begin with those that wait for no other, and add whoever they can release, until no more are found.
        while fresh := [party for party in parties if party not in self._live and self._can_go_on(party)]:
            self._live.update(fresh)
            self._unmet = {need for need in self._unmet if not any(party.may_meet(need) for party in fresh)}

    def forsaken_waits(self) -> Iterator[_Finding]:
        lost = [party for party in self._parties if party not in self._live]
        for party in self._parties:
            if told := self._explain(party):
                # It counts from when the last of those that might have ended the wait came to a stand.
                involved = [one for one in lost if party.need and one.may_meet(party.need)]
                starts = (one.since for one in (*told, *involved, *self._awaited.get(party, ())))
                yield max([*self._pools, *(since for since in starts if since is not None)]), told

    def loops_in_vain(self) -> Iterator[_Finding]:
        """The loops that spin, or that ask the world outside. Any work in the worker may be what those wait for."""
        # A command that a loop starts in each round is neither parked nor past its start.
        steady = [party for party in self._parties if party.node.thread.parked or party.node.process.active]
        is_helped = any(map(_works, steady))
        needed = {self._lead, *(self._awaited.get(self._lead, ()) if self._lead else ())}
        needed.update(self._parties if self._lead_does_nothing() else ())
        for party in self._parties:
            if not (party.circling and (loop := party.circling.loop).only_waits and not loop.need):
                continue
            # Beside a server, a main thread polls in order to stay alive.
            stays_alive = party is self._lead and not loop.retries and any(map(_serves, steady))
            is_needed = party in needed or party.place.in_task
            if (loop.spins and loop.carried) or (is_needed and not (is_helped or stays_alive)):
                yield party.circling.since, [party]

    def _explain(self, party: Party) -> list[Party]:
        """The party and its counterpart, if it is stuck and that matters. A thread that was left behind does not."""
        # At exit, and in `gather`, all must finish. So one that never will is enough.
        joiners = (one for one, awaited in self._awaited.items() if party in awaited)
        joiner = next((one for one in joiners if one.place.exiting or one.is_task), None)
        if party in self._live:
            if _consumer(party) in self._unmet:
                return [party]
            return [party, joiner] if joiner and self._is_left_over(party, joiner) else []
        behind = sorted(
            (one for one in self._awaited.get(party, ()) if one.location), key=lambda p: p.only_ticks
        )
        if self._may_be_meant(party, behind) and any(_works(one) or _serves(one) for one in self._live):
            return []
        is_needed = party.place.in_task or party.is_task or self._lead_does_nothing()
        if party is self._lead or (is_needed and party.location and not (party.is_idle or party.circling)):
            return [party, *behind[:1]] if party.location else [*behind[:1], party]
        return [party, joiner] if joiner and party.need and not party.circling else []

    def _may_be_meant(self, party: Party, awaited: Sequence[Party]) -> bool:
        """Whether a program that does its work elsewhere might well wait so for ever.

        It may stay alive on an event, have a helper with nothing to do, or join such a helper among its other threads.
        """
        if party.joins:
            return (
                not party.place.stopping
                and bool(awaited)
                and all(one.need and one.is_idle for one in awaited)
            )
        if party is not self._lead:
            return party.is_idle
        return party.place.spot in (Spot.EVENT, Spot.OTHER) and not (
            party.place.work_follows or party.circling
        )

    def _is_left_over(self, party: Party, joiner: Party) -> bool:
        """Whether it is a heartbeat that nobody will stop. Or any loop, if its stop was skipped before the exit.

        A script may start a loop and do nothing else, so the joiner must have done some work of its own.
        """
        if not ((party.only_ticks or joiner.place.exiting) and joiner.node.thread.active):
            return False
        need = party.circling.loop.need if party.circling else None
        holds_up_the_exit = joiner.place.exiting and all(one.only_ticks for one in self._awaited[joiner])
        return _order_to_stop(party) in self._unmet or (holds_up_the_exit and not (need and need.by_signal))

    def _lead_does_nothing(self) -> bool:
        """Whether the main thread is stuck itself, or only keeps the process alive for the others."""
        if (lead := self._lead) is None:
            return False
        wait = lead.node.thread.wait
        waits_for_ever = wait is not None and wait.call in (Call.FUTEX, Call.SIGNAL) and wait.timeout is None
        return lead not in self._live or lead.only_ticks or (waits_for_ever and not (lead.joins or lead.need))

    def _awaited_by(self, joiner: Party) -> list[Party]:
        place, process, wait = joiner.place, joiner.node.process, joiner.node.thread.wait
        others = [party for party in self._parties if party is not joiner]
        if place.joined:
            return [
                party
                for party in others
                if party.node.thread.id == place.joined and party.place.spot is not Spot.LOOP
            ]
        if joiner.node.thread.tasks:
            if place.stopping:
                return [
                    party for party in others if party.is_task and (party.location or party.ahead is None)
                ]
            # It may also await a pool, or a future that a connection's callback resolves.
            is_connected = wait is None or bool(outward(wait, process))
            return [
                p
                for p in others
                if p.is_task or (is_connected if p.node is joiner.node else not p.only_ticks)
            ]
        if place.joins:
            return [party for party in others if party.node.process is process]
        if place.spot is Spot.RESULT or (place.rounds is Rounds.WATCHES and not process.children):
            return [party for party in others if not party.only_ticks or party.place.in_task]
        children = wait.holders if wait and wait.call is Call.CHILD else process.children
        beneath = [party for party in others if party.node.process.pid in children]
        # A Python process ends with its main thread, which waits for any others that count.
        led = {
            p.node.process.pid
            for p in beneath
            if p.node.process.python and p.node.thread.id == p.node.process.pid
        }
        return [p for p in beneath if p.node.process.pid not in led or p.node.thread.id == p.node.process.pid]

    def _can_go_on(self, party: Party) -> bool:
        if not party.joins:
            return party.need not in self._unmet
        if not self._awaited[party]:
            # Either its pool has nothing to do, or it waits for something that we do not see.
            return not (party.place.spot is Spot.RESULT and self._pools and party.node.process.self_contained)
        hopeful = [p for p in self._awaited[party] if p in self._live and not self._is_left_over(p, party)]
        return any(map(self._is_winding_up, hopeful) if party.place.stopping else hopeful)

    def _is_winding_up(self, party: Party) -> bool:
        """For one that has been told to stop. It is not, if it has gone back to its resting place or its rounds."""
        if party.circling and party.circling.loop.stays_alive and party.circling.loop.need:
            return any(one.may_meet(party.circling.loop.need) for one in self._live if one.moves)
        if party.ahead and party.ahead.endless:
            return False
        if party.moves or party.joins:
            return True
        if not party.is_task and party.node.reading.mode in (Mode.HELD, Mode.UNREAD, Mode.QUIET):
            return True  # That wait is judged by itself.
        # The last items may still be on their way to a consumer.
        feeders = (one for one in self._parties if one.moves and not one.only_ticks)
        return party.place.spot is Spot.GET and any(
            not party.need or one.may_meet(party.need) for one in feeders
        )


def _order_to_stop(party: Party) -> Need | None:
    """What another party has to do for this one's loop to end, if nothing else will end it."""
    need = party.circling.loop.need if party.circling and not party.circling.loop.fills else None
    return None if need is None or need.unprompted else need


def _consumer(party: Party) -> Need | None:
    """What another party has to do with the queue that this one keeps filling."""
    need = party.circling.loop.need if party.circling and party.circling.loop.fills else None
    return need if need and is_certain(need, party.node) else None


def _works(party: Party) -> bool:
    return party.moves and not (party.only_ticks or (party.circling and party.circling.loop.only_waits))


def _serves(party: Party) -> bool:
    if party.node.thread.tasks:
        return party.node.process.listens
    return party.node.reading.mode is Mode.RESTS and not party.only_ticks


def _is_of_interest(node: Node) -> bool:
    """Most workers have no wait of these kinds, and cost nothing more."""
    thread, place = node.thread, node.thread.place
    if place and not place.chore and (place.need or place.joins or place.spot in (Spot.HELPERS, Spot.RESULT)):
        return True
    return bool(thread.circling or thread.tasks)


def _tell(worker: Worker, party: Party) -> str:
    who = "a task" if party.is_task else worker.who(party.node)
    what = party.what or ("still going round its loop" if party.moves else "still waiting for work")
    return f"{who} is {what}" + (f" at {party.location}" if party.location else "")
