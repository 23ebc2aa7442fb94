"""`heartbeat agent`."""

import signal
from pathlib import Path
from typing import Annotated

from heartbeat.agent import folders
from heartbeat.agent.poller import Poller
from heartbeat.agent.sources.base import Source
from heartbeat.agent.sources.process import ProcessSource
from heartbeat.agent.sources.record.source import RecordSource
from heartbeat.agent.sources.watch_file import FileSource
from heartbeat.agent.supervise.signals import JOB_CONTROL, Inbox, name_of, suffer
from heartbeat.cli import options, sidecar
from heartbeat.cli.options import duration, option
from heartbeat.cli.signatures import Exit
from heartbeat.core.progress.merging import Merger
from heartbeat.daemon.daemon import Daemon
from heartbeat.daemon.options import DaemonOptions
from heartbeat.daemon.sidecar import Sidecar
from heartbeat.system.paths import runtime_dir


def agent(
    folder: Annotated[
        Path | None,
        option(
            "--dir", "Folder of the workers' records (default: theirs, if no other source is given).", "DIR"
        ),
    ] = None,
    pid: Annotated[list[int] | None, option("--pid", "Watch this running process.", "PID")] = None,
    logdir: Annotated[
        list[Path] | None, option("--logdir", "Watch each TensorBoard run beneath this folder.", "DIR")
    ] = None,
    watch_file: sidecar.WatchFile = None,
    stall_timeout: sidecar.StallTimeout = None,
    startup_timeout: sidecar.StartupTimeout = None,
    plateau: sidecar.PlateauOption = None,
    checkpoint_interval: sidecar.CheckpointInterval = None,
    grace: Annotated[
        str | None, option("--grace", "Time that a worker gets to stop (default 30s).", "DURATION")
    ] = None,
    preempt_signal: sidecar.PreemptSignal = None,
    drain_group: sidecar.DrainGroup = False,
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
    """Watch workers that something else starts.

    A signal to the agent stops only the agent.

    \b
    Examples:
      heartbeat agent
      heartbeat agent --dir /run/heartbeat --listen 0.0.0.0:7411 --token-file token
      heartbeat agent --pid 4242 --watch-file checkpoints/
      heartbeat agent --logdir runs/
    """
    inbox = Inbox()
    settings = sidecar.judge_settings(stall_timeout, startup_timeout, plateau, checkpoint_interval)
    draining = sidecar.draining(grace, drain_group)
    drain_on = sidecar.preempt_signals(preempt_signal)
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
    if not (folder or pid or logdir or watch_file):
        folder = runtime_dir() / "workers"
    processes = [ProcessSource(number) for number in dict.fromkeys(pid or ())]
    sources: list[Source] = [FileSource(path) for path in dict.fromkeys(watch_file or ())]
    if folder:
        folders.claim(folder)
        sources.append(RecordSource(folder))
    daemon = Daemon("agent", daemon_options)
    running = Sidecar(daemon, settings, daemon_options.retention)
    linger = 0.0
    try:
        if logdir:
            from heartbeat.agent.sources.tfevents.source import (
                LogdirSource,  # Few need it, and it takes memory.
            )

            sources += map(LogdirSource, dict.fromkeys(logdir))
        paths = [path.absolute() for path in (folder, *(logdir or ()), *(watch_file or ())) if path]
        subject = [str(part) for part in (*paths, *(pid or ()))]
        running.serve(Poller(sources, processes, Merger()), draining, subject, list_ended=True)
        if _serve_until_told(running, inbox, drain_on):
            linger = 1.0  # For the exit statuses of those that it has ended.
            raise Exit(running.agent.exit_code or 0)
    finally:
        running.close(linger)


def _serve_until_told(running: Sidecar, inbox: Inbox, drain_on: frozenset[int]) -> bool:
    """Whether it has ended its workers. If not, a signal has stopped the agent alone."""
    agent, post = running.agent, running.thread.loop.call_soon_threadsafe
    ending = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT}
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under nohup.
        ending.add(signal.SIGHUP)

    def is_done() -> bool:
        return agent.exiting and agent.stopper.idle

    def drain(number: int) -> None:
        order = agent.order(f"the sidecar got {name_of(number)}", by_signal=True)
        (agent.exit if number in ending else agent.stopper.stop_all)(order)
        agent.wake()

    agent.listeners.append(lambda: inbox.nudge() if is_done() else None)
    post(agent.start)
    while not is_done():
        number = inbox.take(60).number
        if number in drain_on:
            post(drain, number)
        elif number in ending:
            return False
        elif number in JOB_CONTROL:
            suffer(number)
    return True
