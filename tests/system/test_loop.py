import asyncio
import itertools
import threading
import time

import grpc
import pytest

from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.system.loop import LoopThread, Slices, in_turns, paced
from tests.harness import free_port


def test_a_turn_of_the_loop_takes_all_that_grpc_has_completed():
    """With one wake-up a turn, each operation beyond the few hundred that the socket holds costs a turn."""
    calls = 2000

    async def count_turns():
        async with grpc.aio.insecure_channel(
            f"127.0.0.1:{free_port()}", [("grpc.enable_http_proxy", 0)]
        ) as channel:
            refused = asyncio.gather(
                *(channel.unary_unary("/a/b")(b"") for _ in range(calls)), return_exceptions=True
            )
            turns = 0
            while not refused.done():
                time.sleep(0.005)  # Other work, which makes the turn a long one.
                await asyncio.sleep(0)
                turns += 1
            return turns

    thread = LoopThread("test")
    try:
        assert thread.run(count_turns(), 120) < calls / 4
    finally:
        thread.stop()


@pytest.mark.parametrize(
    ("away", "length"),
    [([0.005] * 30, 0.003), ([0.002] * 29 + [0.2], 0.026), ([0.08] * 30, 0.04), ([5.0] * 30, 0.05)],
    ids=["with time to spare", "one long turn", "full of pings", "paused"],
)
def test_a_pass_over_the_fleet_gets_a_share_of_a_busy_loop(away, length):
    slices = Slices()
    for seconds in away:
        slices.note_rest(seconds)
    assert slices.length == pytest.approx(length, rel=0.02)


def test_the_loop_has_a_turn_between_the_slices_of_different_passes():
    async def main():
        log = []

        async def one_pass():
            async for _ in paced(range(4)):
                time.sleep(0.051)  # Longer than any slice.
                log.append("slice")

        passes = asyncio.gather(*(one_pass() for _ in range(3)))
        while not passes.done():
            await asyncio.sleep(0)
            log.append("turn")
        return log

    in_a_row = [len(list(run)) for what, run in itertools.groupby(asyncio.run(main())) if what == "slice"]
    assert in_a_row == [3] + [1] * 9  # Only the first slices come together, since no pass has rested yet.


def test_a_computation_in_turns_lets_the_loop_run_and_gives_its_result_or_its_error():
    loop_ran = threading.Event()

    def count():
        return next("done" for _ in with_breaks(itertools.count()) if loop_ran.is_set())

    async def main():
        asyncio.get_running_loop().call_soon(loop_ran.set)
        assert await in_turns(count, "test") == "done"
        with pytest.raises(ZeroDivisionError):
            await in_turns(lambda: 1 / 0, "test")

    asyncio.run(main())


def test_a_computation_whose_caller_is_cancelled_is_not_left_standing():
    cancelled, ended = threading.Event(), threading.Event()

    def count():
        next(None for _ in with_breaks(itertools.count()) if cancelled.is_set())
        ended.set()

    async def main():
        task = asyncio.ensure_future(in_turns(count, "test"))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(main())
    assert ended.wait(60)
