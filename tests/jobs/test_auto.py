"""Real, unmodified jobs under `--auto`: the cases of `make accuracy` that CI runs, one for each framework."""

import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.accuracy import real
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.training_cases import job
from heartbeat.instrument import loader
from tests.harness import missing, need, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PACKAGES = {"trainer": "transformers", "accelerate": "accelerate", "lightning": "lightning"}


def require(family):
    for package in ("torch", PACKAGES.get(family, "torch")):
        if importlib.util.find_spec(package) is None:
            missing(f"the Python package {package}")
    if sys.platform != "linux":
        pytest.skip("it needs Linux, for namespaces")
    need("unshare"), need("ip")


@pytest.mark.parametrize(
    "name",
    [
        "ddp-3-mismatch-skipped-barrier-1-barrier",
        "mesh-4-hang-backward-2",
        "pipeline-3-hang-forward-1-1f1b",
        "trainer-2-hang-data-0-workers",
        "accelerate-2-nan-data-0",
        "lightning-2-hang-evaluation-0-evaluation",
    ],
)
def test_the_culprit_is_named_with_its_line(name, tmp_path):
    require(CASES[name].family)
    result = real.run(CASES[name], tmp_path)
    assert not result.problems, (result, (tmp_path / f"{name}.log").read_text()[-3000:])


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("ddp", 2, "compile checkpoint log"),
        ("mesh", 4, "checkpoint"),
        ("trainer", 2, "compile"),
        ("lightning", 2, "compile old-name checkpoint"),
    ],
)
def test_losses_and_weights_are_the_same_to_the_bit(lab, loopback_only, family, ranks, options):
    require(family)
    case = job(family, ranks, options=options, steps=13)

    def results(auto):
        folder = lab.folder / str(auto)
        folder.mkdir()
        env = {**case.env, "HEARTBEAT_DIR": str(folder / "records")} | (
            loader.environment(os.environ) if auto else {}
        )
        with (folder / "log").open("w") as log:
            process = lab.spawn(
                *loopback_only(), *case.commands[0], env=env, cwd=folder, stdout=log, stderr=log
            )
        until(lambda: process.poll() is not None, "the job to end", timeout=500)
        assert process.returncode == 0, (folder / "log").read_text()[-3000:]
        assert "heartbeat:" not in (folder / "log").read_text()
        assert len(list(folder.glob("records/*.hb"))) == ranks * auto
        return [(folder / f"result-{rank}").read_text() for rank in range(ranks)]

    with ThreadPoolExecutor() as pool:
        without, watched = pool.map(results, (False, True))
    assert watched == without and not without[-1].startswith("0 ")
