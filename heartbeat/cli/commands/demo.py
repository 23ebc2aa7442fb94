"""`heartbeat demo`."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

from heartbeat.cli import options
from heartbeat.cli.demo.faults import FAULTS
from heartbeat.cli.demo.fleet import CONSUMERS, NODES, RANKS, DemoFleet, Places, find_places
from heartbeat.cli.demo.playback import MissedVerdict, Playback
from heartbeat.cli.demo.processes import Processes
from heartbeat.cli.options import option
from heartbeat.cli.output import TROUBLE, complain
from heartbeat.cli.signatures import Exit
from heartbeat.client.client import Client
from heartbeat.core.errors import UsageError
from heartbeat.core.text import quote
from heartbeat.rpc.guard import check_exposure
from heartbeat.system import addresses

_LONGEST_CLEAN_UP = 12


def demo(
    fault: Annotated[
        list[str] | None, option("--fault", f"Only this fault: {', '.join(FAULTS)}. May be repeated.", "NAME")
    ] = None,
    pause: Annotated[
        str, option("--pause", "How long each verdict and each recovery is left on show.", "DURATION")
    ] = "4s",
    loop: Annotated[bool, option("--loop", "Start over at the end, until stopped.")] = False,
    listen: options.Listen = None,
    http: options.Http = None,
    token_file: options.TokenFile = None,
    insecure: options.Insecure = False,
) -> None:
    """Start a small real fleet, break it in seven ways, and watch the verdicts.

    Exits with 1 if a verdict does not come. Nothing is left running, however the demo ends.

    \b
    Examples:
      heartbeat demo
      heartbeat demo --fault hang --pause 2m
      heartbeat demo --loop --http 0.0.0.0:7511 --insecure
    """
    names = [name.strip().lower() for text in fault or FAULTS for name in text.split(",")]
    if unknown := [name for name in names if name not in FAULTS]:
        raise UsageError(f"--fault: there is no fault {quote(unknown[0])}; use {', '.join(FAULTS)}")
    seconds = options.duration(pause, "--pause", allow_zero=True)
    places = find_places(listen, http)
    for address, flag in ((places.listen, "--listen"), (places.http, "--http")):
        check_exposure(address, flag, protected=insecure or token_file is not None)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _leave)
    with (
        Client(_from_here(places.listen), timeout=5, token_file=token_file) as client,
        contextlib.closing(Processes()) as processes,
    ):
        director = Playback(DemoFleet(processes, places, token_file, insecure), client, seconds)
        try:
            with director.showing():
                _introduce(director, places, token_file)
                _perform(director, names, loop)
        except MissedVerdict as failure:
            complain(f"the demo failed: {failure}")
            raise Exit(TROUBLE) from None
    director.say()
    director.say("Every verdict came. Now try your own job: heartbeat run --auto -- python train.py")


def _leave(number: int, frame: object) -> None:
    """An exception from a signal can leave a library's lock held, and the clean-up would then wait for good.

    So that has a time limit, after which the keeper ends what is left.
    """
    signal.signal(signal.SIGALRM, lambda *_: os._exit(128 + number))
    signal.alarm(_LONGEST_CLEAN_UP)
    sys.exit(128 + number)


def _introduce(director: Playback, places: Places, token_file: Path | None) -> None:
    director.say(
        f"Starting a monitor, {len(NODES)} agents, a job of {len(RANKS)} ranks,"
        f" {len(CONSUMERS)} queue consumers and an unmodified program. Ctrl-C ends them all."
    )
    director.open()
    director.say()
    page = _from_here(places.http)
    director.say(page if addresses.unix_path(page) else f"http://{page}/", "bold", "Status page  ")
    token = f" --token-file {token_file}" if token_file else ""
    director.say(f"heartbeat status --server {_from_here(places.listen)}{token}", head="Terminal     ")


def _perform(director: Playback, names: list[str], loop: bool) -> None:
    while True:
        for number, name in enumerate(names, 1):
            director.play(f"{number}/{len(names)} {name}", FAULTS[name])
        if not loop:
            return


def _from_here(address: str) -> str:
    """The address to call, which for a wildcard is loopback."""
    if addresses.unix_path(address) is None:
        host, port = addresses.split(address)
        return addresses.join("127.0.0.1" if host in ("0.0.0.0", "::") else host, port)
    return address
