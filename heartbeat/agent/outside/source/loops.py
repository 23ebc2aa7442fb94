"""Tells from its source what a loop does, since a stack nearly always finds a thread in the loop's pause.

The question is always which of the loop's calls decide whether it ends. A loop that makes no other calls only waits,
by polling or retrying. A loop that makes other calls does work.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from heartbeat.agent.outside.snapshot import Deed, Loop, Need, Rounds
from heartbeat.agent.outside.source.objects import SourceObjects
from heartbeat.agent.outside.source.syntax import (
    ALIVE_WORDS,
    EXITS,
    LOOPS,
    STOP_WORDS,
    calls,
    has,
    is_trivial,
    name,
    names,
    walk,
)
from heartbeat.agent.outside.waits import LONGEST_PAUSE

_MOST_STATEMENTS = 40
PAUSES = re.compile(r"sleep|wait")
READS = ("recv", "read")
_WATCHES = re.compile(r"poll|is_alive|done|ready|active_count|active_children")
_COLLECTS = re.compile(r"append|extend|decode|endswith|min")
# The calls by which a loop looks at an object of its own program, and the deeds that change what they find.
_LOOKS_AT = {
    **dict.fromkeys(("is_set", "wait"), (Deed.SIGNALS,)),
    **dict.fromkeys(("empty", "full", "qsize"), (Deed.PUTS, Deed.TAKES)),
    **dict.fromkeys(("len", "all", "any", "sum", "values"), ()),
}
# Calls that are named for a question with a yes or a no, and calls that fetch or convert an answer. Neither kind
# changes anything, so making them again brings a program no further.
_PREDICATES = re.compile(
    r"_?(?:is_|has_)\w+|is(?:file|dir)|\w*(?:exists?|ready|available|locked|busy|pending)"
)
_QUESTIONS = re.compile(
    r"_?(?:get|read|recv|check|fetch|query|describe|list|stat|load|reload|refresh|ping|probe|connect)\w*|\w*(?:status|state)"
    r"|(?:url)?open|create_connection|socket|settimeout|close|head|request|glob|Path|json|decode|strip|lower|split"
    r"|r?find|index|startswith|endswith|abs|int|float|str|bool|any|all"
)
_HEARTBEATS = re.compile(r"beat|keep_?alive|progress|watchdog|ticker|stats")
_OBSTACLES = re.compile(r"(?<![bc])lock|busy|pending", re.IGNORECASE)
_TAKES_A_LOCK = frozenset({"flock", "lockf", "acquire"})
_FINISHED = re.compile(r"\w*(?:done|finished|completed?)")
_CLOCKS = re.compile(r"time$|monotonic|perf_counter|now$|today|deadline|elapsed|expire", re.IGNORECASE)
# A loop that catches one of these has not failed. It has found no work yet.
_NOTHING_YET = re.compile(r"\w*Empty\w*|BlockingIOError|Again|IndexError|timeout|TimeoutError")
_ZERO_IS_SUCCESS = ("returncode", "connect_ex", "call", "system")


class _Decision(NamedTuple):
    """The parts of a loop that decide whether it ends."""

    tests: list[ast.expr]
    parts: list[ast.AST]  # Those tests, the statements that set their variables, and whatever is retried.
    retries: bool


def can_end(loop: ast.AST) -> bool:
    return not _is_while_true(loop) or has(loop, EXITS)


def _is_endless(loop: ast.AST) -> bool:
    """Whether only an exception can end it."""
    return _is_while_true(loop) and not any(_goals(loop))


def rounds(loop: ast.AST, number: int) -> Rounds:
    """`number` is the line at which a thread was found."""
    made = calls(*loop.body) if isinstance(loop, ast.For) else calls(loop)
    pauses = [call for call in made if PAUSES.fullmatch(name(call))]
    real = set(filter(_is_real, made))
    if isinstance(loop, ast.While):
        called = set(map(name, real)) - {"any", "all"}
        if called and all(map(_WATCHES.fullmatch, called)):
            return Rounds.WATCHES
        if real <= set(walk(*(one.test for one in walk(loop) if isinstance(one, ast.While | ast.If)))):
            return Rounds.CHECKS
    elif not (pauses or has(loop, EXITS)):
        return Rounds.COUNTS
    if not (can_end(loop) and any(call.lineno == number for call in pauses)):
        return Rounds.UNKNOWN
    return Rounds.WORKS if _is_long(loop) or real.difference(walk(*_decision(loop).parts)) else Rounds.UNKNOWN


def gathers(loop: ast.AST) -> bool:
    """Whether it only collects the pieces of one message, as `while piece := link.recv(99): pieces.append(piece)`."""
    called = [name(call) for call in calls(loop) if name(call) != "len"]
    keeps = has(loop, (ast.AugAssign,)) or "append" in called or "extend" in called
    others = [one for one in called if not _COLLECTS.fullmatch(one)]
    reads = len(others) == 1 and others[0].startswith(READS)
    return isinstance(loop, ast.While) and keeps and reads and not has(loop, (ast.Yield,))


def only_ticks(loop: ast.AST, function: str, objects: SourceObjects) -> bool:
    """Whether it runs for as long as its program does, and only logs or is in a function named for a heartbeat."""
    if not isinstance(loop, ast.While) or _is_long(loop):
        return False
    pauses = any(PAUSES.fullmatch(name(call)) and (call.args or call.keywords) for call in calls(loop))
    if not (pauses and (_is_endless(loop) or _stays_alive(loop, _decision(loop)))):
        return False
    effects = objects.effects([loop])
    if _HEARTBEATS.search(function):
        return all(act.deed in (Deed.ASSIGNS, Deed.TAKES) for act in effects.acts)
    return not effects.stores and all(map(PAUSES.fullmatch, effects.calls))


def awaiting(loop: ast.AST, number: int, objects: SourceObjects) -> Loop | None:
    """What a loop waits for. None if it has no way out, or if it will get there by itself."""
    counts_up = isinstance(loop, ast.For) and name(loop.iter) == "count"
    if not (isinstance(loop, ast.While) or counts_up) or _is_endless(loop) or _is_long(loop):
        return None
    a_round = [node for node in _a_round(loop) if isinstance(node, ast.Call)]
    pauses = [call for call in a_round if PAUSES.fullmatch(name(call))]
    if _has_a_deadline(loop) or any(_seconds(one) > LONGEST_PAUSE for call in pauses for one in call.args):
        return None
    decision = _decision(loop)
    others = set(filter(_is_real, a_round)).difference(walk(*decision.parts))
    stays_alive = _stays_alive(loop, decision)
    works = has(loop, (ast.Yield, ast.YieldFrom)) or not all(_only_reports(call, objects) for call in others)
    found = Loop(
        line=getattr(loop, "lineno", 0),
        need=_need(loop, decision, objects),
        only_waits=not (stays_alive or works),
        stays_alive=stays_alive,
        spins=not pauses,
        in_pause=any(call.lineno <= number <= (call.end_lineno or 0) for call in pauses),
    )
    if found.need:
        return found
    if not (found.only_waits and _asks_in_vain(loop, decision, bool(pauses), objects)):
        return None
    carried, tested = _carried(loop), names(*decision.parts)
    reads = not decision.retries and any(name(call).startswith(READS) for call in calls(*decision.parts))
    return found._replace(
        retries=decision.retries,
        gathers=reads and bool(found.spins or carried & tested),
        asks_for_status=bool(pauses) and _asks_for_status(decision),
        carried=frozenset(carried & tested),
        counters=frozenset((carried | _timings(loop)) - tested),
    )


def filling(loop: ast.AST, objects: SourceObjects) -> Loop | None:
    """For a loop that puts into a queue of its program, and so needs another thread to take from that."""
    puts = (call for call in calls(loop) if name(call) in ("put", "put_nowait"))
    for put in puts:
        queue = name(getattr(put.func, "value", put))
        if objects.object_of(queue) in objects.queues:
            return Loop(
                put.lineno, objects.need([Deed.TAKES], [queue]), only_waits=False, fills=True, in_pause=True
            )
    return None


def until(loop: ast.AST, objects: SourceObjects) -> Need | None:
    """What another thread must do to make the test in the first line of a `while` loop fail."""
    tests = [loop.test] if isinstance(loop, ast.While) else []
    return _need(loop, _Decision(tests, list(tests), False), objects)


def _need(loop: ast.AST, decision: _Decision, objects: SourceObjects) -> Need | None:
    """For a loop whose tests read only variables of its program, which it does not change itself."""
    nodes = list(walk(*decision.parts))
    made = [node for node in nodes if isinstance(node, ast.Call)]
    if decision.retries or not all(name(call) in _LOOKS_AT for call in made):
        return None
    # Of `self.jobs.empty()`, the variable is `jobs`.
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    functions = {call.func for call in made}
    receivers = {function.value for function in functions if isinstance(function, ast.Attribute)}
    read = {name(node) for node in nodes if node not in {*made, *functions, *(owners - receivers)}} - {""}
    copies = {name(node) for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables = read - (copies - _carried(loop))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)} & variables
    if not variables or not all(map(objects.is_assigned, attributes)):
        return None  # A library's own attribute may change at any time.
    deeds = {Deed.ASSIGNS, Deed.CHANGES}.union(*(_LOOKS_AT[name(call)] for call in made))
    need = objects.need(deeds, variables)
    own = (node for node in _a_round(loop) if isinstance(node, ast.Call | ast.Assign | ast.AugAssign))
    effects = objects.effects(own)
    if need.is_met_by(effects.acts):
        return None
    # A library's own `sleep` may run callbacks while it waits.
    return need._replace(unprompted=need.unprompted or (need.by_callback and effects.calls_out))


def _asks_in_vain(loop: ast.AST, decision: _Decision, pauses: bool, objects: SourceObjects) -> bool:
    """Whether the calls that decide are questions or failed attempts. They may also be the loop's whole work."""
    if decision.retries:
        caught = (one.type for one in walk(loop) if isinstance(one, ast.ExceptHandler) and one.type)
        is_a_standby = not _TAKES_A_LOCK.isdisjoint(objects.effects(decision.parts).calls)
        return pauses and not (is_a_standby or any(_NOTHING_YET.fullmatch(name(kind)) for kind in caught))
    made = calls(*decision.parts)
    effects = objects.effects(made)
    called = {one for one in effects.calls if not PAUSES.fullmatch(one)}
    if not names(*decision.tests).isdisjoint(_ZERO_IS_SUCCESS):
        called -= {"run", *_ZERO_IS_SUCCESS}  # It runs a command until that succeeds.
    takes_work = any(act.deed is Deed.TAKES and act.target in objects.queues for act in effects.acts)
    if effects.stores or takes_work or any(map(_CLOCKS.search, effects.calls)):
        return False
    if not all(_PREDICATES.fullmatch(one) or _QUESTIONS.fullmatch(one) for one in called):
        return False
    if not pauses:  # Anything nested in it could be one long computation.
        nested = (*LOOPS, ast.comprehension, ast.Await)
        return (
            not effects.calls_out
            and "get" not in called
            and not any(has(one, nested) for one in getattr(loop, "body", ()))
        )
    # A loop that tests a level is a monitor. One that goes on while it finds something drains a source or is a
    # watchdog, unless that something is in its way.
    if not made or objects.effects(decision.parts).tests_a_level:
        return False
    return all(_OBSTACLES.search(ast.unparse(subject)) for subject in _goes_on_while(loop))


