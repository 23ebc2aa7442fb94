"""What agents saw in the real runs of `make accuracy`, replayed through the whole core with no framework.

To record them anew: `make accuracy ARGS="--record tests/recordings"`.
"""

import pytest

from benchmarks.accuracy import replay
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.score import score
from tests.harness import ROOT


@pytest.mark.parametrize("name", CASES)
def test_the_culprit_is_named_with_its_line_and_nobody_else(name):
    recording = replay.load(ROOT / f"tests/recordings/{name}{replay.SUFFIX}")
    shown = list(replay.replay(recording))
    result = score(CASES[name], {"shown": shown, "error": "", "fault": recording["fault"]})
    assert any(worker["state"] == "healthy" for moment in shown for worker in moment["workers"])
    assert (result.problems, result.confirmed) == ([], False), result.sentence
