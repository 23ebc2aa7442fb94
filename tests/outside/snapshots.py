"""Builders of made-up snapshots, and what the reasoning makes of them."""

from msgspec.structs import replace

from heartbeat.agent.outside.reasoning import sightings
from heartbeat.agent.outside.snapshot import (
    Call,
    End,
    Place,
    Process,
    Snapshot,
    Spot,
    Thing,
    Thread,
    Usage,
    Wait,
)
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.outside.worker import Patience

NOW, THEN = 1000.0, 900.0
BUSY, WRITING = Usage(user=1.0), Usage(system=0.1, written=5e6, writes=5)
FUTEX = Wait(Call.FUTEX, address=1)
LISTENS = Wait(Call.IO, "accepting on", (End(Thing.LISTENER, "port 80"),))


def at(line, spot=Spot.OTHER, **more):
    return Place(spot=spot, location=f"job.py:{line}", **more)


def parked(id, wait, place=None, **more):
    return Thread(id=id, ran_at=THEN, parked=True, wait=wait, place=place, **more)


def awake(id, place=None, usage=Usage(), **more):  # noqa: B008
    return Thread(id=id, ran_at=NOW, place=place, usage=usage, **more)


def sleep(seconds):
    return Wait(Call.SLEEP, timeout=seconds)


def pipe(*holders, writing=False):
    end = End(Thing.PIPE, "a pipe", writing, holders)
    return Wait(Call.IO, "writing to" if writing else "reading", (end,))


def connection(*holders, timeout=None, **end):
    return Wait(Call.IO, "reading", (End(Thing.SOCKET, "the peer db:5432", False, holders, **end),), timeout)


def child(pid):
    return Wait(Call.CHILD, holders=(pid,))


def process(*threads, worker="w", **more):
    python = any(thread.place for thread in threads)
    holders = tuple(thread.id for thread in threads if thread.place and thread.place.has_lock)
    usage = Usage(*map(sum, zip(*(thread.usage for thread in threads), strict=True)))
    more = {"active": True, "python": python, "usage": usage, "lock_holders": holders} | more
    return Process(pid=threads[0].id, name="job", worker=worker, threads=threads, **more)


def see_all(*processes, patience=None, **subject):
    """The first process of each worker is its own, and the parent of its others."""
    families = {}
    for one in processes:
        families.setdefault(one.worker, []).append(one.pid)
    whole = {}
    for one in processes:
        family = tuple(families[one.worker])
        children = one.children or (family[1:] if one.pid == family[0] else ())
        whole[one.pid] = replace(one, family=family, children=children)
    subjects = [Subject(worker, pids[0], **subject) for worker, pids in families.items() if worker]
    return sightings(Snapshot(NOW, whole), subjects, patience or Patience())


def see(*processes, **subject):
    return see_all(*processes, **subject)["w"]


CONSUMES, IN_BARRIER = at(9, Spot.GET, heads_loop=True), at(4, Spot.PEERS, call="barrier")
