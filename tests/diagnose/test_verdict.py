"""From the accounts of hosts to what is printed, with no process and no clock."""

from msgspec.structs import replace

from heartbeat.cli.diagnose.account import Account, Gap
from heartbeat.cli.diagnose.hosts import Answer
from heartbeat.cli.diagnose.verdict import Outcome, conclude
from heartbeat.cli.render.diagnosis import diagnosis_json, diagnosis_lines
from heartbeat.cli.render.terminal import Terminal
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.states import State
from heartbeat.core.text import private
from tests.diagnose.accounts import account, rank, worker

WAITING, STILL, WORKING = Doing.WAITING, Doing.STILL, Doing.WORKING
DOWN = Account(host="node2", gaps=[Gap("Connection refused", "start it")])


def verdict(*accounts, all_hosts=False):
    answers = [Answer(one, 5000.0, failed=one is DOWN) for one in accounts]
    return conclude(answers, 5000.0, 1e9, watched=5.0, all_hosts=all_hosts)


def text(found, everything=False):
    terminal = Terminal()
    return terminal.render(diagnosis_lines(terminal, found, everything=everything, all_stacks=everything))


def test_the_culprit_on_one_host_is_named_for_the_ranks_that_wait_on_all():
    hosts = (
        account("node1", rank(0, WAITING), rank(1, WAITING)),
        account("node2", rank(2, WAITING), rank(3, STILL)),
    )
    for order in hosts, hosts[::-1]:
        found = verdict(*order)
        assert (found.outcome, found.groups[0].culprits, found.doubts) == (Outcome.TROUBLE, ("rank-3",), [])
        assert found.stacks[0].worker == "rank-3"
    shown = text(found)
    assert shown.startswith("STALLED  job: rank-3 on node2 stuck for 30 s at train.py:9; 3 ranks waiting\n")
    assert "  rank-[0-2] wait for rank-3 in all_reduce at train.py:20, for 30 s now\n" in shown
    assert shown.index("Stacks of rank-3") < shown.index("rank-[0-2] (3 workers)  MainThread")


def test_a_host_that_failed_is_named_and_nobody_is_blamed_in_its_place():
    found = verdict(account("node1", rank(0, WAITING), rank(1, STILL)), DOWN, all_hosts=True)
    assert (found.outcome, found.groups[0].culprits) == (Outcome.CANNOT_TELL, ())
    assert "node2: did not answer, so the view is partial: Connection refused\n" in text(found)
    assert "job: rank-[2-3] not in view" in text(found)


def test_a_last_rank_may_take_its_time_once_the_others_have_ended():
    def outcome(last):
        ended = rank(1, STILL, size=2)
        ended = replace(ended, stance=replace(ended.stance, call="exit", polls=True))
        return verdict(account("node1", last, ended)).outcome

    assert outcome(rank(0, STILL, size=2)) is Outcome.WELL
    assert outcome(rank(0, WAITING, size=2)) is Outcome.TROUBLE


def test_a_partial_view_is_never_well():
    resting = account("node1", worker("server", Doing.RESTING))
    assert verdict(resting).outcome is Outcome.WELL
    assert verdict(resting, DOWN).outcome is Outcome.CANNOT_TELL


def test_a_host_with_no_job_is_no_doubt_unless_all_are_so():
    assert verdict(account("node1", worker("a", WORKING)), account("node2")).outcome is Outcome.WELL
    assert text(verdict(account("node1"), account("node2"))).startswith(
        "CANNOT TELL  node[1-2]: no job was found"
    )


def test_one_host_under_two_names_is_listed_once():
    twice = [account(name, worker("a", WORKING), identity="same") for name in ("node1", "10.0.0.1")]
    assert [one.name for one in verdict(*twice).workers] == ["a"]


def test_a_worker_that_has_not_stood_for_long_enough_cannot_be_told():
    words = {"sentence": f"it is blocked on {private('db:5432')}"}
    found = verdict(account("node1", worker("etl", STILL, 20.0, 60.0, words), worker("web", Doing.RESTING)))
    assert text(found).splitlines()[:2] == [
        "CANNOT TELL  etl on node1: it is blocked on db:5432, for 20 s so far",
        "             it may yet go on; to find out, add --for 50s",
    ]
    assert "Stacks of etl" in text(found) and "etl, web" not in text(found)
    assert "Stacks of etl, web" in text(found, everything=True)


