"""The options that `run` and `agent` share."""

import re
from pathlib import Path
from typing import Annotated, Any

from heartbeat.agent.agent import DEFAULT_GRACE, Draining
from heartbeat.agent.sources.registry import Chosen, options_of
from heartbeat.agent.supervise.signals import parse_signal
from heartbeat.cli import options
from heartbeat.cli.options import duration, option
from heartbeat.cli.signatures import OptionGroup
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import WORK_NAMES
from heartbeat.core.progress.judge import JudgeSettings, Plateau
from heartbeat.core.text import quote
from heartbeat.daemon.daemon import DaemonOptions
from heartbeat.worker.record.layout import LABEL_BYTES

StallTimeout = Annotated[
    str | None, option("--stall-timeout", "Deadline for progress (default: learned).", "DURATION")
]
StartupTimeout = Annotated[
    str | None, option("--startup-timeout", "Deadline for the first progress (default 10m).", "DURATION")
]
Deadlines = Annotated[
    list[str] | None,
    option(
        "--deadline", "Deadline for the tasks, routes or phases that match. Repeatable.", "PATTERN=DURATION"
    ),
]
PlateauOption = Annotated[
    str | None,
    option("--plateau", "Flag a number that has not improved in so many steps.", "NAME:STEPS[:min|max]"),
]
CheckpointInterval = Annotated[
    str | None, option("--checkpoint-interval", "Flag a worker with no checkpoint for so long.", "DURATION")
]
PreemptSignal = Annotated[
    str | None, option("--preempt-signal", "Drain the workers on this signal, such as USR1.", "SIGNAL")
]
ReportTo = Annotated[
    list[str] | None, option("--report-to", "Join this monitor, which has --accept. Repeatable.", "ADDRESS")
]
DrainGroup = Annotated[
    bool, option("--drain-group", "When a worker here is told to stop, drain its whole group.")
]


def source_options(command: str) -> OptionGroup:
    """The options of the sources that the registry lists for this command."""
    offered = {source.flag[2:].replace("-", "_"): source for source in options_of(command)}

    def chosen(**values: Any) -> Chosen:
        given = {
            offered[key].flag: value
            for key, value in values.items()
            if value is not None and value is not False
        }
        return {flag: value if isinstance(value, list) else [value] for flag, value in given.items()}

    hints = {
        key: Annotated[one.type, option(one.flag, one.help, one.metavar)] for key, one in offered.items()
    }
    return OptionGroup(chosen, hints)


def _daemon_options(
    report_to: list[str] | None,
    retention: str | None,
    confirm_after: str | None,
    history_retention: str | None,
    tls_ca: Path | None,
    **as_given: Any,
) -> DaemonOptions:
    return DaemonOptions(
        # Their variables may be set for the client commands, and must not fail a sidecar that calls nobody.
        tls_ca=tls_ca if report_to else None,
        report_to=report_to or (),
        retention=duration(retention, "--retention"),
        confirm_after=duration(confirm_after, "--confirm-after", allow_zero=True),
        history_retention=duration(history_retention, "--history-retention"),
        **as_given,
    )


def _judge_settings(
    stall_timeout: StallTimeout = None,
    startup_timeout: StartupTimeout = None,
    deadline: Deadlines = None,
    plateau: PlateauOption = None,
    checkpoint_interval: CheckpointInterval = None,
) -> JudgeSettings:
    return JudgeSettings(
        startup_timeout=duration(startup_timeout, "--startup-timeout") or JudgeSettings().startup_timeout,
        stall_timeout=duration(stall_timeout, "--stall-timeout"),
        deadlines=_deadlines(deadline or []),
        plateau=None if plateau is None else _plateau(plateau),
        checkpoint_interval=duration(checkpoint_interval, "--checkpoint-interval"),
    )


_OWN = {"report_to": ReportTo, "retention": options.Retention, "confirm_after": options.ConfirmAfter}
Serving = Annotated[DaemonOptions, OptionGroup(_daemon_options, _OWN | options.SERVING)]
Judging = Annotated[JudgeSettings, OptionGroup(_judge_settings)]


def draining(grace: str | None, whole_group: bool, stop_signal: str | None = None) -> Draining:
    seconds = duration(grace, "--grace", allow_zero=True)
    try:
        number = 0 if stop_signal is None else parse_signal(stop_signal, "ask a program to stop")
    except UsageError as error:
        raise UsageError(f"--stop-signal: {error}") from None
    return Draining(
        stop_signal=number, grace=DEFAULT_GRACE if seconds is None else seconds, whole_group=whole_group
    )


def preempt_signals(text: str | None) -> frozenset[int]:
    try:
        return frozenset(() if text is None else [parse_signal(text)])
    except UsageError as error:
        raise UsageError(f"--preempt-signal: {error}") from None


def _deadlines(texts: list[str]) -> tuple[tuple[str, float], ...]:
    if len(texts) > WORK_NAMES:
        raise UsageError(
            f"--deadline: it may be given {WORK_NAMES} times at most; use * to match several names"
        )
    deadlines = []
    for text in texts:
        pattern, _, length = (part.strip() for part in text.rpartition("="))
        if not (pattern and length and pattern.isprintable()):
            raise UsageError(f"--deadline: {quote(text)} is not like '/export=5m' or 'tasks.*=30s'")
        if len(pattern.replace("*", "").encode()) > LABEL_BYTES:
            raise UsageError(
                f"--deadline: names are cut to {LABEL_BYTES} bytes, so {quote(pattern)} can match none;"
                " give its beginning and a *"
            )
        deadlines.append((pattern, duration(length, "--deadline") or 0.0))
    return tuple(deadlines)


def _plateau(text: str) -> Plateau:
    match = re.fullmatch(r"(.{1,200}?) *: *([0-9]{1,15})(?: *: *(min|max)(?:imize)?)?", text.strip(), re.I)
    if not match or not int(match[2]):
        raise UsageError(f"--plateau: {quote(text)} is not like loss:500 or accuracy:500:max")
    return Plateau(match[1], int(match[2]), (match[3] or "").lower() == "max")
