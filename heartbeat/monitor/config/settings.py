"""The monitor's settings. A key has the name of its flag, and both are read by the same code."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from heartbeat.core.errors import UsageError
from heartbeat.core.model.target import DEFAULT_HTTP_PORT, DEFAULT_PORT, Target
from heartbeat.core.model.tuning import SHORTEST_PERIOD, MinUp, Tuning
from heartbeat.core.parsing.durations import parse_duration
from heartbeat.core.policy.rules import ActionSettings, Rule
from heartbeat.core.text import is_http_url, quote
from heartbeat.monitor.config.rules import read_rule
from heartbeat.monitor.config.typed import Reader, fields_of
from heartbeat.monitor.discovery.documents import Place, parse_yaml
from heartbeat.monitor.discovery.file import read_text
from heartbeat.monitor.discovery.formats import check_group
from heartbeat.monitor.discovery.http import parse_url
from heartbeat.monitor.discovery.names import parse_dns_name, parse_dns_server, parse_srv_name
from heartbeat.monitor.discovery.shards import Shard, parse_shard
from heartbeat.monitor.discovery.spec import SourceSpec
from heartbeat.system.targets import distinct, parse_address, parse_targets, split_scheme


def _period(text: str) -> float:
    if (seconds := parse_duration(text)) < SHORTEST_PERIOD:
        raise UsageError(f"{quote(text)} is too short; the least is {SHORTEST_PERIOD * 1000:g}ms")
    return seconds


def _factor(text: str) -> float:
    try:
        if 1 < (factor := float(text)) <= 1000:
            return factor
    except ValueError:
        pass
    raise UsageError(f"{quote(text)} is not a factor; give a number above 1 and up to 1000, such as 1.5")


def _min_up(text: str) -> MinUp:
    number = text.strip().removesuffix("%").rstrip()
    if not text.strip().endswith("%"):
        if number.isdecimal() and len(number) < 10 and int(number):
            return MinUp(count=int(number))
    elif len(number) < 10 and number.replace(".", "", 1).isdecimal() and 0 < float(number) <= 100:
        return MinUp(percent=float(number))
    raise UsageError(f"{quote(text)} is not a count or a share; give one above 0, such as 3 or 80%")


def _exit_code(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 10 and int(text) <= 255):
        raise UsageError(f"{quote(text)} is not an exit code; give a number from 0 to 255")
    return int(text)


def _http_address(text: str) -> str:
    scheme, address = split_scheme(text)
    return ("https://" if scheme == "https" else "") + _address(DEFAULT_HTTP_PORT, address)


def _page_url(text: str) -> str:
    if not is_http_url(url := text.strip()) or re.search(r"[#?@<>|]", url):
        raise UsageError("write it like https://heartbeat.example.com/, with no user, query or fragment")
    return url.rstrip("/") + "/"


def _address(default_port: int, text: str) -> str:
    return parse_address(text, default_port, allow_zero=True)


_Period = Annotated[float, _period]
_Duration = Annotated[float, parse_duration]


class GroupConfig(msgspec.Struct, frozen=True, rename="kebab"):
    """What can be said of the whole fleet, and again of each group."""

    targets: tuple[Annotated[Sequence[Target], parse_targets], ...] = ()
    targets_file: tuple[Path, ...] = ()
    dns: tuple[Annotated[Target, parse_dns_name], ...] = ()
    dns_srv: tuple[Annotated[Target, parse_srv_name], ...] = ()
    http_sd: tuple[Annotated[str, parse_url], ...] = ()
    interval: _Period | None = None
    timeout: _Period | None = None
    retention: Annotated[float, partial(parse_duration, allow_zero=True)] | None = None
    straggler_factor: Annotated[float, _factor] | None = None
    confirm_after: Annotated[float, partial(parse_duration, allow_zero=True)] | None = None
    min_up: Annotated[MinUp, _min_up] | None = None
    startup_timeout: _Duration | None = None
    shutdown_timeout: _Duration | None = None
    exit_code: Annotated[int, _exit_code] | None = None

    def over(self, base: Tuning) -> Tuning:
        given = {name: getattr(self, name) for name in asdict(base)}
        return replace(base, **{name: value for name, value in given.items() if value is not None})


class Config(GroupConfig, frozen=True, rename="kebab"):
    dns_server: Annotated[str, parse_dns_server] | None = None
    refresh: _Period = 5.0
    shard: Annotated[Shard, parse_shard] = Shard()
    groups: dict[Annotated[str, check_group], GroupConfig] = {}
    actions: ActionSettings = ActionSettings()
    dry_run: bool = False
    log_format: Literal["text", "json"] | None = None
    listen: Annotated[str, partial(_address, DEFAULT_PORT)] | None = None
    http: Annotated[str, _http_address] | None = None
    external_url: Annotated[str, _page_url] | None = None
    state_dir: Path | None = None
    history_retention: _Duration | None = None
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    tls_ca: Path | None = None
    tls_server_name: str | None = None
    insecure: bool = False
    accept: bool = False

    def tunings(self) -> tuple[Tuning, dict[str, Tuning]]:
        fleet = self.over(Tuning())
        return fleet, {name: group.over(fleet) for name, group in self.groups.items()}

    def fixed_targets(self) -> list[Target]:
        return distinct(
            replace(target, group=name)
            for name, part in self._parts()
            for some in part.targets
            for target in some
        )

    def sources(self) -> list[SourceSpec]:
        specs = []
        for name, part in self._parts():
            specs += [SourceSpec("targets-file", str(path), name) for path in part.targets_file]
            specs += [SourceSpec("dns", t.key, name, self.refresh, self.dns_server) for t in part.dns]
            specs += [SourceSpec("dns-srv", t.key, name, self.refresh, self.dns_server) for t in part.dns_srv]
            specs += [SourceSpec("http-sd", url, name, self.refresh) for url in part.http_sd]
        return specs

    def _parts(self) -> Iterator[tuple[str, GroupConfig]]:
        yield "", self
        yield from self.groups.items()


def load_config(path: Path | None, flags: Mapping[str, str | Sequence[str]] | None = None) -> Config:
    """The file, with each key that is among the flags replaced. Flags are text, by the name of their key."""
    config = Config()
    if path is not None:
        value, place = parse_yaml(read_text(path), str(path))
        if value is None:
            raise UsageError(f"{path} is empty; give a setting, or write {{}} for none")
        config = Reader(path.absolute().parent, {Rule: read_rule}).read(value, Config, place)
    for key, given in (flags or {}).items():
        field, reader = fields_of(Config)[key], Reader(Path())
        place = Place("TARGET" if key == "targets" else f"--{key}")
        if isinstance(given, str):
            value = reader.read(given, field.type, place)
        else:
            value = tuple(item for text in given for item in reader.read(text, field.type, place))
        config = msgspec.structs.replace(config, **{field.name: value})
    _check(config, f"{path}: " if path else "")
    return config


def _check(config: Config, origin: str) -> None:
    """What no key shows by itself."""
    fleet, groups = config.tunings()
    for name, tuning in {"": fleet, **groups}.items():
        if tuning.lease_is_too_short:
            where = f"groups.{name}: " if name else ""
            raise UsageError(
                f"{origin}{where}a shutdown-timeout of {tuning.shutdown_timeout:g} s would end healthy "
                f"workers between pings; make it at least twice the interval of {tuning.ping_period:g} s"
            )
    config.fixed_targets()
