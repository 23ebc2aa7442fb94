"""The state folders of an agent and a monitor of 0.2.0, stopped in the middle of trouble. They are never made again.

In the job `train`, rank-1 hangs and rank-0 waits. In `pool`, `dead` has crashed, `stuck` hangs and `kept` is held. Each
of the five has learned a long `save`. The monitor's rules `page` and `log` have fired.
"""

import asyncio
import math
import shutil
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.accuracy.daemons import Agent, Monitor
from heartbeat.agent.saved_workers import SavedWorkers
from heartbeat.core.model.observation import Observation
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.view import Kind
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.table import WorkerTable
from heartbeat.monitor import monitor as daemon
from heartbeat.monitor.events import EventLog
from heartbeat.monitor.history import History
from heartbeat.monitor.history.archive import Archive
from heartbeat.rpc.credentials import Access
from heartbeat.system.saved_rows import StoredRows
from tests.core.test_policy import HOOK, rules

SAMPLE = Path(__file__).with_name("state-0.2.0")
AGENT = "127.0.0.1:27411"
STOPPED_AT = 1798760950.0  # Unix time.
RULES = rules(
    {"name": "page", **HOOK}, {"name": "log", "when": "stalled", "groups": "train", "command": ["true"]}
)


@pytest.fixture
def opened(tmp_path):
    histories = []

    def history(role):
        histories.append(History(shutil.copytree(SAMPLE / role, tmp_path / role), retention=math.inf))
        return histories[-1]

    yield history
    for one in histories:
        one.close()


def still_there(saved, now, epoch=0.0):
    """What the records of the four living workers say to a new agent. `saved` are a monitor's rows, by name."""
    seen = []
    for name in "kept", "stuck", "rank-0", "rank-1":
        report, at = saved[name].report, saved[name].seen_at - epoch
        stuck = saved["rank-1" if report.lockstep else "stuck"]
        position = stuck.report.position
        fields = {
            key: getattr(report, key)
            for key in ("name", "group", "incarnation", "rank", "world_size", "lockstep")
        }
        seen.append(
            Observation(
                **fields,
                local_world_size=report.world_size,
                started_at=at - report.age,
                progress_at=now if name == "kept" else stuck.seen_at - epoch - stuck.report.progress_age,
                position=replace(position, marks_in_step=3) if name == "rank-0" else position,
            )
        )
    return seen


def roster(history):
    return {name: row for (_, name), row in StoredRows(history, "roster/1/", lambda: 0.0).load().items()}


@pytest.mark.parametrize("role", ["agent", "monitor"])
def test_its_events_and_incidents_open(opened, role):
    history, archive = opened(role), Archive(SAMPLE / role / "incidents")

    async def read():
        return [
            event async for batch, _ in EventLog(history).subscribe(after=0, follow=False) for event in batch
        ]

    events = asyncio.run(read())
    assert (history.problem, len(events)) == ("", history.last_sequence)
    last = {event.worker: event.state for event in events if event.kind is Kind.STATE}
    assert last == {
        "dead": "crashed",
        "kept": "healthy",
        "stuck": "stalled",
        "rank-0": "waiting",
        "rank-1": "stalled",
    }
    incidents = [archive.load(one.id) for one in archive.headlines()]
    assert [(one.culprits, one.ended) for one in incidents] == [
        ((n,), None) for n in ("dead", "rank-1", "stuck")
    ]
    assert all(one.workers and one.events for one in incidents)
    assert incidents[1].stacks[0].threads[0].frames[0].line == 9


