"""What the text of a program says about one of its lines.

A call into C leaves no frame, so only the line tells `lock.acquire()` from `queue.get()`. And the kernel cannot
tell a consumer that waits for its next message from a client that waits for a reply, but the loop around the line
can: a consumer's loop begins by waiting.
"""

import ast
import contextlib
import functools
import os
import re
import stat
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.snapshot import Ahead, Deed, Loop, Need, Rounds
from heartbeat.agent.outside.source import loops, syntax
from heartbeat.agent.outside.source.allowance import Allowance
from heartbeat.agent.outside.source.loops import PAUSES, READS
from heartbeat.agent.outside.source.objects import INTERRUPTS, SourceObjects
from heartbeat.agent.outside.source.syntax import (
    LOOPS,
    STOP_WORDS,
    WRAPPERS,
    calls,
    header,
    is_trivial,
    name,
    names,
    walk,
)
from heartbeat.core.model.stacks import Frame

_LARGEST_READ = 4 * 2**20
_LARGEST_PARSED = 256 * 1024  # Parsing holds the GIL.
_ANALYSIS_SECONDS = 2.0  # Of CPU time, for one file within a minute.
_MOST_LINES_KEPT, _MOST_FILES_KEPT = 4096, 16
_READ_SECONDS = 1.0
_CLOCK_ERROR = 5.0
_FILE_NAME = "heartbeat-watched-source"

# The methods that wait, and what another thread must do to the same object to end each wait.
_ENDED_BY = {
    **dict.fromkeys(("wait", "wait_for"), Deed.SIGNALS),
    "acquire": Deed.RELEASES,
    **dict.fromkeys(("get", "recv"), Deed.PUTS),
    "put": Deed.TAKES,
    "join": Deed.FINISHES,
}
AWAIT = "await"  # Stands for the method where a coroutine awaits a future.
_ENDS_ITS_OBJECT = re.compile(r"cancel|terminate|kill|stop|shutdown")
_CLEANS_UP = re.compile(r"close|clean|shutdown|stop|cancel|terminate|kill|join|exit|disconnect")
_JOINS = re.compile(r"join|gather|wait|result")
_TIME_LIMITS = re.compile(r"timeout(?:_at)?|fail_after|move_on_after")


class Line(NamedTuple):
    text: str = ""
    heads_loop: bool = False  # A loop waits here before it does anything else.
    # Its function begins here, so a loop that calls the function may wait here first.
    heads_function: bool = False
    loop_heads_loop: bool = False  # Its innermost loop is the first thing in an endless one.
    paces_loop: bool = False  # Every round of a `while` loop comes through it.
    in_loop: bool = False
    loop_pauses_elsewhere: bool = False
    can_end: bool = False  # Its innermost loop has a way out.
    rounds: Rounds = Rounds.UNKNOWN
    gathers: bool = False  # That loop only collects the pieces of one message.
    # It reads from what an earlier line of its block has read from, as one reads a body after its length.
    reads_on: bool = False
    whiles: int = 0  # How many `while` loops it is in.
    fors: int = 0
    has_lock: bool = False
    loop: Loop | None = None  # Its innermost loop, if that waits for something.
    needs: Mapping[str, Need] = {}  # By the name of each method in it that can wait.
    ahead: Ahead | None = None  # What the rest of its function can do. None if the file could not be parsed.
    work_follows: bool = False  # The rest of its block does more than to log and to clean up.
    awaits_tasks: bool = False
    follows_stop: bool = False  # The lines just before it have told another thread, task or child to stop.
    # It has a time limit, or is in a block with one, such as `async with asyncio.timeout(5)`.
    timed: bool = False
    starts_event_loop: bool = False  # Its function is a coroutine that no other awaits or starts.


class SourceLines:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str, int, str], Line] = {}
        # Readings that go on, by worker and file.
        self._late: dict[tuple[str, str], list[tuple[bytes, bool]]] = {}

    def line(self, pid: int, worker: str, frame: Frame, callee: str = "") -> Line:
        """`callee` is the function that this frame is calling, if that is the user's own.

        The file is read as that process sees it. If that takes long the line is empty until the file has come, since
        a dead file server may be the very trouble.
        """
        key = worker, frame.file, frame.line, callee
        if key not in self._known:
            if len(self._known) >= _MOST_LINES_KEPT:
                self._known.clear()
                self._late.clear()
            reading = self._late.pop(key[:2], None)
            if reading is None:
                reading = procfs.sooner_or_later(_READ_SECONDS, lambda: _source(pid, frame.file))
            if not reading:
                self._late[key[:2]] = reading
                return Line()
            source, is_edited = reading[0]
            line = line_of(source, frame.line, frame.file, callee)
            # After a deployment the file may no longer be the code that runs, so no stall may be inferred from it.
            self._known[key] = (
                line._replace(needs={}, ahead=None, loop=None, follows_stop=False) if is_edited else line
            )
        return self._known[key]


