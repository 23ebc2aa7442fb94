"""Stacks as text and as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from heartbeat.cli.render.terminal import Terminal, plain
from heartbeat.core.diagnosis.folding import fold_stacks
from heartbeat.core.model.stacks import Frame, Process, Stacks
from heartbeat.core.model.view import timestamp
from heartbeat.core.model.waits import DEVICE
from heartbeat.core.parsing.durations import spell
from heartbeat.core.text import count, fold


def stacks_json(stacks: Stacks) -> dict[str, Any]:
    return asdict(stacks) | {"time": timestamp(stacks.time) if stacks.time else None}


def stacks_lines(terminal: Terminal, found: Sequence[Stacks]) -> list[Text]:
    """One worker in full; several with equal stacks together, the rarest first."""
    lines = _single(terminal, found[0]) if len(found) == 1 else _folded(terminal, found, None)
    return (lines + _errors(terminal, found))[1:]


def folded_lines(terminal: Terminal, found: Sequence[Stacks], most: int | None) -> list[Text]:
    """Equal stacks together even for one worker, and no more than `most` different ones."""
    return (_folded(terminal, found, most) + _errors(terminal, found))[1:]


def _errors(terminal: Terminal, found: Sequence[Stacks]) -> list[Text]:
    lines = []
    errors = defaultdict(list)
    for stacks in found:
        if stacks.error:
            errors[stacks.error].append(stacks.worker)
    for error, workers in errors.items():
        lines += [Text(), *terminal.hang(plain(f"{fold(workers)}: ", "bold"), plain(error, "yellow"))]
    return lines


def _single(terminal: Terminal, stacks: Stacks) -> list[Text]:
    lines = []
    if stacks.location:
        lines += [Text(), *terminal.hang("", plain(f"{stacks.worker} is at {stacks.location}", "bold"))]
    processes = {process.pid: process for process in stacks.processes}
    for pid in dict.fromkeys([*processes, *(thread.pid for thread in stacks.threads)]):
        process = processes.get(pid, Process(pid=pid))
        lines += [
            Text(),
            *terminal.hang(plain(f"Process {pid}{_rank(process)}  ", "bold"), plain(process.command)),
        ]
        if process.status:
            lines += terminal.hang("  ", plain(_condition(process), "dim"))
        for thread in (thread for thread in stacks.threads if thread.pid == pid):
            title = thread.name if thread.is_task else f"Thread {thread.name or thread.id}"
            title += ", holds the GIL" if thread.holds_gil else ""
            lines += terminal.hang("  ", plain(title, "cyan"))
            lines += _frames(terminal, "    ", thread.frames, {_line(stacks)})
    return lines


def _folded(terminal: Terminal, found: Sequence[Stacks], most: int | None) -> list[Text]:
    lines = []
    locations = set(map(_line, found))
    folds = fold_stacks(found)
    for same in folds[:most]:
        who = fold(same.workers) + (f" ({len(same.workers):,} workers)" if same.workers[1:] else "")
        threads = fold(same.thread_names, most=3) or count(same.threads, "thread")
        lines += [Text(), *terminal.hang(plain(f"{who}  ", "bold"), plain(threads, "cyan"))]
        lines += _frames(terminal, "  ", same.frames, locations)
    if left_out := len(folds) - len(folds[:most]):
        lines += [Text(), plain(f"and {count(left_out, 'more stack')}; pass --all", "dim")]
    odd = defaultdict(list)
    for stacks in found:
        for status in {process.status for process in stacks.processes} - {"running", "sleeping", ""}:
            odd[status].append(stacks.worker)
    for status, workers in odd.items():
        lines += [
            Text(),
            *terminal.hang(plain(f"{fold(workers)}: ", "bold"), plain(f"a process is {status}")),
        ]
    return lines


def _frames(terminal: Terminal, indent: str, frames: Sequence[Frame], own: set[str]) -> list[Text]:
    lines = []
    for frame in frames:
        place = f"{frame.file}:{frame.line}" if frame.line else frame.file  # A library of C code has none.
        marked = place in own or place.rpartition("/")[2] in own
        text = Text.assemble(
            plain(frame.function, "bold" * marked), " ", plain(place, "bold" if marked else "dim")
        )
        lines += terminal.hang(indent[:-2] + ("> " if marked else "  "), text)
    return lines


def _line(stacks: Stacks) -> str:
    return stacks.location.partition(" in rank ")[0]


def _rank(process: Process) -> str:
    return "" if process.rank is None else f", rank {process.rank}"


def _condition(process: Process) -> str:
    status = f"{process.status} in {process.waits_in}" if process.waits_in else process.status
    if process.peer_wait:
        status += ", waits for " + (
            "its device" if process.peer_wait == DEVICE else f"peers in {process.peer_wait}"
        )
    return f"{status}, {spell(process.cpu_seconds)} of CPU, {process.memory_bytes / 1e6:,.0f} MB"
