"""What a Python thread's stack says about why it waits. The tables hold what we know of libraries and frameworks.

Each pattern is searched for in `FILE:FUNCTION`.
"""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import PurePath

from heartbeat.agent.outside.snapshot import Ahead, Loop, Need, Place, Rounds, Spot
from heartbeat.agent.outside.source.lines import AWAIT, Line
from heartbeat.agent.stacks.location import is_ours, is_users, since_fork
from heartbeat.core.model.stacks import Frame, Thread

# A thread or task that keeps waking is taken to be where it was found for this many seconds. That is three times
# the gap at which `schedule.py` reads a process that polls.
VALID_FOR = 45.0

_MP = r"/(?:multiprocess(?:ing)?|billiard)"
_LIBRARY = r"-packages/"
_MATCHES = "match|fullmatch|search|findall|subn?"
_STANDARD = re.compile(r"/lib(?:64)?/python3\.[0-9]+t?/(?!(?:site|dist)-packages/)|^<frozen ")


def _row(spot: Spot, *patterns: str) -> tuple[re.Pattern[str], Spot]:
    return re.compile("|".join(patterns)), spot


# Among the frames that the user's innermost line has called. The first row that fits any of them decides.
_SPOTS = [
    _row(
        Spot.FILE_LOCK,
        rf"{_LIBRARY}(?:filelock|portalocker|fasteners|lockfile|flufl/lock)/.*:\w*(?:acquire|lock)",
    ),
    _row(
        Spot.FOR_WORK,
        r"/http/client\.py:readline$",  # A stream of events.
        r"/asyncio/(?:base_events\.py:serve_forever|streams\.py:__anext__)$",
        r"/socket\.py:accept$|/socketserver\.py:serve_forever$|/(?:cmd|code|getpass|fileinput)\.py:",
        rf"{_LIBRARY}(?:redis|valkey)/.*:(?:b[lrz]m?pop\w*|blmove|xread\w*|listen|get_message)$",
        rf"{_LIBRARY}(?:kombu|amqp|pika|kafka|paho|zmq|stomp|pulsar|greenstalk|websockets?|sseclient)\b",
        rf"{_LIBRARY}(?:watchdog|watchfiles|inotify\w*|google/cloud/pubsub\w*|prompt_toolkit)/",
        rf"{_LIBRARY}apscheduler/schedulers/.*:_main_loop$|{_LIBRARY}grpc/_channel\.py:_next$",
        rf"{_LIBRARY}.*:_?(?:consume|dequeue\w*|receive_messages?|notifies|subscribe|watch|follow|iter_lines)$",
        rf"{_LIBRARY}.*:_?(?:serve|serve_forever|wait_for_termination|block_thread)$",
    ),
    _row(Spot.LOADER, r"/torch/utils/data/dataloader\.py:_(?:try_)?get_data$"),
    _row(
        Spot.RESULT,
        rf"/(?:queue|asyncio/queues)\.py:join$|/concurrent/futures/_base\.py:|{_MP}/pool\.py:(?:get|wait|next)$",
        rf"{_MP}/queues\.py:join$|{_LIBRARY}(?:joblib/parallel|datasets/utils/py_utils)\.py:",
    ),
    _row(
        Spot.HELPERS,
        r"/threading\.py:(?:join|_shutdown)$|/subprocess\.py:",
        rf"{_MP}/(?:process|queues|pool)\.py:join|{_MP}/util\.py:_exit|{_LIBRARY}torch/multiprocessing/spawn\.py:",
    ),
    _row(Spot.TIMER, r"/asyncio/tasks\.py:sleep$"),
    _row(
        Spot.GET,
        rf"(?:/queue|/asyncio/queues|{_MP}/queues)\.py:get$|{_MP}/connection\.py:(?:recv|recv_bytes|wait|poll)$",
    ),
    _row(Spot.PUT, rf"(?:/queue|/asyncio/queues|{_MP}/queues)\.py:put$"),
    _row(
        Spot.REPLY,
        r"/(?:http/client|xmlrpc/client|ftplib|smtplib|poplib)\.py:|/ssl\.py:do_handshake$",
        rf"/asyncio/streams\.py:|{_LIBRARY}(?:aiohttp/client|asyncpg/|aiomysql/)",
        rf"{_LIBRARY}(?:urllib3|httpcore|psycopg2?|pg8000|pymysql|MySQLdb|mysql|pymongo|sqlalchemy|django/db)/",
        rf"{_LIBRARY}(?:redis|valkey|pymemcache)/|{_LIBRARY}grpc/_channel\.py:_blocking$",
    ),
    _row(
        Spot.LOCK,
        rf"{_MP}/synchronize\.py:__enter__$|/logging/__init__\.py:acquire$|<frozen importlib.*:acquire$",
        r"/asyncio/locks\.py:acquire$",
    ),
    _row(Spot.EVENT, rf"(?:/threading|/asyncio/locks|{_MP}/synchronize)\.py:(?:wait|wait_for|acquire)$"),
    _row(Spot.PATTERN, rf"/re(?:/__init__)?\.py:(?:{_MATCHES}|split)$"),
    _row(Spot.LOOP, r"/asyncio/(?:base_events|runners)\.py:"),
]
# In the user's own innermost line, if it calls into C.
_SPOTS_BY_TEXT = [
    (re.compile(r"^\s*with\s|\.acquire\("), Spot.LOCK),
    (re.compile(r"\.(?:execute\w*|commit|callproc|copy_(?:from|to|expert))\("), Spot.REPLY),
    (re.compile(r"\.get\b"), Spot.GET),
    (re.compile(rf"\.(?:{_MATCHES})\("), Spot.PATTERN),
]
_AWAITS = re.compile(r"\b(?:await|async)\b")
# An event that is named so is how a main thread stays alive until it is told to stop.
_UNTIL_STOPPED = re.compile(r"(?:stop|shut_?down|exit|quit|terminat|cancel)\w*\.wait\(", re.IGNORECASE)
# Frames that call the user's code for one task or request.
_RUNS_A_TASK = re.compile(
    "|".join(
        [
            rf"/concurrent/futures/(?:thread\.py:run|process\.py:_process_worker)$|{_MP}/pool\.py:worker$",
            r"/http/server\.py:handle_one_request$|/wsgiref/handlers\.py:run$|/asyncio/events\.py:_run$",
            r"/torch/utils/data/_utils/fetch\.py:|/sched\.py:run$",
            rf"{_LIBRARY}(?:apscheduler/executors/|schedule/|huey/api|celery/app/trace|rq/job|dramatiq/actor|arq/)",
            rf"{_LIBRARY}(?:distributed/(?:worker|threadpoolexecutor)|dask/|joblib/|anyio/_backends/|luigi/worker)",
            rf"{_LIBRARY}(?:flask/app|django/core/handlers/|starlette/routing|bottle|falcon/app|tornado/web)",
            rf"{_LIBRARY}grpc/_server\.py:_call_behavior$",
        ]
    )
)
_AWAITS_TASKS = re.compile(
    rf"{_LIBRARY}(?:huey/api\.py:get|celery/result\.py:(?:get|join)|dramatiq/message\.py:get_result"
    r"|distributed/client\.py:(?:result|gather|wait|__next__))$"
)
# A thread with none but these frames, and the standard library's, is no reason for a program to go on living.
_CHORES = re.compile(
    "|".join(
        [
            rf"{_MP}/|/concurrent/futures/|/logging/handlers\.py|/asyncio/unix_events\.py:_do_waitpid",
            rf"{_LIBRARY}(?:torch|tqdm|rich|joblib|loky|anyio|filelock|tensorboardX?|wandb|mlflow|sentry_sdk)/",
            rf"{_LIBRARY}(?:opentelemetry|prometheus_client|debugpy|ddtrace|pymongo)/",
        ]
    )
)
_RUNS_LIBRARYS_TASK = re.compile(r"/concurrent/futures/thread\.py:run$|/pool\.py:(?:star)?mapstar$")
_IN_A_POOL = re.compile(r"/pool\.py:worker$|:_worker$|:_process_worker$|/anyio/")
_POLLS = re.compile(r"(?:^|[_.])(?:poll|wait|nowait|spin|retry|sleep|acquire)(?:_|$)")
_NAMED_A_PAUSE = re.compile(r"sleep|wait|pause|idle|rest$|nap|back_?off|delay|throttle", re.IGNORECASE)
_JOINS_THREADS = re.compile(r"/threading\.py:join\b")
_BEGINS_A_CHILD = re.compile(rf"{_MP}/process\.py:(?:run|_bootstrap)$")
_CANCELS_ALL = "/asyncio/runners.py:_cancel_all_tasks"
# These clients of asyncio have a time limit of their own, unless the program has turned it off.
_HAS_A_TIME_LIMIT = re.compile(rf"/asyncio/tasks\.py:wait_for$|{_LIBRARY}(?:aiohttp|httpcore)/")
_OUTERMOST = re.compile(rf":(?:<module>|_bootstrap|_run_module_as_main|_shutdown)$|{_BEGINS_A_CHILD.pattern}")
_SWITCHES_TASKS = re.compile(rf"/asyncio/|{_LIBRARY}(?:trio|curio|twisted|gevent|eventlet)/")
_ROAMS_OVER_LINES = 4
_MOST_LINES_READ = 8