def source_line(pid: int, frame: Frame) -> str:
    """Only the text of the frame's line. Empty if reading it takes long."""
    source, _ = procfs.within(_READ_SECONDS, lambda: _source(pid, frame.file)) or (b"", False)
    return _text(source, frame.line)


def _source(pid: int, file: str) -> tuple[bytes, bool]:
    """The text of the file, and whether it has been changed since the process started."""
    if file == "<string>":
        words = procfs.read(f"/proc/{pid}/cmdline", _LARGEST_PARSED).split(b"\0")
        return words[words.index(b"-c") + 1] if b"-c" in words[:-1] else b"", False
    path = f"/proc/{pid}/root{file}" if os.path.isabs(file) else f"/proc/{pid}/cwd/{file}"
    path = path if os.path.isdir("/proc/self") else file  # macOS has no /proc.
    with contextlib.suppress(OSError, ValueError):
        found, process = os.stat(path), procfs.stat(f"/proc/{pid}")
        if stat.S_ISREG(found.st_mode):
            is_edited = process is not None and found.st_mtime > time.time() - process.age + _CLOCK_ERROR
            return procfs.read(path, _LARGEST_READ), is_edited
    return b"", False


def _text(source: bytes, number: int) -> str:
    whole_line = b"".join(source.splitlines()[number - 1 : number])
    return whole_line[:1000].decode(errors="replace").partition("#")[0]


def line_of(source: bytes, number: int, file: str = "", callee: str = "") -> Line:
    text = _text(source, number)
    if len(source) > _LARGEST_PARSED:
        return Line(text)
    return _file(source, file).line(text, number, callee)


class _File:
    """The analysis of one file. All workers that run the same text share it."""

    def __init__(self, source: bytes, name: str) -> None:
        self._source, self._name = source, name
        self._objects: SourceObjects | None = None
        self._lines: dict[tuple[int, str], Line] = {}
        self._allowance = Allowance(_ANALYSIS_SECONDS)

    def line(self, text: str, number: int, callee: str) -> Line:
        if (number, callee) not in self._lines:
            try:
                self._lines[number, callee] = self._analyse(text, number, callee)
            # It may be too intricate, or for a newer Python than ours. No source may stop the view of all workers.
            except Exception:
                return Line(text)
        return self._lines[number, callee]

    def _analyse(self, text: str, number: int, callee: str) -> Line:
        # The job's own Python has told of its bad escapes.
        warnings.filterwarnings("ignore", module=_FILE_NAME)
        # The file's size bounds the time for parsing. If that counted, many lines of an ordinary file would use all up.
        tree = ast.parse(self._source, _FILE_NAME)
        path = syntax.path_to(tree, number)
        if not path[1:]:
            return Line(text)
        with self._allowance.spending():
            self._objects = self._objects or SourceObjects(tree, self._name)
            return _line(text, path, number, self._objects, self._name, callee)


_file = functools.lru_cache(_MOST_FILES_KEPT)(_File)


def _line(
    text: str, path: list[ast.AST], number: int, objects: SourceObjects, file: str, callee: str
) -> Line:
    around = [node for node in path if isinstance(node, LOOPS)]
    blocks = [item.context_expr for node in path for item in getattr(node, "items", ())]
    line = Line(
        text,
        heads_function=not isinstance(path[0], ast.Module) and _comes_first(path),
        reads_on=_reads_on(path[-2], path[-1]),
        has_lock=_has_lock(path, number),
        needs=dict(_needs(path, number, objects)),
        ahead=_ahead(path, objects, file, callee),
        work_follows=not all(
            is_trivial(c) or _CLEANS_UP.search(name(c)) for c in calls(*syntax.neighbours(*path[-2:])[1])
        ),
        awaits_tasks=_awaits_tasks(path[-1], objects),
        follows_stop=_follows_stop(path),
        timed=any(_TIME_LIMITS.fullmatch(name(block)) for block in blocks)
        or any(isinstance(node, ast.keyword) and node.arg == "timeout" for node in walk(*header(path[-1]))),
        starts_event_loop=isinstance(path[0], ast.AsyncFunctionDef)
        and path[0].name not in objects.started_by_coroutines,
    )
    if not around:
        return line
    loop, within = around[-1], path[path.index(around[-1]) :]
    # A `for` loop waits in its first line. One that waits in its body goes through a list, and is not idle.
    repeats = isinstance(loop, ast.While) or len(within) == 1
    whiles = sum(isinstance(one, ast.While) for one in around)
    return line._replace(
        heads_loop=repeats and _comes_first(within),
        paces_loop=repeats and all(isinstance(node, WRAPPERS) for node in within[1:-1]),
        loop_heads_loop=any(_is_headed_by(outer, loop, path) for outer in around[-2:-1]),
        in_loop=True,
        loop_pauses_elsewhere=any(c.lineno != number and PAUSES.fullmatch(name(c)) for c in calls(around[0])),
        can_end=loops.can_end(loop),
        rounds=loops.rounds(loop, number),
        gathers=loops.gathers(loop),
        whiles=whiles,
        fors=len(around) - whiles,
        loop=loops.awaiting(loop, number, objects) or loops.filling(loop, objects),
    )


