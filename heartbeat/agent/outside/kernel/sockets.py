"""The sockets of a network namespace: who is at the other end, what is queued, and how many bytes have passed.

The kernel's sock_diag interface, which `ss` uses, tells all of that to any user, but only of the asker's own
namespace. For a process in another one, /proc/PID/net/tcp gives the peers and the queues.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from heartbeat.agent.outside.kernel import procfs

_MOST = 50_000
_ESTABLISHED, _SYN_SENT, _CLOSE_WAIT, _LISTEN = 1, 2, 8, 10
_STATES = sum(1 << state for state in (_ESTABLISHED, _SYN_SENT, _CLOSE_WAIT, _LISTEN))

# From linux/netlink.h, inet_diag.h, unix_diag.h and tcp.h.
_SOCK_DIAG, _BY_FAMILY, _DUMP = 4, 20, 0x301
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_INET = struct.Struct("=BB2x2s2s16s16s16xI8xI")  # Family, state, ports, addresses, receive queue and inode.
# Time since data was sent and received, and bytes.
_TCP_INFO, _TCP_FIELDS = (
    2,
    struct.Struct("=44xI4xI64xQQ"),
)
_UNIX = struct.Struct("=xBBxI8x")  # Type, state and inode.
_UNIX_NAME, _UNIX_PEER, _UNIX_QUEUES = 0, 2, 4
_UNIX_SHOW = 0x01 | 0x04 | 0x10


class Socket(NamedTuple):
    state: int
    local: str  # "10.0.0.7:80", or the path of a Unix socket.
    remote: str = ""  # Empty for a Unix socket.
    queued: int = 0  # The bytes that are not read, or a listener's connections that are not accepted.
    peer: int = 0  # The inode of the other end, if that is on this host and has been accepted.
    sent: int = 0
    received: int = 0
    sent_ago: float = 0.0
    received_ago: float = 0.0

    @property
    def listens(self) -> bool:
        return self.state == _LISTEN

    @property
    def connecting(self) -> bool:
        return self.state == _SYN_SENT

    @property
    def abandoned(self) -> bool:
        """The other side has closed the connection, and this side has not."""
        return self.state == _CLOSE_WAIT

    @property
    def spoke_last(self) -> bool:
        # The kernel counts the opening of a connection as one byte.
        return self.sent > 1 and (not self.received or self.sent_ago < self.received_ago)

    @property
    def heard_last(self) -> bool:
        """A quick answer has the same time as its request, and then neither side is known to have spoken last."""
        return self.received > 1 and (not self.sent or self.received_ago < self.sent_ago)

    @property
    def door(self) -> str:
        """What a listener has in common with the connections that came in through it: "port 80", or a path."""
        return f"port {self.local.rpartition(':')[2]}" if self.remote else self.local


def sockets_of(pid: int) -> dict[int, Socket]:
    """All in the namespace of that process, by inode."""
    if procfs.link(f"/proc/{pid}/ns/net") == procfs.link("/proc/thread-self/ns/net"):
        with contextlib.suppress(OSError, struct.error):  # A sandbox may have no such interface.
            tcp = _with_peers(dict(_tcp(socket.AF_INET)) | dict(_tcp(socket.AF_INET6)))
            return tcp | dict(_unix())
    return _with_peers(dict(_listed(pid, "tcp")) | dict(_listed(pid, "tcp6")))


def _with_peers(found: dict[int, Socket]) -> dict[int, Socket]:
    found.pop(0, None)  # Connections that no process has accepted yet.
    inodes = {(one.local, one.remote): inode for inode, one in found.items()}
    for inode, one in found.items():
        if peer := inodes.get((one.remote, one.local)):
            found[inode] = one._replace(peer=peer)
    return found


def _tcp(family: int) -> Iterator[tuple[int, Socket]]:
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _STATES)
    for body in _dump(request):
        _, state, port, remote_port, address, remote, queued, inode = _INET.unpack_from(body)
        size = 4 if family == socket.AF_INET else 16
        info = _attributes(body, _INET.size).get(_TCP_INFO, b"").ljust(_TCP_FIELDS.size, b"\0")
        sent_ago, received_ago, sent, received = _TCP_FIELDS.unpack_from(info)
        ends = (
            _address(address[:size], int.from_bytes(port)),
            _address(remote[:size], int.from_bytes(remote_port)),
        )
        yield inode, Socket(state, *ends, queued, 0, sent, received, sent_ago / 1000, received_ago / 1000)


def _unix() -> Iterator[tuple[int, Socket]]:
    for body in _dump(struct.pack("=B3xI4xI8x", socket.AF_UNIX, _STATES, _UNIX_SHOW)):
        _, state, inode = _UNIX.unpack_from(body)
        told = _attributes(body, _UNIX.size)
        peer, queued = (
            struct.unpack_from("=I", told.get(key, bytes(4)))[0] for key in (_UNIX_PEER, _UNIX_QUEUES)
        )
        path = os.fsdecode(told.get(_UNIX_NAME, b"").rstrip(b"\0").replace(b"\0", b"@"))
        yield inode, Socket(state, path, queued=queued, peer=peer)


def _dump(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(2)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP, 0, 0) + request)
        count = 0
        while count < _MOST:
            data, at = kernel.recv(65536), 0
            while at < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, at)
                if kind != _BY_FAMILY:  # The end, or a family that this kernel lacks.
                    return
                yield data[at + _HEADER.size : at + length]
                at, count = at + _aligned(length), count + 1


def _attributes(body: bytes, at: int) -> dict[int, bytes]:
    found = {}
    while at < len(body):
        length, kind = _ATTRIBUTE.unpack_from(body, at)
        found[kind] = body[at + _ATTRIBUTE.size : at + length]
        at += _aligned(max(length, _ATTRIBUTE.size))
    return found


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def _listed(pid: int, table: str) -> Iterator[tuple[int, Socket]]:
    def address(text: str) -> str:
        host, port = text.split(":")
        words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
        return _address(struct.pack(f"={len(words)}I", *words), int(port, 16))

    for line in procfs.read(f"/proc/{pid}/net/{table}", 180 * _MOST).decode().splitlines()[1:]:
        words = line.split()
        if len(words) > 9 and 1 << (state := int(words[3], 16)) & _STATES:
            queued = int(words[4].partition(":")[2], 16)
            yield int(words[9]), Socket(state, address(words[1]), address(words[2]), queued)


def _address(packed: bytes, port: int) -> str:
    packed = packed.removeprefix(bytes(10) + b"\xff\xff")  # IPv4 as an IPv6 socket has it.
    if len(packed) == 4:
        return f"{socket.inet_ntoa(packed)}:{port}"
    return f"[{socket.inet_ntop(socket.AF_INET6, packed)}]:{port}"
