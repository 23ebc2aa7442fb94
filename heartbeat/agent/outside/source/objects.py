"""Works out from one source file which code acts on which event, queue or flag.

A thread that waits in `ready.wait()` needs another to call `ready.set()`. A heartbeat thread keeps waking, but if
no code that it can still reach makes that call, it will never end the wait. This module supplies both halves of that
argument: what a wait needs, and what a piece of code can do.

It goes by names and errs towards "it can". Names that may stand for one object, because one is assigned or passed to
the other, count as one. A name whose object comes from somewhere unknown stands for any object.
"""

import ast
import builtins
import collections
import io
import logging
import pathlib
import queue
import re
import socket
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from heartbeat.agent.outside.snapshot import ANY_OBJECT, Act, Deed, Need
from heartbeat.agent.outside.source import syntax
from heartbeat.agent.outside.source.syntax import ALIVE_WORDS, FUNCTIONS, STOP_WORDS, name, walk

_DEEDS = {
    method: deed
    for deed, methods in {
        Deed.SIGNALS: "set notify notify_all abort",
        Deed.RELEASES: "release",
        Deed.PUTS: "put put_nowait send send_bytes",
        Deed.TAKES: "get get_nowait recv recv_bytes read readline readlines communicate load copyfileobj",
        Deed.FINISHES: "task_done",
        Deed.RESOLVES: "set_result set_exception",
        Deed.CHANGES: "append appendleft extend add update insert pop popleft popitem remove discard clear setdefault",
    }.items()
    for method in methods.split()
}
# Calls that run a function in a new thread or in a pool, where its stack will show it.
_STARTERS = re.compile(r"Thread|Process|submit|apply(?:_async)?|(?:star|i)?map\w*|to_thread|run_in_executor")
_TIMERS = re.compile(r"call_later|call_at|add_reader")
_CHANGES_ITS_ARGUMENT = re.compile(r"heap|insort")
_SPAWNS = re.compile(r"create_task|ensure_future|gather|run_coroutine_threadsafe")
_MAKES_AN_OBJECT = re.compile(r"_?[A-Z]\w*|create_future|deque|defaultdict")
INTERRUPTS = frozenset({"KeyboardInterrupt", "SystemExit", "BaseException", "CancelledError"})
# The methods of these types call none of the program's own functions.
_PLAIN_TYPES = (
    str,
    bytes,
    list,
    dict,
    set,
    collections.deque,
    io.TextIOWrapper,
    pathlib.Path,
    logging.Logger,
)
_PLAIN_METHODS = frozenset(
    method for kind in (*_PLAIN_TYPES, queue.Queue, threading.Event, socket.socket) for method in dir(kind)
) | {"is_alive", "done", "locked", "acquire", "isoformat"}

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Effects(NamedTuple):
    """What running some code can do."""

    acts: frozenset[Act] = frozenset()
    mentions: frozenset[str] = frozenset()  # The functions and classes of this file that it names.
    calls: frozenset[str] = frozenset()  # The names of whatever else it calls, except to log.
    calls_out: bool = False  # It calls code of a library or another file, which may call back into this one.
    stores: bool = False  # It assigns to something other than its own local variables.
    tests_a_level: bool = False  # It asks whether one value is less or greater than another.


