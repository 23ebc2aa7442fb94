"""The torch adapter on a stand-in for each version of NCCL's backend.

One process plays each rank of a job in turn, up to where that rank would stand still. What it has published then
goes to the real diagnosis, with what its stacks would show.
"""

import importlib.util
from pathlib import Path

import pytest

from heartbeat.core.diagnosis.group import diagnose
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.waits import DEVICE
from tests.core.world import standing_rank
from tests.harness import missing
from tests.worker.nccl_stand_in import VERSIONS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

SET_UP = f"""
    sys.path.append({str(Path(__file__).parent)!r})
    import torch, torch.distributed as dist
    from nccl_stand_in import StandIn
    nccl = StandIn()
    heartbeat.auto()
    from heartbeat.instrument.adapter import running
    from heartbeat.instrument.torch import groups, recorder, training
    import itertools
    groups._STANDSTILL, recorder.monotonic = 0.0, itertools.count(1e12).__next__  # No test waits for either.

    def join(version, rank, size=3):
        global sampler
        if dist.is_initialized():
            assert nccl.backend.cuda_calls == 0
            dist.destroy_process_group()
        nccl.join(version, rank, size)
        sampler = training.current().before_step.__self__
        sampler.pause()
        for _ in range(5):
            reduce()
        nccl.backend.catch_up()

    def reduce(size=4):
        dist.all_reduce(torch.ones(size))

    def batch(*calls):
        dist.group.WORLD._start_coalescing(torch.device("cpu"))
        for call, peer in calls:
            call(torch.ones(1), peer)
        dist.group.WORLD._end_coalescing(torch.device("cpu"))
"""
OWN_CODE, ON_DEVICE = Sighting(doing=Doing.STILL), Sighting(doing=Doing.WAITING, call=DEVICE)
IN_BARRIER = Sighting(doing=Doing.WAITING, call="barrier")
SEES_COMPLETIONS = ("2.11", "2.15")


def test_each_version(stage):
    if importlib.util.find_spec("torch") is None:
        missing("the Python package torch")
    worker = stage.puppet(SET_UP, {"OMP_NUM_THREADS": "1"})

    def verdict(version, *ranks):
        members = []
        for number, (code, sighting) in enumerate(ranks):
            assert not worker.run(f"join({version!r}, {number})\n{code}\nsampler.publish_last()")
            members.append(standing_rank(number, len(ranks), sighting, waits=stage.one().waits))
        return diagnose(members, 0.0, whole_fleet=True)

    one, three, hangs = ("reduce()", ON_DEVICE), ("reduce(); reduce(); reduce()", ON_DEVICE), ("", OWN_CODE)
    for version in VERSIONS:
        # A loader hangs. The counts are enough, and the hosts of the others may have run ahead by any amount.
        assert verdict(version, one, hangs, three).culprits == ("rank-1",), version
        unread = [(code, Sighting()) for code in ("reduce()", "", "reduce()")]
        assert verdict(version, *unread).culprits == ("rank-1",), version

        # A graph is captured, and its replays are not counted.
        captured = "nccl.backend.capturing = True; reduce()"
        found = verdict(version, (captured, ON_DEVICE), (captured, OWN_CODE), (captured, ON_DEVICE))
        assert found.culprits == ("rank-1",), version
        assert verdict(version, ("", ON_DEVICE), hangs, ("", ON_DEVICE)).culprits == ("rank-1",), version

        # The network fails. The rank that happens to wait for its device first has done nothing wrong.
        found = verdict(version, three, one, three)
        assert (found.state, found.culprits) == ("stalled", ()), version
        assert ("the network or a device" in found.summary) == (version in SEES_COMPLETIONS), version

        # The middle stage's later send has finished, and its earlier receive has not.
        send, receive = "dist.isend(torch.ones(1), {})\n".format, "dist.irecv(torch.ones(1), {})\n".format
        middle = 2 * (receive(0) + send(2)) + "nccl.backend.catch_up()"
        found = verdict(version, (send(1), OWN_CODE), (middle, ON_DEVICE), (3 * receive(1), ON_DEVICE))
        assert found.culprits == ("rank-0",), version
        assert found.verdicts["rank-2"].waiting_for == ("rank-1",), version

        # Transfers, of which the ranks make different numbers, are not taken for collectives.
        ends = "batch((dist.isend, 1)); reduce()", "batch((dist.irecv, 0)); batch((dist.irecv, 2))"
        found = verdict(version, (ends[0], ON_DEVICE), (ends[1], OWN_CODE), (send(1) + "reduce()", ON_DEVICE))
        assert found.culprits == ("rank-1",), version
        assert {c.entered for c in stage.one().waits.channels if c.name == "0"} == {6}, version

        found = verdict(version, one, one, ("reduce(9)", ON_DEVICE))
        assert found.culprits == ("rank-2",), version
        assert "rank-2 called all_reduce of 9 float at" in found.summary, version
        assert "2 ranks called all_reduce of 4 float" in found.summary, version

        # DDP starts its collectives in C++, where no hook sees them.
        native = ("nccl.backend.collective()", ON_DEVICE)
        found = verdict(version, native, ("dist.barrier()", IN_BARRIER), native)
        assert found.culprits == ("rank-1",) and "rank-1 called barrier at" in found.summary, version
        assert not verdict(version, native, one, native).finding.deadlock, version

    # A running job never reads a device's status, and a large one that stands still reads it seldom.
    worker.run("""
        groups._STANDSTILL, now = 1e9, 0.0
        recorder.monotonic = lambda: now
        join("2.11", 0, size=100_000)
        sampler.resume()
        for _ in range(20):
            reduce(); sampler._sample()
        sampler.pause()
        assert nccl.backend.status_bytes == 0
        groups._STANDSTILL = 0.0
        for tick in range(200):
            now = tick / 20
            sampler.publish_last()
        assert 0 < nccl.backend.status_bytes / now < 600_000
    """)

    # A hook has moved. The job goes on, and the counts that would now stand still are taken back.
    worker.run("del type(nccl.backend)._get_sequence_number_for_group; reduce()")
    assert stage.one().attributes["adapter off: torch"].startswith("a hook has moved")
    assert worker.run("print(running('torch'))") == "None" and stage.one().waits is None
