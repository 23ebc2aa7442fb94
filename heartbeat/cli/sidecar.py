"""The options that `run` and `agent` share."""

import re
from pathlib import Path
from typing import Annotated

from heartbeat.agent.agent import DEFAULT_GRACE, Draining
from heartbeat.agent.supervise.signals import parse_signal
from heartbeat.cli.options import duration, option
from heartbeat.core.errors import UsageError
from heartbeat.core.progress.judge import JudgeSettings, Plateau
from heartbeat.core.text import quote

StallTimeout = Annotated[
    str | None, option("--stall-timeout", "Deadline for progress (default: learned).", "DURATION")
]
StartupTimeout = Annotated[
    str | None, option("--startup-timeout", "Deadline for the first progress (default 10m).", "DURATION")
]
PlateauOption = Annotated[
    str | None,
    option("--plateau", "Flag a number that has not improved in so many steps.", "NAME:STEPS[:min|max]"),
]
CheckpointInterval = Annotated[
    str | None, option("--checkpoint-interval", "Flag a worker with no checkpoint for so long.", "DURATION")
]
WatchFile = Annotated[
    list[Path] | None, option("--watch-file", "A change in this file or folder is progress.", "PATH")
]
PreemptSignal = Annotated[
    str | None, option("--preempt-signal", "Drain the workers on this signal, such as USR1.", "SIGNAL")
]
DrainGroup = Annotated[
    bool, option("--drain-group", "When a worker here is told to stop, drain its whole group.")
]


def judge_settings(
    stall_timeout: str | None,
    startup_timeout: str | None,
    plateau: str | None,
    checkpoint_interval: str | None,
) -> JudgeSettings:
    return JudgeSettings(
        startup_timeout=duration(startup_timeout, "--startup-timeout") or JudgeSettings().startup_timeout,
        stall_timeout=duration(stall_timeout, "--stall-timeout"),
        plateau=None if plateau is None else _plateau(plateau),
        checkpoint_interval=duration(checkpoint_interval, "--checkpoint-interval"),
    )


def draining(grace: str | None, whole_group: bool) -> Draining:
    seconds = duration(grace, "--grace", allow_zero=True)
    return Draining(grace=DEFAULT_GRACE if seconds is None else seconds, whole_group=whole_group)


def preempt_signals(text: str | None) -> frozenset[int]:
    try:
        return frozenset(() if text is None else [parse_signal(text)])
    except UsageError as error:
        raise UsageError(f"--preempt-signal: {error}") from None


def _plateau(text: str) -> Plateau:
    match = re.fullmatch(r"(.{1,200}?) *: *([0-9]{1,15})(?: *: *(min|max)(?:imize)?)?", text.strip(), re.I)
    if not match or not int(match[2]):
        raise UsageError(f"--plateau: {quote(text)} is not like loss:500 or accuracy:500:max")
    return Plateau(match[1], int(match[2]), (match[3] or "").lower() == "max")
