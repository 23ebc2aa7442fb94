"""Serves simulated agents on consecutive loopback ports, with the real service and messages.

    python benchmarks/fleet.py --agents 2048 --workers 8 --first-port 10000

The workers are the ranks of one job, and their steps advance on every ping. Each port also answers
grpc.health.v1, and with `--workers 0` nothing else. With `--report-to` they open no ports, and dial that monitor as
sidecars do. SIGUSR1 prints, as a line of JSON, what came since the last.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import signal
import time
from collections.abc import Sequence
from typing import Any

import grpc

from heartbeat.agent.dialler import Dialler
from heartbeat.agent.service import PingService
from heartbeat.core.errors import UnavailableError
from heartbeat.core.model.observation import Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.rpc import standard
from heartbeat.rpc.codec import STATE_NUMBERS
from heartbeat.rpc.credentials import Access
from heartbeat.rpc.guard import Guard
from heartbeat.rpc.server import StatusError, build_server
from heartbeat.system.loop import LoopThread
from heartbeat.system.resources import raise_open_file_limit
from heartbeat.v1 import heartbeat_pb2 as pb

SERVING = standard.HealthCheckResponse(status="SERVING").SerializeToString()


class Tally:
    def __init__(self) -> None:
        self.answers = 0
        self.gaps: list[float] = []

    def report(self) -> None:
        gaps = sorted(self.gaps) or [0.0]
        figures = {"answers": self.answers, "longest_gap": gaps[-1], "p99_gap": gaps[len(gaps) * 99 // 100]}
        print(json.dumps(figures), flush=True)
        self.answers, self.gaps = 0, []


class Agent(PingService):
    """Keeps its reply and changes the counters in it, so that one core can stand in for thousands of hosts."""

    def __init__(self, number: int, reports: Sequence[Report], tally: Tally) -> None:
        # Every caller is trusted, so that the monitor sends its verdicts back as it would in a real fleet.
        super().__init__(self, lambda context: True, f"node{number}")
        self.breaks = False
        self._tally, self._reports = tally, reports
        self._pinged_at = 0.0
        self._message = super()._reply()
        self.publish()

    def view(self) -> tuple[Sequence[Report], int, Any]:
        message = getattr(self, "_message", None)
        return self._reports, message.revision if message else 0, pb.HEALTH_STATUS_OK

    def hear(self, request: pb.PingRequest, authorized: bool) -> None:
        if self.breaks:
            self.breaks = False
            raise StatusError(grpc.StatusCode.UNAVAILABLE, "Connection reset by peer")
        now = time.monotonic()
        self._tally.answers += 1
        if self._pinged_at and len(self._tally.gaps) < 2_000_000:
            self._tally.gaps.append(now - self._pinged_at)
        self._pinged_at = now
        for worker in self._message.workers:
            worker.step = worker.position.beats = worker.step + 1

    def hang_up(self, coordinator: str) -> None:
        pass

    def _reply(self) -> pb.PingResponse:
        return self._message

    def crash_and_restart(self, index: int) -> None:
        worker = self._message.workers[index]
        for state, reason in (State.CRASHED, "exit code 1"), (State.HEALTHY, "making progress"):
            if state is State.HEALTHY:
                worker.incarnation, worker.restarts = os.urandom(8).hex(), worker.restarts + 1
            worker.state, worker.reason = STATE_NUMBERS[state], reason
            self._message.revision += 1
            kept, self._message = self._message, pb.PingResponse.FromString(self._message.SerializeToString())
            self.publish()  # A copy, since it waits in a queue.
            self._message = kept

    async def Check(self, request: Any, context: Any) -> bytes:
        self._tally.answers += 1
        return SERVING


def reports_of(number: int, options: argparse.Namespace) -> list[Report]:
    world = (options.job_agents or options.agents) * options.workers
    first = number * options.workers
    return [
        Report(
            name=f"rank-{rank % world}",
            group=f"job-{rank // world}",
            incarnation=f"{rank:016x}",
            state=State.HEALTHY,
            reason="making progress",
            pid=1000 + rank,
            age=600.0,
            rank=rank % world,
            world_size=world,
            local_world_size=options.workers,
            lockstep=True,
            step=0,
            steps_per_second=1.0,
            phase="backward",
            progress_age=0.1,
            deadline=10.0,
            position=Position(0, 6, 3, 6, 1, 1),
            compute_seconds=0.8,
            wait_seconds=0.2,
            numbers={"loss": 0.25},
            phase_seconds={"data": 60.0, "forward": 180.0, "backward": 360.0},
        )
        for rank in range(first, first + options.workers)
    ]


async def refuse(method: str, request: bytes) -> Any:
    raise UnavailableError("a simulated agent takes no calls")


async def serve(options: argparse.Namespace, tally: Tally) -> None:
    agents, servers = [], []
    guard = Guard(f"127.0.0.1:{options.first_port}")
    guard.close()
    access = Access(token_file=options.token_file)
    for index in range(options.agents):
        number = options.first_agent + index
        agent = Agent(number, reports_of(number, options), tally)
        services: dict[Any, list[object]] = {standard.HEALTH: [agent]}
        if options.workers:
            services[pb.DESCRIPTOR.services_by_name["HeartbeatService"]] = [agent]
        agents.append(agent)
        if options.report_to:
            Dialler(options.report_to, access, agent, refuse, name=f"node{number}:7411").start()
            continue
        servers.append(build_server(f"127.0.0.1:{options.first_port + index}", guard, services))
    for server in servers:
        await server.start()
    gc.freeze()
    gc.set_threshold(100_000, 50, 1000)  # A pause here would read as the monitor's lateness.
    print("ready", flush=True)

    chance, end = random.Random(0), time.monotonic() + options.seconds
    while time.monotonic() < end:
        await asyncio.sleep(0.1)
        for _ in range(int(options.restarts / 10 + chance.random())):
            chance.choice(agents).crash_and_restart(chance.randrange(options.workers))
        for _ in range(int(options.resets / 10 + chance.random())):
            chance.choice(agents).breaks = True
    os._exit(0)  # Stopping thousands of servers one by one takes minutes.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--agents", type=int, required=True)
    parser.add_argument("--workers", type=int, default=8, help="behind each agent")
    parser.add_argument("--first-port", type=int, default=10_000)
    parser.add_argument("--job-agents", type=int, help="agents in one job (default: all of these)")
    parser.add_argument("--first-agent", type=int, default=0, help="where several processes serve one job")
    parser.add_argument(
        "--restarts", type=float, default=0, help="workers that crash and restart each second"
    )
    parser.add_argument("--resets", type=float, default=0, help="streams that break each second")
    parser.add_argument("--seconds", type=float, default=7200, help="stop after this long")
    parser.add_argument("--report-to", metavar="ADDRESS", help="dial this monitor, which has --accept")
    parser.add_argument("--token-file", help="the monitor's, unless it is this user's on loopback")
    raise_open_file_limit()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tally, options = Tally(), parser.parse_args()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    served = LoopThread("fleet").submit(serve(options, tally))
    while not served.done():
        if signal.sigtimedwait([signal.SIGUSR1], 1):
            tally.report()
    served.result()


if __name__ == "__main__":
    main()