class SourceObjects:
    """The summary of one file. It keeps no part of the syntax tree, which is large."""

    def __init__(self, tree: ast.Module, file: str) -> None:
        self._file = file
        nodes = list(ast.walk(tree))
        definitions = _definitions(nodes)
        self._defined = frozenset(definitions)
        self._standard = _standard_names(nodes)
        # Of the names that stand for one object, each leads to another, and the first leads to itself.
        self._same: dict[str, str] = {ANY_OBJECT: ANY_OBJECT}
        self._bound: set[str] = set()
        self._values: dict[str, set[int]] = collections.defaultdict(set)  # What is assigned to each name.
        # The names that each call's result gets.
        self._makers: dict[str, set[str]] = collections.defaultdict(set)
        self._handed_out: set[str] = set()  # Objects that are passed to code which we cannot read.
        callbacks = _callbacks(nodes, definitions)
        for node in nodes:
            self._note_bindings(node, definitions)
        for function in (one for called in callbacks for one in definitions.get(name(called), ())):
            self._bind(_parameters(function), [ANY_OBJECT])
        # A name that is only ever read, such as an imported one, gets its object from elsewhere.
        self._bind(self._same.keys() - self._bound, [ANY_OBJECT])
        self._handed_out |= set(map(self.object_of, self._handed_out)) - {ANY_OBJECT}
        self._barriers = set(map(self.object_of, self._makers["Barrier"])) - {ANY_OBJECT}
        self.queues = {
            self.object_of(one) for maker, made in self._makers.items() if "Queue" in maker for one in made
        }
        self._functions = {
            called: self._own_effects(statement for one in functions for statement in one.body)
            for called, functions in definitions.items()
        }
        self._made = {
            one for maker, given in self._makers.items() if _MAKES_AN_OBJECT.fullmatch(maker) for one in given
        }
        # A name that is only ever given one value is a constant, and nobody waits for it to change.
        every = self._own_effects(tree.body).acts.union(*(one.acts for one in self._functions.values()))
        self._anywhere = {
            act for act in every if act.deed is not Deed.ASSIGNS or len(self._values[act.target]) > 1
        }
        self._in_callbacks = self.effects(callbacks).acts
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        self._on_signal = self.effects(
            call for call in calls if name(call) in ("signal", "add_signal_handler")
        ).acts
        self._unprompted = self._on_signal.union(self._unprompted_acts(nodes, calls))
        in_coroutines = (one for node in nodes if isinstance(node, ast.AsyncFunctionDef) for one in node.body)
        spawns = (node for node in nodes if isinstance(node, ast.Call) and _SPAWNS.fullmatch(name(node)))
        self.started_by_coroutines = self._defined & syntax.names(*in_coroutines, *spawns)
        # Any function of a module may be called from a file that imports it, but nobody imports a script.
        self._is_script = bool(tree.body) and isinstance(
            tree.body[-1], (ast.If, ast.Expr, *syntax.LOOPS, *syntax.WRAPPERS)
        )

    def object_of(self, variable: str) -> str:
        while (further := self._same.get(variable, ANY_OBJECT)) != variable:
            variable = further
        return variable

    def effects(self, nodes: Iterable[ast.AST], without: Collection[str] = ()) -> Effects:
        """Of this code, and of every function that it leads to. `without` are functions that it is not to enter."""
        parts = [self._own_effects(nodes)]
        parts[0] = parts[0]._replace(mentions=parts[0].mentions.difference(without))
        entered: set[str] = set()
        for part in parts:
            parts += [self._functions[called] for called in part.mentions - entered]
            entered |= part.mentions
        return Effects(
            acts=frozenset(act for part in parts for act in part.acts),
            mentions=frozenset(entered),
            calls=frozenset(called for part in parts for called in part.calls),
            calls_out=any(part.calls_out for part in parts),
            stores=any(part.stores for part in parts),
            tests_a_level=any(part.tests_a_level for part in parts),
        )

    def need(self, deeds: Collection[Deed], variables: Collection[str], *, surely: bool = False) -> Need:
        """For a wait that one of these deeds, done to one of these variables, would end.

        If the file has no such deed, something else must be meant to end the wait, or nothing is. With `surely`, the
        caller knows better: the deed has been forgotten.
        """
        acts = frozenset(
            Act(deed, variable if deed is Deed.ASSIGNS else self.object_of(variable))
            for deed in deeds
            for variable in variables
        )
        need = Need(acts, self._file)
        objects = {act.target for act in acts if act.deed is not Deed.ASSIGNS}
        is_known = ANY_OBJECT not in objects
        is_foreign = not (is_known or Deed.ASSIGNS in deeds or self._made.issuperset(variables))
        is_shared = is_foreign or not self._handed_out.isdisjoint({*variables, *objects})
        by_callback = is_shared or need.is_met_by(self._in_callbacks) or not self._is_script
        is_expected = bool(acts & self._anywhere) or (surely and is_known)
        is_a_stop_flag = any(STOP_WORDS.search(one) or ALIVE_WORDS.search(one) for one in variables)
        unprompted = not is_expected or need.is_met_by(self._unprompted) or (is_a_stop_flag and by_callback)
        by_signal = need.is_met_by(self._on_signal)
        return need._replace(by_callback=by_callback, by_signal=by_signal, unprompted=unprompted)

    def is_future(self, variable: str) -> bool:
        return variable in self._makers["create_future"] | self._makers["Future"]

    def is_assigned(self, variable: str) -> bool:
        return bool(self._values.get(variable)) and variable not in self._defined

    def _unprompted_acts(self, nodes: list[ast.AST], calls: list[ast.Call]) -> Iterator[Act]:
        """What may be done at a moment when no stack shows who will do it: by a timer, on Ctrl-C, or by logging."""
        yield from self.effects(
            [ast.Name("emit"), *(call for call in calls if _TIMERS.fullmatch(name(call)))]
        ).acts
        on_interrupt = self.effects(_run_on_interrupt(nodes)).acts
        yield from (act for act in on_interrupt if act.deed in (Deed.SIGNALS, Deed.ASSIGNS))
        for call in calls:
            if name(call) == "QueueHandler" and call.args:
                yield self._act(Deed.PUTS, call.args[0])
            elif name(call) == "setattr":
                yield from (Act(Deed.ASSIGNS, node.attr) for node in nodes if isinstance(node, ast.Attribute))

    def _own_effects(self, code: Iterable[ast.AST]) -> Effects:
        nodes = list(walk(*code))
        calls = [node for node in nodes if isinstance(node, ast.Call) and name(node) not in self._defined]
        stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del))
        return Effects(
            acts=frozenset(act for node in nodes for act in self._acts(node)),
            mentions=self._defined.intersection(map(name, nodes)),
            calls=frozenset(name(call) for call in calls if not syntax.is_trivial(call)),
            calls_out=not all(self._is_plain(node) for node in nodes if isinstance(node, ast.Call)),
            stores=any(not isinstance(node, ast.Name) for node in stored)
            or any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes),
            tests_a_level=any(isinstance(node, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for node in nodes),
        )

    def _acts(self, node: ast.AST) -> Iterator[Act]:
        match node:
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                yield Act(Deed.ASSIGNS, name(node))
            case ast.Subscript(value, ctx=ast.Store() | ast.Del()):
                yield self._act(Deed.CHANGES, value)
            case ast.Attribute(value, method) if method in _DEEDS and not syntax.is_for_display(node):
                yield self._act(_DEEDS[method], value)
            case ast.Attribute(value, "wait") if self.object_of(name(value)) in self._barriers:
                yield self._act(Deed.SIGNALS, value)
            case ast.Attribute(_, "stdout" | "stderr") if name(node.value) != "sys":
                yield Act(Deed.TAKES, ANY_OBJECT)
            case ast.Call(ast.Name(called) | ast.Attribute(_, called), [first, *_]) if (
                _CHANGES_ITS_ARGUMENT.match(called)
            ):
                yield self._act(Deed.CHANGES, first)
            case ast.withitem(ast.Name() | ast.Attribute() as lock):
                yield self._act(Deed.RELEASES, lock)

    def _act(self, deed: Deed, target: ast.AST) -> Act:
        return Act(deed, ANY_OBJECT if isinstance(target, ast.Call) else self.object_of(name(target)))

    def _is_plain(self, call: ast.Call) -> bool:
        """Whether it surely calls this file, or the standard library, which runs no function that it is not given."""
        if syntax.is_for_display(call.func):
            return True
        if name(call) in (
            "map",
            "filter",
            "next",
            "exec",
            "eval",
        ):  # These run code that is held in a variable.
            return False
        if name(call) in self._defined and name(getattr(call.func, "value", ast.Name("self"))) == "self":
            return True
        root = call.func
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id in self._standard:
            return True
        return name(call) in _PLAIN_METHODS if root is not call.func else hasattr(builtins, name(call))

    def _note_bindings(self, node: ast.AST, definitions: dict[str, list[Function]]) -> None:
        match node:
            case ast.Assign(targets, value):
                self._note_assignment(targets, value)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target, value)
                | ast.For(target, value)
                | ast.AsyncFor(target, value)
                | ast.comprehension(target, value)
                | ast.withitem(value, ast.expr() as target)
            ):
                self._note_assignment([target], value)
            case ast.AugAssign(target):
                self._values[name(target)] |= {0, 1}
            case ast.Call():
                self._note_arguments(node, definitions)

    def _note_assignment(self, targets: list[ast.expr], value: ast.expr) -> None:
        for target in targets:
            if isinstance(target, ast.Subscript):  # It may be taken out of that container under any name.
                self._bind(_objects(value), [ANY_OBJECT])
                continue
            self._bind(_objects(target), _objects(value))
            for variable in _objects(target):
                self._values[variable].add(
                    hash(repr(value.value) if isinstance(value, ast.Constant) else value)
                )
            if isinstance(value, ast.Call):
                self._makers[name(value)].add(name(target))

    def _note_arguments(self, call: ast.Call, definitions: dict[str, list[Function]]) -> None:
        called, positional = name(call), call.args
        if (started := _started_by(call)) and name(started) in definitions:
            called, positional = (
                name(started),
                call.args[call.args.index(started) + 1 :] if started in call.args else [],
            )
            packed = [*positional[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "args")]
            if name(call) != "submit" and packed and isinstance(packed[-1], ast.Tuple | ast.List):
                positional = packed[-1].elts
        given = [
            one for argument in (*call.args, *(k.value for k in call.keywords)) for one in _objects(argument)
        ]
        for function in definitions.get(called, ()):
            parameters = _parameters(function)
            by_keyword = (
                (keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg in parameters
            )
            for parameter, argument in (*zip(parameters, positional, strict=False), *by_keyword):
                self._bind([parameter or ANY_OBJECT], _objects(argument))
        if _DEEDS.get(called) in (Deed.PUTS, Deed.CHANGES):
            self._bind(given, [ANY_OBJECT])
        elif called not in definitions and (started or not self._is_plain(call)):
            self._handed_out.update(filter(None, given))

    def _bind(self, variables: Iterable[str], sources: Collection[str]) -> None:
        """Note that each variable may be any of those sources."""
        for variable in variables:
            self._bound.add(variable)
            kind = [self._same.setdefault(one, one) for one in (variable, *sources)]
            first, *others = sorted(set(map(self.object_of, kind)))  # ANY_OBJECT sorts first.
            self._same.update(dict.fromkeys(others, first))


def _definitions(nodes: Iterable[ast.AST]) -> dict[str, list[Function]]:
    """Functions and methods by name. A class stands for the methods that are run without being named."""
    found: dict[str, list[Function]] = collections.defaultdict(list)
    for node in nodes:
        if isinstance(node, FUNCTIONS):
            found[node.name].append(node)
        elif isinstance(node, ast.ClassDef):
            methods = (one for one in node.body if isinstance(one, FUNCTIONS))
            found[node.name] += [one for one in methods if one.name == "run" or one.name.startswith("__")]
    return dict(found)


def _standard_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that the file imports from the standard library."""
    return {
        (alias.asname or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0] in sys.stdlib_module_names
    }


def _callbacks(nodes: list[ast.AST], definitions: dict[str, list[Function]]) -> list[ast.AST]:
    """Code that others may call: what is passed around or decorated, and methods that the file itself never calls."""
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    run_at_once = {call.func for call in calls} | set(map(_started_by, calls))
    passed = [
        node
        for node in nodes
        if node not in run_at_once
        and (isinstance(node, ast.Lambda) or isinstance(getattr(node, "ctx", None), ast.Load))
        and (isinstance(node, ast.Lambda) or name(node) in definitions or getattr(node, "attr", "") in _DEEDS)
    ]
    used = set(map(name, nodes)) | {"run", "__init__"}
    methods = (one for node in nodes if isinstance(node, ast.ClassDef) for one in node.body)
    unused = {one.name for one in methods if isinstance(one, FUNCTIONS)} - used
    decorated = {node.name for node in nodes if isinstance(node, FUNCTIONS) and node.decorator_list}
    return [*passed, *(ast.Name(called, ast.Load()) for called in unused | decorated)]


def _run_on_interrupt(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, ast.Try):
            yield from node.finalbody
            yield from (one for one in node.handlers if not one.type or syntax.names(one.type) & INTERRUPTS)


def _started_by(call: ast.Call) -> ast.expr | None:
    """The function that this call has run in another thread or process."""
    if not _STARTERS.fullmatch(name(call)):
        return None
    target = next((keyword.value for keyword in call.keywords if keyword.arg == "target"), None)
    return target or next(iter(call.args[name(call) == "run_in_executor" :]), None)


def _parameters(function: Function) -> list[str]:
    every = (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)
    return [parameter.arg for parameter in every if parameter.arg not in ("self", "cls")]


def _objects(value: ast.AST) -> list[str]:
    """The names of the objects that an expression may give or contain. One that it makes anew has no name yet."""
    match value:
        case ast.Name() | ast.Attribute():
            return [name(value)]
        case ast.Call(ast.Name(called), arguments) if hasattr(builtins, called) and called != "getattr":
            passes_on = called in (
                "list",
                "tuple",
                "set",
                "zip",
                "enumerate",
                "reversed",
                "sorted",
                "next",
                "iter",
            )
            return [one for argument in arguments if passes_on for one in _objects(argument)]
        case ast.Call():
            return [] if _MAKES_AN_OBJECT.fullmatch(name(value)) else [ANY_OBJECT]
        case ast.Subscript(inner) | ast.ListComp(inner) | ast.GeneratorExp(inner):
            return _objects(inner)
        case ast.Compare() | ast.JoinedStr() | ast.Lambda() | ast.BinOp():
            return []
    return [one for part in ast.iter_child_nodes(value) for one in _objects(part)]
