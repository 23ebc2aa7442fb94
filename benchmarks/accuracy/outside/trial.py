"""Runs one program under `heartbeat run`, and asks `heartbeat diagnose` about it once.

    python -m benchmarks.accuracy.outside.trial NAME FOLDER

It is the first process of its own network and pid namespaces. Without `--auto`, `run` puts nothing into the program,
so one process tree serves both commands. `diagnose` would ask a sidecar what it knows, so this one has a token that
`diagnose` is not given. It gets only the program's pid.
The folder gets NAME.json with the verdicts, NAME.log, and NAME.0.jsonl with what the agent saw.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

from benchmarks.accuracy.case import MPI_ENV, TOOLS
from benchmarks.accuracy.outside.case import Program
from benchmarks.accuracy.outside.cases import PROGRAMS_BY_NAME
from benchmarks.accuracy.outside.score import under_run
from benchmarks.accuracy.score import alarms
from benchmarks.rig import HEARTBEAT, Rig, until

_POLL = 1.0
_NICENESS = 15
_LONGEST_START = 300.0  # Until the mark.
# The rest are seconds from the mark.
_DIAGNOSE_AT = 70.0
_WATCH = 90.0  # A fault that is not found by then is missed.
_WATCH_AN_ALARM = 200.0  # Long enough for a false alarm to be confirmed.
_AFTER_VERDICT = 3.0  # A right verdict must hold so long.
_GROUP_FIELDS = ("name", "state", "culprits", "confirmed", "summary")
_WORKER_FIELDS = ("name", "pid", "state", "flags", "location", "coverage")


class Trial:
    def __init__(self, case: Program, rig: Rig, results: Path) -> None:
        self._case, self._rig = case, rig
        self.run: dict[str, Any] = {"version": 1, "shown": [], "error": ""}
        self._diagnose: psutil.Popen | None = None
        self._token = secrets.token_hex(16)
        path = os.pathsep.join([str(Path(sys.executable).parent), str(TOOLS / "bin"), rig.env["PATH"]])
        rig.env |= {"PATH": path, "PYTHONUNBUFFERED": "1", "TMPDIR": str(rig.folder)}
        rig.env |= MPI_ENV
        rig.env |= {"GOTOOLCHAIN": "local", "GOPROXY": "off", "CGO_ENABLED": "0"}
        for command, port in case.beside:
            rig.spawn(*command, env=rig.env | case.env)
            if port:
                until(partial(_listens, port))
        env = rig.env | case.env | {"HEARTBEAT_RECORD": str(results / f"{case.name}.0.jsonl")}
        (rig.folder / "token").touch(0o600)
        (rig.folder / "token").write_text(self._token)
        self._job = rig.spawn(HEARTBEAT, "run", "--token-file=token", "--", *case.command, env=env)

    def watch(self) -> None:
        began = time.monotonic()
        while not self.run["error"]:
            time.sleep(_POLL)
            with contextlib.suppress(OSError, ValueError, HTTPException):
                self._note(self._status())
            if self._job.poll() is not None:
                self.run["error"] = f"the program ended with {self._job.returncode}"
            elif "mark" not in self.run:
                self._read_mark()
                if time.monotonic() - began > _LONGEST_START:
                    self.run["error"] = f"no mark after {_LONGEST_START:.0f} s"
            elif self._is_over(time.monotonic() - self.run["mark"]["time"]):
                break
        if not (self.run["error"] or self._was_watched()):
            self.run["error"] = "only the program's life was watched, so silence proves nothing"
        self.run["load"] = os.getloadavg()[0]

    def _was_watched(self) -> bool:
        return any(
            worker["coverage"] == "outside" for shown in self.run["shown"] for worker in shown["workers"]
        )

    def _status(self) -> Any:
        with contextlib.closing(HTTPConnection("127.0.0.1", 7511, timeout=60)) as agent:
            agent.request("GET", "/api/v1/status", headers={"Authorization": f"Bearer {self._token}"})
            return json.load(agent.getresponse())

    def _note(self, status: dict[str, Any]) -> None:
        shown, earlier = _essentials(status), self.run["shown"]
        if shown["workers"] and not (earlier and shown.items() <= earlier[-1].items()):
            earlier.append({"time": time.monotonic(), **shown})

    def _root(self) -> int:
        return int(min(worker["pid"] for worker in self.run["shown"][0]["workers"] if worker["pid"]))

    def _read_mark(self) -> None:
        for path in (self._rig.folder / "mark", self._rig.folder / "fault.json"):
            if self.run["shown"] and path.exists() and (text := path.read_text()):
                said = json.loads(text) if path.suffix else {"pid": int(text)}
                self.run["mark"] = {
                    "time": time.monotonic() - (time.time() - path.stat().st_mtime),
                    "lines": [said["line"]] if "line" in said else sorted(self._case.lines),
                    "lineage": [said["pid"], *_ancestors(said["pid"]), self._root()],
                }
                if self._case.computes:
                    _lower_priority(psutil.Process(self._root()))

    def _is_over(self, elapsed: float) -> bool:
        if elapsed < _DIAGNOSE_AT or not self._has_diagnosed():
            return False
        if self._case.faulty:
            verdict = under_run(self._case, self.run)
            is_settled = verdict.is_right and elapsed > (verdict.seconds or 0) + _AFTER_VERDICT
            return is_settled or elapsed > _WATCH
        last = self.run["shown"][-1]
        may_be_confirmed = any(alarms(last)) and not any(group["confirmed"] for group in last["groups"])
        return elapsed > (_WATCH_AN_ALARM if may_be_confirmed else _WATCH)

    def _has_diagnosed(self) -> bool:
        """Starts `diagnose` on the first call, and keeps its answer when it has ended."""
        answer = self._rig.folder / "diagnosis.log"
        if self._diagnose is None:
            unused = tempfile.mkdtemp(dir=self._rig.folder)
            env = self._rig.env | dict.fromkeys(("XDG_RUNTIME_DIR", "XDG_STATE_HOME", "TMPDIR"), unused)
            with answer.open("w") as output:
                command = (HEARTBEAT, "diagnose", "--json", self._root())
                self._diagnose = self._rig.spawn(*command, env=env, stdout=output)
        elif self._diagnose.poll() is not None and "diagnosis" not in self.run:
            self.run["diagnosis"] = {"code": self._diagnose.returncode, "groups": [], "workers": []}
            with contextlib.suppress(ValueError):
                self.run["diagnosis"] |= _essentials(json.loads(answer.read_text()))
        return "diagnosis" in self.run


def _essentials(status: dict[str, Any]) -> dict[str, Any]:
    return {
        "groups": [{key: group.get(key) for key in _GROUP_FIELDS} for group in status["groups"]],
        "workers": [{key: worker.get(key) for key in _WORKER_FIELDS} for worker in status["workers"]],
    }


def _listens(port: int) -> bool:
    with socket.create_connection(("127.0.0.1", port)):
        return True


def _ancestors(pid: int) -> list[int]:
    try:
        return [parent.pid for parent in psutil.Process(pid).parents()]
    except psutil.Error:
        return []


def _lower_priority(root: psutil.Process) -> None:
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error, OSError):
            for thread in process.threads():
                os.setpriority(os.PRIO_PROCESS, thread.id, _NICENESS)
            if os.getsid(process.pid) == process.pid:  # As each rank of MPICH is.
                Path(f"/proc/{process.pid}/autogroup").write_text(str(_NICENESS))


def main(name: str, results: Path) -> None:
    case = PROGRAMS_BY_NAME[name]
    # Linux shares the CPU among sessions first. The programs that compute stay in one, so that they starve no other.
    if not case.computes:
        os.setsid()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="hb", ignore_cleanup_errors=True) as folder:
        rig = Rig(Path(folder))
        trial = Trial(case, rig, results)
        trial.watch()
        # The agent goes first, so that it records nothing of the clean-up. The rest ends with this process.
        for process in reversed(rig.processes):
            with contextlib.suppress(psutil.Error):
                process.kill()
        logs = [
            f"== {log.name}\n{log.read_text(errors='replace')}" for log in sorted(rig.folder.glob("*.log"))
        ]
        (results / f"{name}.log").write_text("\n".join(logs))
        (results / f"{name}.json").write_text(json.dumps(trial.run))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
