"""`make accuracy`: real, unmodified programs, each with one fault or none.

Jobs and services run under `heartbeat run --auto`. Programs with no adapter, whose names begin with `outside`,
run under plain `heartbeat run` and `heartbeat diagnose`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.accuracy import replay, score
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.outside import score as outside_score
from benchmarks.accuracy.outside.cases import PROGRAMS_BY_NAME, RECORDED
from benchmarks.accuracy.shop import score as shop_score
from benchmarks.accuracy.shop.cases import RUNS
from benchmarks.rig import HERE

# The kernel ends every process of a pid namespace with its first, and that one ends with us, however we do.
_ISOLATED = (
    *("setpriv", "--pdeathsig", "KILL", "unshare", *(["--map-root-user"] if os.geteuid() else [])),
    *("--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
)
_CORES = os.cpu_count() or 1


class Part(NamedTuple):
    cases: Mapping[str, Any]
    trial: str  # The module that runs one case.
    scoring: ModuleType  # It has `score`, `describe` and `tables`.
    at_once: int
    # Seconds between two starts, since starting takes most of the CPU that a case needs.
    spacing: float = 0.0


_PARTS = (
    Part(CASES, "benchmarks.accuracy.trial", score, 2 * _CORES),
    Part(PROGRAMS_BY_NAME, "benchmarks.accuracy.outside.trial", outside_score, 11 * _CORES, 4 / _CORES),
    Part(RUNS, "benchmarks.accuracy.shop.trial", shop_score, len(RUNS), 40 / _CORES),
)
_starting = threading.Lock()


def run(case: Any, results: Path, resume: bool = False) -> Any:
    """The score of a case of either part."""
    part = next(part for part in _PARTS if case.name in part.cases)
    path = results / f"{case.name}.json"
    if not (resume and path.exists()):
        path.unlink(missing_ok=True)
        with _starting:
            time.sleep(part.spacing)
        command = [*_ISOLATED, sys.executable, "-m", part.trial, case.name, str(results)]
        done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
        if not path.exists():
            error = done.stderr.strip()[-2000:] or "the run left no result"
            return part.scoring.score(case, {"shown": [], "error": error})
    return part.scoring.score(case, json.loads(path.read_text()))


def _record(name: str, results: Path, folder: Path) -> None:
    path = results / f"{name}.json"
    if path.exists() and not (kept := json.loads(path.read_text()))["error"]:
        recording = replay.gather(
            sorted(results.glob(f"{name}.*.jsonl")), kept.get("fault", kept.get("mark"))
        )
        replay.save(recording, folder / f"{name}{replay.SUFFIX}")


def _run_part(part: Part, names: list[str], options: argparse.Namespace) -> list[Any]:
    results = options.results.resolve()

    def one(name: str) -> Any:
        result = run(part.cases[name], results, options.resume)
        print(part.scoring.describe(result), flush=True)
        if options.record and (name in CASES or name in RECORDED):
            _record(name, results, options.record)
        return result

    with ThreadPoolExecutor(options.at_once or part.at_once) as pool:
        return list(pool.map(one, names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose name matches this regex")
    parser.add_argument("--at-once", type=int, help="runs at a time")
    parser.add_argument("--results", type=Path, default=HERE.parent / "build/accuracy", help="a folder")
    parser.add_argument("--resume", action="store_true", help="run only the cases that have no result there")
    parser.add_argument("--list", action="store_true", help="print the names and run nothing")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="keep what the agents saw, for replay")
    parser.add_argument("--shop-minutes", type=float, help="for how long each run of the shop is healthy")
    parser.add_argument("--shop-seed", type=int, default=0, help="draw other traffic for the shop")
    options = parser.parse_args()
    os.environ |= {"SHOP_MINUTES": str(options.shop_minutes or ""), "SHOP_SEED": str(options.shop_seed)}
    chosen = [(part, [name for name in part.cases if re.search(options.pattern, name)]) for part in _PARTS]
    chosen = [(part, names) for part, names in chosen if names]
    if not chosen:
        parser.error("no case matches; --list shows them")
    if options.list:
        print("\n".join(name for _, names in chosen for name in names))
        return 0
    options.results.mkdir(parents=True, exist_ok=True)
    scored = [(part, _run_part(part, names, options)) for part, names in chosen]
    for part, scores in scored:
        print(f"\n{part.scoring.tables(scores)}")
    print(f"Each run's log and verdicts are in {options.results.resolve()}")
    return int(any(result.problems for _, scores in scored for result in scores))


if __name__ == "__main__":
    sys.exit(main())
