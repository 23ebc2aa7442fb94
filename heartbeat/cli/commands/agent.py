"""`heartbeat agent`."""

from typing import Annotated

from heartbeat.agent.sources.registry import Chosen
from heartbeat.cli import sidecar
from heartbeat.cli.options import option
from heartbeat.cli.signatures import Exit
from heartbeat.daemon.agent import run_agent
from heartbeat.daemon.sidecar import SidecarOptions


def agent(
    *,
    sources: Annotated[Chosen, sidecar.source_options("agent")],
    judging: sidecar.Judging,
    grace: Annotated[
        str | None, option("--grace", "Time that a worker gets to stop (default 30s).", "DURATION")
    ] = None,
    preempt_signal: sidecar.PreemptSignal = None,
    drain_group: sidecar.DrainGroup = False,
    daemon: sidecar.Serving,
) -> None:
    """Watch workers that something else starts.

    A signal to the agent stops only the agent.

    \b
    Examples:
      heartbeat agent
      heartbeat agent --dir /run/heartbeat --listen 0.0.0.0:7411 --token-file token
      heartbeat agent --pid 4242 --watch-file checkpoints/
      heartbeat agent --logdir runs/
    """
    drain_on = sidecar.preempt_signals(preempt_signal)
    draining = sidecar.draining(grace, drain_group)
    options = SidecarOptions(
        daemon=daemon, sources=sources, judging=judging, draining=draining, drain_on=drain_on
    )
    raise Exit(run_agent(options))
