"""The trials that show Heartbeat to do no harm: through its own faults, healthy jobs must end as without it.

A trial is named `harm:FAULT` or `harm:FAULT+FAULT`, and `harm-auto:...` gives every `run` `--auto`. Two controls
show that the destructive options are really on, by giving them cause to act.
"""

import itertools
import random
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.chaos.armed_fleet import LEASE, LEASE_EXIT_CODE, PATIENCE, STALL_TIMEOUT, ArmedFleet
from benchmarks.chaos.healthy_job import EXIT_CODE
from benchmarks.chaos.lab import Row
from benchmarks.chaos.own_faults import FAULTS

PARTS = ("harm", "harm-auto")
CONTROLS = {
    "control-hang": "The jobs hang, and must be ended",
    "control-lease": "The monitor is killed for good, and the jobs must be ended",
}
_LASTS = STALL_TIMEOUT + 3
# A coordinator that stops while it cannot reach an agent cannot release its lease, and says so.
_KNOWN_TO_HARM = [
    {"end-monitor", other} for other in ("partition", "stop-monitor", "kill-monitor", "descriptors-monitor")
]


def trials(part: str, pairs: int, seed: int) -> list[str]:
    possible = [pair for pair in itertools.combinations(FAULTS, 2) if set(pair) not in _KNOWN_TO_HARM]
    draw = random.Random(f"{part} {seed}")
    chosen = ["+".join(draw.sample(pair, 2)) for pair in draw.sample(possible, min(pairs, len(possible)))]
    return [f"{part}:{name}" for name in (*CONTROLS, *FAULTS, *chosen)]


def is_trial(name: str) -> bool:
    part, _, faults = name.partition(":")
    return part in PARTS and (faults in CONTROLS or all(fault in FAULTS for fault in faults.split("+")))


def run_trial(name: str, folder: Path, row: Row) -> None:
    part, _, faults = name.partition(":")
    fleet = ArmedFleet(folder, auto=part == "harm-auto", token_file="hung-token" in faults)
    fleet.start()
    if faults in CONTROLS:
        _control(fleet, faults, row)
        return
    _overlap(fleet, faults.split("+"), random.Random(name))
    time.sleep(LEASE + 2)  # A lease that the fault has left unfed runs out in this time.
    # Before the jobs end, since their exit code makes them `crashed`.
    if (requeued := folder / "requeued").exists():
        row.failures.append(f"a rule ran its command: {requeued.read_text()[:300]}")
    for job in fleet.jobs:
        job.order("last", job.progress()[1] + 5)
    for job in fleet.jobs:
        got, expected = fleet.outcome(job), fleet.outcome_without_heartbeat(job)
        if expected.code != EXIT_CODE:
            row.failures.append(f"{job.name} fails even without Heartbeat: {expected.err[-200:]!r}")
        elif got.code != expected.code:
            row.failures.append(f"{job.name} exited with {got.code}")
        elif got != expected:
            row.failures.append(f"{job.name} wrote other {'output' if got.out != expected.out else 'errors'}")
        else:
            row.verdicts.append(job.name)


def _overlap(fleet: ArmedFleet, names: list[str], draw: random.Random) -> None:
    """The faults begin in turn, up to 2 s apart, and end in the same order."""
    open_faults = []
    for name in names:
        time.sleep(draw.uniform(0, 2))
        (fault := FAULTS[name](fleet)).__enter__()
        open_faults.append((time.monotonic() + _LASTS, fault))
    for end, fault in open_faults:
        time.sleep(max(end - time.monotonic(), 0))
        fault.__exit__(None, None, None)


def _control(fleet: ArmedFleet, name: str, row: Row) -> None:
    if name == "control-lease":
        fleet.monitor.kill()
    else:
        for job in fleet.jobs:
            job.order("hang")
    for job in fleet.jobs:
        code = fleet.outcome(job).code
        if name == "control-lease":
            code = job.sidecar.wait(PATIENCE)
        if code is None or code == EXIT_CODE or (name == "control-lease" and code != LEASE_EXIT_CODE):
            row.failures.append(f"{job.name} was not ended as it should be; its exit code is {code}")
        else:
            row.verdicts.append(job.name)


def table(rows: Mapping[str, Row]) -> str:
    lines = ["| Trial | Fault | Jobs that ended as they should |", "|---|---|---|"]
    for name, row in rows.items():
        faults = name.partition(":")[2]
        what = CONTROLS.get(faults) or (FAULTS[faults].__doc__ if faults in FAULTS else "Both at once")
        lines.append(f"| `{name}` | {what} | {len(row.verdicts)}{'; FAILED' * bool(row.failures)} |")
    return "\n".join(lines)
