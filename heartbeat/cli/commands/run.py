"""`heartbeat run`."""

import contextlib
import logging
import os
import shutil
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn

from heartbeat.agent import folders
from heartbeat.agent.agent import Draining
from heartbeat.agent.poller import Poller
from heartbeat.agent.sources.base import Source
from heartbeat.agent.sources.command import CommandSource
from heartbeat.agent.sources.notify.source import NotifySource
from heartbeat.agent.sources.record.source import RecordSource
from heartbeat.agent.sources.watch_file import FileSource
from heartbeat.agent.supervise.command_watcher import CommandWatcher
from heartbeat.agent.supervise.launch import CannotRun, Launch, forbid_core_dump
from heartbeat.agent.supervise.signals import Inbox, suffer
from heartbeat.agent.supervise.supervisor import Supervisor
from heartbeat.cli import options, sidecar
from heartbeat.cli.options import duration, option
from heartbeat.cli.output import complain
from heartbeat.cli.signatures import Argument, Exit
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import NAME_LENGTH
from heartbeat.core.policy.restarts import OnStall, Restart, Restarts
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.merging import Merger
from heartbeat.core.text import printable
from heartbeat.daemon.daemon import Daemon
from heartbeat.daemon.options import DaemonOptions
from heartbeat.daemon.sidecar import Sidecar
from heartbeat.system.logs import log
from heartbeat.worker import identity

if TYPE_CHECKING:
    from heartbeat.agent.sources.output.source import OutputSource

# These name what this sidecar holds. Another one that the command starts would collide with it.
_OURS_ALONE = ("HEARTBEAT_LISTEN", "HEARTBEAT_HTTP", "HEARTBEAT_STATE_DIR")
_LINGER = 1.0  # For workers that end a moment after the command.


def run(
    command: Annotated[list[str], Argument(metavar="COMMAND...", help="The command and its arguments.")],
    name: Annotated[str | None, option("--name", "The worker's name; ranks get a suffix.", "NAME")] = None,
    group: Annotated[str | None, option("--group", "The workers' group.", "GROUP")] = None,
    stall_timeout: sidecar.StallTimeout = None,
    startup_timeout: sidecar.StartupTimeout = None,
    progress_regex: Annotated[
        str | None,
        option("--progress-regex", "Output that matches is progress; a group is the step.", "REGEX"),
    ] = None,
    watch_file: sidecar.WatchFile = None,
    plateau: sidecar.PlateauOption = None,
    checkpoint_interval: sidecar.CheckpointInterval = None,
    grace: Annotated[
        str | None,
        option("--grace", "Time to stop (default 30s). Given, it makes SIGTERM drain first.", "DURATION"),
    ] = None,
    preempt_signal: sidecar.PreemptSignal = None,
    drain_group: sidecar.DrainGroup = False,
    restart: Annotated[Restart, option("--restart", "When to start the command again.")] = Restart.NEVER,
    max_restarts: Annotated[int, option("--max-restarts", "Restarts in all.", "N", min=0)] = Restarts.most,
    on_stall: Annotated[OnStall, option("--on-stall", "What to do with a hung job.")] = OnStall.REPORT,
    retention: options.Retention = None,
    listen: options.Listen = None,
    http: options.Http = None,
    state_dir: options.StateDir = None,
    history_retention: options.HistoryRetention = None,
    token_file: options.TokenFile = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    tls_client_ca: options.TlsClientCa = None,
    insecure: options.Insecure = False,
    log_format: options.LogFormatOption = None,
) -> None:
    """Start a command and watch it, and each process beneath it that reports.

    Input, output, signals and the exit code pass through.

    \b
    Examples:
      heartbeat run -- python train.py
      heartbeat run --group train -- torchrun --nproc-per-node 8 train.py
      heartbeat run --progress-regex 'step (\\d+)' -- ./simulate
      heartbeat run --stall-timeout 5m --on-stall restart --grace 2m -- python train.py
    """
    inbox = Inbox()
    settings = sidecar.judge_settings(stall_timeout, startup_timeout, plateau, checkpoint_interval)
    draining = sidecar.draining(grace, drain_group)
    drain_on = sidecar.preempt_signals(preempt_signal) | ({signal.SIGTERM} if grace is not None else set())
    daemon_options = DaemonOptions(
        listen=listen,
        http=http,
        state_dir=state_dir,
        token_file=token_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
        insecure=insecure,
        retention=duration(retention, "--retention"),
        history_retention=duration(history_retention, "--history-retention"),
        log_format=log_format,
    )
    try:
        with contextlib.ExitStack() as cleanup:
            launch = Launch(command)
            _name_workers(launch.environment, name, group)
            restarts = Restarts(restart, on_stall, max_restarts)
            supervisor = Supervisor(launch, inbox, restarts, draining.grace, drain_on)
            output = None if progress_regex is None else _read_output(progress_regex)
            files = [FileSource(path) for path in dict.fromkeys(watch_file or ())]
            monitoring = _Monitoring(command, launch.environment, output, files, cleanup)
            try:
                monitoring.start(supervisor, daemon_options, settings, draining, on_stall)
            except UsageError:
                raise
            except Exception as error:
                log.warning("the command runs unwatched, since the sidecar could not start: %r", error)
            code = supervisor.run()
    except CannotRun as error:
        complain(str(error))
        raise Exit(error.code) from None
    _exit_like(code)


