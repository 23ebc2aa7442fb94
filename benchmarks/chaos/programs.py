"""What the fault matrix runs on its hosts: `worker FILE [starved]`, or `server FILE`."""

import mmap
import os
import resource
import select
import sys
import time
from collections.abc import Callable
from typing import Any

PID, STEPS, LONGEST_GAP, LAST_STEP = range(4)
TALLY_BYTES = 32


def worker(tally_file: str, starved: str = "") -> None:
    """Takes 20 steps a second, and keeps a tally that does not depend on Heartbeat."""
    import heartbeat

    with open(tally_file, "r+b") as file:
        tally = memoryview(mmap.mmap(file.fileno(), TALLY_BYTES)).cast("d")
    if starved:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    tally[LAST_STEP], tally[PID] = time.monotonic(), os.getpid()
    while not heartbeat.should_stop():
        with heartbeat.phase("work"):
            select.select([], [], [], 0.05)  # time.sleep fails under libfaketime 0.9.10.
        heartbeat.beat(loss=1.0)
        now = time.monotonic()
        tally[LONGEST_GAP] = max(tally[LONGEST_GAP], now - tally[LAST_STEP])
        tally[LAST_STEP] = now
        tally[STEPS] += 1


def server(calls_file: str) -> None:
    """A stock health server on the agents' port, which writes down every call and its headers."""
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from grpc_health.v1 import health, health_pb2_grpc

    class Recorder(grpc.ServerInterceptor):
        def intercept_service(self, proceed: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
            with open(calls_file, "a") as calls:
                print(details.method, details.invocation_metadata, file=calls)
            return proceed(details)

    serving = grpc.server(ThreadPoolExecutor(2), interceptors=[Recorder()])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), serving)
    serving.add_insecure_port("0.0.0.0:7411")
    serving.start()
    serving.wait_for_termination()


if __name__ == "__main__":
    {"worker": worker, "server": server}[sys.argv[1]](*sys.argv[2:])
