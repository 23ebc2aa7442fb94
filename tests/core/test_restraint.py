"""Where the evidence falls short, nobody is named. Each test sets such a job beside one that has enough evidence."""

import pytest
from msgspec.structs import replace

from heartbeat.core.diagnosis import group
from heartbeat.core.diagnosis.lockstep import may_be_proven
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import Position
from heartbeat.core.model.waits import Channel
from tests.core.test_wait_graph import FIRST_TIME, diagnose, mismatch, rank, world


def one_hung(size=3, **facts):
    """Rank 0 has not entered the all-reduce in which the others wait."""
    waiting = [rank(n, size, world(size, 41, 40, "all_reduce")) for n in range(1, size)]
    return [rank(0, size, world(size, 40, 40), stack="none", **facts), *waiting]


def crossed(stack, **facts):
    """Each of two ranks waits to receive from the other."""

    def link(name, entered):
        return Channel(name, "0-1", entered, 3, "recv" * (entered > 3))

    return [
        rank(0, 2, link("0>1", 3), link("1>0", 4), stack=stack, **facts),
        rank(1, 2, link("0>1", 4), link("1>0", 3), stack=stack, **facts),
    ]


def with_one(ranks, number, **changes):
    return [replace(one, **changes) if one.report.rank == number else one for one in ranks]


@pytest.mark.parametrize(
    ("stack", "quiet", "proven"), [("recv", 12.0, True), ("recv", 8.0, False), ("", 12.0, False)]
)
def test_a_circle_needs_no_deadline_only_once_all_are_seen_blocked_for_ten_seconds(stack, quiet, proven):
    found = diagnose(crossed(stack, quiet=quiet, **FIRST_TIME))
    assert (found.state, found.finding.deadlock) == ("stalled" if proven else "healthy", proven)
    assert found.culprits == ()


@pytest.mark.parametrize(("ranks", "culprit"), [(one_hung(), 0), (mismatch(3), 1)])
def test_a_rank_is_not_named_on_a_report_from_before_a_restart(ranks, culprit):
    assert diagnose(ranks).culprits == (f"rank-{culprit}",)
    assert diagnose(with_one(ranks, culprit, unheard=True)).culprits == ()


def test_a_mismatch_has_no_minority_while_ranks_are_out_of_view():
    assert diagnose(mismatch(4)).culprits == ("rank-1",)
    found = diagnose(mismatch(4)[:3])
    assert (found.state, found.culprits, found.finding.deadlock) == ("stalled", (), True)


@pytest.mark.parametrize(("size", "culprits"), [(5, ("rank-1",)), (6, ())])
def test_a_mismatch_has_no_minority_until_most_ranks_have_taken_a_side(size, culprits):
    on_their_way = [rank(n, size, world(size, 40, 40), quiet=0.5) for n in range(3, size)]
    found = diagnose([*mismatch(size)[:3], *on_their_way])
    assert (found.state, found.culprits) == ("stalled", culprits)


def test_a_held_rank_is_not_named_though_the_others_wait_for_it():
    found = diagnose(with_one(one_hung(), 0, held=True))
    assert (found.state, found.culprits) == ("healthy", ())
    assert found.verdicts["rank-1"].waiting_for == ("rank-0",)


def test_a_rank_that_shows_signs_of_work_is_not_named_though_the_others_wait_for_it():
    hung, *waiting = one_hung(**FIRST_TIME)
    assert diagnose([hung, *waiting]).culprits == ("rank-0",)
    works = replace(hung.report, stance=replace(hung.stance, doing=Doing.WORKING))
    found = diagnose([replace(hung, report=works), *waiting])
    assert (found.state, found.culprits) == ("healthy", ())


@pytest.mark.parametrize(
    ("beats", "completed", "whole_fleet", "culprits"),
    [(0, 0, True, ("rank-2",)), (2, 0, True, ()), (0, 1, True, ()), (0, 0, False, ())],
)
def test_a_missing_rank_never_joined_only_if_all_hosts_are_watched_and_the_job_has_not_begun(
    beats, completed, whole_fleet, culprits
):
    starting = {"progress_at": None, "position": Position(beats), "quiet": 601.0, "phases": {}}
    ranks = [rank(n, 3, world(3, completed + 1, completed), **starting) for n in range(2)]
    assert group.diagnose(ranks, 0.0, whole_fleet=whole_fleet).culprits == culprits


@pytest.mark.parametrize("may_wait", [{"call": "recv"}, {"holders": ("rank-9",)}, {"polls": True}])
def test_a_part_of_a_job_proves_nothing_against_a_rank_that_may_wait_for_another_part(may_wait):
    hung = one_hung()[0]
    assert may_be_proven(hung)
    unsure = replace(hung.report, stance=replace(hung.stance, **may_wait))
    assert not may_be_proven(replace(hung, report=unsure))
