"""Small questions about Python's syntax tree, shared by the modules that read a program's source."""

import ast
import re
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.While, ast.For, ast.AsyncFor)
EXITS = (ast.Break, ast.Return, ast.Raise)
# Statements that run their body once, under no condition.
WRAPPERS = (ast.Try, ast.With, ast.AsyncWith)
_DISPLAYS = re.compile(r"p?bar|progress_?bar|progress|stdout|stderr|tqdm|console")
_TRIVIAL = re.compile(
    r"print|log|debug|info|warn(?:ing)?|error|exception|flush|format|strftime|round|min|max|len|qsize"
    r"|time|monotonic|perf_counter|now|uniform|bytearray|clear|is_set|empty"
)
# What programmers call a flag that tells a thread to stop, and one that tells it to go on.
STOP_WORDS = re.compile(
    r"stop|shut_?down|exit|quit|terminat|cancel|kill|clos(?:ed|ing)|interrupt|forever", re.I
)
ALIVE_WORDS = re.compile(r"run(?:ning)?$|alive|active|connected|healthy|enabled|keep_?going", re.I)


def path_to(tree: ast.Module, number: int) -> list[ast.AST]:
    """The statements around a line, from its function (or the module) down to the innermost."""
    path: list[ast.AST] = [tree]
    while inner := next((one for one in _statements(path[-1]) if _spans(one, number)), None):
        path = [inner] if isinstance(inner, FUNCTIONS) else [*path, inner]
    return path


def walk(*nodes: ast.AST) -> Iterator[ast.AST]:
    """These nodes and all that running them can reach. The bodies of the functions that they define are left out."""
    left = list(nodes)
    for node in left:
        if not isinstance(node, FUNCTIONS):
            left += ast.iter_child_nodes(node)
            yield node


def calls(*nodes: ast.AST) -> list[ast.Call]:
    return [node for node in walk(*nodes) if isinstance(node, ast.Call)]


def has(node: ast.AST, kinds: tuple[type[ast.AST], ...]) -> bool:
    return any(isinstance(one, kinds) for one in walk(node))


def name(node: ast.AST) -> str:
    """The last name of a variable, an attribute or a call: "get" for `self.jobs.get()`. Empty for anything else."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def names(*nodes: ast.AST) -> set[str]:
    return set(filter(None, map(name, walk(*nodes))))


def is_trivial(call: ast.Call) -> bool:
    """Whether it only logs or looks, and so is no part of the program's work."""
    return bool(_TRIVIAL.fullmatch(name(call))) or is_for_display(call.func)


def is_for_display(method: ast.AST) -> bool:
    """Such as `bar.update` and `sys.stdout.write`."""
    shows = isinstance(method, ast.Attribute) and _DISPLAYS.fullmatch(name(method.value))
    return bool(shows) and not name(method).startswith(("read", "append", "add", "put", "get"))


def header(statement: ast.AST) -> list[ast.AST]:
    """The parts of a statement without its blocks, such as the test of an `if`."""
    parts = ast.iter_child_nodes(statement)
    return [part for part in parts if not isinstance(part, ast.stmt | ast.ExceptHandler | ast.match_case)]


def neighbours(outer: ast.AST, inner: ast.AST) -> tuple[list[ast.AST], list[ast.AST]]:
    """The statements before and after `inner`, in the block of `outer` that has it."""
    blocks: Iterable[list[ast.AST]] = (getattr(outer, field, []) for field in ("body", "orelse", "finalbody"))
    for block in (*blocks, *(case.body for case in getattr(outer, "cases", ()))):
        if inner in block:
            return block[: block.index(inner)], block[block.index(inner) + 1 :]
    return [], []


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
        elif isinstance(child, ast.match_case):
            yield from child.body


def _spans(node: ast.AST, number: int) -> bool:
    return bool(getattr(node, "lineno", 0) <= number <= getattr(node, "end_lineno", 0))