def test_a_monitor_keeps_the_incidents_and_firings_and_resolves_them_in_the_end(opened):
    now, history = STOPPED_AT + 30, opened("monitor")  # With no epoch, the core's times are Unix times.
    monitor, saved = Monitor(now, RULES, whole_fleet=True), roster(history)
    for name, value in history.recall_all("").items():
        monitor.facts.remember(name, value)
    monitor.incidents = {one.id: one for one in Archive(SAMPLE / "monitor/incidents").headlines()}
    ids = set(monitor.incidents)
    monitor.restart(now, [AGENT])
    assert len(monitor.verdicts.members) == 5
    assert round(monitor.core.roster.find("pool", "kept").held_until - STOPPED_AT, -2) == 3600

    def run(seconds, agent=None, see=None):
        nonlocal now
        for _ in range(seconds):
            now += 1
            if agent:
                agent.poll(see(), now)
                monitor.hear(AGENT, agent.reply(), now)
            monitor.step(now)
            monitor.apply_rules(now)

    def anew():
        moving = replace(still_there(saved, now)[0], name="dead")
        return [
            replace(seen, incarnation=f"{seen.name}.2", started_at=restarted, progress_at=now)
            for seen in (*still_there(saved, now), moving)
        ]

    # The agent is being upgraded too. The new one calls nobody stalled until it has watched for a while.
    run(60)
    monitor.miss(AGENT, State.UNREACHABLE, now, now)
    run(10)
    agent = Agent("upgraded", JudgeSettings(), now, Pauses(now, math.inf))
    run(200, agent, lambda: still_there(saved, now))
    train = monitor.verdicts.groups["train"]
    assert (train.state, train.culprits, train.confirmed) == ("stalled", ("rank-1",), True)
    assert {id: one.ended for id, one in monitor.incidents.items()} == dict.fromkeys(ids)
    assert (monitor.decisions, len(monitor.policy.memory().spent)) == ([], 1)

    restarted = now
    run(10, agent, anew)
    assert sorted((d.verb, d.rule.name, d.group.name, d.id) for d in monitor.decisions) == [
        ("resolve", "page", "pool", "c0ac737a666ad004"),
        ("resolve", "page", "train", "4babb6c74e4af2f6"),
    ]
    assert (set(monitor.incidents), all(one.ended for one in monitor.incidents.values())) == (ids, True)


def test_a_sidecar_keeps_one_row_for_each_worker_and_tells_of_nothing_again(opened, tmp_path, monkeypatch):
    history, now = opened("agent"), time.monotonic()
    epoch = STOPPED_AT + 30 - now
    monkeypatch.setattr(time, "time", lambda: epoch + time.monotonic())
    table = WorkerTable(JudgeSettings(), Tuning().retention, now)
    rows = SavedWorkers(history, table, repr(["/srv/run/heartbeat/workers"]), list_ended=True)
    rows.restore(now)
    assert table.entries["pool", "dead"].report.state == "crashed"
    assert round(table.entries["pool", "kept"].held_until - now, -2) == 3500
    gaps = [entry.judge.learned()["gaps"]["save"][0][0] for entry in table.entries.values()]
    assert gaps == pytest.approx([2.75] * 5, abs=0.1)
    assert (len(history.recall_all("agent/")), history.recall_all("failures/")) == (5, {})

    async def start():
        folder, before = tmp_path / "agent/incidents", history.last_sequence
        monitor = daemon.Monitor(
            access=Access(), coordinator="", history=history, incidents=folder, embedded=True
        )
        await monitor.start()
        table.step(still_there(roster(opened("monitor")), now, epoch), now)
        rows.save(now)
        monitor.attach(AGENT, "node1", None, rows).report(table.reports, table.revision)
        await monitor.events.flush()
        events = [e async for batch, _ in monitor.events.subscribe(after=before, follow=False) for e in batch]
        incidents = await monitor.incidents.list()
        await monitor.stop()
        return events, incidents

    events, incidents = asyncio.run(start())
    # That release stored no verdict but a failure, so the other two are listed anew.
    assert sorted(event.worker for event in events) == ["kept", "rank-0"]
    assert [(one.culprits, one.ended) for one in incidents] == [
        ((n,), None) for n in ("stuck", "rank-1", "dead")
    ]
    shown = {name: row.verdict.state for (_, name), row in rows.load().items()}
    assert (shown["dead"], shown["stuck"], shown["rank-1"], len(history.recall_all("agent/"))) == (
        "crashed",
        "stalled",
        "stalled",
        5,
    )