def _decision(loop: ast.AST) -> _Decision:
    nodes = list(walk(loop))
    branches = [node for node in nodes if isinstance(node, ast.If)]
    tests = [node.test for node in branches if has(node, (*EXITS, ast.Continue))]
    tests += [loop.test] if isinstance(loop, ast.While) else []
    retried = [
        one for node in nodes if isinstance(node, ast.Try) and _is_retry(node, loop) for one in node.body
    ]
    parts: list[ast.AST] = [*tests, *(one for one in retried if any(map(_is_real, calls(one))))]
    setters = {node: variables for node in nodes if (variables := _sets(node))}
    deciding = _variables(parts)
    while feeding := {node for node, variables in setters.items() if variables & deciding}:
        guards = [one.test for one in branches if one.test not in tests and not feeding.isdisjoint(walk(one))]
        setters = {node: variables for node, variables in setters.items() if node not in feeding}
        deciding |= _variables([*feeding, *guards])
        tests += guards
        parts += [*feeding, *guards]
    return _Decision(tests, parts, bool(retried))


def _is_retry(attempt: ast.Try, loop: ast.AST) -> bool:
    """Whether the loop ends as soon as the body of this `try` has run without an exception."""
    last = (attempt.orelse or attempt.body)[-1]
    while isinstance(last, ast.With | ast.AsyncWith):
        last = last.body[-1]
    if attempt.handlers and all(isinstance(one.body[-1], ast.Continue) for one in attempt.handlers):
        last = last if isinstance(last, ast.Break | ast.Return) else getattr(loop, "body", [last])[-1]
    # It may also end the loop by its test, as `while link is None` and `while not connected` do.
    if isinstance(last, ast.Assign) and isinstance(loop, ast.While) and _sets(last) & names(loop.test):
        succeeds = isinstance(last.value, ast.Constant) or ast.unparse(loop.test).endswith(" is None")
    else:
        succeeds = isinstance(last, ast.Break | ast.Return)
    return bool(attempt.handlers) and succeeds


