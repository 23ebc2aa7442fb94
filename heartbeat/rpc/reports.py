"""Reading an agent's reply, which is trusted no further than the limits."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from heartbeat.core import limits
from heartbeat.core.model.cause import MOST_CAUSES, Cause, bounded
from heartbeat.core.model.observation import Nonfinite
from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, State
from heartbeat.core.model.waits import Channel
from heartbeat.core.model.work import Work
from heartbeat.core.text import printable
from heartbeat.rpc.codec import FLAGS, STATES, Reading
from heartbeat.system.logs import Repeats
from heartbeat.v1 import heartbeat_pb2, report_pb2

_NAME = limits.NAME_LENGTH + 56  # With room for a suffix.
_OLDEST = 20 * limits.LONGEST_DURATION
_LARGEST_WORLD = limits.WORKERS_PER_MONITOR * 10
_MOST_LISTED = 72  # Channels, or the marks of as many phases as a worker may have.
_REPORTED = {number: state for number, state in STATES.items() if state not in {*OUT_OF_TOUCH, State.WAITING}}
_NOTHING: Mapping[str, Any] = {}

_repeats = Repeats()


def _envelope_class() -> type[heartbeat_pb2.PingStreamResponse]:
    """PingStreamResponse without the workers, which a parser then skips as one unknown field each."""
    file = descriptor_pb2.FileDescriptorProto(name="envelope.proto", package="heartbeat.v1", syntax="proto3")
    heartbeat_pb2.PingStreamResponse.DESCRIPTOR.CopyToProto(file.message_type.add())
    heartbeat_pb2.PingResponse.DESCRIPTOR.CopyToProto(reply := file.message_type.add())
    for field in [field for field in reply.field if field.type_name]:
        reply.field.remove(field)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    kind: Any = message_factory.GetMessageClass(pool.FindMessageTypeByName("heartbeat.v1.PingStreamResponse"))
    return kind  # type: ignore[no-any-return]


Envelope = _envelope_class()


def read_streamed(data: bytes) -> dict[str, Report]:
    """The workers in a serialized PingStreamResponse; none if they cannot be read."""
    try:
        return read_reports(heartbeat_pb2.PingStreamResponse.FromString(data).reply)
    except DecodeError:
        return {}


def read_reports(reply: heartbeat_pb2.PingResponse) -> dict[str, Report]:
    """By incarnation. Of more workers than the limit, those in trouble are kept first, then the living."""
    workers: Sequence[report_pb2.Report] = reply.workers
    if (listed := len(workers)) > (most := limits.WORKERS_PER_AGENT):
        host = printable(reply.hostname, limits.NAME_LENGTH)
        _repeats.warn(
            host,
            f"the agent on {host} lists {listed} workers, and the limit is {most};"
            f" {listed - most} are not watched, so spread them over more agents",
        )
        workers = sorted(workers, key=_order_of_keeping)[:most]
    return {report.incarnation: report for report in map(read_report, workers)}


def _order_of_keeping(message: report_pb2.Report) -> int:
    state = _REPORTED.get(message.state)
    return 0 if state is None or state in FAILING else 2 if state in ENDED else 1


def _unknown_state(message: report_pb2.Report) -> str:
    said = f": {message.reason}" if message.reason else ""
    return f"its agent reports a state ({message.state}) that this release does not know; upgrade Heartbeat here{said}"


def read_report(message: report_pb2.Report) -> Report:
    report: Report = _read_report(message)
    if message.state not in _REPORTED:
        # A state from a later release may be good or bad. Suspect shows it, and no action follows from it.
        reason = printable(_unknown_state(message), limits.REASON_LENGTH)
        report = replace(report, state=State.SUSPECT, reason=reason, actionable=False)
    if len(message.stance.channels) > _MOST_LISTED:
        report = replace(report, stance=replace(report.stance, cut=True))
    return report


@functools.lru_cache(maxsize=1024)
def _common(name: str) -> str:
    """Thousands of workers use the same few names, and can share one copy of each."""
    return printable(name, _NAME)


def _span(value: float) -> float:
    return value if 0 < value <= _OLDEST else _OLDEST if value > 0 else 0.0  # All zeros share one object.


def _named(values: Mapping[str, Any], most: int, read: Callable[[Any], Any] = float) -> Mapping[str, Any]:
    return {_common(name[:_NAME]): read(values[name]) for name in sorted(islice(values, most))} or _NOTHING


def _sentence(text: str) -> str:
    return printable(text, limits.REASON_LENGTH)


# The fields whose limits are not those of their type.
_OWN_LIMITS: dict[tuple[type, str], Callable[[Any], Any]] = {
    (Report, "name"): lambda name: printable(name, _NAME) or "unnamed",
    (Report, "group"): lambda name: _common(name[:_NAME]) or "default",
    (Report, "incarnation"): lambda text: printable(text, 2 * _NAME),
    (Report, "reason"): _sentence,
    (Report, "flags"): lambda numbers: tuple(flag for number, flag in FLAGS.items() if number in numbers),
    (Report, "restarts"): lambda count: min(count, 2**30),
    (Report, "world_size"): lambda size: min(size, _LARGEST_WORLD),
    (Report, "numbers"): lambda numbers: _named(numbers, limits.NAMED_NUMBERS),
    (Report, "phase_seconds"): lambda seconds: _named(seconds, limits.PHASE_NAMES, _span),
    (Report, "work"): lambda work: _named(
        work,
        limits.PHASE_NAMES,
        lambda one: Work(max(one.completed, 0), max(one.failed, 0), _span(one.seconds)),
    ),
    (Report, "attributes"): lambda texts: _named(texts, limits.ATTRIBUTES, _sentence),
    (Report, "causes"): lambda causes: bounded([Cause(c.kind, c.sentence) for c in causes[:MOST_CAUSES]]),
    (Report, "answers_to"): lambda keys: tuple(printable(key, _NAME) for key in keys[:_MOST_LISTED]),
    (Stance, "sentence"): _sentence,
    (Stance, "holders"): lambda holders: tuple(printable(one, 2 * _NAME) for one in holders[:_MOST_LISTED]),
    (Nonfinite, "value"): float,
}


_TYPE_LIMITS: dict[type, Callable[[Any], Any]] = {
    str: lambda text: _common(text[:_NAME]),
    float: _span,
    # The members of a process group mostly report the same counts, and can share one copy.
    Channel: functools.lru_cache(maxsize=256)(lambda channel: channel),
}
_read_report = Reading(_TYPE_LIMITS, _OWN_LIMITS, _MOST_LISTED).reader(Report, report_pb2.Report.DESCRIPTOR)
