"""The life of `heartbeat agent`: watch workers that something else starts, until a signal or an order ends it."""

import signal
from pathlib import Path

from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.sources.base import Setup
from heartbeat.agent.sources.registry import create_sources
from heartbeat.agent.supervise.signals import JOB_CONTROL, SignalInbox, name_of, take_default_action
from heartbeat.core.errors import UsageError
from heartbeat.daemon.daemon import Daemon, configure_log
from heartbeat.daemon.sidecar import Sidecar, SidecarOptions
from heartbeat.system.paths import runtime_dir
from heartbeat.system.room import share_one_heap
from heartbeat.system.slow_disk import bounded

_LINGER = 1.0  # For the exit statuses of the workers that it has ended.


def run_agent(options: SidecarOptions) -> int:
    """The code to exit with."""
    share_one_heap()
    inbox = SignalInbox()
    configure_log("agent", options.daemon)
    chosen = options.sources
    if chosen.keys() <= {"--leaving-file"}:  # That one finds no workers.
        chosen = {"--dir": [bounded(runtime_dir, "the runtime folder") / "workers"], **chosen}
    setup = Setup(stall_timeout=options.judging.stall_timeout)
    sources = create_sources("agent", chosen, setup)
    # What was saved about the workers is applied only by an agent that watches the same things.
    subject = [str(v.absolute() if isinstance(v, Path) else v) for values in chosen.values() for v in values]
    daemon = Daemon("agent", options.daemon)
    daemon.web.posts.update(setup.routes)
    sidecar = Sidecar(daemon, options)
    ended_workers = False
    try:
        sidecar.serve(sources, Merger(), subject, list_ended=True)
        ended_workers = _serve_until_stopped(sidecar, inbox, options.drain_on)
        return (ended_workers and sidecar.agent.exit_code) or 0
    finally:
        sidecar.close(_LINGER if ended_workers else 0.0)


def run_node_agent(node: str, options: SidecarOptions) -> int:
    """The code to exit with."""
    share_one_heap()
    inbox = SignalInbox()
    configure_log("agent", options.daemon)
    try:
        from heartbeat.daemon.node import node_agent
    except ModuleNotFoundError as error:
        raise UsageError(f"--kubernetes needs {error.name}; install heartbeatd[kubernetes]") from None
    with node_agent(node, options) as sidecar:
        return (_serve_until_stopped(sidecar, inbox, options.drain_on) and sidecar.agent.exit_code) or 0


def _serve_until_stopped(sidecar: Sidecar, inbox: SignalInbox, drain_on: frozenset[int]) -> bool:
    """Whether it has ended its workers. If not, a signal has stopped the agent alone."""
    agent, post = sidecar.agent, sidecar.thread.loop.call_soon_threadsafe
    ending = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT}
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup has it ignored.
        ending.add(signal.SIGHUP)

    def is_done() -> bool:
        return agent.exiting and agent.stopper.idle

    def drain(number: int) -> None:
        order = agent.order(f"the sidecar got {name_of(number)}", by_signal=True)
        (agent.exit if number in ending else agent.stopper.stop_all)(order)
        agent.wake()

    agent.listeners.append(lambda: inbox.wake() if is_done() else None)
    post(agent.start)
    while not is_done():
        number = inbox.take(60).number
        if number in drain_on:
            post(drain, number)
        elif number in ending:
            return False
        elif number in JOB_CONTROL:
            take_default_action(number)
    return True
