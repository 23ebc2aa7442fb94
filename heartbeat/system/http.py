"""What a daemon's HTTP servers share."""

import logging

from aiohttp import web

from heartbeat.system.resources import open_file_limit

CONNECTIONS = 256

# aiohttp logs a traceback for each malformed request, with its bytes, which may hold a token.
SILENT = logging.Logger("heartbeat.http", logging.CRITICAL)


def accept_within_limit(server: web.Server) -> web.RequestHandler:
    """The protocol for a new connection. The oldest gives way to it.

    Idle connections can then neither use up the descriptors that pings need, nor keep a new caller out.
    """
    most = min(CONNECTIONS, max(open_file_limit() // 8, 8))
    transports = [c.transport for c in server.connections if c.transport is not None]
    for transport in transports[: max(0, len(transports) + 1 - most)]:
        transport.abort()
    return server()
