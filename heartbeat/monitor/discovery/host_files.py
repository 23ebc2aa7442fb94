"""The host files of Open MPI, DeepSpeed, MPICH and PBS, which say how many processes each host takes.

    node1 slots=8 max_slots=16    Open MPI, DeepSpeed
    node1:8 ifhn=node1-ib         MPICH
    node1 np=8 gpus=4 bigmem      the nodes file of PBS and Torque; $PBS_NODEFILE just repeats each host
    node1/0*8+node2/0*8           PBS's exec_host

Only the hosts matter here. MPICH's count looks like a port, so a number is taken for a count if no agent or health
server would listen there: below 1024, where only root may, and neither 80 nor 443.
"""

import re
from typing import NamedTuple

_LOWEST_PORT = 1024
_WEB_PORTS = ("80", "443")
_KEYS = "slots|max[-_]slots|slots[-_]max|count|cpus?|np|ppn|ncpus|n?gpus|ifhn|iface|binding|user(?:[-_]?name)?|port"
_SETTINGS = re.compile(rf"(?:\s|:)(?:{_KEYS})\s{{0,8}}=\s{{0,8}}\S", re.IGNORECASE)
_USER = re.compile(r"[\w.-]{1,64}@")
_NUMBERED = re.compile(r"([^\s:/,]+(?:,[^\s:/,]+)*+) ?: ?([1-9][0-9]{0,3})")
_PLACEMENT = re.compile(r"([\w.-]+)/[0-9]+(?:[*,-][0-9]+)*")


class HostLines(NamedTuple):
    lines: list[str]  # With the targets alone.
    remark: str = ""  # Where a number could have been read in two ways: the line's number, and what was done.


def without_counts(lines: list[str]) -> HostLines:
    hosts = list(map(_hosts, lines))
    found = {index: match for index, host in enumerate(hosts) if (match := _NUMBERED.fullmatch(host))}
    low = {index: match for index, match in found.items() if int(match[2]) < _LOWEST_PORT}
    # A host can have 80 cores. That is believed beside other counts, in a file that names no port.
    only_counts = len(low) == len(found) and any(
        match[2] not in _WEB_PORTS or hosts[index] != lines[index] for index, match in low.items()
    )
    remark = ""
    for index, match in low.items():
        if only_counts or match[2] not in _WEB_PORTS:
            if not remark and hosts[index] == lines[index]:
                remark = (
                    f"{index + 1}: the {match[2]} after the colon is ambiguous, and was read as a count of "
                    f"processes, as in an MPICH host file; if it is a port, write tcp://HOST:{match[2]}"
                )
            hosts[index] = match[1]
    return HostLines(hosts, remark)


def _hosts(line: str) -> str:
    if line.lower().startswith("unix:"):
        return line
    if settings := _SETTINGS.search(line):
        line = line[: settings.start()].rstrip()
    if user := _USER.match(line):
        line = line[user.end() :]
    placements = [_PLACEMENT.fullmatch(part) for part in line.split("+")]
    if ("+" in line or "*" in line) and all(placements):
        return ", ".join(placement[1] for placement in placements if placement)
    return line
