"""`--accept`: lets sidecars in, remembers them across restarts, and lets them go.

A sidecar is known by a secret of its own, never by its name, so claiming a name takes over nothing. It is a
target from its first connection until it says goodbye, or has been unreachable for the retention.
"""

import asyncio
import hashlib
import os
import time
from collections.abc import Callable

import grpc
import msgspec
from google.protobuf.message import DecodeError

from heartbeat.core import limits
from heartbeat.core.errors import RefusedError, UnavailableError, UsageError
from heartbeat.core.fleet.entries import WatchedTarget
from heartbeat.core.model.states import State
from heartbeat.core.model.target import JOINED, Target
from heartbeat.core.text import printable
from heartbeat.monitor.history import History
from heartbeat.monitor.links.accepted import AcceptedConnection, AcceptedLink
from heartbeat.monitor.links.context import LinkContext
from heartbeat.monitor.links.watchdog import PingLoop
from heartbeat.rpc.guard import Guard
from heartbeat.rpc.joining import HANDSHAKE_SECONDS, NONCE_BYTES, Nonces
from heartbeat.rpc.server import Caller, StatusError
from heartbeat.system.loop import paced
from heartbeat.v1 import join_pb2

_PREFIX = "joined/1/"  # The number is the version of the format below.
_REVIEW_EVERY = 0.5
_LONG_PAUSE = 2.0
_BACK_WITHIN = 10.0  # Over twice a sidecar's longest backoff.
_STILL_ARRIVING = 3.0
_LONGEST_RETURN = 120.0


class _Joined(msgspec.Struct):
    name: str
    group: str
    left: bool = False  # It is remembered only for as long as its last workers are listed.
    ephemeral: bool = False


class _Return:
    """The time that sidecars get to dial again after our own start or pause, which broke their connections."""

    def __init__(self, awake: Callable[[float], float]) -> None:
        self._awake = awake
        self._since = self._last_arrival = now = time.monotonic()
        self._paused_for = now - awake(now)

    def is_expected(self, joined_at: float) -> bool:
        now = self.tick()
        if joined_at >= self._since or now - self._since > _LONGEST_RETURN:
            return False
        return now - self._since < _BACK_WITHIN or now - self._last_arrival < _STILL_ARRIVING

    def arrive(self, joined_at: float) -> None:
        """A large fleet takes longer, so the wait goes on while those who were expected keep arriving."""
        if self.is_expected(joined_at):
            self._last_arrival = time.monotonic()

    def tick(self) -> float:
        now = time.monotonic()
        before, self._paused_for = self._paused_for, now - self._awake(now)
        if self._paused_for - before >= _LONG_PAUSE:
            self._since = now
        return now


