"""One attempt to post JSON. The words of a failure are our own: a library's would quote the URL."""

import asyncio
import json
import os
import socket
from pathlib import Path
from typing import NamedTuple

from heartbeat.core.policy.rules import Endpoint, Rule, seconds

TIMEOUT = 10.0
LONGEST_PAUSE = 60.0
_TOKEN_BYTES = 16 * 1024


class Failure(NamedTuple):
    why: str
    passing: bool = True  # Worth another attempt.


def pause(failures: int) -> float:
    return min(LONGEST_PAUSE, 0.5 * 2.0 ** min(failures, 10))


async def post(rule: Rule, endpoint: Endpoint, url: str, body: object) -> Failure | None:
    import aiohttp

    headers = {name.title(): value for name, value in endpoint.headers.items()}
    headers.setdefault("Content-Type", "application/json")
    try:
        async with asyncio.timeout(seconds(rule.timeout or TIMEOUT, "timeout")):
            if endpoint.token_file:
                if not (token := await asyncio.to_thread(_token, endpoint.token_file)):
                    return Failure(f"no token can be read from {endpoint.token_file}")
                headers["Authorization"] = f"Bearer {token}"
            # A redirect would take the headers, and any secret in them, to a place that nobody configured.
            async with (
                aiohttp.ClientSession() as session,
                session.post(
                    url, data=json.dumps(body).encode(), headers=headers, allow_redirects=False
                ) as reply,
            ):
                status = reply.status
    except TimeoutError:
        return Failure("timed out")
    except aiohttp.ClientSSLError:
        return Failure("TLS failed; a private authority's certificate goes in SSL_CERT_FILE")
    except OSError as error:
        if isinstance(getattr(error, "os_error", None), socket.gaierror):
            return Failure("DNS does not know the host")
        return Failure(os.strerror(error.errno).lower() if error.errno else "the connection failed")
    except ValueError:
        return Failure("the url or a header cannot be sent", passing=False)
    except aiohttp.ClientError:
        return Failure("no proper HTTP reply came")
    if 200 <= status < 300:
        return None
    return Failure(f"HTTP status {status}", passing=status >= 500 or status in (408, 429))


def _token(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(_TOKEN_BYTES).decode("utf-8-sig").strip()
    except (OSError, ValueError):
        return ""
