"""Where the threads of a worker and its children are."""

from dataclasses import dataclass

# Suspended tasks are listed among the threads, with a name such as "asyncio: 3 tasks".
TASKS_NAME = "asyncio: "


@dataclass(frozen=True, slots=True)
class Frame:
    function: str
    file: str
    line: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Thread:
    pid: int
    id: int = 0  # The system's id.
    name: str = ""
    holds_gil: bool = False
    frames: tuple[Frame, ...] = ()  # Innermost first.

    @property
    def is_task(self) -> bool:
        """Whether it stands for suspended tasks of an event loop, and is no thread of the system."""
        return not self.id and self.name.startswith(TASKS_NAME)


@dataclass(frozen=True, slots=True, kw_only=True)
class Process:
    pid: int
    command: str = ""
    status: str = ""  # Running, sleeping, stopped, disk-sleep and so on.
    waits_in: str = ""  # The kernel function in which it sleeps.
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    rank: int | None = None  # In its job, by the launcher's variables. A rank's own children have it too.
    peer_wait: str = ""  # The call in which it waits for other ranks, such as "barrier", or "device".


@dataclass(frozen=True, slots=True, kw_only=True)
class Stacks:
    """The stacks of one worker, or in `error` why there are none and how to get them."""

    worker: str
    group: str
    time: float = 0.0
    threads: tuple[Thread, ...] = ()
    processes: tuple[Process, ...] = ()
    location: str = ""  # The user's own innermost line: "train.py:44".
    error: str = ""
