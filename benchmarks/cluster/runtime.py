"""Stands in for runc: joins a cgroup, makes a root of its own, gives up rights, and becomes the container's command.

Its one argument is a JSON file that `containers.py` has written. It is run by its path, in the pod's namespaces.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys

_NEW_MOUNTS, _NEW_CGROUP, _NEW_HOSTNAME = 0x20000, 0x2000000, 0x4000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE, _DETACH = 1, 32, 0x1000, 0x4000, 0x40000, 2

libc = ctypes.CDLL(None, use_errno=True)


def check(result, what):
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, kind="", flags=0):
    if not os.path.exists(target):
        os.makedirs(target)
    check(libc.mount(source.encode(), target.encode(), kind.encode(), flags, None), target)


def make_room(root, target):
    """An image has a layer in which a mount point can be made, and this machine's folders are read-only.

    So the nearest folder above a missing mount point is replaced by one in memory that has the same entries.
    """
    folder = target
    while not os.path.lexists(root + folder):
        folder = os.path.dirname(folder)
    if folder == target or not os.statvfs(root + folder).f_flag & os.ST_RDONLY:
        return
    mount("tmpfs", root + folder, "tmpfs")
    for entry in os.scandir(folder):
        if entry.is_symlink():
            os.symlink(os.readlink(entry), root + entry.path)
            continue
        if not entry.is_dir():
            open(root + entry.path, "w").close()
        mount(entry.path, root + entry.path, flags=_BIND)
        mount("none", root + entry.path, flags=_BIND | _REMOUNT | _READ_ONLY)


def main(spec):
    with open(f"{spec['cgroup']}/cgroup.procs", "w") as members:
        members.write("0")
    check(libc.unshare(_NEW_MOUNTS | _NEW_HOSTNAME | _NEW_CGROUP * spec["private_cgroups"]), "unshare")
    socket.sethostname(spec["hostname"])
    os.umask(0o022)
    root = spec["root"]
    mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    for path, kind in (
        ("", "tmpfs"),
        ("/proc", "proc"),
        ("/sys", "sysfs"),
        ("/dev", "tmpfs"),
        ("/dev/shm", "tmpfs"),
    ):
        mount(kind, root + path, kind)
    os.mkdir(f"{root}/tmp")
    os.chmod(f"{root}/tmp", 0o1777)
    for source, target, read_only in spec["mounts"]:
        make_room(root, target)
        if not os.path.isdir(source) and not os.path.lexists(root + target):
            os.makedirs(os.path.dirname(root + target), exist_ok=True)
            open(root + target, "w").close()
        mount(source, root + target, flags=_BIND)
        if read_only:
            mount("none", root + target, flags=_BIND | _REMOUNT | _READ_ONLY)
    os.chdir(root)
    subprocess.run(["pivot_root", ".", "."], check=True)
    check(libc.umount2(b".", _DETACH), "umount")
    os.chdir("/")
    if spec["read_only"]:
        mount("none", "/", flags=_BIND | _REMOUNT | _READ_ONLY)
    os.execvpe(spec["command"][0], spec["command"], spec["env"])


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        main(json.load(file))
