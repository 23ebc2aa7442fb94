"""Waiting for workers that were told to stop."""

import time
from collections.abc import Iterable

from heartbeat.client.server import Server, each
from heartbeat.core.errors import HeartbeatError
from heartbeat.core.model.states import ENDED
from heartbeat.core.model.view import Selection
from heartbeat.rpc.outages import OutageKind, kind_of
from heartbeat.v1 import heartbeat_pb2

_POLL_SECONDS = 0.1


class ShutdownWait:
    """Made before the workers are told, while their daemons are sure to be there still."""

    def __init__(self, servers: list[Server], wanted: Selection) -> None:
        self._wanted = wanted
        self._restarts = {
            server: {(w.group, w.name): w.restarts for w in answer.workers if w.state not in ENDED}
            for server, answer in each(lambda server: server.status(wanted), servers).items()
            if not isinstance(answer, HeartbeatError)
        }
        # Only agents answer a ping. An agent may exit with its workers; a monitor's absence says nothing.
        pings = each(lambda server: server.call("Ping", heartbeat_pb2.PingRequest()), servers)
        self._agents = {server for server, reply in pings.items() if not isinstance(reply, HeartbeatError)}

    def wait(self, names: Iterable[str], seconds: float) -> set[str]:
        """Those of the workers that no daemon has seen end within this time."""
        left, deadline = set(names), time.monotonic() + seconds
        while True:
            for server, answer in each(
                lambda server: server.status(self._wanted), list(self._restarts)
            ).items():
                before = self._restarts[server]
                known = {name for _, name in before}
                if not isinstance(answer, HeartbeatError):
                    same = (w for w in answer.workers if w.restarts == before.get((w.group, w.name)))
                    left -= known - {worker.name for worker in same if worker.state not in ENDED}
                elif server in self._agents and kind_of(answer) is OutageKind.REFUSED:
                    left -= known
            if not left or time.monotonic() >= deadline:
                return left
            time.sleep(_POLL_SECONDS + len(left) / 10_000)
