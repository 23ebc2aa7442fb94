"""Why a call got no answer: a kind for the code to act on, and a reason for people.

gRPC gives one status code, UNAVAILABLE, for nearly every cause, and tells them apart only in its message. This
is the one place that reads those messages.
"""

import re
from enum import Enum
from typing import NamedTuple, Self

import grpc

from heartbeat.core.errors import HeartbeatError, NotFoundError, RefusedError, UnavailableError, UsageError
from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.text import printable


class OutageKind(Enum):
    """The value is the reason that is shown, unless there is more to say."""

    REFUSED = "connection refused"
    TIMED_OUT = "timed out"
    DNS = "DNS lookup failed"
    TLS = "TLS failed"
    AUTH = "auth failed"
    NO_ROUTE = "no route to host"
    NO_DESCRIPTORS = "out of file descriptors here"
    NOT_GRPC = "not a gRPC server"
    CLOSED_AT_ONCE = "connection closed at once: it may expect TLS, or not be gRPC"
    LOST = "connection lost"
    BAD_REPLY = "it sends replies that cannot be read"
    REPLACED = "another program answers in place of its agent"
    OTHER = "failed"


class CallFailure(NamedTuple):
    kind: OutageKind
    reason: str

    @classmethod
    def of(cls, kind: OutageKind, detail: str = "") -> Self:
        return cls(kind, f"{kind.value}: {detail}" if detail else kind.value)


_PATTERNS = [
    (r"dns|resolving|domain name|name or service|address lookup", OutageKind.DNS),
    (r"refused|no such file", OutageKind.REFUSED),
    (r"ssl|tls|certificate|handshake.*fail|peer name|hostname verification", OutageKind.TLS),
    (r"timed out|timeout|deadline", OutageKind.TIMED_OUT),
    (r"no route|network is unreachable", OutageKind.NO_ROUTE),
    (r"too many open files", OutageKind.NO_DESCRIPTORS),
    (r"http1|http/1|settings frame|parsing http/2", OutageKind.NOT_GRPC),
    (r"failed to connect.*(closed|reset|end of tcp)", OutageKind.CLOSED_AT_ONCE),
    (r"closed|reset|goaway|end of tcp|broken pipe|cancelling all", OutageKind.LOST),
]


def classify(code: grpc.StatusCode, details: str | None) -> CallFailure:
    details = details or ""
    if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        return CallFailure.of(OutageKind.AUTH, printable(details, 200) or "no reason given")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return CallFailure.of(OutageKind.TIMED_OUT)
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN):
        # An address in the text could be anything, `tls-gateway:443` for one.
        words = re.sub(r"(ipv[46]|unix):\S+", "", details)
        for pattern, kind in _PATTERNS:
            if re.search(pattern, words, re.IGNORECASE):
                detail = printable(words.rpartition("last error: ")[2], 200) if kind is OutageKind.TLS else ""
                return CallFailure.of(kind, detail)
    return CallFailure(OutageKind.OTHER, f"{code.name}: {printable(details, 200)}")


def as_error(error: grpc.RpcError, address: str) -> HeartbeatError:
    """The error to show a user for a failed call."""
    code, details = error.code(), printable(error.details() or "", REASON_LENGTH)
    match code:
        case grpc.StatusCode.INVALID_ARGUMENT:
            return UsageError(details)
        case grpc.StatusCode.NOT_FOUND:
            return NotFoundError(details)
        case grpc.StatusCode.UNAUTHENTICATED | grpc.StatusCode.PERMISSION_DENIED:
            return RefusedError(f"{address} refused the call: {details}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return UnavailableError(f"{address} does not offer this call; is it a Heartbeat daemon?")
    failure = classify(code, details)
    unavailable = UnavailableError(f"no answer from {address}: {failure.reason}")
    vars(unavailable)["_outage_kind"] = failure.kind  # Not part of the public class.
    return unavailable


def kind_of(error: HeartbeatError) -> OutageKind | None:
    """The kind of outage behind an error that `as_error` made."""
    return getattr(error, "_outage_kind", None)
