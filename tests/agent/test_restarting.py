"""Restarts of a hung job: on all its hosts, and only for as long as they help."""

import pytest
from msgspec.structs import replace

from heartbeat.core.fleet.advice import advice_for
from heartbeat.core.policy.restarts import Reach, Restarts
from tests.core.world import World, rank
from tests.harness import PATIENCE, until


def resumed(step, checkpoint=None):
    return Reach(step, True, checkpoint)


@pytest.mark.parametrize(
    ("starts", "stalled", "hopeless"),
    [
        ([Reach(120), resumed(120), resumed(110)], True, True),
        ([Reach(120), resumed(120, 100), resumed(120, 100), resumed(120, 100)], False, True),
        ([Reach(120), resumed(120), resumed(121), resumed(121)], True, False),
        ([Reach(900, checkpoint=100), resumed(300, 200), resumed(500, 400)], True, False),
        ([Reach(120, checkpoint=100), Reach(20), Reach(20), Reach(20)], True, True),
        ([Reach(5000), Reach(3000), Reach(2000), Reach(1000)], True, False),  # Each may have resumed.
        ([Reach(50, checkpoint=40)] * 4, True, False),
        ([Reach(1)] * 4, False, False),  # It dies after each task.
        ([Reach(7, whole_job=True)] * 3, False, True),
        ([Reach(9), Reach(), Reach()], True, True),
        ([Reach(9), Reach(), Reach()], False, False),  # Its database is down.
        ([Reach()] * 4, True, False),
        ([Reach(9), Reach(9), None, Reach(9), Reach(9)], True, False),
    ],
)
def test_when_restarts_are_given_up(starts, stalled, hopeless):
    restarts, unlimited = Restarts(stall_code=75, in_vain_code=76), Restarts(most_in_vain=0)
    for reach in starts:
        assert not restarts.hopeless
        restarts.note(reach, stalled=stalled)
        unlimited.note(reach, stalled=stalled)
    assert (restarts.hopeless, unlimited.hopeless) == (hopeless, False)
    assert restarts.exit_code(stalled=stalled) == (76 if hopeless else 75 if stalled else None)


def test_only_the_ranks_that_stood_with_the_hung_one_are_told_to_follow():
    world = World()
    hung = replace(rank(0, "stalled", marks=1, world=5), given_up_at_age=500.0)
    waits, goes_on = rank(1, "stalled", world=5), rank(2, world=5)
    died = replace(rank(3, "crashed", world=5), lost_peer=True)
    world.hear("a", hung)
    world.hear("b", waits, goes_on)
    world.wait(20)
    of_the_next_run = replace(rank(4, "stalled", world=5), age=15.0)
    world.hear("c", died, of_the_next_run)
    world.wait(1)

    def told(agent):
        (advice,) = advice_for(world.watched(agent), world.roster.groups)
        return advice.given_up

    assert [told(agent) for agent in "abc"] == [(), (waits.incarnation,), (died.incarnation,)]


HANGS_AT_STEP_3 = """
    import time, heartbeat
    print("start", file=open("starts", "a"), flush=True)
    for step in range(1, 4):
        heartbeat.beat(step=step)
    with heartbeat.phase("work", timeout=0.2):
        time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("action", "code", "starts"), [("kill", 75, 1), ("restart", 76, 2)])
def test_the_exit_code_tells_a_stall_from_restarts_that_do_not_help(lab, action, code, starts):
    options = ["--on-stall", action, "--max-restarts", "50", "--no-progress-restarts", "1"]
    options += ["--stall-exit-code", "75", "--no-progress-exit-code", "76"]
    sidecar = lab.daemon("run", *options, "--", *lab.script(HANGS_AT_STEP_3))
    assert sidecar.process.wait(2 * PATIENCE) == code
    assert (lab.folder / "starts").read_text().count("start") == starts
    assert ("1 restart brought no further step" in sidecar.log.read_text()) == (action == "restart")


RANK = """
    import os, sys, time, heartbeat
    from pathlib import Path
    from heartbeat.worker import channels, lockstep

    rank = int(sys.argv[1])
    again = Path(f"began-{rank}").exists()
    Path(f"began-{rank}").write_text(str(os.getpid()))
    lockstep.join(rank, 3)
    while again or not Path("hang").exists():
        heartbeat.beat()
        time.sleep(0.05)
    with heartbeat.phase("step", timeout=1):
        channels.publish([channels.Channel("0", "0-2", 9 + bool(rank), 9)], channels.PEERS * bool(rank))
        # Rank 0 hangs. Rank 1 waits for good, as on NCCL, and rank 2 dies once its peer has, as on gloo.
        peer = Path("/proc", Path("began-0").read_text())
        while rank < 2 or peer.exists():
            time.sleep(0.02)
        os._exit(1)
"""


@pytest.mark.slow
def test_a_job_on_several_hosts_restarts_as_a_whole(lab):
    monitor, command = lab.daemon("monitor", "--accept", "--interval", "500ms"), lab.script(RANK)
    options = ["--group", "job", "--report-to", monitor.address, "--on-stall", "restart"]
    hosts = [lab.daemon("run", *options, "--name", f"host{n}", "--", *command, str(n)) for n in range(3)]

    def running(restarts):
        ranks = [worker for worker in monitor.workers().values() if worker["rank"] is not None]
        return [(worker["state"], worker["restarts"]) for worker in ranks] == [("healthy", restarts)] * 3

    until(lambda: running(0), monitor.describe)
    (lab.folder / "hang").touch()
    until(lambda: running(1), monitor.describe, timeout=2 * PATIENCE)
    assert ["another host" in host.log.read_text() for host in hosts] == [False, True, True]
