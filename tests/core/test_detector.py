import random

from heartbeat.core.fleet.detector import Detector
from heartbeat.core.progress.pauses import Pauses


def fed(round_trips):
    detector = Detector()
    for seconds in round_trips:
        detector.answered(seconds)
    return detector


def test_a_quiet_link_gets_the_least_patience():
    detector = fed([0.001] * 100)
    assert (detector.suspect_after(1.0), detector.unreachable_after(1.0)) == (1.0, 2.5)


def test_a_jittery_link_is_never_given_up_once_it_has_been_seen():
    chance, detector = random.Random(1), fed([0.5] * 10)
    round_trips = [0.05 + chance.expovariate(1 / 0.6) for _ in range(50_000)]
    assert sum(seconds > 2.5 for seconds in round_trips) > 500
    for seconds in round_trips:
        assert seconds < detector.unreachable_after(1.0)
        detector.answered(seconds)


def test_patience_has_a_ceiling_and_narrows_again():
    assert fed([100.0] * 50).unreachable_after(1.0) == 30
    assert fed([2.0] + [0.001] * 20).unreachable_after(1.0) > 4
    assert fed([2.0] + [0.001] * 120).unreachable_after(1.0) == 2.5


def test_outages_that_pass_for_round_trips_teach_little_and_a_slow_link_is_still_learned():
    def patience(round_trips):
        detector = Detector()
        for seconds in round_trips:
            detector.answered(min(seconds, detector.longest_believable(1.0)))
        return detector.unreachable_after(1.0)

    assert patience([2, *[0.001] * 4, 4, *[0.001] * 4, 8]) < 8
    assert patience([5.0] * 20) == 30


def test_time_in_a_pause_counts_against_nobody():
    pauses = Pauses(0.0, period=1.0, slack=0.0)
    for now in (1.0, 2.0):
        pauses.tick(now)
    assert pauses.awake(32.0) == pauses.watched(0.0, 32.0) == 3.0
    pauses.tick(32.0)
    pauses.tick(33.0)
    assert (pauses.awake(33.0), pauses.lost) == (4.0, 29.0)
    assert pauses.watched(20.0, 33.0) == 1.0
    assert pauses.watched(-500.0, 33.0) == 4.0
