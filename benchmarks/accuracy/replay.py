"""Replays what the agents saw in a real run through today's core, with no job and no clock.

    python -m benchmarks.accuracy.replay FILE...    prints the verdicts on a recording, or on HEARTBEAT_RECORD files

A recording is one JSON object under xz: `version`, the run's `fault`, and for each agent the lines of its
HEARTBEAT_RECORD file (heartbeat/agent/recorder.py). The agents' tables, the messages and one monitor that sees all
agents are the real ones. What the stacks showed is taken as it was recorded.
"""

import heapq
import json
import lzma
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from heartbeat.agent import recorder
from heartbeat.core.fleet.entries import Sample
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.fleet.scheduler import Scheduler
from heartbeat.core.model.observation import Observation
from heartbeat.core.model.target import Target
from heartbeat.core.progress.calm import POLL_WHEN_CALM
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.table import WorkerTable
from heartbeat.rpc.codec import encode
from heartbeat.rpc.reports import read_report
from heartbeat.v1 import report_pb2

VERSION = 1
SUFFIX = ".json.xz"
_RETENTION, _PING, _REVIEW = 3600.0, 1.0, 5.0

Recording = dict[str, Any]


def gather(files: Sequence[Path], fault: dict[str, Any] | None = None) -> Recording:
    """An agent that was killed may have left half a line."""
    agents = [[json.loads(line) for line in file.read_text().split("\n")[:-1]] for file in files]
    return {"version": VERSION, "fault": fault, "agents": agents}


def save(recording: Recording, path: Path) -> None:
    path.write_bytes(lzma.compress(json.dumps(recording, separators=(",", ":")).encode()))


def load(path: Path) -> Recording:
    recording = json.loads(lzma.decompress(path.read_bytes()))
    versions = {recording["version"], *(lines[0]["version"] for lines in recording["agents"])}
    if versions != {VERSION, recorder.VERSION}:
        raise ValueError(f"{path.name} has a version that this release cannot replay")
    return recording


class _Agent:
    def __init__(self, number: int, lines: list[Any]) -> None:
        self.name, self.polls = f"node{number + 1}", lines[1:]
        self.table = WorkerTable(msgspec.convert(lines[0]["settings"], JudgeSettings), _RETENTION)
        self.sent = (-1, 0.0)  # The revision last sent to the monitor, and when.
        self._pauses = Pauses(self.polls[0][0], POLL_WHEN_CALM)
        self._fields: dict[str, dict[str, Any]] = {}
        self._seen: dict[str, Observation] = {}

    def poll(self, now: float, changes: dict[str, dict[str, Any] | None]) -> None:
        for number, fields in changes.items():
            if fields is None:
                del self._fields[number], self._seen[number]
            else:
                self._fields[number] = self._fields.get(number, {}) | fields
                self._seen[number] = msgspec.convert(self._fields[number], Observation, strict=False)
        outside = {fields["incarnation"]: fields for fields in self._fields.values()}
        for entry in self.table.entries.values():
            fields = outside.get(entry.incarnation, {})
            entry.location, entry.stack_wait = fields.get("location", ""), fields.get("stack_wait", "")
            for signs in entry.judge.work_signs:
                signs._sign, signs.read_at = fields.get("work", ""), now
        self._pauses.tick(now)
        self.table.update(list(self._seen.values()), now, self._pauses)

    def reply(self, now: float) -> Sample:
        self.sent = (self.table.revision, now)
        reports = (read_report(encode(report, report_pb2.Report)) for report in self.table.reports)
        return Sample(now, {report.incarnation: report for report in reports})


def replay(recording: Recording) -> Iterator[dict[str, Any]]:
    """What the monitor shows, each time that it changes, in the form that `score` takes."""
    agents = [_Agent(number, lines) for number, lines in enumerate(recording["agents"])]
    scheduler = Scheduler(whole_fleet=len(agents) > 1)
    membership = Membership(scheduler, lambda group: _RETENTION)
    targets = [membership.watch(Target(agent.name, agent.name)) for agent in agents]
    polls = ([(now, n, changes) for now, changes in agent.polls] for n, agent in enumerate(agents))
    reviewed_at, last = 0.0, None
    for now, number, changes in heapq.merge(*polls, key=lambda poll: poll[0]):
        agent = agents[number]
        agent.poll(now, changes)
        if agent.table.revision != agent.sent[0] or now - agent.sent[1] >= _PING:
            membership.heard(targets[number], agent.name, agent.table.revision, agent.reply(now))
        scheduler.settle(now)
        review = now - reviewed_at >= _REVIEW
        for group in list(scheduler.groups.values()) if review else scheduler.due(now):
            for entry in group.entries.values():
                entry.refresh()
            if review:
                members = [entry.member() for entry in group.entries.values()]
                scheduler.flag_stragglers(group, scheduler.find_stragglers(group, members, now), now)
                reviewed_at = now
            scheduler.diagnose(group, now)
        if (shown := _shown(scheduler)) != last:
            last = shown
            yield {"time": now, "daemon": 0, **shown}


def _shown(scheduler: Scheduler) -> dict[str, Any]:
    groups, members = scheduler.verdicts.groups.values(), scheduler.verdicts.members.values()
    return {
        "groups": [
            {"state": g.state, "culprits": g.culprits, "confirmed": g.confirmed, "summary": g.summary}
            for g in groups
        ],
        "workers": [{"name": m.name, "state": m.verdict.state, "flags": m.verdict.flags} for m in members],
    }


def main(paths: Sequence[Path]) -> None:
    recording = load(paths[0]) if paths[0].name.endswith(SUFFIX) else gather(paths)
    start = (recording["fault"] or {}).get("time") or recording["agents"][0][1][0]
    for shown in replay(recording):
        for group in shown["groups"]:
            print(f"{shown['time'] - start:7.1f} s  {group['state']:9} {group['summary']}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]] or sys.exit(__doc__))
