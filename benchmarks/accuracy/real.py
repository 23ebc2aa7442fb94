"""`make accuracy`: real, unmodified jobs under `heartbeat run --auto`, each with one fault or none."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.accuracy import replay
from benchmarks.accuracy.case import Case
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.score import Score, score, tables
from benchmarks.rig import HERE

# The kernel ends every process of a pid namespace with its first, and that one ends with us, however we do.
_ISOLATED = (
    *("setpriv", "--pdeathsig", "KILL", "unshare", *(["--map-root-user"] if os.geteuid() else [])),
    *("--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
)


def run(case: Case, results: Path) -> Score:
    (results / f"{case.name}.json").unlink(missing_ok=True)
    command = [*_ISOLATED, sys.executable, "-m", "benchmarks.accuracy.trial", case.name, str(results)]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    return kept(case, results) or Score(case, error=done.stderr.strip()[-2000:] or "the run left no result")


def kept(case: Case, results: Path) -> Score | None:
    path = results / f"{case.name}.json"
    return score(case, json.loads(path.read_text())) if path.exists() else None


def _announce(result: Score) -> Score:
    took = "" if result.seconds is None else f"{result.seconds:.1f} s"
    print(f"{result.case.name:58} {took:>7}  {'; '.join(result.problems) or 'ok'}", flush=True)
    if result.sentence:
        print(f"    {result.sentence}", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose name matches this regex")
    parser.add_argument("--at-once", type=int, default=2 * (os.cpu_count() or 1), help="runs at a time")
    parser.add_argument("--results", type=Path, default=HERE.parent / "build/accuracy", help="a folder")
    parser.add_argument("--resume", action="store_true", help="run only the cases that have no result there")
    parser.add_argument("--list", action="store_true", help="print the names and run nothing")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="keep what the agents saw, for replay")
    options = parser.parse_args()
    cases = [case for name, case in CASES.items() if re.search(options.pattern, name)]
    if not cases:
        parser.error("no case matches; --list shows them")
    if options.list:
        print("\n".join(case.name for case in cases))
        return 0
    results = options.results.resolve()
    results.mkdir(parents=True, exist_ok=True)

    def one(case: Case) -> Score:
        result = _announce((options.resume and kept(case, results)) or run(case, results))
        if options.record and not result.error:
            fault = json.loads((results / f"{case.name}.json").read_text()).get("fault")
            recording = replay.gather(sorted(results.glob(f"{case.name}.*.jsonl")), fault)
            replay.save(recording, options.record / f"{case.name}{replay.SUFFIX}")
        return result

    with ThreadPoolExecutor(options.at_once) as pool:
        scores = list(pool.map(one, cases))
    print(f"\n{tables(scores)}\nEach run's log and verdicts are in {results}")
    return int(any(result.problems for result in scores))


if __name__ == "__main__":
    sys.exit(main())
