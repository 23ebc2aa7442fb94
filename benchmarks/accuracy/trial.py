"""Runs one case and writes what its daemons showed: `python -m benchmarks.accuracy.trial NAME FOLDER`.

It is the first process of its own network and pid namespaces, so its ports are free and nothing outlives it.
The folder gets NAME.json with the verdicts, NAME.log, and NAME.N.jsonl with what each agent saw.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.accuracy.case import MPI_ENV, Case
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.score import Shown, score
from benchmarks.rig import HEARTBEAT, Rig, fetch, until

_POLL = 0.2
_LONGEST_RUN = 900.0  # Until the fault, or the end of a healthy job.
_AFTER_VERDICT = 3.0  # A right verdict must hold so long.
_GROUP_FIELDS = ("name", "state", "culprits", "confirmed", "summary")
_WORKER_FIELDS = ("name", "state", "flags", "location", "pid")


class Trial:
    def __init__(self, case: Case, rig: Rig, results: Path) -> None:
        self._case, self._rig = case, rig
        self._latest: dict[int, object] = {}
        self.run: dict[str, Any] = {"version": 1, "shown": [], "error": ""}
        rig.env |= MPI_ENV | dict(case.env)
        rig.env |= case.prepare(rig.folder) if case.prepare else {}
        for command in case.beside:
            rig.spawn(*command)
        # Daemon 0 sees the whole job: the monitor if there are several agents, else the only agent.
        several = len(case.commands) > 1
        self._daemons = range(len(case.commands) + several)
        self._jobs = []
        for number, command in enumerate(case.commands, several):
            env = rig.env | {"HEARTBEAT_RECORD": str(results / f"{case.name}.{number}.jsonl")}
            options = (
                *_listen(number),
                "--auto",
                *([f"--group={case.group}"] if case.group else []),
                *case.options,
            )
            self._jobs.append(rig.spawn(HEARTBEAT, "run", *options, "--", *command, env=env))
        if several:
            # A target that does not listen yet is rightly shown as unreachable.
            until(lambda: all(fetch("/healthz", _address(9500, number)) for number in self._daemons[1:]))
            rig.spawn(HEARTBEAT, "monitor", *_listen(0), *(_address(9400, n) for n in self._daemons[1:]))

    def watch(self) -> None:
        began = time.monotonic()
        while not self._is_over(time.monotonic(), began):
            time.sleep(_POLL)
            for number in self._daemons:
                with contextlib.suppress(OSError, ValueError):
                    self._note(number, json.loads(fetch("/api/v1/status", _address(9500, number))))
            with contextlib.suppress(FileNotFoundError):
                self.run["fault"] = json.loads((self._rig.folder / "fault.json").read_text())
        self.run["load"] = os.getloadavg()[0]

    def _note(self, number: int, status: dict[str, Any]) -> None:
        shown: Shown = {
            "groups": [{key: group.get(key) for key in _GROUP_FIELDS} for group in status["groups"]],
            "workers": [{key: worker[key] for key in _WORKER_FIELDS} for worker in status["workers"]],
        }
        if shown != self._latest.get(number):
            self._latest[number] = shown
            self.run["shown"].append({"time": time.monotonic(), "daemon": number, **shown})

    def _is_over(self, now: float, began: float) -> bool:
        case, codes = self._case, [job.poll() for job in self._jobs]
        if case.fault and "fault" in self.run:
            result, elapsed = score(case, self.run), now - self.run["fault"]["time"]
            settled = result.seconds is not None and elapsed > result.seconds + _AFTER_VERDICT
            return settled or elapsed > case.patience or None not in codes
        if None not in codes:
            if case.fault or any(codes):
                self.run["error"] = f"the job ended with {codes}" + (
                    " before its fault" if case.fault else ""
                )
            elif not self._was_watched():
                self.run["error"] = "no worker of the job was seen to be healthy"
            elif not (self._rig.folder / case.leaves).exists():
                self.run["error"] = f"the job ended without writing {case.leaves}"
            return True
        if now - began > _LONGEST_RUN:
            self.run["error"] = f"still running after {_LONGEST_RUN:.0f} s"
        return bool(self.run["error"])

    def _was_watched(self) -> bool:
        """If the command is the only row and never idle, only its life was watched, and silence proves nothing."""
        return any(
            worker["state"] == "idle" or (place and worker["state"] == "healthy")
            for shown in self.run["shown"]
            for place, worker in enumerate(shown["workers"])
        )


def _address(first_port: int, number: int) -> str:
    return f"127.0.0.1:{first_port + number}"


def _listen(number: int) -> tuple[str, ...]:
    return "--listen", _address(9400, number), "--http", _address(9500, number)


def main(name: str, results: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="hb", ignore_cleanup_errors=True) as folder:
        rig = Rig(Path(folder))
        rig.env["TMPDIR"] = folder
        trial = Trial(CASES[name], rig, results)
        trial.watch()
        # The agents go first, so that they record nothing of the clean-up. The rest ends with this process.
        for process in rig.processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        logs = [log.read_text(errors="replace") for log in sorted(rig.folder.glob("*.log"))]
        (results / f"{name}.log").write_text("\n".join(logs))
        (results / f"{name}.json").write_text(json.dumps(trial.run))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
