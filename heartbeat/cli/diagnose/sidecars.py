"""Asks the sidecars that already watch some of the chosen processes.

A sidecar has learned its workers' deadlines, knows what the user has set and held, and has seen workers die. A few
seconds of watching cannot match that, so its reports are taken in place of our own. It is found by the files that it
holds open, and not in our own runtime folder: a job under Slurm and a login over ssh often have different ones.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from heartbeat.agent.outside.kernel import procfs
from heartbeat.cli.diagnose.account import COUNTED
from heartbeat.cli.diagnose.processes import Process, ProcessTable
from heartbeat.core.errors import HeartbeatError
from heartbeat.core.model.report import Report
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import ENDED, FAILING
from heartbeat.rpc.codec import decode
from heartbeat.rpc.credentials import Access
from heartbeat.rpc.reports import read_reports
from heartbeat.system import addresses
from heartbeat.system.held_file import read_held
from heartbeat.v1 import heartbeat_pb2

_TIMEOUT = 2.0
_LIST, _TOKENS = "sidecars", "tokens"  # In a runtime folder: where it keeps its address, and its token.


class Sidecar:
    """Its methods block, and give nothing if it does not answer."""

    def __init__(self, process: Process, address: str, token: str) -> None:
        from heartbeat.client.server import Server  # gRPC is slow to import, and most jobs have no sidecar.

        self.process = process
        self._server = Server(address, Access(token=token), _TIMEOUT)

    def reports(self, table: ProcessTable, chosen: set[Process]) -> list[Report]:
        """Those about the chosen processes and their jobs, if it knows more of them than is seen from outside."""
        try:
            listed = list(read_reports(self._server.call("Ping", heartbeat_pb2.PingRequest())).values())
        except HeartbeatError:
            return []
        if self.process not in chosen:
            own = [r for r in listed if r.state not in ENDED and table.by_pid.get(r.pid) in chosen]
            jobs = {report.group for report in own if report.lockstep}
            listed = [r for r in listed if r in own or (r.lockstep and r.group in jobs)]
        return listed if any(r.coverage in COUNTED or r.state in FAILING or r.flags for r in listed) else []

    def stacks(self, reports: Sequence[Report]) -> dict[str, Stacks]:
        """By incarnation. Where only a process's ancestors may read it, a sidecar can and we cannot."""
        incarnations = {(report.group, report.name): report.incarnation for report in reports}
        found = {}
        for group in {report.group for report in reports}:
            names = [report.name for report in reports if report.group == group]
            with contextlib.suppress(HeartbeatError):
                reply = self._server.call(
                    "GetStacks", heartbeat_pb2.GetStacksRequest(group=group, workers=names)
                )
                for stacks in reply.stacks:
                    if incarnation := incarnations.get((group, stacks.worker)):
                        found[incarnation] = decode(stacks, Stacks)
        return found

    def close(self) -> None:
        self._server.close()


def sidecars_of(table: ProcessTable, chosen: set[Process]) -> list[Sidecar]:
    """Each `run` that is among or above these processes, and each `agent` of their users."""
    around = chosen.union(*map(table.ancestors, chosen))
    users = {process.user for process in chosen}
    agents = (one for one in table.by_pid.values() if one.user in users and one.subcommand == "agent")
    found = {*(one for one in around if one.subcommand == "run"), *agents}
    return list(filter(None, map(_reach, sorted(found, key=lambda process: process.pid))))


def _reach(process: Process) -> Sidecar | None:
    """None for one that was given credentials of the user's own, or whose addresses or pids are not ours."""
    place = f"/proc/{process.pid}"
    if any(
        procfs.link(f"{place}/ns/{kind}") != procfs.link(f"/proc/self/ns/{kind}") for kind in ("net", "pid")
    ):
        return None
    held: dict[str, str | None] = {}
    with contextlib.suppress(OSError, HeartbeatError):
        for number in os.listdir(f"{place}/fd"):
            path = Path(place, "fd", number)
            folder = Path(procfs.link(str(path))).parent
            if (
                folder.name in (_LIST, _TOKENS)
                and folder.parent.name.startswith("heartbeat")
                and path.is_file()
            ):
                held[folder.name] = read_held(path)
        address, token = held.get(_LIST), held.get(_TOKENS)
        if address and token and addresses.is_loopback(address):
            return Sidecar(process, address, token)
    return None