Trace = tuple[tuple[str, str, int], ...]  # File, function and line, outermost first.


def place_of(thread: Thread, line: Callable[[Frame, str], Line], peer_call: str = "") -> Place:
    """`line` reads the source of a frame, given the function that it calls.

    `peer_call` is the call in which the thread waits for other ranks, if it does.
    """
    frames = [frame for frame in since_fork(thread) if not is_ours(frame)]
    inside = list(takewhile(lambda frame: not is_users(frame), frames))
    own = [frame for frame in frames if is_users(frame)]
    callees = ["", *map(_function, own)]
    lines = list(map(line, own[:_MOST_LINES_READ], callees))
    spot = Spot.PEERS if peer_call else _spot(inside, lines[0].text if lines else "")
    labels = " ".join(map(_label, inside))
    joins = bool(_JOINS_THREADS.search(labels))
    if not own:
        chore = _is_chore(frames)
        return Place(
            spot=spot,
            call=peer_call,
            chore=chore,
            supervises="/pool.py:_handle_workers" in labels,
            pooled=any(_IN_A_POOL.search(_label(frame)) for frame in frames),
            exiting=bool(frames) and _label(frames[0]).endswith("/threading.py:_shutdown"),
            holds_gil=thread.holds_gil,
            ahead=None if chore or _hides_code(thread, frames) else Ahead(calls_out=True),
            joins=joins or "/threading.py:_shutdown" in labels,
        )
    first = lines[0]
    in_task = any(_RUNS_A_TASK.search(_label(frame)) for frame in frames[len(inside) :])
    if in_task and any(_AWAITS_TASKS.search(_label(frame)) for frame in inside):
        spot = Spot.SUBTASKS
    if spot is Spot.PATTERN and not thread.holds_gil:
        spot = Spot.OTHER  # It is the search of a native library, which only has the same name.
    if first.rounds is Rounds.WATCHES and spot is Spot.OTHER:
        spot = Spot.HELPERS
    heads = next((found for found in lines if found.heads_loop or not found.heads_function), Line())
    # With no loop around it to come back for another message, one that gathers pieces is no consumer.
    gathers = first.gathers and sum(found.whiles for found in lines) == 1
    if spot is Spot.OTHER and (gathers or (first.reads_on and first.in_loop)):
        spot = Spot.REPLY
    on_a_stream = bool(inside) and inside[-1].file.endswith("/asyncio/streams.py")
    if spot is Spot.REPLY and on_a_stream and first.paces_loop:
        spot = Spot.OTHER  # On a bare stream, asking for the next job looks just like asking for an answer.
    need = _need(spot, inside, first)
    if need and need.by_signal and spot in (Spot.EVENT, Spot.OTHER):
        spot = Spot.FOR_WORK
    pauses = first.in_loop or bool(_NAMED_A_PAUSE.search(own[0].function))
    is_whole = len(lines) == len(own) and not _hides_code(thread, frames)
    ahead = _ahead(lines, frames) if is_whole else None
    return Place(
        spot=spot,
        call=peer_call,
        location=f"{PurePath(own[0].file).name}:{own[0].line}",
        in_task=in_task,
        heads_loop=heads.heads_loop,
        paces_loop=first.paces_loop,
        can_end=(heads if heads.heads_loop else first).can_end,
        rounds=first.rounds,
        in_round=not pauses and any(found.loop_pauses_elsewhere for found in lines[1:]),
        has_lock=any(found.has_lock for found in lines),
        holds_gil=thread.holds_gil,
        need=need,
        # A framework that has called the user's code may call any other part of it next.
        ahead=None if in_task and not (ahead and (ahead.endless or ahead.only_ticks)) else ahead,
        loop=_loop(lines, own) if len(lines) == len(own) and spot is not Spot.HELPERS else None,
        work_follows=first.work_follows,
        joins=joins or first.awaits_tasks,
        stopping=_CANCELS_ALL in labels
        if "/asyncio/runners.py" in labels
        else any(one.follows_stop for one in lines[:2]),
        forked=any(_BEGINS_A_CHILD.search(_label(frame)) for frame in frames),
        is_main=not thread.id and lines[-1].starts_event_loop,
        timed=any(found.timed for found in lines) or any(_HAS_A_TIME_LIMIT.search(_label(f)) for f in frames),
    )


