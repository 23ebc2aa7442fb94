"""What a node agent takes with 100 pods. It needs root, and the programs that `.ci/run` installs.

    python -m benchmarks.speed.node [--pods 100] [--seconds 120]

The pods are unmodified Python servers that wait for requests, and loops that wake every second. One in ten has the
adapters and counts tasks. The agent's CPU time includes that of the py-spy processes that it starts.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.cluster import isolation
from benchmarks.cluster.cluster import Cluster, adapters_patch, deployment
from benchmarks.cluster.control_plane import until

MOST_CPU, MOST_MEMORY = 0.05, 150e6

_SERVER = """
import socket
listener = socket.create_server(("", 8000))
while True:
    listener.accept()[0].close()
"""
_LOOP = """
import time
while True:
    sum(range(1000))
    time.sleep(1)
"""
_POOL = """
import concurrent.futures, time
with concurrent.futures.ProcessPoolExecutor(1) as pool:
    while True:
        pool.submit(time.sleep, 1).result()
"""
_SETTLE = 60  # The first stacks of every pod are read in this time.


def measure(folder: Path, pods: int, seconds: float) -> bool:
    cluster = Cluster(folder, 1)
    cluster.install("monitor.config.timeout=60s")  # While the pods start, the machine is crowded.
    cluster.plane.namespace("shop", {"heartbeat/watch": "true"})
    adapted, servers = pods // 10, pods // 2
    pool = deployment("pod-pool", _POOL, adapted)
    patch = adapters_patch()
    added, own = patch["spec"]["template"]["spec"], pool["spec"]["template"]["spec"]
    own |= added | {"containers": [own["containers"][0] | added["containers"][0]]}
    loops = deployment("pod-loop", _LOOP, pods - servers - adapted)
    cluster.plane.apply("shop", deployment("pod-server", _SERVER, servers), loops, pool)

    def all_are_seen() -> bool:
        time.sleep(5)
        coverage = Counter(worker["coverage"] for worker in cluster.workers().values())
        print(f"{time.strftime('%T')} watched: {dict(coverage)}", flush=True)
        return coverage["adapter"] >= adapted and coverage["adapter"] + coverage["outside"] >= pods + adapted

    until(all_are_seen, "every pod to be watched", 900)
    cluster.kubelets.resting = True
    time.sleep(_SETTLE)
    agent = psutil.Process(cluster.pods("heartbeat-agent", 1)[0].main.pid)
    began, used, memory = time.monotonic(), sum(agent.cpu_times()[:4]), 0
    while time.monotonic() - began < seconds:
        memory = max(memory, agent.memory_info().rss)
        time.sleep(1)
    share = (sum(agent.cpu_times()[:4]) - used) / (time.monotonic() - began)
    failing = [group["summary"] for group in cluster.status()["groups"] if group["state"] != "healthy"]
    print(
        f"{pods} pods: {share:.1%} of a core, {memory / 1e6:.0f} MB; groups that are not healthy: {failing}"
    )
    return share < MOST_CPU and memory < MOST_MEMORY and not failing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", nargs="?", type=Path, help=argparse.SUPPRESS
    )  # Given inside the namespaces.
    parser.add_argument("--pods", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    if options.folder:
        return not measure(options.folder, options.pods, options.seconds)
    if lacking := isolation.lacking():
        sys.exit(f"this needs {lacking}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that its cgroups are removed.
    with tempfile.TemporaryDirectory() as folder:
        limit = 1500 + options.seconds
        return isolation.run_isolated(
            "benchmarks.speed.node", folder, *sys.argv[1:], timeout=limit
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
