"""What counts as a sign of work, on made-up snapshots."""

import pytest

from heartbeat.agent.outside.snapshot import (
    Call,
    End,
    Spot,
    Thing,
    Usage,
    Wait,
)
from tests.outside.snapshots import (
    BUSY,
    FUTEX,
    IN_BARRIER,
    WRITING,
    at,
    awake,
    child,
    parked,
    pipe,
    process,
    see,
)

HELPERS, LOADER = at(4, Spot.HELPERS), at(4, Spot.LOADER)
NATIVE = {"stacks_read": 3, "in_native_code": True}
SENDING = Wait(Call.IO, "writing to", (End(Thing.SOCKET, writing=True),))
SIGNS = {
    "it writes 5.0 MB/s": [process(awake(1, usage=WRITING))],
    "it reads 0.2 MB/s": [process(awake(1, usage=Usage(fetched=2e5, read=2e5, reads=20)))],
    "it sends 3.0 MB/s": [process(awake(1, usage=Usage(sent=3e6)))],
    "it sends over a socket": [process(awake(1, wait=SENDING, habitual=True))],
    "it computes, and its stack changes": [process(awake(1, at(4), Usage(user=0.1, queued=0.9), roams=True))],
    "it writes 9.0 MB/s": [process(awake(1, IN_BARRIER, Usage(written=9e6), roams=True))],
    "it computes in one long call": [process(awake(1, at(4), BUSY, **NATIVE))],
    "it waits for a thread or child that writes 5.0 MB/s": [
        process(parked(1, child(2))),
        process(awake(2, usage=WRITING)),
    ],
    "it waits for a thread or child that computes": [
        process(parked(1, FUTEX, HELPERS)),
        process(awake(2, at(9), BUSY)),
    ],
}
NO_SIGNS = {
    "sleeps between checks": [process(awake(1, at(4), roams=True))],
    "spins in a few lines": [process(awake(1, at(4), BUSY))],
    "spins in system calls": [process(awake(1, at(4), Usage(user=0.6, system=0.4), roams=True))],
    "spins in a collective": [process(awake(1, IN_BARRIER, Usage(user=1, sent=1e6), **NATIVE))],
    "spins for its GPU": [process(awake(1, at(4), BUSY, **NATIVE), has_gpu=True)],
    "rereads a small file": [process(awake(1, at(4), Usage(user=1, read=9e6, reads=2e5)))],
    "prints retries": [process(awake(1, usage=Usage(written=2e5, writes=5e3)))],
    "another thread logs": [process(parked(1, FUTEX, at(4, Spot.EVENT)), awake(2, usage=WRITING))],
    "its loader spins": [process(parked(1, pipe(2), LOADER)), process(awake(2, at(9), BUSY))],
    "it spins beneath a script": [process(parked(1, child(2))), process(awake(2, at(9), BUSY))],
}


@pytest.mark.parametrize("words", SIGNS)
def test_signs_of_work(words):
    assert see(*SIGNS[words], counted=True, threads=(1,)).work == {1: words}


@pytest.mark.parametrize("processes", NO_SIGNS.values(), ids=NO_SIGNS)
def test_waiting_in_any_manner_is_no_sign_of_work(processes):
    assert see(*processes, counted=True, threads=(1,)).work == {}
