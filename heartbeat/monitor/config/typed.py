"""Fills msgspec structs from a tree, strictly, with errors that name the place."""

import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from heartbeat.core.errors import UsageError
from heartbeat.core.text import quote
from heartbeat.monitor.config.tree import Node, Place, nearest

_UNIONS = (Union, types.UnionType)
_FOUND: dict[type, str] = {
    types.NoneType: "nothing",
    list: "a list",
    dict: "keys; put text that has ': ' in quotes",
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Parsed:
    """In `Annotated[T, Parsed(f)]`, the value is `f(text)`. `f` raises UsageError."""

    parse: Callable[[str], Any]


@cache
def fields_of(struct: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    """By the names that a file uses."""
    return {field.encode_name: field for field in msgspec.structs.fields(struct)}


@dataclass(frozen=True)
class Reader:
    folder: Path  # Where relative paths start.

    def read(self, node: Node, kind: Any, place: Place) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in _UNIONS:
            return self.read(node, _alternative(node, arguments), place)
        if origin is tuple:
            if not isinstance(node.value, list):
                # A command line written as one string would be taken for the name of a program.
                if arguments[0] is str:
                    raise place.error(node, "expected a list, as in [first, second]")
                return (self.read(node, arguments[0], place),)
            return tuple(self.read(item, arguments[0], place.item(i)) for i, item in enumerate(node.value))
        if origin is dict:
            return {
                self.read(Node(key, item.line), arguments[0], place): self.read(
                    item, arguments[1], place.key(key)
                )
                for key, item in _mapping(node, place).items()
            }
        if _is_struct(kind):
            return self._struct(node, kind, place)
        if not isinstance(text := node.value, str):
            raise place.error(node, f"expected one value, found {_FOUND[type(text)]}")
        return _checked(lambda: self._scalar(text, kind), node, place)

    def _struct(self, node: Node, kind: type[msgspec.Struct], place: Place) -> msgspec.Struct:
        fields = fields_of(kind)
        values = {}
        for key, item in _mapping(node, place).items():
            if key not in fields:
                raise place.error(item, f"unknown key {quote(key)}; {nearest(key, fields)}")
            if item.value is not None or not _may_be_blank(fields[key].type):
                values[fields[key].name] = self.read(item, fields[key].type, place.key(key))
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise place.error(node, f"{quote(key)} is missing")
        return _checked(lambda: kind(**values), node, place)  # type: ignore[no-any-return]

    def _scalar(self, text: str, kind: Any) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Annotated:
            return arguments[1].parse(text)
        if kind is str:
            return text
        text = text.strip()
        if kind is Path:
            return self._path(text)
        if kind is bool:
            return _BOOLEANS[_choice(text, list(_BOOLEANS))]
        if origin is Literal:
            return _choice(text, arguments)
        try:
            return kind(text)
        except ValueError:
            raise UsageError(f"{quote(text)} is not a {'whole ' if kind is int else ''}number") from None

    def _path(self, text: str) -> Path:
        if not text or "\0" in text:
            raise UsageError(f"{quote(text)} is not a path")
        try:
            return self.folder / Path(text).expanduser()
        except RuntimeError:
            raise UsageError(f"{quote(text)} names an unknown home folder") from None


def _checked(make: Callable[[], Any], node: Node, place: Place) -> Any:
    try:
        return make()
    except UsageError as error:
        raise place.error(node, error) from None


def _choice(text: str, valid: Any) -> str:
    if text.lower() not in valid:
        raise UsageError(f"{quote(text)} is not valid here; {nearest(text, valid)}")
    return text.lower()


def _mapping(node: Node, place: Place) -> dict[str, Node]:
    if node.value is not None and not isinstance(node.value, dict):
        # The text is not repeated: it may be a URL with a secret in it.
        found = "plain text" if isinstance(node.value, str) else "a list"
        raise place.error(node, f"expected 'key: value' lines, with a space after each colon; found {found}")
    return node.value or {}


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _shape(kind: Any) -> type:
    if _is_struct(kind) or get_origin(kind) is dict:
        return dict
    return list if get_origin(kind) is tuple else str


def _may_be_blank(kind: Any) -> bool:
    """A key with nothing after it is what remains of a section when its lines are commented out."""
    return _shape(kind) is not str or types.NoneType in get_args(kind)


def _alternative(node: Node, kinds: tuple[Any, ...]) -> Any:
    """The member of a union that has the node's shape, else the first. Text is preferred to a number."""
    members = sorted((kind for kind in kinds if kind is not types.NoneType), key=lambda kind: kind is not str)
    return next((kind for kind in members if isinstance(node.value, _shape(kind))), members[0])
