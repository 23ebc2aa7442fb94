"""How a session reaches its target. The session does not care which side dialled."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from google.protobuf.message import Message

from heartbeat.core.model.states import State
from heartbeat.rpc.outages import CallFailure, OutageKind

NextRequest = Callable[[], Awaitable[bytes]]
TakeReply = Callable[[bytes], Awaitable[None] | None]  # If it returns an awaitable, reading waits for that.


class BrokenError(Exception):
    """A connection is of no more use. It holds no gRPC error, which would keep the socket open."""

    def __init__(self, failure: CallFailure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


class Connection(ABC):
    """One connection to a target. Checks and pings raise BrokenError once it has broken."""

    @abstractmethod
    async def health_check(self) -> Callable[[], Awaitable[tuple[State, str]]] | None:
        """Find out what answers. None for an agent; for a plain gRPC server, the call that checks it."""

    @abstractmethod
    async def converse(self, next_request: NextRequest, take: TakeReply) -> None:
        """Send each PingStreamRequest as it comes and hand over each PingStreamResponse, both serialized."""

    @abstractmethod
    async def call(self, method: str, request: Message, timeout: float) -> bytes:
        """Call one of the agent's unary methods while `converse` runs. A failure is a HeartbeatError."""

    @abstractmethod
    async def close(self) -> None: ...


class Link(ABC):
    """The source of one target's connections."""

    no_connection = CallFailure.of(OutageKind.TIMED_OUT)  # The failure if `connect` takes too long.
    tests_path = True  # `refuses` tells an outage of the network from a slow target.

    @abstractmethod
    async def connect(self) -> Connection: ...

    @abstractmethod
    async def refuses(self, timeout: float) -> bool:
        """Whether it is certain that nothing is there. It waits for as long as the network path is down."""

    def is_worth_trying(self) -> bool:
        """Whether `connect` should be called at the session's next turn."""
        return True

    def is_excused(self) -> bool:
        """Whether having no connection now says nothing against the target."""
        return False
