"""Whether a process has joined a group of peers.

`srun` starts independent tasks and the ranks of one training job with the same variables, and
`torch.multiprocessing.spawn` gives its ranks none. Only what a process has done since tells that it is a rank.
"""

from collections import defaultdict
from collections.abc import Iterable

from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.sockets import sockets_of

# Torch names the threads that serve a process group. The kernel keeps 15 characters.
_THREADS = (b"pt_gloo_runloop", b"gloo_tcp_loop", b"pt_nccl_watchd", b"pt_nccl_heartb")
_MOST_ASKED = 4
_MOST_MAPS = 4 * 2**20


def has_joined(pid: int) -> bool:
    """Whether it has joined a torch process group or loaded MPI. Reading its memory map may block."""
    if _has_torchs_threads(pid):
        return True
    mapped = procfs.read(f"/proc/{pid}/maps", _MOST_MAPS)
    # Some builds of torch load an MPI library whether or not it is used.
    return b"/mpi4py/" in mapped or (b"/libmpi" in mapped and b"/libtorch" not in mapped)


def spawned_ranks(processes: Iterable[FollowedProcess]) -> list[int]:
    """The children of one process that make up a whole job, in the order of their start, which is that of their ranks.

    Empty if they have a connection to another host, or a sibling has ended, since then their numbers are not known.
    """
    siblings = defaultdict(list)
    for one in sorted(processes, key=lambda one: (one.stat.born, one.pid)):
        siblings[one.stat.parent].append(one)
    for children in siblings.values():
        threaded = [one.pid for one in children if one.stat.threads > 1]
        if len(threaded) < 2 or not any(map(_has_torchs_threads, threaded[:_MOST_ASKED])):
            continue
        ranks = list(filter(_has_torchs_threads, threaded))
        held = {target for pid in ranks for target in procfs.descriptors(pid).values()}
        own = (one for inode, one in sockets_of(threaded[0]).items() if f"socket:[{inode}]" in held)
        local = not any(one.remote and not (one.listens or one.peer) for one in own)
        if len(ranks) > 1 and local and not any(one.stat.ended for one in children):
            return ranks
    return []


def _has_torchs_threads(pid: int) -> bool:
    threads = procfs.numbers_in(f"/proc/{pid}/task", procfs.MOST_THREADS)
    return any(procfs.read(f"/proc/{pid}/task/{thread}/comm").startswith(_THREADS) for thread in threads)