def _comes_first(path: Sequence[ast.AST]) -> bool:
    """Whether the first node of the path gets to the last under no condition, and with no real call before."""
    for outer, inner in pairwise(path):
        if inner not in getattr(outer, "body", []) or not (outer is path[0] or isinstance(outer, WRAPPERS)):
            return False
        if not all(is_trivial(call) for call in calls(*syntax.neighbours(outer, inner)[0])):
            return False
    return True


def _is_headed_by(loop: ast.AST, first: ast.AST, path: Sequence[ast.AST]) -> bool:
    is_endless = isinstance(loop, ast.While) or name(getattr(loop, "iter", loop)) == "count"
    return is_endless and _comes_first(path[path.index(loop) : path.index(first) + 1])


def _reads_on(block: ast.AST, statement: ast.AST) -> bool:
    def sources(*nodes: ast.AST) -> set[str]:
        reads = (call.func for call in calls(*nodes) if name(call).startswith(READS))
        return {ast.dump(getattr(read, "value", read)) for read in reads}

    earlier, _ = syntax.neighbours(block, statement)
    is_simple = isinstance(statement, ast.Assign | ast.Expr | ast.Return)
    return is_simple and bool(sources(*earlier) & sources(statement))


def _has_lock(path: Sequence[ast.AST], number: int) -> bool:
    for node in path:
        if isinstance(node, ast.With | ast.AsyncWith):
            entered = node.items if node is not path[-1] or node.lineno != number else node.items[:-1]
            if any(not isinstance(item.context_expr, ast.Call) for item in entered):
                return True
    earlier = [name(call) for call in calls(*ast.iter_child_nodes(path[0])) if call.lineno < number]
    return earlier.count("acquire") > earlier.count("release")


def _needs(path: Sequence[ast.AST], number: int, objects: SourceObjects) -> Iterator[tuple[str, Need]]:
    on_the_line = (node for node in path if node is path[-1] or getattr(node, "lineno", 0) == number)
    for node in walk(*(part for statement in on_the_line for part in header(statement))):
        match node:
            case ast.Attribute(ast.Name() | ast.Attribute() as future, "result") if objects.is_future(
                name(future)
            ):
                yield "result", objects.need([Deed.RESOLVES], [name(future)])
            case ast.Attribute(ast.Name() | ast.Attribute() as owner, method) if method in _ENDED_BY:
                need = objects.need([_ENDED_BY[method]], [name(owner)], surely=method in ("join", "put"))
                yield method, need._replace(unprompted=need.unprompted or _does_more_than_wait(path, objects))
            case ast.withitem(ast.Name() | ast.Attribute() as semaphore):
                yield "acquire", objects.need([Deed.RELEASES], [name(semaphore)])
            case ast.Await(ast.Name() | ast.Attribute() as future) if objects.is_future(name(future)):
                yield AWAIT, objects.need([Deed.RESOLVES], [name(future)])


def _does_more_than_wait(path: Sequence[ast.AST], objects: SourceObjects) -> bool:
    """Whether the line has a `get` with a timeout, after which the thread does anything but try again."""
    if not any(name(call) == "get" and (call.args or call.keywords) for call in calls(*header(path[-1]))):
        return False
    loop = next((node for node in reversed(path) if isinstance(node, LOOPS)), None)
    handlers = [one for node in path if isinstance(node, ast.Try) for one in node.handlers[:1]][-1:]
    if not (isinstance(loop, ast.While) and handlers) or syntax.has(handlers[0], syntax.EXITS):
        return True
    if not all(is_trivial(call) for call in calls(*handlers)):
        return True
    # The loop's own test may count what it has got. If that tests a flag or a clock, the loop means to idle.
    return any(name(call) != "len" for call in calls(loop.test)) or bool(loops.until(loop, objects))


