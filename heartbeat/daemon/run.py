"""The life of `heartbeat run`: set up the monitoring, supervise the command, and say how to exit."""

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from heartbeat.agent import folders
from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.sources.base import Setup
from heartbeat.agent.sources.command import CommandSource
from heartbeat.agent.sources.registry import create_sources
from heartbeat.agent.supervise.auto.check import ReachCheck
from heartbeat.agent.supervise.auto.lending import lend
from heartbeat.agent.supervise.command_watcher import CommandWatcher, Relay
from heartbeat.agent.supervise.launch import Launch
from heartbeat.agent.supervise.signals import SignalInbox
from heartbeat.agent.supervise.supervisor import Supervisor
from heartbeat.core.errors import HeartbeatError, UsageError
from heartbeat.core.limits import NAME_LENGTH
from heartbeat.core.policy.restarts import OnStall, Restarts
from heartbeat.core.text import printable
from heartbeat.daemon.daemon import Daemon, configure_log
from heartbeat.daemon.sidecar import Sidecar, SidecarOptions
from heartbeat.system.logs import log, one_line_faults
from heartbeat.system.slow_disk import bounded, is_told_to_end
from heartbeat.worker import identity

# These name what this sidecar holds. Another one that the command starts would collide with it.
_NOT_INHERITED = ("HEARTBEAT_LISTEN", "HEARTBEAT_HTTP", "HEARTBEAT_STATE_DIR", "HEARTBEAT_EXPECT_EVERY")
_NO_REPORTS = "to count its progress, use --auto, heartbeat.beat() or --progress-regex"
_NO_ADAPTER = "--auto has seen no step or task of a framework that it knows"
_LINGER = 1.0  # For workers that end a moment after the command.


def run_command(
    argv: Sequence[str], variables: Mapping[str, str], restarts: Restarts, options: SidecarOptions
) -> int:
    """The code to exit with; below zero, the signal to die of. The command also gets the `variables`.

    Bad input is an error before the command starts. After any other fault the command runs unwatched.
    """
    launch = Launch(argv)  # Before signals are blocked, since a folder on PATH may hang.
    inbox = SignalInbox()
    launch.change({**variables, **dict.fromkeys(_NOT_INHERITED)})
    supervisor = Supervisor(
        launch, inbox, restarts, options.draining.grace, options.drain_on, options.draining.stop_signal
    )
    with contextlib.ExitStack() as cleanup:
        try:
            auto = "HEARTBEAT_AUTO" in variables
            _start_monitoring(launch, supervisor, restarts.on_stall, options, cleanup, auto=auto)
        except UsageError:
            raise
        except Exception as error:
            why = str(error) if isinstance(error, HeartbeatError) else repr(error)
            log.warning("the command runs unwatched, since the sidecar could not start: %s", why)
        return supervisor.run()


def _start_monitoring(
    launch: Launch,
    supervisor: Supervisor,
    on_stall: OnStall,
    options: SidecarOptions,
    cleanup: contextlib.ExitStack,
    *,
    auto: bool,
) -> None:
    """Adds to the command's variables what it needs in order to report."""
    argv, env = list(launch.argv), launch.environment
    configure_log("run", options.daemon)
    cleanup.enter_context(one_line_faults())
    name = printable(identity.worker_name(env, identity.command_rank(env, argv), argv), NAME_LENGTH)
    group = printable(identity.group_name(env, argv), NAME_LENGTH)
    launcher_name = printable(identity.worker_name(env, None, argv), NAME_LENGTH)
    keep_group = bool(env.get("HEARTBEAT_GROUP", "").strip())
    merger = Merger(launcher_name, keep_group, _NO_ADAPTER if auto else _NO_REPORTS)
    command = CommandSource(name, group)
    folder = _private_folder(cleanup)
    setup = Setup(
        private_folder=folder, stall_timeout=options.judging.stall_timeout, has_command=True, group=group
    )
    sources = create_sources("run", options.sources, setup)

    sidecar = Sidecar(
        Daemon("run", options.daemon, port_offset=identity.local_rank(env) or 0, group=group), options
    )
    listen = options.daemon.listen
    cleanup.callback(sidecar.close, _LINGER, known_address=listen is not None and not listen.endswith(":0"))
    # Only the very same command, in the same place, inherits deadlines and restart counts.
    subject = [_working_folder(), group, name, *argv]
    sidecar.serve([command, *sources], merger, subject, list_ended=False)
    if folder:
        launch.change(_folder_variables(folder, env.get("HEARTBEAT_DIR", "")))
    for source in sources:
        launch.change(source.environment())
    if relay := next((source for source in sources if isinstance(source, Relay)), None):
        cleanup.callback(relay.drain, _LINGER, is_told_to_end)
    supervisor.watcher = CommandWatcher(sidecar.agent, sidecar.thread, supervisor, on_stall, command, relay)
    if auto:
        lend(launch, folder)
    if auto and folder:
        with contextlib.suppress(OSError):  # The record source says what is wrong with the folder.
            cleanup.callback(ReachCheck(folder).close)


def _private_folder(cleanup: contextlib.ExitStack) -> Path | None:
    try:
        folder = bounded(folders.make_private, "the runtime folder")
    except (OSError, HeartbeatError) as error:
        log.warning("cannot make a folder for the command's records: %s", error)
        return None
    cleanup.callback(_remove, folder)
    return folder


def _folder_variables(folder: Path, inherited: str) -> dict[str, str | None]:
    """A HEARTBEAT_DIR that no sidecar has ever locked may be the job's own, such as for a liveness file."""
    with contextlib.suppress(HeartbeatError):
        if not inherited or bounded(lambda: os.path.exists(Path(inherited, folders.LOCK)), inherited, 1.0):
            return {"HEARTBEAT_DIR": str(folder), "HEARTBEAT_RUN_DIR": None}
    return {"HEARTBEAT_RUN_DIR": str(folder)}


def _remove(folder: Path) -> None:
    with contextlib.suppress(HeartbeatError):
        bounded(lambda: shutil.rmtree(folder, ignore_errors=True), folder, 2.0)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
