"""Finds a container's processes by its cgroup, so that no process of any other container is looked at.

Every runtime names that cgroup after the container's id, beneath one that the kubelet has made for the pod:

| Driver | containerd | CRI-O |
|---|---|---|
| cgroupfs | `pod<uid>/<id>` | `pod<uid>/crio-<id>` |
| systemd | `kubepods-pod<uid>.slice/cri-containerd-<id>.scope` | `kubepods-pod<uid>.slice/crio-<id>.scope` |

Where kubelet and containerd have different drivers it is `kubepods-pod<uid>.slice:cri-containerd:<id>`. CRI-O's own
process for a container is in `crio-conmon-<id>`, which is not the container. All of this blocks.
"""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.probes.kernel_files import text_of

_CONTAINER = re.compile(r"(?:.*[-:])?(?<!conmon-)([0-9a-f]{64})(?:\.scope)?")
_MOST_CGROUPS = 50_000


class Process(NamedTuple):
    pid: int
    stat: procfs.Stat


def hierarchies(mountinfo: str) -> list[Path]:
    """Where version 2 is mounted, and the one controller of version 1 that every kubelet needs."""
    found = []
    for line in mountinfo.splitlines():
        mount, _, kind = (part.split() for part in line.partition(" - "))
        if kind[0] == "cgroup2" or (kind[0] == "cgroup" and "memory" in kind[-1].split(",")):
            found.append((kind[0], Path(mount[4])))
    # A host that has both keeps its containers in version 1.
    return [point for _, point in sorted(found)]


def container_of(cgroup: Path) -> str:
    """The id in its name, if it is a container's."""
    match = _CONTAINER.fullmatch(cgroup.name)
    return match[1] if match else ""


def locate(ids: Collection[str], roots: Collection[Path]) -> dict[str, Path]:
    """The cgroup of each of these containers that has one."""
    found: dict[str, Path] = {}
    folders = list(reversed(list(roots)))
    for _ in range(_MOST_CGROUPS):
        if not folders or len(found) == len(ids):
            break
        folder = folders.pop()
        if (id := container_of(folder)) in ids:
            found.setdefault(id, folder)
        elif not (id and "kubepods" in str(folder)):  # A node may itself be a container, as under kind.
            folders += _beneath(folder)
    return found


def pids_in(cgroup: Path) -> set[int]:
    """With those of the cgroups beneath it. A process outside our pid namespace is listed as 0, or not at all."""
    own = {int(word) for word in text_of(cgroup / "cgroup.procs").split()} - {0}
    return own.union(*map(pids_in, _beneath(cgroup)))


def first_process(cgroup: Path) -> Process | None:
    """The container's command. Those of `kubectl exec` and of probes have no parent inside either, but are younger."""
    pids = pids_in(cgroup)
    stats = ((pid, procfs.stat(f"/proc/{pid}")) for pid in pids)
    tops = [Process(pid, stat) for pid, stat in stats if stat and stat.parent not in pids]
    return min(tops, key=lambda top: (top.stat.born, top.pid), default=None)


def pod_around(cgroup: Path, uid: str) -> Path | None:
    """The pod's cgroup, if the container's is beneath it. systemd spells the dashes of the uid as underscores."""
    return cgroup.parent if uid in cgroup.parent.name.replace("_", "-") else None


def pids_of_pod(cgroup: Path, uid: str) -> set[int]:
    """Those of a container, and of the other containers of its pod."""
    if pod := pod_around(cgroup, uid):
        return pids_in(pod)
    siblings = (other for other in _beneath(cgroup.parent) if uid in other.name.replace("_", "-"))
    return pids_in(cgroup).union(*map(pids_in, siblings))


def containers_in(pod: Path) -> Iterator[Path]:
    return filter(container_of, _beneath(pod))


def _beneath(folder: Path) -> list[Path]:
    try:
        # A cgroup has dozens of files, and its count of links tells whether it has anything else.
        if os.stat(folder).st_nlink == 2:
            return []
        with os.scandir(folder) as entries:
            return [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
