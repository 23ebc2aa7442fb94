"""A daemon's HTTP port. Most sidecars are never asked over HTTP, so theirs loads its server for the first caller."""

import asyncio
import socket
import ssl
from typing import TYPE_CHECKING

from heartbeat.agent.sources.base import Handler
from heartbeat.monitor.monitor import Monitor
from heartbeat.rpc.guard import Guard
from heartbeat.system import addresses
from heartbeat.system.http import load_for_first_caller
from heartbeat.system.loop import cancel
from heartbeat.system.tasks import keep_running

if TYPE_CHECKING:
    from heartbeat.monitor.web.server import WebServer


class HttpPort:
    """`listener` is bound and listening."""

    def __init__(
        self, monitor: Monitor, guard: Guard, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        # More routes, which always need the token. Fill it before `start`.
        self.posts: dict[str, Handler] = {}
        self._monitor, self._guard, self._listener, self._tls = monitor, guard, listener, tls
        self._server: WebServer | None = None
        self._waiting: list[asyncio.Task[None]] = []

    async def start(self, *, at_once: bool) -> None:
        self._monitor.incidents.own_url = _own_url(self._listener, "https" if self._tls else "http")
        if at_once:
            await self._serve()
        else:
            self._waiting.append(keep_running(self._serve_when_called, "the start of the HTTP server"))

    async def stop(self) -> None:
        await cancel(self._waiting)
        if self._server:
            await self._server.stop()
        self._listener.close()

    async def _serve_when_called(self) -> None:
        await load_for_first_caller(self._listener, "heartbeat.monitor.web.server")
        await self._serve()

    async def _serve(self) -> None:
        from heartbeat.monitor.web.server import WebServer

        self._server = WebServer(self._monitor, self._guard)
        self._server.posts |= self.posts
        await self._server.start(self._listener, self._tls)


def _own_url(listener: socket.socket, scheme: str) -> str:
    """The status page's address, as far as it can be known from here."""
    if listener.family == socket.AF_UNIX:
        return ""
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{addresses.join(socket.gethostname() if host in ('0.0.0.0', '::') else host, port)}/"
