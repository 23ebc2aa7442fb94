"""Merging the answers of shards and of redundant monitors."""

from collections import Counter

from heartbeat.client.merge import Twins, merge_availability, merge_status
from heartbeat.client.server import Status
from heartbeat.core.model.incident import Availability
from heartbeat.core.model.states import State
from heartbeat.core.model.view import Event, Group, Kind, Worker


def worker(name, state="healthy", host="n1", **more):
    more = {"agent": f"{host}:7411", "group": "train", "pid": 10} | more
    return Worker(name=name, state=State(state), host=host, **more)


def answer(state, *workers, fleet_event="", **more):
    counts = dict(Counter(one.state for one in workers))
    group = Group(name=workers[0].group, state=State(state), counts=counts, **more)
    return Status(list(workers), [group], fleet_event)


def states(status):
    return [(one.name, one.state) for one in status.workers]


def test_redundant_monitors_list_a_worker_once_and_keep_one_diagnosis():
    workers = worker("rank-1", "stalled"), worker("rank-0", "waiting")
    first = answer("stalled", *workers, culprits=("rank-1",), summary="rank-1 stuck for 12 s")
    second = answer("stalled", *workers, culprits=("rank-1",), summary="rank-1 stuck for 13 s")
    assert merge_status([first, second]) == first


def test_a_sidecar_and_its_monitor_spell_the_agent_differently():
    own, far = worker("job", agent="127.0.0.1:7411"), worker("job")
    assert states(merge_status([answer("healthy", own), answer("healthy", far)])) == [("job", "healthy")]


def test_namesakes_on_other_hosts_or_sidecars_are_not_hidden():
    local = "127.0.0.1:7411"
    answers = [
        answer("healthy", worker("job", agent=local)),
        answer("crashed", worker("job", "crashed", host="n2", agent=local), summary="job crashed"),
        answer("healthy", worker("job", agent="127.0.0.1:7412", pid=11)),
    ]
    merged = merge_status(answers)
    assert [one.state for one in merged.workers] == ["crashed", "healthy", "healthy"]
    assert (merged.groups[0].state, merged.groups[0].summary) == ("crashed", "job crashed")


def test_the_monitor_that_is_in_touch_wins_in_either_order():
    cut_off = answer("unreachable", worker("job", "unreachable", pid=9), fleet_event="3 of 3 agents lost")
    fine = answer("healthy", worker("job"))
    assert merge_status([cut_off, fine]) == merge_status([fine, cut_off]) == fine
    assert merge_status([cut_off, cut_off]) == cut_off


def test_two_monitors_that_each_lost_another_agent_see_a_whole_group():
    first = answer("unreachable", worker("a"), worker("b", "unreachable", "n2"), culprits=("b",))
    second = answer("unreachable", worker("a", "unreachable"), worker("b", host="n2"), culprits=("a",))
    (group,) = merge_status([first, second]).groups
    assert (group.state, group.culprits, group.summary) == ("healthy", (), "2 healthy")


def test_a_target_that_one_monitor_never_heard_is_not_listed_beside_its_workers():
    silent = answer("unreachable", worker("n1:7411", "unreachable", group="default"))
    fine = answer("healthy", worker("job"))
    assert merge_status([silent, fine]) == fine


def test_a_group_split_over_shards_is_as_bad_as_its_worst_part():
    first = answer("healthy", worker("rank-0"), missing=("rank-1", "rank-2"))
    second = answer("frozen", worker("rank-1", "frozen", "n2"), culprits=("rank-1",), missing=("rank-0",))
    (group,) = merge_status([first, second]).groups
    assert (group.state, group.culprits, group.missing) == ("frozen", ("rank-1",), ("rank-2",))
    assert group.counts == {"healthy": 1, "frozen": 1}


def test_availability_is_that_of_the_daemon_that_watched_longest():
    def row(up):
        return Availability(worker="a", group="g", up_seconds=up, failing_seconds=1, failures=1)

    assert merge_availability([[row(5)], [row(50)], [row(7)]]) == [row(50)]


def test_an_event_told_by_two_monitors_is_new_once_but_a_repeat_is_new_again():
    def crash(time, **more):
        return Event(time=time, worker="a", group="g", previous=State.HEALTHY, state=State.CRASHED, **more)

    twins = Twins()
    told = [("one", 0), ("one", 1), ("two", 0.2), ("two", 1.2), ("two", 2), ("one", 100)]
    assert [twins.is_new(server, crash(time)) for server, time in told] == [1, 1, 0, 0, 1, 1]
    assert twins.is_new("two", crash(100, missed=3))
    assert all(twins.is_new(server, crash(100, kind=Kind.ACTION)) for server in ("one", "two"))
