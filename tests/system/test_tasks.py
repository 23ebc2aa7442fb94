import asyncio

from heartbeat.system.tasks import keep_running, keep_thread, spawn
from tests.harness import PATIENCE


def test_a_fault_in_a_task_is_logged_while_someone_still_holds_the_task(caplog):
    async def fail():
        raise KeyError("boom")

    async def scenario():
        held = set()
        task = spawn(fail(), "the delivery", held)
        assert held == {task}
        await asyncio.wait([task])
        assert not held
        assert "a fault in the delivery" in caplog.text and "boom" in caplog.text

    asyncio.run(scenario())


def test_a_loop_starts_again_after_a_fault_but_not_after_it_is_cancelled(caplog):
    faults = [KeyError("boom"), asyncio.CancelledError()]

    async def scenario():
        recovered = asyncio.Event()

        async def loop():
            if faults:
                raise faults.pop()
            recovered.set()
            await asyncio.Future()

        task = keep_running(loop, "the upkeep")
        await recovered.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(asyncio.wait_for(scenario(), PATIENCE))
    assert caplog.text.count("a fault in the upkeep, which starts again") == 2


def test_a_thread_starts_again_after_a_fault_and_ends_when_its_work_returns(caplog):
    runs = []

    def loop():
        runs.append(1)
        if len(runs) == 1:
            raise KeyError("boom")

    thread = keep_thread(loop, "heartbeat-file")
    thread.join(PATIENCE)
    assert (thread.is_alive(), len(runs)) == (False, 2)
    assert "a fault in heartbeat-file" in caplog.text
