"""The HTTP request that a thread or task is working on.

A server's adapter begins and ends it. Only the web framework knows its route, so that framework's adapter names it.
"""

from __future__ import annotations

from contextvars import ContextVar

from heartbeat.worker import work

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Until it has a route, and for good if it has none. Its path would make a name of whatever a client sends.
UNROUTED = "request"
EVENT_STREAM = "text/event-stream"


class Request:
    __slots__ = ("error", "finish", "response", "sent", "status", "thread")

    def __init__(self, request_id: str) -> None:
        self.finish = work.begin(UNROUTED, request_id)
        self.error: BaseException | None = None  # One that the framework has turned into a response.
        self.status = self.sent = self.thread = 0
        self.response: Any = None

    def end(self, error: BaseException | str | None = None) -> None:
        """Only what the server answers for is a failure: an exception, or a status from 500."""
        if error is None and self.status >= 500:
            error = self.error or f"HTTP {self.status}"
        self.error = None
        self.finish(error)


current: ContextVar[Request | None] = ContextVar("heartbeat request", default=None)


def route(pattern: str) -> None:
    if request := current.get():
        work.rename(request.finish, pattern)


def failed(error: BaseException | None) -> None:
    if request := current.get():
        request.error = error
