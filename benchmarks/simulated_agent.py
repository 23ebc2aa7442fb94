"""An agent with the real service and messages and no workers behind it, so that one core can be thousands of hosts.

Its reports are written out, since judging 100,000 ranks would take the CPU from the monitor that is being measured.
Where each rank stands in a hang comes from the model of a job in benchmarks/accuracy.
"""

import json
import os
import time
from collections.abc import Sequence
from typing import Any

import grpc
from msgspec.structs import replace

from benchmarks.accuracy.simulated_standstill import one_hang
from heartbeat.agent.service import PingService
from heartbeat.core.errors import UnavailableError
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.stacks import Frame, Process, Stacks, Thread
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import State
from heartbeat.core.progress.stance import STANDSTILL
from heartbeat.rpc import methods, standard
from heartbeat.rpc.codec import STATE_NUMBERS, encode
from heartbeat.rpc.server import StatusError
from heartbeat.v1 import heartbeat_pb2 as pb
from heartbeat.v1 import report_pb2

DEADLINE = 10.0
LINE = 44  # Of train.py, where a rank hangs.
_AGE = 600.0
_LONG_GAP = 12.0  # Between two pings, if a monitor was down.
_SERVING = standard.HealthCheckResponse(status="SERVING").SerializeToString()


class Tally:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(("answers", "pushes", "stacks_read", "reconnected"), 0)
        self.gaps: list[float] = []

    def report(self) -> None:
        gaps = sorted(self.gaps) or [0.0]
        figures = self.counts | {"longest_gap": gaps[-1], "p99_gap": gaps[len(gaps) * 99 // 100]}
        print(json.dumps(figures), flush=True)
        self.counts, self.gaps = dict.fromkeys(self.counts, 0), []


def healthy_ranks(numbers: range, world: int) -> list[Report]:
    """Numbers beyond the size of the job belong to further jobs."""
    return [
        Report(
            name=f"rank-{number % world}",
            group=f"job-{number // world}",
            incarnation=f"{number:016x}",
            state=State.HEALTHY,
            reason="making progress",
            pid=1000 + number,
            age=_AGE,
            rank=number % world,
            world_size=world,
            local_world_size=len(numbers),
            lockstep=True,
            step=0,
            steps_per_second=1.0,
            phase="backward",
            progress_age=0.1,
            deadline=DEADLINE,
            position=Position(0, 6, 3, 6),
            compute_seconds=0.8,
            wait_seconds=0.2,
            numbers={"loss": 0.25},
            phase_seconds={"data": 60.0, "forward": 180.0, "backward": 360.0},
        )
        for number in numbers
    ]


class SimulatedAgent(PingService):
    """Keeps its reply and changes the counters in it. The real service decides what is pushed."""

    def __init__(self, number: int, reports: Sequence[Report], tally: Tally) -> None:
        super().__init__(self, f"node{number}")
        self.breaks = False
        self.stopped_at: float | None = None  # When its ranks stopped.
        self.ranks = list(reports)
        self._tally = tally
        self._pinged_at = 0.0
        self._stances: list[Stance] = []
        self._unsent_stances: list[bytes] = []
        self._message = super()._reply()
        self.publish()

    def view(self) -> tuple[Sequence[Report], int, Any]:
        message = getattr(self, "_message", None)
        return self.ranks, message.revision if message else 0, pb.HEALTH_STATUS_OK

    def hear(self, request: pb.PingRequest, authorized: bool) -> None:
        if self.breaks:
            self.breaks = False
            raise StatusError(grpc.StatusCode.UNAVAILABLE, "Connection reset by peer")
        now = time.monotonic()
        self._tally.counts["answers"] += 1
        self._tally.counts["reconnected"] += bool(self._pinged_at) and now - self._pinged_at > _LONG_GAP
        if self._pinged_at and len(self._tally.gaps) < 2_000_000:
            self._tally.gaps.append(now - self._pinged_at)
        self._pinged_at = now
        if self.stopped_at is not None:
            self.stand_still()
            return
        for worker in self._message.workers:
            worker.step = worker.position.beats = worker.step + 1

    def hang_up(self, coordinator: str) -> None:
        pass

    def crash_and_restart(self, index: int) -> None:
        worker = self._message.workers[index]
        for state, reason in (State.CRASHED, "exit code 1"), (State.HEALTHY, "making progress"):
            if state is State.HEALTHY:
                worker.incarnation, worker.restarts = os.urandom(8).hex(), worker.restarts + 1
            worker.state, worker.reason = STATE_NUMBERS[state], reason
            self._publish_change()

    def prepare_hang(self, hung: int) -> None:
        """Beforehand, since real hosts would each do this for themselves."""
        standings = (one_hang(rank.rank or 0, hung, rank.world_size, len(self.ranks)) for rank in self.ranks)
        self._stances = [
            Stance(doing=Doing.WAITING if call else Doing.UNKNOWN, since=_AGE, call=call, channels=channels)
            for channels, call in standings
        ]
        self._unsent_stances = [
            encode(stance, report_pb2.Stance).SerializeToString() for stance in self._stances
        ]

    def stand_still(self) -> None:
        """Bring the reply up to date, as a real agent does at each poll and each ping."""
        assert self.stopped_at is not None
        silence, workers = time.monotonic() - self.stopped_at, self._message.workers
        for worker in workers:
            worker.silence = worker.progress_age = silence
            worker.age = _AGE + silence
            worker.state_age = silence - DEADLINE if silence > DEADLINE else worker.state_age
        if silence >= STANDSTILL and self._unsent_stances:
            for worker, stance in zip(workers, self._unsent_stances, strict=True):
                worker.stance.ParseFromString(stance)
            self._unsent_stances = []
        if silence > DEADLINE and self.ranks[0].state is State.HEALTHY:
            self.ranks = [
                replace(rank, state=State.STALLED, stance=replace(stance, overdue=True, examined=True))
                for rank, stance in zip(self.ranks, self._stances, strict=True)
            ]
            for worker, stance in zip(workers, self._stances, strict=True):
                worker.state, worker.reason = STATE_NUMBERS[State.STALLED], "no progress in backward"
                worker.stance.overdue, worker.stance.examined, worker.stance.pending = (
                    True,
                    True,
                    not stance.call,
                )
                worker.location = next((side.location for side in stance.channels if side.is_open), "")
            self._publish_change()

    def read_stacks(self) -> None:
        """Only those of the hung rank say anything new."""
        for index, worker in enumerate(self._message.workers):
            if worker.stance.pending:
                worker.stance.pending, worker.stance.doing = False, report_pb2.DOING_STILL
                worker.location = f"train.py:{LINE}"
                self.ranks = list(self.ranks)
                self.ranks[index] = replace(self.ranks[index], location=worker.location)
                self._tally.counts["stacks_read"] += 1
                self._publish_change()

    async def Check(self, request: Any, context: Any) -> bytes:
        self._tally.counts["answers"] += 1
        return _SERVING

    async def GetStacks(self, request: pb.GetStacksRequest, context: Any) -> pb.GetStacksResponse:
        response = pb.GetStacksResponse()
        for rank in self.ranks:
            if rank.name in request.workers or not request.workers:
                self._tally.counts["stacks_read"] += not (request.captured and rank.stance.examined)
                frames = (Frame(function="train", file="train.py", line=LINE),)
                stacks = Stacks(
                    worker=rank.name,
                    group=rank.group,
                    time=time.time(),
                    location=rank.location,
                    processes=(Process(pid=rank.pid),),
                    threads=(Thread(pid=rank.pid, id=rank.pid, name="MainThread", frames=frames),),
                )
                response.stacks.append(encode(stacks, pb.Stacks))
        return response

    async def serve_joined(self, method: str, request: bytes) -> Any:
        if method != methods.GET_STACKS:
            raise UnavailableError("a simulated agent only gives stacks")
        return await self.GetStacks(pb.GetStacksRequest.FromString(request), None)

    def _reply(self) -> pb.PingResponse:
        return self._message

    def _push(self) -> None:
        self._tally.counts["pushes"] += self.watched
        kept, self._message = self._message, pb.PingResponse.FromString(self._message.SerializeToString())
        super()._push()  # A copy, since it waits in a queue.
        self._message = kept

    def _publish_change(self) -> None:
        self._message.revision += 1
        self.publish()
