"""The wait-for graph on the reports of jobs that stand still: generated meshes, and one job for each verdict."""

from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.accuracy.simulated_standstill import before_call, mesh, one_hang, standstill
from heartbeat.core.diagnosis import group
from heartbeat.core.diagnosis.lockstep import is_proven
from heartbeat.core.model.cause import GPU, Cause
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import Ending, PhaseTotals, Position
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.waits import UNKNOWN, Channel, Waits
from tests.core.world import standing_rank

SIZES = st.sampled_from([1, 2, 3, 4, 8])
SHAPES = st.tuples(SIZES, SIZES, st.integers(1, 4)).filter(lambda shape: shape[0] * shape[1] * shape[2] > 2)
FIRST_TIME = {"phase": "new"}
LOADER = {"phases": {"data": PhaseTotals(20, 0.1)}}


def diagnose(ranks, now=0.0):
    return group.diagnose(ranks, now, whole_fleet=True)


def stacks(word, location=""):
    """The name of the call in which they show the rank, or what else they say."""
    doing = {"": Doing.UNKNOWN, "pending": Doing.UNKNOWN, "none": Doing.STILL, "moving": Doing.WORKING}.get(
        word
    )
    call = "" if doing else word
    return Sighting(doing=doing or Doing.WAITING, call=call, pending=word == "pending", location=location)


def names(numbers):
    return tuple(f"rank-{number}" for number in sorted(numbers))


def somewhere(kind, job, rank, random, steps=1):
    return before_call(kind, job, rank, random.randrange(steps * len(job.program(rank).calls)))


