"""YAML and JSON as a tree that remembers its lines.

Scalars stay text until the reader knows which type it wants. YAML's own guesses would turn the group `007`
into 7, the host `no` into false and the address `10:50` into 650.
"""

import difflib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from heartbeat.core.errors import UsageError
from heartbeat.core.text import printable, quote

_DEEPEST = 32
_MOST_NODES = 1_000_000
_NULLS = ("", "~", "null", "Null", "NULL")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    line: int = 0  # Unknown in JSON. The value of a key has the key's line.
    size: int = 1  # Nodes beneath it, with each alias counted in full.


@dataclass(frozen=True, slots=True)
class Place:
    """Where a node is, for messages: `heartbeat.yaml:7: groups.train.interval`."""

    origin: str
    path: str = ""

    def key(self, name: str) -> "Place":
        return Place(self.origin, f"{self.path}.{printable(name, 80)}".removeprefix("."))

    def item(self, index: int) -> "Place":
        return Place(self.origin, f"{self.path}[{index}]")

    def error(self, node: Node, problem: object) -> UsageError:
        line = f":{node.line}" if node.line else ""
        return UsageError(f"{self.origin}{line}: {self.path}{': ' if self.path else ''}{problem}")


def nearest(word: str, valid: Collection[str]) -> str:
    """The end of a message about a word that is none of the valid ones."""
    close = difflib.get_close_matches(word[:80].lower().replace("_", "-"), valid, n=1, cutoff=0.6)
    return f"did you mean {quote(close[0])}?" if close else f"use one of {', '.join(valid)}"


def parse_json(text: str, origin: str) -> Node:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise UsageError(f"{origin}: the key {quote(key)} is given twice in one object; keep one")
            seen.add(key)
        return dict(pairs)

    def grow(value: Any) -> Node:
        if isinstance(value, dict):
            return Node({key: grow(item) for key, item in value.items()})
        if isinstance(value, list):
            return Node([grow(item) for item in value])
        return Node(json.dumps(value) if isinstance(value, bool) else value)

    if text.count(",") + text.count("[") > _MOST_NODES:
        raise UsageError(f"{origin} has more than {_MOST_NODES:,} values; split it")
    try:
        return grow(
            json.loads(text, object_pairs_hook=mapping, parse_int=str, parse_float=str, parse_constant=str)
        )
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        problem = "it ends too early" if cut_off else f"{error.msg.lower()} (column {error.colno})"
        raise UsageError(f"{origin}:{error.lineno}: not valid JSON: {problem}") from None
    except RecursionError:
        raise UsageError(f"{origin} is nested too deeply") from None


def parse_yaml(text: str, origin: str) -> Node:
    try:
        return _Builder(yaml.parse(text, _Loader), origin).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.rstrip().split("\n")
        number = min(mark.line + 1 if mark else 1, len(lines))
        problem = f"not valid YAML: {error.problem}{_hint(lines[number - 1])}"
        raise UsageError(f"{origin}:{number}: {problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"{origin}: not valid YAML: it holds a control character; remove it") from None


def _hint(line: str) -> str:
    if "\t" in line:
        return "; indent with spaces, not tabs"
    if "]:" in line or line.count("[") > 1:
        return '; put a target with brackets in quotes, as in "[::1]:7411"'
    return "; check the indentation, quotes and brackets up to this line"


class _Builder:
    """Builds from the parser's events, which is the only way to bound depth and aliases before they cost."""

    def __init__(self, events: Iterator[Any], origin: str) -> None:
        self._events = events
        self._place = Place(origin)
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        root = Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 0)).value is not None:
                if root.value is not None:
                    raise self._place.error(node, "a second YAML document begins here; remove the '---'")
                root = node
        return root

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(None, event.start_mark.line + 1)
        if depth > _DEEPEST:
            raise self._place.error(node, f"nested more than {_DEEPEST} deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._place.error(node, f"{quote('*' + str(event.anchor))} names no earlier anchor")
            anchored = self._anchors[event.anchor]
            return Node(anchored.value, node.line, anchored.size)
        if event.tag and not event.tag.endswith(
            ("2002:str", "2002:int", "2002:float", "2002:seq", "2002:map")
        ):
            raise self._place.error(node, f"the tag {quote(event.tag)} has no meaning here; remove it")
        if isinstance(event, yaml.ScalarEvent):
            node.value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = list(self._children(node, depth))
        else:
            children = self._children(node, depth)
            node.value = self._mapping(zip(children, children, strict=False))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, parent: Node, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child = self._node(event, depth + 1)
            parent.size += child.size
            if parent.size > _MOST_NODES:
                raise self._place.error(child, f"more than {_MOST_NODES:,} values; split the file")
            yield child

    def _mapping(self, pairs: Iterator[tuple[Node, Node]]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in pairs:
            if not isinstance(key.value, str):
                raise self._place.error(key, "a key must be text; put it in quotes")
            if key.value == "<<":
                for other in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(other.value, dict):
                        raise self._place.error(key, "'<<' merges only mappings")
                    merged = other.value | merged
            elif first := own.get(key.value):
                problem = f"{quote(key.value)} is given twice, here and on line {first.line}; keep one"
                raise self._place.error(key, problem)
            else:
                value.line = key.line
                own[key.value] = value
        return merged | own
