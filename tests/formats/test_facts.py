"""What version 1 of an agent and a monitor remembered in their stores. The sample is never made again."""

import json
import math
import time
from pathlib import Path

import pytest

from heartbeat.agent import saved_workers as agents
from heartbeat.core.fleet.core import MonitorCore
from heartbeat.core.model.target import Target
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.table import WorkerTable
from heartbeat.monitor import saved_fleet as monitors
from heartbeat.monitor.history import History


@pytest.fixture
def history():
    history = History(None)
    for key, value in json.loads(Path(__file__).with_name("facts-v1.json").read_text()).items():
        history.remember(key, value)
    return history


def test_a_monitor_gets_its_membership_and_holds_back(history):
    core = MonitorCore(whole_fleet=True, tuning_of=lambda group: Tuning(retention=math.inf))
    membership = core.membership
    now = 2e9  # With no epoch, the scheduler's times are Unix times.
    monitors.SavedFleet(history, core, now, history.watched_until).restore(
        membership.watch(Target("a", "127.0.0.1:27411")), now
    )
    dead, kept = membership.roster.find("pool", "dead"), membership.roster.find("pool", "kept")
    assert (dead.published.verdict.state, dead.report.reason, dead.restarts) == (
        "crashed",
        "ValueError: bad shape",
        1,
    )
    assert (kept.report.step, kept.watched.host, round(kept.held_until - kept.seen_at, -2)) == (
        11,
        "node1",
        3600,
    )


def test_an_agent_gets_its_endings_holds_and_learned_gaps_back(history):
    table = WorkerTable(JudgeSettings(), math.inf, 0.0)
    agents.SavedWorkers(history, table, "sample", list_ended=True).restore(time.monotonic())
    dead, kept = table.entries["pool", "dead"], table.entries["pool", "kept"]
    assert (dead.report.state, dead.restarts) == ("crashed", 1)
    assert math.isfinite(kept.held_until)
    assert kept.judge.learned()["gaps"]["save"][0][0] == 2.7
