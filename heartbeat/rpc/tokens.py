"""Bearer tokens: the one that a user gives, and the one that a daemon makes for itself."""

import contextlib
import fcntl
import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from heartbeat.core.errors import UsageError
from heartbeat.system import addresses
from heartbeat.system.files import open_regular
from heartbeat.system.logs import Repeats, log
from heartbeat.system.paths import runtime_dir
from heartbeat.system.slow_disk import PATIENCE, Followed, NoAnswerError, bounded
from heartbeat.system.tasks import keep_thread

LONGEST = 4096
_CHECK_EVERY = 0.5


def check_token(token: str, place: str) -> str:
    token = token.strip()
    if not token:
        raise UsageError(f"{place} is empty; put a token in it, such as the output of: openssl rand -hex 32")
    if len(token) > LONGEST or not all("!" <= c <= "~" for c in token):
        raise UsageError(f"{place} must hold one word of at most {LONGEST} ASCII characters and nothing else")
    return token


class TokenFile:
    """Follows the file as it is rotated, and keeps the last good token while it is unreadable."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # A pipe, as from `<(...)`, can be read only once, and its writer may take a while.
        first, rotates = bounded(
            lambda: (self._read(), path.is_file()), f"the token file {path}", 2 * PATIENCE
        )
        self._followed = Followed(first, lambda _: self._read(open_regular), "token") if rotates else None
        self._first = first

    def token(self) -> str:
        return self._followed.current() if self._followed else self._first

    def _read(self, opener: Callable[[str, int], int] | None = None) -> str:
        try:
            with open(self._path, "rb", opener=opener) as file:
                data = file.read(4 * LONGEST)
        except OSError as error:
            raise UsageError(f"cannot read the token file {self._path}: {error.strerror}") from None
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return check_token(data.decode(encoding, "replace"), f"the token file {self._path}")


class AutomaticToken:
    """A daemon's own token, in a private file named for its address and locked for as long as it lives.

    A cleaner of temporary files may remove that file, so a thread saves it again.
    """

    def __init__(self, address: str) -> None:
        self.path: Path | None = None
        self.missing_at = -math.inf  # When callers last could not have read it. Infinite while they cannot.
        self._address = address
        self._token = secrets.token_urlsafe(32)
        self._descriptor: int | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        try:
            bounded(self._save, "the runtime folder")
        except (OSError, UsageError, NoAnswerError) as error:
            self.missing_at = math.inf
            log.warning("cannot save a token (%s), so stacks, holds and shutdowns need --token-file", error)
        keep_thread(self._keep_saved, "heartbeat-token")

    def token(self) -> str:
        return self._token

    def close(self) -> None:
        def remove() -> None:
            with self._lock:
                if self.path is not None and self._is_saved():
                    self.path.unlink()
                self._let_go()

        self._closed.set()
        with contextlib.suppress(OSError, NoAnswerError):
            bounded(remove, "the runtime folder", 1.0)

    def _keep_saved(self) -> None:
        repeats = Repeats()
        while not self._closed.wait(_CHECK_EVERY):
            if self._is_saved():
                continue
            was_saved, self.missing_at = self.missing_at < math.inf, math.inf
            try:
                self._save()
            except (OSError, UsageError) as error:
                if was_saved:
                    repeats.warn("lost", f"the token file {self.path} is gone, and cannot be saved: {error}")
            else:
                self.missing_at = time.monotonic()
                log.info("saved the token in %s again", self.path)

    def _is_saved(self) -> bool:
        try:
            if self.path is None or self._descriptor is None:
                return False
            return os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def _save(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._let_go()
            path = _token_path(self._address)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.unlink(missing_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            self.path = path
            try:
                os.write(self._descriptor, self._token.encode() + b"\n")
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)  # Last: readers take only a locked file.
            except OSError:
                self._let_go()
                raise

    def _let_go(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def automatic_token(address: str) -> str | None:
    """The token of this user's daemon at that address, if it still lives: its port may have changed hands."""
    if not addresses.is_loopback(address):
        return None
    for spelling in _spellings(address):
        with contextlib.suppress(OSError, UsageError), _token_path(spelling).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read(LONGEST).strip() or None
    return None


def pinned(address: str) -> str:
    """`localhost` is two addresses, and another user may hold the one that our daemon does not."""
    if address.startswith("localhost:"):
        for host in ("127.0.0.1", "::1"):
            if automatic_token(exact := addresses.join(host, addresses.split(address)[1])):
                return exact
    return address


def _spellings(address: str) -> list[str]:
    """The addresses at which a daemon would listen to be the one that answers at this loopback address."""
    if (path := addresses.unix_path(address)) is not None:
        return [f"unix:{os.path.abspath(path)}"]
    host, port = addresses.split(address)
    wildcards = [] if host == "localhost" else ["::"] if ":" in host else ["0.0.0.0", "::"]
    return [addresses.join(spelling, port) for spelling in (host, *wildcards)]


def _token_path(address: str) -> Path:
    # Network namespaces that share a file system each have a loopback of their own.
    try:
        network = os.stat("/proc/self/ns/net").st_ino if addresses.unix_path(address) is None else 0
    except OSError:
        network = 0
    return runtime_dir() / "tokens" / f"{quote(address, safe=':[]')[-200:]}@{network}"
