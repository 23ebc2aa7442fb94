"""Three ranks, of which rank 0 has a task of its own."""

import time
from urllib.request import urlopen

from common import UPSTREAM, chosen, mark
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor

world = MPI.COMM_WORLD


def lone_open():
    """Only rank 0 opens the file for the results, with a call that is collective. The others have finished."""
    for step in range(30):
        time.sleep(0.2)
        print(world.allreduce(step))
    if world.rank == 0:
        mark()
        MPI.File.Open(world, "results", MPI.MODE_CREATE | MPI.MODE_WRONLY)  # here: lone_open


def _evaluate(candidate):
    for _ in range(20):
        urlopen(f"{UPSTREAM}/page").read()
        time.sleep(1)
    return candidate


def pool_map():
    """Healthy. Rank 0 waits in one `map`, while the others take 20 s over each candidate."""
    with MPICommExecutor() as pool:
        if pool:
            mark()
            print(list(pool.map(_evaluate, range(40))))


chosen(globals())()