class Acceptor:
    """JoinService."""

    def __init__(self, watchdog: PingLoop, context: LinkContext, history: History, guard: Guard) -> None:
        self._watchdog, self._context, self._history, self._guard = watchdog, context, history, guard
        self._membership = context.membership
        self._links: dict[str, AcceptedLink] = {}  # These three are by the target's key.
        self._absent: set[str] = set()
        self._left: set[str] = set()
        self._names: dict[str, str] = {}  # The key of the sidecar that is listed under each name.
        self._return = _Return(context.pauses.awake)
        watchdog.start()
        for stored_key, value in history.recall_all(_PREFIX).items():
            try:
                joined = msgspec.convert(value, _Joined)
            except msgspec.ValidationError:
                continue
            key = stored_key.removeprefix(_PREFIX)
            self._admit(Target(joined.name, key, group=joined.group, ephemeral=joined.ephemeral))
            self._absent.add(key)
            if joined.left:
                self._let_go(key)
        self._return = _Return(context.pauses.awake)  # Restoring a large fleet takes a while.

    async def Join(self, requests: object, context: Caller) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                introduction = await self._shake_hands(context)
        except TimeoutError:
            raise StatusError(grpc.StatusCode.DEADLINE_EXCEEDED, "the handshake took too long") from None
        key = JOINED + hashlib.sha256(introduction.secret).hexdigest()[:32]
        link = self._links.get(key) or self._welcome(key, introduction)
        connection = AcceptedConnection(context, self._membership.roster.targets[key].target.name)
        self._return.arrive(link.joined_at)
        self._absent.discard(key)
        link.offer(connection)
        self._watchdog.reconnect(key)
        try:
            await connection.closed.wait()
        finally:
            connection.end()
            if self._links.get(key) is link and not link.connected:
                self._absent.add(key)

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_EVERY)
            now = self._return.tick()
            async for key in paced(list(self._absent)):
                if key in self._absent and self._is_over(self._membership.roster.targets[key], now):
                    self._let_go(key)
            for key in self._left - self._membership.roster.targets.keys():
                self._left.discard(key)
                self._history.remember(_PREFIX + key, None)

    async def _shake_hands(self, context: Caller) -> join_pb2.Introduction:
        ours, token = os.urandom(NONCE_BYTES), self._guard.token()
        await context.write(join_pb2.JoinResponse(handshake=join_pb2.Handshake(nonce=ours)))
        theirs = (await _read(context)).handshake
        nonces = Nonces(ours, theirs.nonce)
        proved = nonces.accepts(theirs.proof, b"sidecar", token)
        if not proved and not context.authorized:
            peer = printable(context.peer().rpartition(":")[0], limits.NAME_LENGTH)
            self._context.repeats.warn("join", f"refused a sidecar from {peer}: it does not have our token")
            raise RefusedError("the token is missing or wrong; give the monitor's with --token-file")
        # Only to one who has the token: anyone else could test guesses against the proof.
        proof = nonces.proof(b"monitor", token) if proved else b""
        await context.write(join_pb2.JoinResponse(handshake=join_pb2.Handshake(proof=proof)))
        introduction = (await _read(context)).introduction
        if len(introduction.secret) < NONCE_BYTES:
            raise UsageError(f"the introduction needs a secret of at least {NONCE_BYTES} bytes")
        return introduction

    def _welcome(self, key: str, introduction: join_pb2.Introduction) -> AcceptedLink:
        if self._watchdog.stopping:
            raise UnavailableError("the monitor is stopping")
        if len(self._watchdog.sessions) >= limits.TARGETS:
            message = f"the monitor has {limits.TARGETS} targets, which is the limit"
            raise StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        name = printable(introduction.name, limits.NAME_LENGTH) or "unnamed"
        if (namesake := self._names.get(name)) in self._absent:
            # Most likely the same agent, started again. If it had no workers, it is listed by itself.
            watched = self._membership.roster.targets[namesake]
            if own := watched.entries.get(watched.own_incarnation):
                self._membership.roster.forget([own], "it has started again", time.monotonic())
            watched.closed |= all(entry.ended for entry in watched.entries.values())
        elif namesake is not None:
            name += f"#{key[-6:]}"
        group = printable(introduction.group, limits.NAME_LENGTH)
        self._history.remember(_PREFIX + key, _Joined(name, group, ephemeral=introduction.ephemeral))
        return self._admit(Target(name, key, group=group, ephemeral=introduction.ephemeral))

    def _admit(self, target: Target) -> AcceptedLink:
        def link_to(watched: WatchedTarget) -> AcceptedLink:
            watched.has_answered = True
            # One that we remember, and did not see being lost. A new one is heard at once.
            watched.may_have_left |= watched.outage is None
            self._links[target.key] = AcceptedLink(watched, lambda at: self._return.is_expected(at))
            return self._links[target.key]

        self._watchdog.admit(target, link_to)
        self._names[target.name] = target.key
        self._left.discard(target.key)
        return self._links[target.key]

    def _is_over(self, watched: WatchedTarget, now: float) -> bool:
        """Whether a sidecar that is not connected need no longer be waited for."""
        if watched.closed:
            return True
        if (outage := watched.outage) is None:
            return False
        living = [entry for entry in watched.entries.values() if not entry.ended]
        retention = self._watchdog.tuning_of(watched.target.group).retention
        if outage.state is State.UNREACHABLE and now - outage.since > retention:
            # A recurring job stays failed until its next run.
            expired = [entry for entry in living if not entry.report.expect_every]
            self._membership.roster.forget(expired, "its retention is over", now)
            return len(expired) == len(living)
        return not living  # Others have taken its workers' places, or they were forgotten.

    def _let_go(self, key: str) -> None:
        target = self._membership.roster.targets[key].target
        del self._links[key]
        if self._names.get(target.name) == key:
            del self._names[target.name]
        self._absent.discard(key)
        self._left.add(key)
        self._watchdog.drop(key)
        self._history.remember(_PREFIX + key, _Joined(target.name, target.group, left=True))


async def _read(context: Caller) -> join_pb2.JoinRequest:
    if (data := await context.read()) is grpc.aio.EOF:
        raise UsageError("the stream ended before its handshake")
    try:
        return join_pb2.JoinRequest.FromString(data)
    except DecodeError:
        raise UsageError("the request is not a heartbeat.v1.JoinRequest") from None
