"""The few fields of TensorFlow's Event message that tell how a run is doing."""

import math
import struct
from enum import IntEnum
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from msgspec import Struct

from heartbeat.core.text import printable

_VALUES_IN_AN_EVENT = 4096
_TAG_LENGTH = 100
_FLOAT, _DOUBLE = 1, 2
_FORMATS = {_FLOAT: struct.Struct("<f"), _DOUBLE: struct.Struct("<d")}
# The elements of a DebugNumericSummary tensor, a "health pill", that count each kind of bad number.
_PILL_COUNTS = {2: math.nan, 3: -math.inf, 7: math.inf}
_PILL = struct.Struct("<8d")
_PILL_SUFFIX = b":DebugNumericSummary"

# Text is read as bytes, so that a badly encoded tag does not cost the whole event.
_SCHEMA = {
    "LoggedEvent": ["double wall_time 1", "int64 step 2", "Summary summary 5", "SessionLog session_log 7"],
    "SessionLog": ["int32 status 1", "bytes checkpoint_path 2"],
    "Summary": ["repeated Value value 1"],
    "Value": ["bytes tag 1", "float simple_value 2", "bytes node_name 7", "Tensor tensor 8"],
    "Tensor": ["int32 dtype 1", "bytes content 4", "repeated float floats 5", "repeated double doubles 6"],
}


class SessionStatus(IntEnum):
    START = 1
    STOP = 2
    CHECKPOINT = 3


class LoggedEvent(Struct, gc=False):
    wall_time: float
    step: int
    is_summary: bool
    session: int
    checkpoint_path: str
    scalars: list[tuple[str, float]]
    pills: list[tuple[str, float]]  # Only those that counted a NaN or an infinity.
    ends_trial: bool  # The hparams plugin's note of a trial's outcome.


def _event_class() -> Any:
    # A pool of our own cannot clash with TensorFlow's messages, should both be in one process.
    file = descriptor_pb2.FileDescriptorProto(name="tfevents.proto", syntax="proto2")
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    for message, fields in _SCHEMA.items():
        described = file.message_type.add(name=message)
        for *repeated, kind, name, number in map(str.split, fields):
            field = described.field.add(name=name, number=int(number))
            field.label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("LoggedEvent"))


_Event = _event_class()


def decode(payload: bytes) -> LoggedEvent | None:
    """None if it is no Event."""
    try:
        message = _Event.FromString(payload)
    except DecodeError:
        return None
    log = message.session_log
    path = printable(log.checkpoint_path[:4096].decode(errors="replace"), 500) if log.status else ""
    event = LoggedEvent(
        message.wall_time, message.step, message.HasField("summary"), log.status, path, [], [], False
    )
    for value in message.summary.value[:_VALUES_IN_AN_EVENT]:
        if value.HasField("simple_value"):
            event.scalars.append((_name(value.tag), value.simple_value))
        elif value.tag == b"_hparams_/session_end_info":
            event.ends_trial = True
        elif value.node_name.endswith(_PILL_SUFFIX) or value.tag == b"__health_pill__":
            if (bad := _bad_number(value.tensor)) is not None:
                event.pills.append((_name(value.node_name.removesuffix(_PILL_SUFFIX) or value.tag), bad))
        elif (number := _scalar(value.tensor)) is not None:
            event.scalars.append((_name(value.tag or value.node_name), number))
    return event


def _name(tag: bytes) -> str:
    return printable(tag[: 5 * _TAG_LENGTH].decode(errors="replace"), _TAG_LENGTH)


def _scalar(tensor: Any) -> float | None:
    if (layout := _FORMATS.get(tensor.dtype)) is None:
        return None
    if content := tensor.content:
        return layout.unpack(content)[0] if len(content) == layout.size else None
    numbers = tensor.floats if tensor.dtype == _FLOAT else tensor.doubles
    return numbers[0] if len(numbers) == 1 else None


def _bad_number(tensor: Any) -> float | None:
    counts = _PILL.unpack_from(tensor.content) if len(tensor.content) >= _PILL.size else tensor.doubles[:8]
    if tensor.dtype != _DOUBLE or len(counts) < 8:
        return None
    return next((number for index, number in _PILL_COUNTS.items() if counts[index] > 0), None)
