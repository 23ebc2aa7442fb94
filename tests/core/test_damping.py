from heartbeat.core.fleet.flapping import Damper
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.verdict import Verdict

WELL, STALLED = Verdict(State.HEALTHY), Verdict(State.STALLED)


def flap(damper, times, period, failure=STALLED):
    """The verdict on each recovery."""
    recoveries = []
    for n in range(times):
        assert damper.damp(failure, "a", n * period).state is failure.state
        recoveries.append(damper.damp(WELL, "a", n * period + 1))
    return recoveries


def test_the_fifth_failure_in_two_minutes_flags_and_delays_the_recovery():
    damper = Damper()
    *ordinary, fifth = flap(damper, 5, 5)
    assert ordinary == [WELL] * 4
    assert (fifth.state, fifth.flags) == ("stalled", ("flapping",))
    assert damper.damp(WELL, "a", 32) == Verdict(State.HEALTHY, flags=(Flag.FLAPPING,))
    assert damper.unsettled(90)  # The flag is still shown, and must be taken down.
    assert damper.damp(WELL, "a", 90) == WELL
    assert not damper.unsettled(90)


def test_rare_failures_and_the_failures_of_others_are_no_flapping():
    assert flap(Damper(), 20, 40) == [WELL] * 20
    assert flap(Damper(), 20, 2, Verdict(State.WAITING)) == [WELL] * 20
    assert flap(Damper(), 20, 2, Verdict(State.SUSPECT)) == [WELL] * 20


def test_a_crash_loop_is_flagged_but_each_start_is_shown():
    damper = Damper()
    for life in range(5):
        damper.damp(Verdict(State.CRASHED), str(life), life)
    assert damper.damp(WELL, "5", 5) == Verdict(State.HEALTHY, flags=(Flag.FLAPPING,))


def test_an_ending_or_a_hold_is_never_delayed():
    for verdict in (Verdict(State.FINISHED), Verdict(State.HEALTHY, flags=(Flag.HELD,))):
        damper = Damper()
        flap(damper, 5, 2)
        assert damper.damp(verdict, "a", 10).state is verdict.state


def test_a_flapper_is_expected_to_fail_again_until_it_outlasts_its_usual_lull():
    damper = Damper()
    flap(damper, 4, 25)
    assert damper.expected_failure(77) is None
    damper.damp(STALLED, "a", 100)
    for now, expected in ((101, State.STALLED), (130, State.STALLED), (138, None)):
        damper.damp(WELL, "a", now)
        assert damper.expected_failure(now) is expected