def _sets(node: ast.AST) -> set[str]:
    """The variables that this statement assigns, or on which it calls a method, as in `job.reload()`."""
    match node:
        case ast.Assign(targets):
            return _variables(list(targets))
        case (
            ast.AugAssign(target)
            | ast.AnnAssign(target)
            | ast.NamedExpr(target)
            | ast.withitem(_, ast.expr() as target)
        ):
            return _variables([target])
        case ast.Expr(ast.Call(ast.Attribute(owner)) as call) if _is_real(call) and name(owner) != "self":
            return {name(owner)} - {""}
    return set()


def _variables(parts: list[ast.AST]) -> set[str]:
    return names(*parts) - {"self"} - set(map(name, calls(*parts)))


def _carried(loop: ast.AST) -> set[str]:
    """The variables whose value in one round comes from their value in the round before."""
    sources: dict[str, set[str]] = {}
    for node in walk(loop):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.NamedExpr):
            for variable in _sets(node):
                in_place = isinstance(node, ast.AugAssign) or _stores_an_item(node)
                sources.setdefault(variable, set()).update(names(node.value), [variable] if in_place else [])
    for _ in sources:
        for used in sources.values():
            used.update(*(sources.get(one, ()) for one in list(used)))
    counted = names(loop.target) if isinstance(loop, ast.For) else set()
    return {variable for variable, used in sources.items() if variable in used} | counted


