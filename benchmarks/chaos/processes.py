"""kill -9 and SIGSTOP, of each part and of a whole host."""

import time

from benchmarks.chaos.lab import RECOVERY, Lab, stopped

KILLED, STOPPED = 1.0, 4.0  # The most seconds to a verdict.
PHASES = (0.0, 0.3, 0.6)  # Of the interval.


def kill_worker(lab: Lab) -> None:
    """kill -9 of a worker beside `agent`"""
    lab.start(a="agent")
    for phase in PHASES:
        lab.begin("a", "crashed")
        lab.kill_worker("a")
        lab.verdict("a", "crashed", KILLED)
        lab.worker("a")
        lab.recovery("a")
        time.sleep(3 + phase)


def kill_command(lab: Lab) -> None:
    """kill -9 of the worker under `run`"""
    lab.start(a="run")
    lab.begin("a", "crashed")
    lab.kill_worker("a")
    lab.verdict("a", "crashed", KILLED)
    time.sleep(5)
    lab.require(lab.state("a") == "crashed", "the verdict did not outlast the sidecar")
    lab.boot("a", "run")
    lab.recovery("a", RECOVERY, since=lab.listening("a"))


def stop_worker(lab: Lab) -> None:
    """SIGSTOP of a worker"""
    lab.start(a="run")
    for length in (2.3, 12):  # The second is past its deadline for progress.
        lab.begin("a", "frozen")
        with lab.stopped_worker("a"):
            lab.verdict("a", "frozen", STOPPED)
            time.sleep(length)
        lab.recovery("a", RECOVERY)
        time.sleep(2)


def _killed_daemon(lab: Lab) -> float:
    """A sidecar that joined has no port that could refuse us, so it is given time to dial again."""
    return STOPPED if lab.joined else KILLED


def kill_run(lab: Lab) -> None:
    """kill -9 of `run`"""
    lab.start(a="run")
    lab.begin("a", "unreachable")
    lab.daemons["a"].kill()
    lab.verdict("a", "unreachable", _killed_daemon(lab))
    time.sleep(5)
    lab.kill_worker("a")  # Having checked that the orphan went on.
    lab.boot("a", "run")
    lab.recovery("a", RECOVERY, since=lab.listening("a"))


def kill_agent(lab: Lab) -> None:
    """kill -9 of `agent`"""
    lab.start(a="agent")
    for phase in PHASES:
        lab.begin("a", "unreachable")
        lab.daemons["a"].kill()
        lab.verdict("a", "unreachable", _killed_daemon(lab))
        time.sleep(3)
        lab.agent("a")
        lab.recovery("a", RECOVERY, since=lab.listening("a"))
        time.sleep(2 + phase)
    lab.require(not any(w.restarts for w in lab.client.workers()), "a restart was counted")


def _stop_daemon(lab: Lab, kind: str) -> None:
    lab.start(a=kind)
    for phase, length in zip(PHASES, (1, 3.4, 12), strict=True):
        lab.begin("a", "unreachable")
        with stopped(lab.daemons["a"]):
            lab.verdict("a", "unreachable", STOPPED)
            time.sleep(length)
        lab.recovery("a", RECOVERY)
        time.sleep(2 + phase)


def stop_run(lab: Lab) -> None:
    """SIGSTOP of `run`"""
    _stop_daemon(lab, "run")


def stop_agent(lab: Lab) -> None:
    """SIGSTOP of `agent`"""
    _stop_daemon(lab, "agent")


def stop_server(lab: Lab) -> None:
    """SIGSTOP of a plain health server"""
    _stop_daemon(lab, "server")


def kill_monitor(lab: Lab) -> None:
    """kill -9 of the monitor"""
    lab.start(a="run")
    lab.begin("a", "frozen")
    lab.daemons["monitor"].kill()
    time.sleep(5)
    with lab.stopped_worker("a"):  # Only a monitor that is at work again can know of this.
        lab.monitor()
        lab.begin(since=lab.listening("monitor"))
        lab.row.to_recover.append(lab.wait("a", "frozen")[0])
    lab.wait("a", "healthy")
    lab.require(not any(event.missed for _, event in lab.events), "a subscriber missed events")


def stop_monitor(lab: Lab) -> None:
    """SIGSTOP of the monitor, for 4 s and 30 s"""
    lab.start(a="run")
    for length in (4, 30):
        lab.begin("a", "frozen")
        lab.daemons["monitor"].suspend()
        time.sleep(length - 1)
        with lab.stopped_worker("a"):
            time.sleep(1)
            lab.begin()
            lab.daemons["monitor"].resume()
            lab.row.to_recover.append(lab.wait("a", "frozen", RECOVERY)[0])
        lab.wait("a", "healthy")
        time.sleep(2)
    lab.require(not lab.state("b"), "the monitor doubted the bystander")


def kill_host(lab: Lab) -> None:
    """A host loses power"""
    lab.start(a="run")
    lab.begin("a", "unreachable")
    lab.network.plug("a", False)
    lab.daemons["a"].kill()
    lab.kill_worker("a")
    lab.verdict("a", "unreachable", STOPPED)
    time.sleep(6)
    lab.network.plug("a", True)
    lab.boot("a", "run")
    lab.recovery("a", RECOVERY, since=lab.listening("a"))


def stop_host(lab: Lab) -> None:
    """SIGSTOP of all on a host"""
    lab.start(a="run")
    lab.begin("a", "unreachable")
    with stopped(lab.daemons["a"]), lab.stopped_worker("a"):
        lab.verdict("a", "unreachable", STOPPED)
        time.sleep(12)  # Past the deadline for progress, yet no stall.
    lab.recovery("a", RECOVERY)


FAULTS = (
    *(kill_worker, kill_command, stop_worker, kill_run, stop_run, kill_agent, stop_agent, stop_server),
    *(kill_monitor, stop_monitor, kill_host, stop_host),
)
