"""Variables are inherited, identity is not: tells a worker from a child of one."""

from __future__ import annotations

import fcntl
import os
import sys

from heartbeat.worker import identity
from heartbeat.worker.record import folder, layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_MOST_ANCESTORS = 32
_MOST_CHILDREN = 2048


def introduce(name: str | None, group: str | None, forked: bool) -> dict[str, object]:
    """The notes that say who this process is. `name` and `group` are those given to `init`."""
    env = os.environ
    place = identity.placement(env)
    rank = place.rank if place else None
    own_name = fit(name or identity.worker_name(env, rank, sys.orig_argv))
    # What a child would inherit, or would get from running the same `init` again.
    origin = [env.get("HEARTBEAT_NAME", "")[: layout.NAME_LENGTH].encode(errors="replace").hex(), rank]
    notes: dict[str, object] = {"name": own_name, "group": fit(group or identity.group_name(env))}
    notes |= {"origin": origin, "child": False, "rank": None, "lockstep": False, "pool_of": 0}

    if parent := _reporting_ancestor():
        descriptor, theirs = parent
        if theirs.get("origin") == origin and (not name or own_name == theirs.get("given")):
            notes |= {"name": _child_name(theirs["name"], _take_number(descriptor)), "child": True}
            return notes | {"group": fit(group or theirs["group"])}
        os.close(descriptor)
        if theirs.get("origin", origin)[1] == rank:
            place = None  # It has a name of its own, but the rank is its parent's.
    elif (forked or _started_by_multiprocessing()) and not name:
        serves = _serves_a_pool() or (place and place.lockstep)
        if serves and rank == identity.launcher_rank(_variables_at_exec()):
            return notes | {"name": _child_name(own_name, os.getpid()), "child": True}
        if not place and _started_by_multiprocessing():
            # The parent may report later. It must find its name free, and the agent then sees the kinship.
            notes |= {"name": f"{own_name[:180]}-{os.getpid()}", "pool_of": os.getppid()}

    notes |= {
        "given": name and own_name,
        "lockstep": identity.in_lockstep(env, bool(place and place.lockstep)),
    }
    if place:
        notes |= {"rank": rank, "world_size": place.world_size, "local_world_size": place.local_world_size}
    return notes


def fit(name: str) -> str:
    return layout.clip(name.strip()[: layout.NAME_LENGTH], 4 * layout.NAME_LENGTH)


def _child_name(parent: str, number: int) -> str:
    return f"{parent[:180]}-child-{number}"


def _take_number(descriptor: int) -> int:
    """The lowest that no living sibling has, so that a loader's names do not pile up epoch by epoch."""
    for number in range(1, _MOST_CHILDREN):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError:
            continue
        return number  # The descriptor stays open, and the number taken, for life.
    return os.getpid()


def _reporting_ancestor() -> tuple[int, dict[str, Any]] | None:
    """An open descriptor of the record of the nearest one, and its notes."""
    try:
        import json

        where = folder.prepare()
        names = [name for name in os.listdir(where) if name.endswith(layout.SUFFIX)]
        for pid in _ancestors():
            for name in (name for name in names if name.startswith(f"{pid}-")):
                descriptor = folder.open_record(os.path.join(where, name))
                if folder.writer_of(descriptor) == pid and (notes := layout.read_notes(descriptor)):
                    return descriptor, json.loads(notes)
                os.close(descriptor)
    except (OSError, ImportError, ValueError):
        pass
    return None


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    for _ in range(_MOST_ANCESTORS):
        if pid <= 0:
            return
        yield pid
        with open(f"/proc/{pid}/stat", "rb") as file:
            pid = int(file.read().rpartition(b")")[2].split()[1])


def _started_by_multiprocessing() -> bool:
    module = sys.modules.get("multiprocessing.process")
    # While a spawned child imports the main module again, it does not know its parent yet.
    return bool(module and module.parent_process()) or "--multiprocessing-fork" in sys.orig_argv


def _serves_a_pool() -> bool:
    """Such a process waits between tasks and is ended by signal, whether or not its parent reports."""
    module = sys.modules.get("multiprocessing.process")
    target = getattr(module and module.current_process(), "_target", None)
    return getattr(target, "__module__", "") in ("multiprocessing.pool", "concurrent.futures.process")


def _variables_at_exec() -> dict[str, str]:
    """Without what the process has set since, as a function under `torch.multiprocessing.spawn` sets RANK."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return {}
    return {key: value for key, _, value in (entry.partition("=") for entry in entries)}