@settings(max_examples=60)
@given(SHAPES, st.sampled_from([0, 0, 2]), st.integers(1, 3), st.integers())
@example((64, 8, 8), 0, 3, 1)
@example((512, 8, 1), 2, 1, 2)
def test_exactly_the_stuck_ranks_of_a_mesh_are_found(shape, ahead, faults, seed):
    job, random = mesh(*shape, ahead), Random(seed)
    chosen = random.sample(range(job.ranks), min(faults, job.ranks // 2))
    job.faults = [somewhere("hang", job, rank, random, steps=2) for rank in chosen]
    ranks = standstill(job)
    # One that is held up before it reaches its own hang has done nothing wrong yet.
    stuck = names(rank for rank in chosen if ranks[rank].stance.doing == "still")
    found = diagnose(ranks)
    assert (found.state, found.culprits, found.finding.deadlock) == ("stalled", stuck, False)
    assert {name for name, verdict in found.verdicts.items() if verdict.state == "waiting"} == (
        set(names(range(job.ranks))) - set(stuck)
    )
    name = random.choice(list(found.verdicts))
    for _ in range(job.ranks):
        name = found.verdicts[name].waiting_for[0] if name not in stuck else name
    assert name in stuck, "`waiting_for` leads to a culprit"


@settings(max_examples=25)
@given(SHAPES, st.integers())
@example((8, 4, 32), 1)
def test_a_rank_that_calls_a_barrier_alone_is_named_or_nobody_is(shape, seed):
    job, random = mesh(*shape), Random(seed)
    stray = random.randrange(job.ranks)
    job.faults = [somewhere("stray", job, stray, random)]
    found = diagnose(standstill(job))
    assert found.finding.deadlock
    # Where a single rank waits for it, either of the two could be wrong.
    assert found.culprits == names([stray]) or (not found.culprits and 1 in shape[:2])


@settings(max_examples=100)
@given(SHAPES, st.sampled_from([0, 0, 2]), st.sampled_from(["hang", "stray"]), st.integers())
def test_what_a_part_of_a_job_proves_holds_for_all_of_it(shape, ahead, kind, seed):
    job, random = mesh(*shape, ahead), Random(seed)
    job.faults = [somewhere(kind, job, rank, random) for rank in random.sample(range(job.ranks), 2)]
    ranks = standstill(job)
    for _ in range(10):
        part = group.diagnose(
            random.sample(ranks, random.randint(1, job.ranks)), 0.0, whole_fleet=True, part=True
        )
        assert not is_proven(part.finding) or set(part.culprits) <= set(diagnose(ranks).culprits)


@pytest.mark.parametrize(("shape", "hung"), [((2, 2, 4), 5), ((3, 1, 3), 8), ((5, 2, 1), 0)])
def test_the_speed_benchmarks_short_cut_leaves_each_rank_where_running_the_job_does(shape, hung):
    def open_calls(channels):
        return [(side.name, side.members, side.operation, side.entered - side.completed) for side in channels]

    job = mesh(*shape)
    job.faults = [before_call("hang", job, hung, 0)]
    for number, member in enumerate(standstill(job)):
        channels, call = one_hang(number, hung, job.ranks, job.tensor)
        assert (open_calls(channels), call) == (open_calls(member.stance.channels), member.stance.call)


def test_a_rank_that_has_entered_less_is_not_proven_by_a_part_of_the_job():
    """It may be waiting itself, for one that has entered less still."""
    ranks = [rank(number, 4, world(4, entered, UNKNOWN)) for number, entered in enumerate([7, 6])]
    part = group.diagnose(ranks, 0.0, whole_fleet=True, part=True)
    assert part.culprits == ("rank-1",) and not is_proven(part.finding)


def rank(number, size, *channels, blocked="", exhausted=False, stack="", **facts):
    waits = Waits(channels, blocked, exhausted=exhausted)
    return standing_rank(number, size, stacks(stack), waits=waits, **LOADER | facts)


def world(size, entered, completed, *call):
    return Channel("0", f"0-{size - 1}", entered, completed, *call)


def mismatch(size, **facts):
    barrier, reduce = ("barrier", "", "train.py:11"), ("all_reduce", "4 float32", "train.py:13")
    return [
        rank(n, size, world(size, 41, 40, *(barrier if n == 1 else reduce)), **facts) for n in range(size)
    ]


def test_a_mismatch_gives_both_calls_and_lines():
    found = diagnose(mismatch(3))
    assert found.summary == (
        "rank-1 called barrier at train.py:11 as operation 41; 2 ranks called all_reduce at train.py:13"
        "; 2 ranks waiting"
    )
    assert (found.culprits, found.finding.deadlock) == (("rank-1",), True)


def test_a_mismatch_with_no_minority_names_nobody():
    found = diagnose(mismatch(2))
    assert (found.state, found.culprits, found.finding.deadlock, found.verdicts) == ("stalled", (), True, {})
    assert (
        "rank-0 called all_reduce at train.py:13 as operation 41; rank-1 called barrier at" in found.summary
    )


def test_a_mismatch_needs_no_deadline():
    found = diagnose(mismatch(3, **FIRST_TIME))
    assert (found.culprits, found.verdicts["rank-1"].state) == (("rank-1",), "stalled")
    assert diagnose(mismatch(3, **FIRST_TIME, quiet=5.0)).state == "healthy"


def test_a_mismatch_of_shapes():
    ranks = [rank(n, 3, world(3, 7, 6, "all_reduce", f"{4 + (n == 2)} float32")) for n in range(3)]
    assert diagnose(ranks).summary.startswith("rank-2 called all_reduce of 5 float32 as operation 7; 2 ranks")


@pytest.mark.parametrize("short", [{1}, {0, 2}])
def test_uneven_inputs_are_called_that(short):
    ranks = [
        rank(n, 3, world(3, 41, 40, "barrier" if n in short else "all_reduce"), exhausted=n in short)
        for n in range(3)
    ]
    found = diagnose(ranks)
    assert found.culprits == ("rank-1",)
    assert f"uneven inputs: {'rank-1' if short == {1} else 'rank-[0,2]'} ran out of data" in found.summary


@pytest.mark.parametrize(("phases", "hinted"), [({}, True), (LOADER["phases"], False)])
def test_a_stray_barrier_hints_at_uneven_inputs_only_where_no_loader_would_show_them(phases, hinted):
    calls = ("all_reduce", "barrier", "all_reduce")
    ranks = [rank(n, 3, world(3, 41, 40, c), phases=phases) for n, c in enumerate(calls)]
    assert ("uneven inputs, if rank-1 ran out of data" in diagnose(ranks).summary) == hinted


def test_a_collective_that_all_have_entered_takes_evidence_about_a_device():
    # The first to synchronize with its device has enqueued the least.
    ranks = [rank(n, 3, world(3, 43 if n else 41, 40, "all_reduce"), blocked="device") for n in range(3)]
    found = diagnose(ranks)
    assert (found.state, found.culprits, found.finding.deadlock) == ("stalled", (), False)
    assert "all have entered all_reduce and it does not complete" in found.summary
    ranks[2] = replace(ranks[2], report=replace(ranks[2].report, causes=(Cause(GPU, "Xid 79"),)))
    assert diagnose(ranks).culprits == ("rank-2",)


def test_counts_that_a_held_gil_left_stale_do_not_excuse_a_rank():
    ranks = [rank(0, 2, world(2, 41, 40, "all_reduce")), rank(1, 2, world(2, 40, 39))]
    assert diagnose(ranks).culprits == ("rank-1",)


def test_a_stage_that_hangs_with_a_receive_posted_is_no_deadlock():
    def link(name, entered, completed, operation=""):
        return Channel(name, "0-1", entered, completed, operation)

    hung = rank(0, 2, link("0>1", 4, 4), link("1>0", 4, 3, "recv"), stack="none")
    waiting = rank(1, 2, link("0>1", 5, 4, "recv"), link("1>0", 3, 3), stack="recv")
    found = diagnose([hung, waiting])
    assert (found.culprits, found.finding.deadlock) == (("rank-0",), False)


def test_a_rank_that_never_reaches_the_rendezvous():
    starting = {"progress_at": None, "position": Position(), "quiet": 601.0, "phases": {}}
    met = [rank(n, 3, Channel("rendezvous", "0-2", 1, 0), **starting) for n in range(2)]
    assert diagnose([*met, standing_rank(2, 3, **starting)]).culprits == ("rank-2",)
    assert diagnose(met).summary == "rank-2 never joined; 2 ranks waiting"


def test_in_a_partial_view_ranks_that_only_wait_are_safe_and_nobody_is_named():
    ranks = [rank(number, 4, world(4, 41, 40), quiet=601.0) for number in range(2)]
    assert all(one.report.actionable for one in ranks)
    found = diagnose(ranks)
    assert (found.state, found.culprits) == ("stalled", ())
    assert found.verdicts["rank-0"].waiting_for == ("rank-2", "rank-3")
    assert not any(found.verdicts[one.name].allows_action(one.report) for one in ranks)


@pytest.mark.parametrize(
    ("phase", "seconds", "culprits"),
    [("upload", 12, 1), ("retrieval", 12, 1), ("checkpoint", 100, 0), ("checkpoint", 121, 1)],
)
def test_a_first_time_phase_that_is_waited_for_has_less_than_the_start_up_timeout(phase, seconds, culprits):
    quiet = {"quiet": seconds}
    ranks = [
        rank(0, 2, world(2, 40, 40), phase=phase, **quiet),
        rank(1, 2, world(2, 41, 40), **quiet),
    ]
    found = diagnose(ranks)
    assert (found.state, found.culprits) == ("stalled" if culprits else "healthy", ("rank-0",) * culprits)
    assert found.verdicts["rank-1"].waiting_for == ("rank-0",)


def by_stacks(*waits, **facts):
    return [standing_rank(n, len(waits), stacks(wait, f"a.py:{n}"), **facts) for n, wait in enumerate(waits)]


@pytest.mark.parametrize(
    ("waits", "culprits"),
    [
        (["all_reduce", "none"], [1]),
        (["recv", "none", "send", "device"], [1]),
        (["barrier", "backward", "barrier"], [1]),
        (["recv", "send", "recv"], []),
        (["device", "all_reduce", "all_reduce"], []),
        (["all_reduce", "none", "none"], []),
        (["all_reduce", "none", "moving", "all_reduce"], []),
        (["", "", ""], []),
    ],
)
def test_stacks_break_a_tie(waits, culprits):
    found = diagnose(by_stacks(*waits))
    assert (found.state, found.culprits, found.finding.deadlock) == ("stalled", names(culprits), False)


@pytest.mark.parametrize(
    ("third", "culprits"), [(Doing.WORKING, []), (Doing.STILL, []), (Doing.WAITING, [2])]
)
def test_a_rank_that_may_be_waiting_is_not_blamed_while_another_works(third, culprits):
    stands = {"seen_at": 1000.0, "since": 970.0, "patience": 20.0}
    waits = Sighting(doing=Doing.WAITING, call="gather", **stands)
    other = Sighting(
        doing=third, seen_at=1000.0, since=970.0 if third is Doing.STILL else None, patience=60.0
    )
    sightings = [waits, waits if third is Doing.WAITING else other]
    sightings.append(Sighting(doing=Doing.STILL, polls=True, **stands))
    uncounted = {"expects_progress": False, "progress_at": None, "position": Position(), "started_at": 0.0}
    found = diagnose([standing_rank(n, 3, seen, **uncounted) for n, seen in enumerate(sightings)])
    assert found.culprits == names(culprits)


@pytest.mark.parametrize(
    ("calls", "culprits"),
    [
        ("barrier recv recv", [0]),
        ("gather exit exit", [0]),
        ("recv exit", [1]),
        ("recv exit barrier", [1]),
        ("recv exit exit", []),
        ("send recv recv", []),
        ("barrier wait wait", []),
    ],
)
def test_of_ranks_that_all_wait_the_odd_one_is_named_unless_it_waits_for_a_message(calls, culprits):
    def seen(call):
        stands = {"call": call, "seen_at": 1000.0, "since": 900.0, "patience": 20.0}
        if call == "exit":
            return Sighting(doing=Doing.STILL, polls=True, **stands)
        return Sighting(doing=Doing.WAITING, location="a.py:8", deadline=60.0, **stands)

    uncounted = {"expects_progress": False, "progress_at": None, "position": Position(), "started_at": 0.0}
    sightings = list(map(seen, calls.split()))
    ranks = [standing_rank(n, len(sightings), one, **uncounted) for n, one in enumerate(sightings)]
    found = diagnose(ranks, now=5.0)
    assert (found.state, found.culprits) == ("stalled", names(culprits))
    assert culprits or "a.py:8" in found.summary


@pytest.mark.parametrize(("deadline", "culprits"), [(0.0, []), (60.0, [0])])
def test_ranks_that_have_ended_do_not_hurry_the_last(deadline, culprits):
    stands = {"doing": Doing.STILL, "seen_at": 1000.0, "since": 900.0, "patience": 20.0}
    ended = Sighting(call="exit", polls=True, **stands)
    uncounted = {"expects_progress": False, "progress_at": None, "position": Position(), "started_at": 0.0}
    sightings = Sighting(deadline=deadline, **stands), ended, ended
    found = diagnose([standing_rank(n, 3, one, **uncounted) for n, one in enumerate(sightings)])
    assert found.culprits == names(culprits)


def test_a_rank_that_has_ended_is_not_named_while_another_cannot_be_read():
    stands = {"seen_at": 1000.0, "since": 900.0, "patience": 20.0}
    sightings = (
        Sighting(doing=Doing.WAITING, call="gather", deadline=60.0, **stands),
        Sighting(blind="py-spy timed out", seen_at=1000.0),
        Sighting(doing=Doing.STILL, call="exit", polls=True, **stands),
    )
    uncounted = {"expects_progress": False, "progress_at": None, "position": Position(), "started_at": 0.0}
    ranks = [standing_rank(n, 3, one, **uncounted) for n, one in enumerate(sightings)]
    assert diagnose(ranks, now=5.0).culprits == ()


def test_a_tie_between_two_calls_gives_both_lines():
    places = [("allreduce", "a.py:9"), ("recv", "a.py:8"), ("allreduce", "a.py:9")]
    found = diagnose([standing_rank(n, 3, stacks(*place)) for n, place in enumerate(places)])
    assert found.culprits == () and "rank-1 in recv at a.py:8 and " in found.summary
    assert "in allreduce at a.py:9, the evidence ties" in found.summary


def test_marks_wait_for_the_stacks_that_may_overturn_them():
    def found(word, quiet):
        marks = [Position(20, marks_in_step=0 if n == 0 else 2, marks_per_step=6) for n in range(3)]
        return diagnose([standing_rank(n, 3, stacks(word), position=marks[n], quiet=quiet) for n in range(3)])

    assert found("pending", 12.0).state == "healthy"
    assert (found("device", 12.0).state, found("device", 12.0).culprits) == ("stalled", ())
    assert found("pending", 16.0).culprits == ("rank-0",)


@pytest.mark.parametrize(("evaluations", "culprit"), [(None, "rank-0"), (3, "rank-0"), (2, "rank-1")])
def test_a_rank_in_a_rare_phase_is_behind_unless_its_peer_has_yet_to_get_there(evaluations, culprit):
    def phases(done):
        return {"phases": {"evaluate": PhaseTotals(done, 0.1)}} if done else {}

    inside = standing_rank(0, 2, phase="evaluate", quiet=601.0, **phases(2))
    assert diagnose([inside, standing_rank(1, 2, **phases(evaluations))]).culprits == (culprit,)


def test_a_rank_that_raised_and_blocks_in_its_teardown_is_named_with_its_exception():
    raised = rank(
        1, 2, world(2, 40, 40), stack="destroy_process_group", phase="x", raised="ValueError: no label"
    )
    found = diagnose([rank(0, 2, world(2, 41, 40)), raised])
    assert (
        found.summary == "rank-1 on node1 stuck in x for 12 s; 1 rank waiting; it raised ValueError: no label"
    )
    echo = rank(0, 2, world(2, 41, 41), phase="x", raised="RuntimeError: timed out", lost_peer=True)
    assert diagnose([echo, rank(1, 2, world(2, 40, 40))]).culprits == ("rank-1",)


def test_the_line_of_waiting_ranks_is_not_in_the_summary():
    ranks = [standing_rank(n, 2, stacks("device", "train.py:9")) for n in range(2)]
    assert "train.py" not in diagnose(ranks).summary


def test_a_joined_rank_is_not_failing_while_its_peers_go_on():
    ranks = [
        standing_rank(n, 3, stacks("join")) if n == 1 else standing_rank(n, 3, quiet=0.1) for n in range(3)
    ]
    found = diagnose(ranks)
    assert (found.state, found.verdicts["rank-1"].state) == ("healthy", "waiting")


def test_absurd_channels_cost_no_more_than_sound_ones():
    size = 2000
    ranks = [
        rank(n, size, Channel(str(n), "0-999999999", 1, 0), Channel("0", "x,-/", n + 1, n, str(n)))
        for n in range(size)
    ]
    assert diagnose(ranks).state == "stalled"


def test_an_abort_is_put_down_to_the_rank_that_passed_another_size():
    def died(number, **how):
        channel = world(3, 7, 6, "all_reduce", f"{4 + (number == 2)} float")
        return rank(number, 3, channel, quiet=0.5, ending=Ending(999.9, False, "", **how))

    found = diagnose(
        [died(0, raised=True, lost_peer=True), died(1, signal=6), died(2, raised=True, lost_peer=True)]
    )
    assert (found.state, found.culprits) == ("crashed", ("rank-2",))
    assert found.summary.startswith("rank-2 called all_reduce of 5 float as operation 7; 2 ranks called")


def test_where_completions_are_unknown_a_rank_waits_for_those_that_have_entered_less():
    def job(*entered, own_code=None):
        stacks = ["none" if n == own_code else "device" for n in range(3)]
        return [rank(n, 3, world(3, entered[n], UNKNOWN), stack=stacks[n]) for n in range(3)]

    assert diagnose(job(45, 40, 41, own_code=1)).culprits == ("rank-1",)
    assert diagnose(job(40, 40, 40, own_code=1)).culprits == ("rank-1",)
    ranks = job(45, 40, 41)  # The one that has entered least may be waiting in its last operation.
    assert (diagnose(ranks).state, diagnose(ranks).culprits) == ("stalled", ())
    ranks[1] = replace(ranks[1], report=replace(ranks[1].report, causes=(Cause(GPU, "Xid 79"),)))
    assert diagnose(ranks).culprits == ("rank-1",)