def _read_output(regex: str) -> "OutputSource":
    from heartbeat.agent.sources.output.source import OutputSource  # Few need it, and it takes memory.

    return OutputSource(regex)


def _name_workers(environment: dict[str, str], name: str | None, group: str | None) -> None:
    for what, value in (("name", name), ("group", group)):
        if value is None:
            continue
        if not value.strip() or not value.isprintable() or len(value) > NAME_LENGTH:
            raise UsageError(f"--{what} must be one line of 1 to {NAME_LENGTH} printable characters")
        environment[f"HEARTBEAT_{what.upper()}"] = value


class _Monitoring:
    """All that watches the command. It adds to `environment` what the command needs to report."""

    def __init__(
        self,
        command: Sequence[str],
        environment: dict[str, str],
        output: "OutputSource | None",
        files: Sequence[Source],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._command, self._environment, self._cleanup = command, environment, cleanup
        self._output = output
        self._sources = [*files, output] if output else [*files]
        for variable in _OURS_ALONE:
            environment.pop(variable, None)

    def start(
        self,
        supervisor: Supervisor,
        daemon_options: DaemonOptions,
        settings: JudgeSettings,
        draining: Draining,
        on_stall: OnStall,
    ) -> None:
        env, argv = self._environment, self._command
        name = printable(identity.worker_name(env, identity.launcher_rank(env), argv), NAME_LENGTH)
        group = printable(identity.group_name(env), NAME_LENGTH)
        launcher_name = printable(identity.worker_name(env, None, argv), NAME_LENGTH)
        merger = Merger(launcher_name, keep_group=bool(env.get("HEARTBEAT_GROUP", "").strip()))
        command = CommandSource(name, group)

        daemon = Daemon("run", daemon_options, port_offset=identity.local_rank(env) or 0)
        records = self._listen_to_workers(settings)
        running = Sidecar(daemon, settings, daemon_options.retention)
        named = daemon_options.listen is not None and not daemon_options.listen.endswith(":0")
        self._cleanup.callback(running.close, _LINGER, sought=named)
        # Only the very same command, in the same place, inherits deadlines and restart counts.
        subject = [_working_folder(), group, name, *argv]
        running.serve(Poller(self._sources, [command], merger), draining, subject, list_ended=False)
        if self._output:
            env.update(self._output.environment())
            self._cleanup.callback(self._output.drain, _LINGER, _is_interrupted)
        supervisor.watcher = CommandWatcher(
            running.agent, running.thread, supervisor, on_stall, command, records, self._output
        )

    def _listen_to_workers(self, settings: JudgeSettings) -> RecordSource | None:
        records = None
        try:
            folder = folders.make_private()
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self._environment["HEARTBEAT_DIR"] = str(folder)
            records = RecordSource(folder)
            self._sources.append(records)
            notify = NotifySource(folder, settings.stall_timeout)
        except (OSError, UsageError) as error:
            log.warning("%s will not be seen: %s", "notify messages" if records else "beats", error)
        else:
            self._sources.append(notify)
            for variable in notify.WITHHELD:
                self._environment.pop(variable, None)
            self._environment.update(notify.environment())
        return records


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _is_interrupted() -> bool:
    return bool(signal.sigpending() & {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})


def _exit_like(code: int) -> NoReturn:
    """At once: no thread of ours may hold up the command's result."""
    for handler in logging.getLogger().handlers:
        handler.flush()
    if code < 0:
        forbid_core_dump()
        suffer(-code)  # PID 1 cannot die of its own signal, and goes on to exit as a shell would.
    os._exit(128 - code if code < 0 else code)
