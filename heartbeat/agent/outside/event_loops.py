"""What a thread is doing while its event loop has nothing to run.

The kernel shows what could wake the loop: timers and connections. Under asyncio its tasks are read too, and they are
judged much as threads are.
"""

from collections.abc import Sequence

from heartbeat.agent.outside.snapshot import (
    End,
    Place,
    Process,
    Rounds,
    Snapshot,
    Spot,
    Task,
    Thing,
    Thread,
    Wait,
)
from heartbeat.agent.outside.waits import (
    KEPT_OPEN,
    ON_THE_MOVE,
    SLOW_ANSWER,
    Mode,
    Reading,
    awaits_reply,
    for_helpers,
    outward,
)

# Only another task can end these waits, and no program rests in them.
AMONG_TASKS = {
    Spot.LOCK: "waiting for a lock or semaphore that no task is about to release",
    Spot.RESULT: "waiting for the end of a queue that no task works on",
    Spot.PUT: "waiting for room in a queue that no task takes from",
}
_MOST_TELLING = (*AMONG_TASKS, Spot.REPLY, Spot.HELPERS, Spot.GET, Spot.EVENT)
_NOTHING_LEFT = "in an event loop that has no timer or connection left to wait for"
_TICK = 30.0  # A loop that sleeps for longer may be waiting for just that timer.


def read_event_loop(thread: Thread, wait: Wait, process: Process, snapshot: Snapshot) -> Reading:
    if wait.vague:
        return Reading(Mode.RESTS)
    tasks = sorted((task for task in thread.tasks if task.place.location), key=_telling)
    first, ends = tasks[0].place if tasks else Place(), outward(wait, process)
    dormant = thread.parked and wait.timeout is None
    timed = not dormant and snapshot.now - thread.ran_at > _TICK
    if first.spot in AMONG_TASKS and not (first.heads_loop or timed):
        if not any(_may_release(task.place, first.spot) for task in tasks):
            helpers, since = (process.pid, *process.children), min(tasks[0].since, thread.ran_at)
            what = AMONG_TASKS[first.spot]
            return Reading(
                Mode.HELD, what, helpers, well_if=ON_THE_MOVE, since=since, location=first.location
            )
    asked = [end for end in ends if end.thing is Thing.SOCKET and end.asked and not end.accepted]
    if unanswered := _unanswered(tasks, ends, snapshot.now):
        return unanswered
    if not dormant or any(task.place.spot is Spot.FOR_WORK for task in tasks):
        return Reading(Mode.RESTS)
    if ends and all(end.left_behind for end in ends) and not first.heads_loop:
        return awaits_reply(ends[0], KEPT_OPEN)._replace(location=first.location)
    if first.spot is Spot.HELPERS and process.children:
        return for_helpers(first, process, "waiting for a child")._replace(location=first.location)
    awaits_a_signal = first.spot in (Spot.EVENT, Spot.GET) and first.paces_loop and not process.self_contained
    if not (ends or awaits_a_signal) and thread.place and thread.place.spot is Spot.LOOP:
        return for_helpers(thread.place, process, _NOTHING_LEFT)._replace(location=first.location)
    if not (ends or process.python or process.children):
        return Reading(Mode.QUIET, _NOTHING_LEFT)
    if asked and first.spot is Spot.REPLY and not first.heads_loop:
        return awaits_reply(asked[0], since=thread.ran_at)._replace(location=first.location)
    # In any language: a consumer asks its broker and waits too, but it has had answers on that connection.
    alone = not (tasks or process.children or process.usage.busy)
    if alone and asked and asked == ends and not any(end.answered for end in asked):
        return awaits_reply(asked[0], since=snapshot.now - min(end.silent_for for end in asked))
    return Reading(Mode.RESTS)


def _unanswered(tasks: Sequence[Task], ends: Sequence[End], now: float) -> Reading | None:
    """A task that awaits an answer with no time limit is not helped by the timers of other tasks."""
    asked = [end for end in ends if (end.asked or end.may_have_asked) and not end.accepted]
    end = max(asked, key=lambda end: end.silent_for, default=None)
    if end is None or end.silent_for < SLOW_ANSWER or any(may_time_out(task.place) for task in tasks):
        return None
    for place, since in tasks:
        if place.spot is Spot.REPLY and not (place.heads_loop or place.timed):
            since = max(now - end.silent_for, since if asked[1:] else 0.0)
            return awaits_reply(end, since=since)._replace(location=place.location)
    return None


def may_time_out(place: Place) -> bool:
    """Whether this task may be holding another to a time limit. Before Python 3.12, `wait_for` runs its work in one."""
    return place.timed and place.spot is Spot.OTHER and not (place.ahead and place.ahead.only_ticks)


def _telling(task: Task) -> tuple[bool, int, float]:
    """First the task whose line says most about a standstill. One that awaits other tasks says little."""
    spot = task.place.spot
    rank = _MOST_TELLING.index(spot) if spot in _MOST_TELLING else len(_MOST_TELLING)
    return task.place.heads_loop, rank, task.since


def _may_release(place: Place, awaited: Spot) -> bool:
    """Whether a task that is there may yet end another's wait of that kind."""
    if place.spot in AMONG_TASKS:
        return False
    if place.has_lock:
        return True
    repeats = place.spot is Spot.TIMER and place.paces_loop and not place.can_end
    if awaited is Spot.LOCK:
        # It may have been handed a permit, but not if it only ticks or waits for other tasks.
        return place.spot in (Spot.TIMER, Spot.REPLY, Spot.HELPERS) and not (repeats or place.heads_loop)
    idle = place.spot is Spot.FOR_WORK or (place.spot is Spot.GET and place.heads_loop)
    return not (idle or (repeats and place.rounds is Rounds.CHECKS))  # Any other may be the queue's consumer.