def _ahead(path: Sequence[ast.AST], objects: SourceObjects, file: str, callee: str) -> Ahead:
    """The statement itself, what follows it in each block around it, and the whole of any loop that it is in."""
    rest: list[ast.AST] = []
    for outer, inner in pairwise(path):
        rest += [outer] if isinstance(outer, LOOPS) else syntax.neighbours(outer, inner)[1]
        rest += getattr(outer, "items", ())
        if isinstance(outer, ast.Try):
            rest += [*outer.handlers, *outer.orelse, *outer.finalbody]
    # What the statement has already called or started is judged by its own stack.
    begun = names(*header(path[-1])) if _awaits_tasks(path[-1], objects) else {callee}
    later, now = objects.effects(rest), objects.effects([path[-1]], without=begun)
    loop = next((node for node in reversed(path) if isinstance(node, LOOPS)), None)
    around = path[: path.index(loop)] if loop else path
    caught = names(*(one.type for node in around for one in getattr(node, "handlers", ()) if one.type))
    cleans_up = any(inner in getattr(outer, "finalbody", ()) for outer, inner in pairwise(path))
    may_end = loop is None or loops.can_end(loop) or syntax.has(loop, (ast.Yield,))
    return Ahead(
        acts=later.acts | now.acts,
        files=frozenset({file}),
        calls_out=later.calls_out or now.calls_out,
        endless=not (may_end or cleans_up or caught - INTERRUPTS),
        only_ticks=loop is not None and loops.only_ticks(loop, getattr(path[0], "name", ""), objects),
    )


def _awaits_tasks(statement: ast.AST, objects: SourceObjects) -> bool:
    for awaited in (node.value for node in walk(*header(statement)) if isinstance(node, ast.Await)):
        if isinstance(awaited, ast.Call):
            return ast.unparse(awaited.func) in ("gather", "asyncio.gather", "asyncio.wait")
        return not objects.is_future(name(awaited))
    return any(name(item.context_expr) == "TaskGroup" for item in getattr(statement, "items", ()))


def _follows_stop(path: Sequence[ast.AST]) -> bool:
    """Goes back from the line, past other joins and what only logs, to a statement that asks for an end."""
    joined = names(*(part for node in path[1:] for part in header(node)))
    before = [one for outer, inner in pairwise(path) for one in syntax.neighbours(outer, inner)[0]]
    while before and not isinstance(statement := before.pop(), ast.ClassDef):
        # The first value that a variable gets is no order to anybody.
        is_first_value = _is_first_value(statement, before)
        if not is_first_value and any(_stops(one, statement, joined) for one in _surely_done(statement)):
            return True
        if not all(is_trivial(call) or _JOINS.fullmatch(name(call)) for call in calls(statement)):
            return False
    return False


def _surely_done(statement: ast.AST) -> Iterator[ast.AST]:
    """The assignments and calls that a statement makes itself. A call in a lambda or under a condition is not one."""
    match statement:
        case ast.Expr(ast.ListComp(done) | ast.Await(done) | done):
            yield done
        case ast.For() | ast.With() | ast.AsyncWith() | ast.Try():
            yield from (one for inner in statement.body for one in _surely_done(inner))
        case ast.Assign():
            yield statement


def _is_first_value(statement: ast.AST, before: Sequence[ast.AST]) -> bool:
    match statement:
        case ast.Assign([ast.Name(variable)]):
            declared = (one for node in walk(*before) for one in getattr(node, "names", ()))
            return variable not in {*names(*before), *declared}
    return False


def _stops(node: ast.AST, statement: ast.AST, joined: set[str]) -> bool:
    match node:
        case ast.Assign([flag], ast.Constant(bool(value))):
            return bool((STOP_WORDS if value else syntax.ALIVE_WORDS).search(name(flag)))
        case ast.Call(ast.Attribute(flag, "set" | "clear" as method)):
            return bool((STOP_WORDS if method == "set" else syntax.ALIVE_WORDS).search(name(flag)))
        case ast.Call(ast.Attribute(_, method), []) if _ENDS_ITS_OBJECT.fullmatch(method):
            return bool(names(*header(statement)) & joined - {"self", "asyncio", method})
    return False