def _stores_an_item(node: ast.AST) -> bool:
    return any(isinstance(one, ast.Subscript) and isinstance(one.ctx, ast.Store) for one in walk(node))


def _has_a_deadline(loop: ast.AST) -> bool:
    tests = [node.test for node in walk(loop) if isinstance(node, ast.While | ast.Assert)]
    tests += [node.test for node in walk(loop) if isinstance(node, ast.If) and has(node, EXITS)]
    tested = names(*tests)
    return any(map(_CLOCKS.search, tested)) or not tested.isdisjoint(_timings(loop))


def _asks_for_status(decision: _Decision) -> bool:
    """As `job.state == "done"` and `is_finished(job)` do."""
    sides = [side for one in _compares(decision) for side in (one.left, *one.comparators)]
    literals = walk(*(side for side in sides if not calls(side)))
    compared = (one.value for one in literals if isinstance(one, ast.Constant))
    asked = (one for one in walk(*decision.tests) if not isinstance(one, ast.Name))
    words = (str(one.value) if isinstance(one, ast.Constant) else name(one) for one in asked)
    return any(isinstance(word, str) for word in compared) or any(map(_FINISHED.fullmatch, words))


def _timings(loop: ast.AST) -> set[str]:
    """The variables that it sets from a clock or from chance."""
    assignments = (node for node in walk(loop) if isinstance(node, ast.Assign))
    timed = (one for one in assignments if any(_CLOCKS.search(n) or n == "random" for n in names(one.value)))
    return {variable for assignment in timed for variable in _sets(assignment)}


