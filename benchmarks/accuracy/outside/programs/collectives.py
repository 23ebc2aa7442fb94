"""Three ranks that meet in collective calls."""

import itertools
import time
from urllib.request import urlopen

from common import UPSTREAM, chosen, mark
from mpi4py import MPI

world = MPI.COMM_WORLD


def uneven_writes():
    """Each row is written collectively. At last rank 2 has one row more than the others."""
    for step in itertools.count():
        time.sleep(0.2)
        rows = 3 if world.rank == 2 and step == 30 else 2
        if rows == 3:
            mark()
        for _ in range(rows):
            world.Barrier()  # here: uneven_writes
        total = world.allreduce(rows)
        if world.rank == 0:
            print(step, total)


def long_input():
    """Healthy. Before the first step, rank 0 downloads the input for ten minutes, and the others wait for it."""
    mesh = None
    if world.rank == 0:
        mark()
        mesh = urlopen(f"{UPSTREAM}/file").read()
    print(len(world.bcast(mesh)))


chosen(globals())()
