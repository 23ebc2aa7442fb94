"""Where to look for targets, as plain values, so that a reload can tell which sources stay."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from heartbeat.monitor.discovery.base import TargetSource
from heartbeat.monitor.discovery.file import TargetFile
from heartbeat.monitor.discovery.http import HttpSource
from heartbeat.monitor.discovery.names import parse_dns_name


@dataclass(frozen=True, slots=True)
class SourceSpec:
    way: Literal["targets-file", "dns", "dns-srv", "http-sd"]
    where: str
    group: str = ""
    refresh: float = 5.0
    dns_server: str | None = None

    def build(self) -> TargetSource:
        if self.way == "targets-file":
            return TargetFile(Path(self.where), self.group)
        if self.way == "http-sd":
            return HttpSource(self.where, self.group, self.refresh)
        # dnspython is slow to import, and most monitors never need it.
        from heartbeat.monitor.discovery.lookups import AddressSource, ServiceSource

        kind = AddressSource if self.way == "dns" else ServiceSource
        return kind(parse_dns_name(self.where), self.group, self.dns_server, self.refresh)
