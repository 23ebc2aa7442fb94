"""An agent polls less often only while that can delay no verdict on a stall."""

import pytest

from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.progress.calm import POLL_EVERY, POLL_WHEN_CALM, time_to_next_poll


def worker(state=State.HEALTHY, silence=0.1, deadline=10.0):
    return Report(name="w", group="g", incarnation="1", state=state, silence=silence, deadline=deadline)


def test_workers_that_make_progress_rest_or_have_ended_are_polled_less_often():
    workers = [worker(), worker(State.IDLE, 0, 0), worker(State.CRASHED, 0, 0)]
    assert time_to_next_poll(workers, unchanged_for=60) == POLL_WHEN_CALM
    assert time_to_next_poll(workers, unchanged_for=1) == POLL_EVERY


@pytest.mark.parametrize(
    "one",
    [
        worker(silence=6, deadline=600),
        worker(silence=1.1, deadline=2),
        worker(silence=0, deadline=0.5),
        *map(worker, (State.STARTING, State.STALLED, State.FROZEN, State.UNHEALTHY, State.DRAINING)),
    ],
)
def test_one_worker_near_a_deadline_or_in_trouble_quickens_the_polls(one):
    assert time_to_next_poll([worker(), one], unchanged_for=60) == POLL_EVERY