def test_a_counted_worker_is_well_only_if_it_has_moved():
    for stood, outcome in (2.5, Outcome.WELL), (40.0, Outcome.CANNOT_TELL):
        slow = worker("loop", Doing.UNKNOWN, stood, 600.0, coverage=Coverage.CALLS)
        assert verdict(account("node1", slow)).outcome is outcome


def test_a_standstill_that_has_lasted_for_most_of_the_watch_is_not_well():
    for stood, outcome in (0.5, Outcome.WELL), (2.5, Outcome.CANNOT_TELL):
        assert verdict(account("node1", worker("server", STILL, stood, 3.0))).outcome is outcome


def test_ranks_that_wait_for_a_peer_at_work_are_well():
    found = verdict(account("node1", rank(0, WORKING, size=2), rank(1, WAITING, size=2)))
    assert found.outcome is Outcome.WELL


def test_blindness_is_told_with_its_mend_unless_counts_show_progress():
    blind = {"a": Gap("ptrace is denied", "use sudo")}
    found = verdict(account("node1", worker("a", WORKING, coverage=Coverage.LIFE), blind=blind))
    assert diagnosis_json(found)["doubts"] == [
        {
            "sentence": "ptrace is denied",
            "mend": "use sudo",
            "hosts": ("node1",),
            "group": "default",
            "workers": ("a",),
        }
    ]
    counted = worker("a", Doing.MOVING, coverage=Coverage.CALLS)
    assert verdict(account("node1", counted, blind=blind)).outcome is Outcome.WELL


def test_programs_that_share_only_the_default_group_each_get_their_sentence():
    stuck = [worker(name, STILL, 90.0, 60.0, state=State.STALLED, location=f"{name}.py:3") for name in "abc"]
    assert text(verdict(account("node1", *stuck))).splitlines()[:3] == [
        f"STALLED  default: {name} on node1 stuck for 90 s at {name}.py:3" for name in "abc"
    ]


def test_a_time_that_counts_only_from_our_arrival_is_given_as_a_lower_bound():
    found = verdict(account("node1", worker("shop", STILL, 4.9, 3.0, state=State.STALLED)))
    assert "shop on node1 stuck for at least 4.9 s" in text(found)


def test_so_is_that_of_a_rank_which_its_peers_show_to_be_the_culprit():
    ranks = (rank(number, STILL if number == 3 else WAITING, stood=4.5) for number in range(4))
    assert "rank-3 on node1 stuck for at least 4.5 s" in text(verdict(account("node1", *ranks)))


def test_a_watch_that_overran_on_a_busy_host_still_gives_a_lower_bound():
    found = verdict(account("node1", worker("shop", STILL, 14.0, 3.0, state=State.STALLED)))
    assert "shop on node1 stuck for at least 14 s" in text(found)


def test_the_time_for_which_connections_have_waited_is_always_a_lower_bound():
    reason = "work waits: 3 connections not accepted, for 90 s (deadline 3 s)"
    stance = {"standstill": Standstill.BACKLOG}
    found = verdict(
        account("node1", worker("shop", STILL, 90.0, 3.0, stance, state=State.STALLED, reason=reason))
    )
    assert "shop on node1 stuck for at least 90 s" in text(found)
    told = diagnosis_json(found)
    assert "stuck for at least 90 s" in told["groups"][0]["summary"]
    assert told["workers"][0]["reason"].endswith("not accepted, for at least 90 s (deadline 3 s)")


def test_a_large_job_fits_on_a_screen():
    ranks = [rank(number, STILL if number == 777 else WAITING, size=1024) for number in range(1024)]
    shown = text(verdict(*(account(f"node{n}", *ranks[8 * n : 8 * n + 8]) for n in range(128))))
    assert "rank-777 on node97 stuck" in shown.splitlines()[0]
    assert len(shown.splitlines()) < 25