def _stays_alive(loop: ast.AST, decision: _Decision) -> bool:
    """Whether its way out is for the program's end, as in `while not stop.is_set()` and `while self.running`."""
    words = {str(one.value) for one in walk(*decision.tests) if isinstance(one, ast.Constant)}
    going_on = names(*_goes_on_while(loop))
    return any(
        map(STOP_WORDS.search, names(*decision.tests) | (set() if _compares(decision) else words))
    ) or any(map(ALIVE_WORDS.search, going_on))


def _compares(decision: _Decision) -> list[ast.Compare]:
    return [node for node in walk(*decision.tests) if isinstance(node, ast.Compare)]


def _goes_on_while(loop: ast.AST) -> Iterator[ast.expr]:
    """The values that keep the loop going by being true or present, or by staying what they were."""
    tests = [(loop.test, True)] if isinstance(loop, ast.While) else []
    for branch in (node for node in walk(loop) if isinstance(node, ast.If)):
        blocks = (branch.body, False), (branch.orelse, True)
        tests += [
            (branch.test, goes_on) for block, goes_on in blocks if block and isinstance(block[-1], EXITS)
        ]
    for test, goes_on in tests:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                tests.append((operand, not goes_on))
            case ast.BoolOp(_, values):
                tests += [(value, goes_on) for value in values]
            case ast.Compare(left, [ast.Is() | ast.Eq() | ast.IsNot() | ast.NotEq() as operator], [right]):
                if_equal = goes_on == isinstance(operator, ast.Is | ast.Eq)
                if isinstance(right, ast.Constant):
                    if not (right.value or name(left) in _ZERO_IS_SUCCESS):
                        tests.append((left, not if_equal))
                elif if_equal and not name(right).isupper():
                    yield test
            case ast.Name() | ast.Attribute() | ast.Call() | ast.NamedExpr() | ast.Await() if goes_on:
                yield test


def _a_round(node: ast.AST) -> Iterator[ast.AST]:
    """All that runs in a round which the loop goes on after. The blocks that end by leaving it are left out."""
    for field, value in ast.iter_fields(node):
        children = [
            one for one in (value if isinstance(value, list) else [value]) if isinstance(one, ast.AST)
        ]
        leaves = isinstance(node, ast.If | ast.ExceptHandler) and children and isinstance(children[-1], EXITS)
        for child in () if leaves or (field == "orelse" and isinstance(node, LOOPS)) else children:
            yield child
            yield from _a_round(child)


def _goals(node: ast.AST, nested: bool = False) -> Iterator[ast.AST]:
    """The statements by which a loop is left when all has gone well."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break) and not nested):
            yield child
        elif not isinstance(child, ast.ExceptHandler | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _goals(child, nested or isinstance(child, LOOPS))


def _only_reports(call: ast.Call, objects: SourceObjects) -> bool:
    effects = objects.effects([call])
    return not effects.stores and all(map(PAUSES.fullmatch, effects.calls))


def _seconds(value: ast.expr) -> float:
    """The number, if it is written out as in `300` or `5 * 60`. Otherwise 0."""
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult):
        return _seconds(value.left) * _seconds(value.right)
    return value.value if isinstance(value, ast.Constant) and isinstance(value.value, int | float) else 0.0


def _is_real(call: ast.Call) -> bool:
    return not (is_trivial(call) or PAUSES.fullmatch(name(call)))


def _is_long(loop: ast.AST) -> bool:
    """Such a loop does more than wait, and would take long to analyse."""
    return sum(isinstance(node, ast.stmt) for node in walk(loop)) > _MOST_STATEMENTS


def _is_while_true(loop: ast.AST) -> bool:
    return isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)