def _need(spot: Spot, inside: Sequence[Frame], line: Line) -> Need | None:
    """Only if the user's line has itself called the method that waits. Within a library, it may wait for anything."""
    if not inside:
        return line.needs.get("get" if spot is Spot.GET else AWAIT)
    is_direct = spot in (Spot.EVENT, Spot.GET, Spot.PUT, Spot.RESULT) and _STANDARD.search(inside[-1].file)
    return line.needs.get(_function(inside[-1])) if is_direct else None


def _ahead(lines: Sequence[Line], frames: Sequence[Frame]) -> Ahead | None:
    parts = [line.ahead for line in lines if line.ahead]
    if len(parts) < len(lines):
        return None
    in_a_library = not all(is_users(frame) or _STANDARD.search(frame.file) for frame in frames)
    return parts[0]._replace(
        acts=frozenset(act for part in parts for act in part.acts),
        files=frozenset(file for part in parts for file in part.files),
        calls_out=in_a_library or any(part.calls_out for part in parts),
    )


def _loop(lines: Sequence[Line], own: Sequence[Frame]) -> Loop | None:
    """The loop around the thread's own line, if that waits for something and we could tell when it has got it."""
    if (loop := lines[0].loop) is None:
        return None
    if not (loop.need or loop.spins) and (
        lines[0].loop_heads_loop or any(one.heads_loop for one in lines[1:])
    ):
        return None  # It is how a consumer waits for its next piece of work.
    # An outer loop may bring the thread back here after each success, and then only its variables show that. Those
    # of a module cannot be read, and a `while` loop need not have any.
    repeated = sum(line.whiles for line in lines) > 1 or any(
        line.fors and frame.function == "<module>" for line, frame in zip(lines, own, strict=True)
    )
    if repeated and not (loop.need or loop.retries or loop.carried):
        return None
    return loop._replace(in_a_loop=repeated or lines[0].fors > 0)


