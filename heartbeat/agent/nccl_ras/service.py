"""Finds NCCL's RAS service in the processes that we watch, and asks it.

From NCCL 2.24, a native thread in each process of a job listens on one shared port. Any of them answers for the whole
job, with the number of collectives that each rank has launched. It needs neither the GIL nor ptrace. The answer has a
form for programs from 2.28.7, and older versions are not asked.
"""

import socket
import time
from collections.abc import Collection

import msgspec
from msgspec import Struct

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.sockets import sockets_of

DEADLINE = 6.0  # For one whole conversation.
_PEERS_WITHIN = 2  # How long the service is to wait for the other processes.
_VARIABLE, _DEFAULT_PORT = "NCCL_RAS_ADDR", "28028"
_MOST_BYTES = 32 * 2**20
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Status(Struct, frozen=True):
    init_state: int = 0
    finalize_called: bool = False
    destroy_flag: bool = False
    abort_flag: bool = False


class Rank(Struct):
    host: str  # An IP address.
    pid: int  # As the process itself knows it.
    collective_counts: dict[str, int]
    status: Status = Status()


class Communicator(Struct):
    hash: str
    ranks: list[Rank]  # Those that have answered.
    secondary_hash: str = ""


class _Answer(Struct):
    communicators: list[Communicator]


def address_of(pid: int, watched: Collection[int]) -> tuple[str, int] | None:
    """Where that process serves, if every process that shares the port is one of the `watched`.

    The kernel gives a connection to any of them, and a job that is not ours is not ours to ask.
    """
    if procfs.link(f"/proc/{pid}/ns/net") != procfs.link("/proc/thread-self/ns/net"):
        return None
    port = procfs.environment(pid).get(_VARIABLE, "").rpartition(":")[2] or _DEFAULT_PORT
    listeners = {
        f"socket:[{inode}]": one.local
        for inode, one in sockets_of(pid).items()
        if one.listens and one.door == f"port {port}"
    }
    own = listeners.keys() & procfs.descriptors(pid).values() if listeners else set()
    if not own or listeners.keys() - {link for one in watched for link in procfs.descriptors(one).values()}:
        return None
    host = listeners[min(own)].rpartition(":")[0].strip("[]")
    return _LOOPBACK.get(host, host), int(port)


def ask(address: tuple[str, int], deadline: float = DEADLINE) -> list[Communicator] | None:
    """None if no answer that we understand has come in time."""
    until = time.monotonic() + deadline

    def receive(ending: bytes | None) -> bytes:
        data = bytearray()
        while ending is None or not data.endswith(ending):
            if (left := until - time.monotonic()) <= 0 or len(data) > _MOST_BYTES:
                raise TimeoutError
            connection.settimeout(left)
            if not (piece := connection.recv(2**16)):
                break
            data += piece
        return bytes(data)

    greeting = (
        (b"CLIENT PROTOCOL 2\n", b"SERVER PROTOCOL "),
        (b"TIMEOUT %d\n" % _PEERS_WITHIN, b"OK"),
        (b"SET FORMAT json\n", b"OK"),
    )
    try:
        with socket.create_connection(address, deadline) as connection:
            for command, expected in greeting:
                connection.sendall(command)
                if not receive(b"\n").startswith(expected):
                    return None
            connection.sendall(b"STATUS\n")
            return msgspec.json.decode(receive(None), type=_Answer).communicators
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def is_local(host: str) -> bool:
    """Whether this machine has that address. Nothing is sent, and no name is looked up."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            host, 0, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST
        )[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, ValueError):
        return False
    return True
