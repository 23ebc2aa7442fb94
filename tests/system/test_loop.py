import asyncio
import time

import grpc
import pytest

from heartbeat.system.loop import LoopThread, Slices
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
    [([0.05] * 30, 0.003), ([0.002] * 29 + [0.2], 0.003), ([0.14] * 30, 0.04), ([5.0] * 30, 0.05)],
    ids=["busy", "one long turn", "full of pings", "paused"],
)
def test_a_pass_over_the_fleet_gets_a_share_of_a_busy_loop(away, length):
    slices = Slices(0.0)
    for seconds in away:
        slices.resume(slices.ends_at, now := slices.ends_at + seconds)
    assert slices.ends_at - now == pytest.approx(length, rel=0.02)
