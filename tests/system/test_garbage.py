import asyncio
import gc
import sys
import weakref

from heartbeat.system import garbage
from heartbeat.system.loop import cancel


class Cycle:
    def __init__(self, size):
        self.itself, self.load = self, [object() for _ in range(size)]


def test_in_a_hang_the_heap_may_grow_further(monkeypatch):
    monkeypatch.setattr(garbage, "_CHECK_EVERY", 0)
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(blocks))
    monkeypatch.setattr(sys, "getallocatedblocks", lambda: blocks)
    blocks = 100

    async def scenario():
        nonlocal blocks
        task = asyncio.create_task(garbage.collect_on_growth(lambda: True))
        for size in (100, 200, 400):
            blocks = size
            for _ in range(10):
                await asyncio.sleep(0)
        await cancel([task])

    asyncio.run(scenario())
    assert collections == [400]


def test_old_garbage_is_collected_once_the_heap_has_grown(monkeypatch):
    monkeypatch.setattr(garbage, "_CHECK_EVERY", 0.001)

    async def scenario():
        task = asyncio.create_task(garbage.collect_on_growth())
        await asyncio.sleep(0)
        cycle = Cycle(sys.getallocatedblocks())
        gc.collect()  # Now it is old, and only a full collection finds it.
        alive = weakref.ref(cycle)
        del cycle
        async with asyncio.timeout(30):
            while alive():
                await asyncio.sleep(0.001)
        await cancel([task])

    before = gc.get_threshold()
    asyncio.run(scenario())
    assert gc.get_threshold() == before
