"""The wiring of a node agent: the pods that it watches, and the verdicts that it tells the cluster of."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.kubernetes.events import Trouble
from heartbeat.agent.kubernetes.node import Node
from heartbeat.daemon.daemon import Daemon
from heartbeat.daemon.sidecar import Sidecar, SidecarOptions
from heartbeat.monitor.monitor import Monitor

_WITHIN = 15.0


@contextlib.contextmanager
def node_agent(name: str, options: SidecarOptions) -> Iterator[Sidecar]:
    """One that serves, and whose agent is still to be started."""
    node = Node(name)
    daemon = Daemon("agent", options.daemon, node=name)
    sidecar = Sidecar(daemon, options)
    try:
        sidecar.serve(
            node.sources, Merger(), ["--kubernetes"], list_ended=True, view=node.view, probes=node.probes
        )
        sidecar.thread.run(node.start(sidecar.agent.wake, lambda: _troubles(daemon.monitor)), _WITHIN)
        yield sidecar
    finally:
        with contextlib.suppress(TimeoutError):
            sidecar.thread.run(node.close(), _WITHIN)
        sidecar.close()


def _troubles(monitor: Monitor) -> Iterator[Trouble]:
    """By the embedded monitor, which follows the fleet monitor's diagnosis of a job that spans nodes."""
    snapshot = monitor.snapshot()
    for group in snapshot.groups if snapshot.confirmed else ():
        for member in snapshot.members(group.name) if group.confirmed else ():
            sure = member.report.lockstep or member.name in snapshot.confirmed.get(group.name, ())
            if sure and member.name in group.culprits:
                # A cause that comes later changes no verdict, so the member is not published again for it.
                causes = snapshot.worker(group.name, member.name).causes
                yield Trouble(replace(member, report=replace(member.report, causes=causes)), group)
