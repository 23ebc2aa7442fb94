"""Three ranks that meet in collective calls."""

import itertools
import random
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


def skipped_broadcast():
    """Rank 0 fails to read the next input, and goes on to the clean-up without the broadcast."""
    try:
        for step in itertools.count():
            time.sleep(0.2)
            if world.rank == 0 and step == 30:
                mark()
                raise FileNotFoundError("input-30")
            print(world.bcast(step))
    except OSError as error:
        print(error)
    world.Barrier()  # here: skipped_broadcast


def long_input():
    """Healthy. Before the first step, rank 0 downloads the input for ten minutes, and the others wait for it."""
    mesh = None
    if world.rank == 0:
        mark()
        mesh = urlopen(f"{UPSTREAM}/file").read()
    print(len(world.bcast(mesh)))


def monte_carlo():
    """Healthy. Every rank draws samples for many minutes before the only sum."""
    world.Barrier()
    mark()
    hits = 0
    for _ in range(10**10):
        hits += random.random() ** 2 + random.random() ** 2 < 1
    print(world.reduce(hits))


chosen(globals())()
