"""When a queue on a socket is work that waits."""

import pytest

from heartbeat.agent.outside.backlogs import Backlogs, Written
from heartbeat.agent.outside.kernel.sockets import Socket


def listener(queued):
    return Socket(10, "0.0.0.0:80", "0.0.0.0:0", queued)


def caller(state=1, local="10.0.0.1:80", **more):
    return Socket(state, local, "10.0.0.2:4000", **more)


def last(*looks, watched=("l",), attended=False, consumed=()):
    """The backlog after these looks, which are a second apart."""
    backlogs = Backlogs()
    return [backlogs.note(look, watched, attended, consumed, now) for now, look in enumerate(looks)][-1]


def test_connections_wait_from_when_the_last_was_taken():
    assert last({"l": listener(1)}, {"l": listener(2)}, {"l": listener(2)}).since == 0
    assert last({"l": listener(3)}, {"l": listener(2)}, {"l": listener(2)}).since == 1
    overloaded = [{"l": listener(128), f"c{n}": caller()} for n in range(3)]
    assert last(*overloaded).since == 2
    assert last({"l": listener(1)}, {"l": listener(0)}) is None


def test_a_port_that_has_never_been_served_has_no_backlog():
    assert last({"l": listener(5)}, {"l": listener(5)}, watched=()) is None


def test_bytes_wait_only_where_someone_should_be_reading_them():
    unread = {"l": listener(0), "c": caller(queued=70, received=70)}
    assert last(unread, unread).what == "70 bytes from 10.0.0.2:4000 not read"
    assert last(unread, unread, attended=True) is None
    assert last(unread, unread | {"c": caller(queued=70, received=9000)}).since == 1
    pooled = {"c": caller(local="10.0.0.1:50000", queued=70, received=70)}
    assert last(pooled, pooled) is None
    assert not last(pooled, pooled, consumed=("c",)).sure


def test_callers_that_gave_up_count_until_any_is_answered():
    left = {"l": listener(0)} | {key: caller(8, received=80, received_ago=40.0) for key in "ab"}
    assert last(left).since == -40
    assert last(left | {"b": caller(8, sent=500, received=80, sent_ago=40.0, received_ago=40.0)}) is None
    assert last(left | {"c": caller(sent=500, received=80, sent_ago=2.0, received_ago=3.0)}).since == -2
    assert last(left | {"b": caller(8, sent=500, received=80, sent_ago=39.0, received_ago=40.0)}) is None


def test_a_new_callers_bytes_do_not_displace_a_backlog_that_has_lasted():
    def after(seconds):
        left = {key: caller(8, received=80, received_ago=seconds) for key in "ab"}
        return last(left | {"l": listener(0), "c": caller(queued=1, received=80)})

    assert after(40.0).since == -40
    assert after(10.0).since == -10 and after(1.0).sure


def test_callers_that_leave_a_server_which_writes_nothing_were_not_answered():
    def after(written):
        backlogs, asking = Backlogs(), caller(received=80, received_ago=9.0)
        looks = ({"l": listener(0), f"c{n}": asking} for n in range(8))
        return [backlogs.note(look, ("l",), True, (), 100 + n, written(n)) for n, look in enumerate(looks)][
            -1
        ]

    assert after(lambda n: Written(500 + 8 * n, n)).since == 100
    assert after(lambda n: Written(500 * n, n)) is None and after(lambda n: None) is None
    assert after(lambda n: Written(8 * n, n)) is None  # A sink for logs, which never answers.
    assert after(lambda n: Written(-500 * n, n)) is None


def watch(arrivals, hold=999, seconds=200, others=None):
    """Looks every 2 s at a server that holds each request for so long. Gives the times at which it is overdue."""
    backlogs, overdue = Backlogs(), []
    for now in range(0, seconds, 2):
        held = {
            f"c{at}": caller(received=80, received_ago=now - at) for at in arrivals if 0 <= now - at < hold
        }
        backlog = backlogs.note({"l": listener(0)} | held | (others or {}), ("l",), True, (), now)
        if backlog and now - backlog.since > 60:
            assert backlog.standstill == "limited"
            overdue.append(now)
    return overdue, backlogs.held.doubtful


ANSWERED = {"a": caller(sent=500, received=80, sent_ago=1.0, received_ago=1.0)}


@pytest.mark.parametrize("others", [None, ANSWERED], ids=["all routes", "one route"])
def test_requests_that_pile_up_are_a_backlog_even_after_the_last_has_come(others):
    assert watch(range(0, 100, 2), others=others)[0] == list(range(64, 200, 2))


@pytest.mark.parametrize(
    ("arrivals", "hold"),
    [(range(0, 200, 2), 30), (range(-300, 200, 2), 300), (range(20), 999), (range(0, 200, 5), 999)],
    ids=[
        "new clients all the time",
        "of many ages at the first look",
        "clients that came together",
        "clients that join slowly",
    ],
)
def test_long_polls_are_no_backlog(arrivals, hold):
    assert watch(arrivals, hold)[0] == []


def test_a_held_request_is_doubtful_until_one_like_it_is_released_or_a_later_one_is_answered():
    assert watch([0, 1], seconds=40)[1] == (0, 1)
    assert watch([0, 30], hold=30, seconds=40)[1] == ()
    assert watch([0, 1], seconds=40, others=ANSWERED)[1] == ()
