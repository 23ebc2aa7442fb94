"""Model <-> message. A class and its message have the same field names, so no conversion is written by hand.

The class's type hints and the message's descriptor are read once, and make a function for each direction.
"""

import functools
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.view import Kind
from heartbeat.v1 import state_pb2

M = TypeVar("M", bound=Message)
T = TypeVar("T")
Convert = Callable[[Any], Any]

# What a value from a later release reads as, where one is required. An unknown flag is left out.
_FALLBACKS = {
    State: State.SUSPECT,
    Kind: Kind.ACTION,
    Doing: Doing.UNKNOWN,
    Standstill: Standstill.LOOP,
    Coverage: Coverage.LIFE,
}


def encode(item: object, message_class: type[M]) -> M:
    return message_class(**_struct_writer(type(item), message_class.DESCRIPTOR)(item))  # type: ignore[arg-type]


def decode(message: Message, model_class: type[T]) -> T:
    item: T = _decoder(model_class, message.DESCRIPTOR)(message)  # type: ignore[arg-type]
    return item


class Reading:
    """Makes the functions that read messages. The arguments are the limits for a sender that is not trusted.

    Each value of a type in `of_type` goes through its function, and lists and maps keep their first `most` items.
    A field in `of_field`, by its class and name, is read by its function alone.
    """

    def __init__(
        self,
        of_type: Mapping[type, Convert] | None = None,
        of_field: Mapping[tuple[type, str], Convert] | None = None,
        most: int | None = None,
    ) -> None:
        self._of_type, self._of_field, self._most = of_type or {}, of_field or {}, most

    def reader(self, model: Any, descriptor: Any) -> Convert:
        """A scrape reads every worker of the fleet, so it visits only the fields that a message has set."""
        empty = GetMessageClass(descriptor)()
        by_number, unset, maps = {}, {}, []
        for name, hint, optional, field in _fields(model, descriptor):
            own = self._of_field.get((model, name))
            read = own or self._value_reader(hint, field, optional)
            by_number[field.number] = name, read
            unset[name] = None if optional else (read or _same)(getattr(empty, name))
            if unset[name] == {} and not own:
                maps.append(name)

        def read_struct(message: Any) -> Any:
            values = unset.copy()
            for name in maps:  # A user's program may change one, so they share none.
                values[name] = {}
            for field, value in message.ListFields():
                if known := by_number.get(field.number):
                    values[known[0]] = known[1](value) if known[1] else value
            return model(**values)

        limit = self._of_type.get(model)
        return (lambda message: limit(read_struct(message))) if limit else read_struct

    def _value_reader(self, hint: Any, field: Any, optional: bool = False) -> Convert | None:
        """None if the message's value is right as it is."""
        container, inner, most = typing.get_origin(hint), typing.get_args(hint), self._most
        if container is Mapping:
            if inner[0] is State:
                return lambda counts: {state: counts[state.value] for state in State if state.value in counts}
            key, read = self._of_type.get(str, _same), self._value_reader(inner[1], _value_of(field)) or _same
            return lambda items: {key(name): read(items[name]) for name in sorted(islice(items, most))}
        if container is not None:
            read = self._value_reader(inner[0], field) or _same
            return lambda items: container([one for one in map(read, items[:most]) if one is not None])
        if field.enum_type:
            members, fallback = _members(hint, field.enum_type), None if optional else _FALLBACKS.get(hint)
            return lambda number: members.get(number, fallback)
        return self.reader(hint, field.message_type) if field.message_type else self._of_type.get(hint)


_decoder = functools.cache(Reading().reader)


@functools.cache
def _struct_writer(model: Any, descriptor: Any) -> Convert:
    """It gives the arguments for the message's class."""
    writers = [(name, _value_writer(hint, field)) for name, hint, _, field in _fields(model, descriptor)]

    def write_struct(item: object) -> dict[str, Any]:
        values = {}
        for name, write in writers:
            if (value := getattr(item, name)) is not None:
                values[name] = write(value) if write else value
        return values

    return write_struct


def _value_writer(hint: Any, field: Any) -> Convert | None:
    """None if the message takes the value as it is."""
    if (container := typing.get_origin(hint)) is Mapping:
        if (descriptor := _value_of(field).message_type) is None:
            return dict
        # protobuf 4 takes a dict for a message everywhere but as the value of a map.
        message_class = GetMessageClass(descriptor)
        return lambda items: {name: encode(item, message_class) for name, item in items.items()}
    if container is not None:
        write = _value_writer(typing.get_args(hint)[0], field)
        return (lambda items: [write(item) for item in items]) if write else list
    if field.enum_type:
        return {member: number for number, member in _members(hint, field.enum_type).items()}.get
    return _struct_writer(hint, field.message_type) if field.message_type else None


def _fields(model: Any, descriptor: Any) -> Iterator[tuple[str, Any, bool, Any]]:
    """Each field's name, its type, whether it may be None instead, and its descriptor in the message."""
    for name, hint in typing.get_type_hints(model).items():
        optional = isinstance(hint, types.UnionType)
        yield name, typing.get_args(hint)[0] if optional else hint, optional, descriptor.fields_by_name[name]


def _members(enum: Any, descriptor: Any) -> dict[int, Any]:
    """By number. The message's names have a prefix, as its zero does: STATE_UNSPECIFIED, STATE_IDLE."""
    prefix = descriptor.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {descriptor.values_by_name[prefix + member.name].number: member for member in enum}


def _value_of(map_field: Any) -> Any:
    return map_field.message_type.fields_by_name["value"]


def _same(value: T) -> T:
    return value


STATES: dict[int, State] = _members(State, state_pb2.State.DESCRIPTOR)
FLAGS: dict[int, Flag] = _members(Flag, state_pb2.Flag.DESCRIPTOR)
STATE_NUMBERS = {state: number for number, state in STATES.items()}
