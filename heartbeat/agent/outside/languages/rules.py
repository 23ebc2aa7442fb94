"""The rules for processes whose Python stacks cannot speak for them, since they have none. It reads nothing."""

from collections.abc import Sequence

from heartbeat.agent.outside.snapshot import Call, End, Insight, Process, Snapshot, Thing, Thread
from heartbeat.agent.outside.waits import (
    KEPT_OPEN,
    ON_THE_MOVE,
    SLOW_ANSWER,
    Mode,
    Reading,
    awaits_reply,
    blocked,
    name_of,
    outward,
)
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.stance import Sighting

# Node handles SIGUSR1 for its debugger. It exits if only a handler for a signal is left, so it never waits for one.
_IGNORE_HANDLERS = ("node", "nodejs", "MainThread", "node-MainThread")


def read_without_python(thread: Thread, process: Process, snapshot: Snapshot) -> Reading | None:
    """None where the thread's system call says as much, by the rules that hold for any language."""
    insight, wait = process.insight, thread.wait
    if insight and insight.since is not None:
        return _stuck(insight) if thread.id == process.pid else Reading(Mode.ASIDE)
    if process.python or wait is None:
        return None
    ends = _leading_out(thread, process)
    if wait.call is Call.EVENTS and ends and not (process.children or process.usage.busy):
        if all(map(_is_unanswered, ends)):
            return awaits_reply(ends[0], since=snapshot.now - min(end.silent_for for end in ends))
        if all(end.left_behind for end in ends):
            dormant = thread.parked and wait.timeout is None
            return awaits_reply(
                ends[0], KEPT_OPEN, thread.ran_at if dormant else snapshot.now - ends[0].silent_for
            )
    # A step of a script, such as `nc`, has asked another program, and the script needs the answer in order to go on.
    asks = wait.call is Call.IO and len(ends) == 1 and _is_unanswered(ends[0])
    if asks and _is_a_step_of_a_script(process, snapshot):
        return awaits_reply(ends[0], since=snapshot.now - ends[0].silent_for)
    # Go keeps its spare threads in a futex, which says nothing. Its goroutines have been found to be well.
    if insight and (wait.call is Call.FUTEX or (wait.call is Call.EVENTS and not ends)):
        return Reading(Mode.RUNS if insight.wakes else Mode.RESTS)
    return None


def shut_in(family: Sequence[Process], snapshot: Snapshot, deadline: float) -> Sighting | None:
    """Whether every thread of a worker waits, with no timeout, for something that only the worker itself could do.

    Such a worker looks like one that rests. An example is a Node program that has started a filter and never closes
    its input, or one that waits for a worker thread which has nothing left to say.
    """
    threads = [(thread, process) for process in family for thread in process.threads]
    if not all(_needs_its_family(thread, process) for thread, process in threads):
        return None
    what = "no timer, connection or thread is left that could wake it"
    for thread, process in reversed(threads):
        if thread.wait and thread.wait.call is Call.IO:
            what = f"{name_of(process.pid, snapshot)} is blocked {blocked(thread, process, snapshot)}, and {what}"
            break
    since = max(thread.ran_at for thread, _ in threads)
    return Sighting(doing=Doing.STILL, what=what, since=since, deadline=deadline)


def script_line(family: Sequence[Process]) -> str:
    """The line of the innermost shell script of a worker. Empty if it runs Python, whose own line says more."""
    lines = (process.insight.location for process in reversed(family) if process.insight)
    return "" if any(process.python for process in family) else next(filter(None, lines), "")


def _is_unanswered(end: End) -> bool:
    """A consumer asks its broker and waits too, but it has had answers on that connection."""
    return end.asked and not (end.answered or end.accepted) and end.silent_for > SLOW_ANSWER


def _is_a_step_of_a_script(process: Process, snapshot: Snapshot) -> bool:
    """A job in the background is older than the command that the shell waits for, which is its last child."""
    family = filter(None, map(snapshot.processes.get, process.family))
    shells = (one for one in family if process.pid in (one.pid, *one.children[-1:]))
    return len(process.threads) == 1 and any(one.insight and one.insight.in_step for one in shells)


def _stuck(insight: Insight) -> Reading:
    return Reading(
        Mode.HELD,
        insight.what,
        insight.helpers,
        well_if=ON_THE_MOVE | {Mode.RESTS} if insight.for_input else ON_THE_MOVE,
        reply=True,
        since=insight.since,
        location=insight.location,
    )


def _needs_its_family(thread: Thread, process: Process) -> bool:
    wait = thread.wait
    if process.python or process.listens or not thread.parked or wait is None:
        return False
    if wait.timeout is not None or wait.vague or wait.shared:
        return False
    if wait.call is Call.CHILD:
        return set(process.children) <= set(process.family)
    if not (process.self_contained or process.name in _IGNORE_HANDLERS):
        return False
    return wait.call in (Call.FUTEX, Call.IO, Call.EVENTS) and all(
        end.thing in (Thing.PIPE, Thing.SOCKET) and end.holders and set(end.holders) <= set(process.family)
        for end in _leading_out(thread, process)
    )


def _leading_out(thread: Thread, process: Process) -> list[End]:
    """What it waits on, without what an event loop keeps for its own use."""
    ends = outward(thread.wait, process) if thread.wait else []
    return [end for end in ends if not end.name.endswith("[io_uring]")]
