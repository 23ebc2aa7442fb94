"""How the core holds what is seen from outside against a worker, on simulated time."""

import math

import pytest

from benchmarks.accuracy.daemons import Agent
from heartbeat.agent.outside.subjects import subjects_of
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.observation import Activity, Observation, Position
from heartbeat.core.model.stance import Sighting
from heartbeat.core.progress.judge import Judge, JudgeSettings
from heartbeat.core.progress.pauses import Pauses


def judged(
    now=100.0, seen_at=100.0, standstill=Standstill.LOOP, deadline=60.0, settings=None, context=None, **seen
):
    sighting = Sighting(
        doing=Doing.STILL,
        what="it is parked",
        seen_at=seen_at,
        since=10.0,
        deadline=deadline,
        standstill=standstill,
    )
    observation = Observation(incarnation="1", name="w", started_at=0.0, pid=7, **seen)
    judge = Judge(JudgeSettings(**settings or {}))
    return judge.judge(observation, now, Pauses(0.0, math.inf), sighting=sighting, **context or {})


@pytest.mark.parametrize(
    "seen",
    [
        {"expects_progress": False},
        {},
        {"progress_at": 9.0, "rests": True, "coverage": Coverage.ADAPTER},
        {"progress_at": 9.0, "position": Position(1)},
    ],
    ids=["no counts", "starting", "between tasks", "in its first steps"],
)
def test_it_is_stalled_past_the_deadline_and_never_to_be_ended_for_that(seen):
    assert judged(69, 69, **seen).state != "stalled"
    report = judged(**seen)
    assert (report.state, report.actionable, report.inferred) == ("stalled", False, True)
    assert report.reason == "it is parked, for 90 s (deadline 60 s)"


def test_only_the_time_up_to_the_last_look_counts():
    assert judged(100, seen_at=65, expects_progress=False).state == "healthy"


def test_a_standstill_with_no_deadline_is_its_own_business():
    assert judged(1e6, 1e6, deadline=0.0, expects_progress=False).state == "healthy"


@pytest.mark.parametrize(
    "more",
    [
        {"progress_at": 9.0, "timeout": 300.0},
        {"progress_at": 9.0, "activities": (Activity("idle", 9.0, idle=True),)},
        {"progress_at": 9.0, "activities": (Activity("compile", 9.0, patient=True),)},
    ],
    ids=["declared", "says that it is idle", "long by nature"],
)
def test_what_a_worker_says_comes_first_unless_a_deadlock_is_proven(more):
    assert judged(**more).state != "stalled"
    report = judged(standstill=Standstill.DEADLOCK, **more)
    assert (report.state, report.actionable, report.declared) == ("stalled", False, False)


def test_a_declared_deadline_is_still_ground_to_act():
    report = judged(standstill=Standstill.DEADLOCK, progress_at=9.0, timeout=30.0)
    assert (report.actionable, report.inferred, report.stance.standstill) == (True, False, "deadlock")


def test_a_worker_that_was_told_to_stop_is_draining():
    assert judged(expects_progress=False, context={"draining": "a signal"}).state == "draining"


def test_a_deadlock_that_the_view_dates_later_than_the_counts_stays_the_same_standstill():
    """The view drops what it has seen of a worker when its standstill seems to be a new one."""
    agent, starts = Agent("a", JudgeSettings(), 0.0, Pauses(0.0, math.inf)), set()
    seen = Observation(
        incarnation="1", name="w", started_at=0.0, pid=7, progress_at=4.0, position=Position(20), timeout=60.0
    )
    deadlock = Sighting(
        doing=Doing.STILL, seen_at=11.0, since=7.0, deadline=3.0, standstill=Standstill.DEADLOCK
    )
    for now, sighting in (10.0, Sighting()), (11.0, deadlock):
        agent.poll([seen], now, {"1": sighting})
        starts |= {subject.stood_at for subject in subjects_of(agent.table)}
    assert (agent.table.reports[0].state, starts) == ("stalled", {4.0})
