"""`heartbeat monitor`."""

from pathlib import Path
from typing import Annotated

from heartbeat.cli import options
from heartbeat.cli.options import option
from heartbeat.cli.signatures import Argument, Context, OptionGroup
from heartbeat.daemon.fleet_monitor import FleetMonitor

_Texts = list[str] | None


def monitor(
    context: Context,
    targets: Annotated[
        _Texts,
        Argument(
            metavar="[TARGET]...",
            envvar="HEARTBEAT_TARGETS",
            help="Agents or gRPC health servers: HOST[:PORT][/SERVICE], a host list, or unix:PATH.",
        ),
    ] = None,
    accept: Annotated[bool, option("--accept", "Let sidecars join with --report-to.")] = False,
    config: Annotated[
        Path | None, option("--config", "YAML file with any of these options, groups and rules.", "FILE")
    ] = None,
    targets_file: Annotated[
        list[Path] | None, option("--targets-file", "Watch this list: file_sd, or one target a line.", "FILE")
    ] = None,
    dns: Annotated[_Texts, option("--dns", "Watch every address of this name.", "NAME[:PORT]")] = None,
    dns_srv: Annotated[_Texts, option("--dns-srv", "Watch every SRV record of this name.", "NAME")] = None,
    dns_server: Annotated[
        str | None, option("--dns-server", "Ask this server instead of the system's.", "IP[:PORT]")
    ] = None,
    http_sd: Annotated[
        _Texts, option("--http-sd", "Watch what this Prometheus http_sd lists.", "URL")
    ] = None,
    refresh: Annotated[
        str | None, option("--refresh", "How often DNS and http_sd are asked (default 5s).", "DURATION")
    ] = None,
    shard: Annotated[str | None, option("--shard", "Watch only share I of N, counted from 0.", "I/N")] = None,
    interval: Annotated[
        str | None, option("--interval", "Time between pings (default 1s).", "DURATION")
    ] = None,
    timeout: Annotated[
        str | None,
        option("--timeout", "Time for an answer (default: the interval, within 500ms to 5s).", "DURATION"),
    ] = None,
    retention: options.Retention = None,
    straggler_factor: Annotated[
        str | None,
        option(
            "--straggler-factor", "Flag a worker this much slower than its peers (default 1.5).", "NUMBER"
        ),
    ] = None,
    confirm_after: options.ConfirmAfter = None,
    min_up: Annotated[
        str | None, option("--min-up", "Confirm a pool only when fewer are up, such as 3 or 80%.", "N|SHARE")
    ] = None,
    startup_timeout: Annotated[
        str | None,
        option(
            "--startup-timeout",
            "Confirm a target that never answers after so long (default 10m).",
            "DURATION",
        ),
    ] = None,
    shutdown_timeout: Annotated[
        str | None,
        option(
            "--shutdown-timeout",
            "Have agents end their workers once our pings cease for so long.",
            "DURATION",
        ),
    ] = None,
    exit_code: Annotated[
        str | None, option("--exit-code", "What agents exit with after --shutdown-timeout.", "CODE")
    ] = None,
    dry_run: Annotated[bool, option("--dry-run", "Record what the rules would do, and do nothing.")] = False,
    external_url: Annotated[
        str | None,
        option("--external-url", "Where people reach the status page, for links in alerts.", "URL"),
    ] = None,
    *,
    serving: Annotated[object, OptionGroup(dict, options.SERVING)],
) -> None:
    """Watch a fleet of agents and gRPC health servers.

    Flags beat variables, which beat the config file. SIGHUP reads that file again.

    \b
    Examples:
      heartbeat monitor --accept --listen 0.0.0.0:7411 --token-file token
      heartbeat monitor node1 node2:7412 etcd:2379
      heartbeat monitor 'node[01-16]:[7411-7418]'
      heartbeat monitor --targets-file targets.json
      heartbeat monitor --dns workers.jobs.svc:7411 --shard 0/2
      heartbeat monitor --config heartbeat.yaml --dry-run
    """
    FleetMonitor(config, _given(context)).run()


def _given(context: Context) -> dict[str, str | list[str]]:
    """What came from a flag or a variable, as text, by the key that it has in the config file."""
    given: dict[str, str | list[str]] = {}
    for name, value in context.params.items():
        source = context.get_parameter_source(name)
        if name != "config" and value not in (None, (), []) and source and source.name != "DEFAULT":
            many = isinstance(value, list | tuple)
            given[name.replace("_", "-")] = [str(item) for item in value] if many else str(value)
    return given