def _hides_code(thread: Thread, frames: Sequence[Frame]) -> bool:
    """Whether the thread may go on to code of which its stack shows nothing.

    An event loop has its suspended tasks. And a stack that is read while it changes can lose its outer frames.
    """
    if not thread.id:  # It is itself a task.
        return False
    is_torn = not (frames and _OUTERMOST.search(_label(frames[-1])))
    return is_torn or any(_SWITCHES_TASKS.search(frame.file) for frame in frames)


def _function(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]  # Since Python 3.11 a method has its class's name.


def _label(frame: Frame) -> str:
    return f"{frame.file}:{_function(frame)}"


def _spot(inside: Sequence[Frame], text: str) -> Spot:
    labels = [_label(frame) for frame in inside]
    spots = (spot for pattern, spot in _SPOTS if any(map(pattern.search, labels)))
    calls_c = not inside and not _AWAITS.search(text)  # The locks and queues of asyncio do have frames.
    by_text = (spot for pattern, spot in _SPOTS_BY_TEXT if calls_c and pattern.search(text))
    spot = next(spots, None) or next(by_text, Spot.OTHER)
    return Spot.FOR_WORK if spot is Spot.EVENT and _UNTIL_STOPPED.search(text) else spot


def _is_chore(frames: Sequence[Frame]) -> bool:
    labels = {_label(frame): frame for frame in frames}
    if any(map(_RUNS_LIBRARYS_TASK.search, labels)):
        return False
    others = [frame for label, frame in labels.items() if not _CHORES.search(label)]
    only_threading = all(
        frame.file.endswith("/threading.py") and "_bootstrap" in frame.function for frame in others
    )
    return only_threading or (
        len(others) < len(labels) and all(_STANDARD.search(frame.file) for frame in others)
    )


def trace_of(frames: Sequence[Frame]) -> Trace:
    """Where a thread is, without the standard library's frames. Nowhere, if it is in a call named for waiting."""
    if any(_POLLS.search(frame.function) for frame in frames[:3]):
        return ()
    return tuple((f.file, f.function, f.line) for f in reversed(frames) if not _STANDARD.search(f.file))


def roams(traces: Collection[Trace]) -> bool:
    """Whether these are more than the few lines of a loop around one check.

    Such a loop is seen now in its own lines and now in the function that it calls, so a trace counts only if
    no other lies deeper in the same calls.
    """
    if 2 * sum(map(bool, traces)) <= len(traces):
        return False
    seen = set(filter(None, traces))
    calls = {tuple(frame[:2] for frame in trace) for trace in seen}
    deepest = [one for one in calls if not any(other != one == other[: len(one)] for other in calls)]
    most_lines = max(sum(tuple(frame[:2] for frame in trace) == one for trace in seen) for one in calls)
    return len(deepest) > 1 or most_lines >= _ROAMS_OVER_LINES
