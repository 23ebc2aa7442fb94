"""Follows a shell through its script, to find the ways in which a script hangs while every process looks well.

- It retries for ever, as in `until curl ...; do sleep 2; done`. To the kernel that is a loop like any other.
- In the middle of its work it waits for input: at a prompt, on a named pipe, or on the script's own standard input,
  as `grep PATTERN $FILE` does if the variable is empty. To the kernel that is a filter with nothing to do.

A script may also mean to wait so, and for any length of time. So these standstills are shown, but never confirmed.
"""

import math
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.languages.executables import Executable, text_at
from heartbeat.agent.outside.languages.shell_source import Command, Loop, Script
from heartbeat.agent.outside.snapshot import End, Insight, Spot, Thing, Usage
from heartbeat.core.text import printable, private

SHELLS = frozenset({"bash", "dash", "sh", "ash", "busybox", "ksh", "mksh", "zsh"})
_FOR_PEOPLE = SHELLS | {"less", "more", "pager", "ed", "nano"}  # These are meant to wait at a terminal.
# A pipeline that follows a log until a line matches.
_AWAITS_A_LINE = re.compile(r"\btail .*-\w*[fF]\b.* grep (?:-\w+ )*-\w*(?:q|m ?1).*")
_STDIN = ((0, False),)  # The descriptors of a call that reads standard input.
_LARGEST_SCRIPT = 2**17
_LONGEST_TRY = 15.0  # A command that runs for longer is the script's work, which the loop only starts again.
# A loop that pauses for longer than this expects a long wait, so it gets this many tries before it is judged.
_SHORT_PAUSE, _LEAST_TRIES = 5.0, 30


_parsed = lru_cache(maxsize=4)(Script)  # Each subshell of a script has the same text.


@dataclass
class _Retries:
    """One stay in a loop that retries."""

    loop: Loop
    since: float
    pause: float
    # The shell's count of reads and writes, with those of its ended children, at the last pause.
    calls: int = 0
    counted_at: float = 0.0
    calls_of_a_try: int = 0

    def is_suspect(self, now: float) -> bool:
        return self.pause <= _SHORT_PAUSE or now - self.since > _LEAST_TRIES * self.pause

    def has_left(self, calls: int, now: float) -> bool:
        """Whether the script has left the loop and entered it again since the last count.

        Tries that fail alike make the same number of reads and writes. So a count that is no multiple of that number
        shows that something else has run.
        """
        made, seconds = calls - self.calls if self.counted_at else 0, now - self.counted_at
        self.calls, self.counted_at = calls, now
        self.calls_of_a_try = math.gcd(self.calls_of_a_try, made)
        return made > 0 and made / self.calls_of_a_try > seconds / self.pause + 2


class FollowedScript:
    """Making it raises LookupError for a shell that runs no script."""

    def __init__(self, process: FollowedProcess, executable: Executable) -> None:
        self._process = process
        self._name, text = _script_of(process)
        self._script = _parsed(text)
        # Bash exports the line and the text of the command that it runs, for the sake of its loadable builtins.
        self._variables = [
            executable.variable(n) for n in ("line_number_for_err_trap", "the_printed_command_except_trap")
        ]
        self._command: Command | None = None
        self._read_at = self._paused_at = -math.inf
        self._retries: _Retries | None = None
        # The waits that have been seen to end. Those are how the script rests.
        self._ended: set[Loop] = set()

    def insight(self, family: Sequence[FollowedProcess], now: float) -> Insight | None:
        shell = self._process
        children = sorted(
            (one for one in family if one.stat.parent == shell.pid), key=lambda one: -one.born_at
        )
        if shell.threads[shell.pid].ran_at >= self._read_at:
            self._read_at, self._command = now, self._find_command(children[:1])
        command, youngest = self._command, next(iter(children), None)
        if command:
            self._note_retries(command, youngest, now)
        elif now - self._paused_at > _LONGEST_TRY:
            self._retries = None
        if any(one.stat.name == "timeout" and one.pid == shell.stat.parent for one in family):
            self._retries = None  # The loop has a limit after all.
        if self._retries and self._retries.is_suspect(now):
            return self._is_retrying(self._retries, children, family, now)
        if command is None:
            return None
        in_step = self._is_a_step(command)
        stuck = self._awaits_input(command, children, family) if in_step else None
        return stuck or Insight(location=self._location(command), in_step=in_step)

    def _location(self, command: Command) -> str:
        return self._name and f"{self._name}:{command.line}"

    def _find_command(self, youngest: Sequence[FollowedProcess]) -> Command | None:
        """The command that the shell runs. Except in Bash, it is known only if just one fits the youngest child."""
        if all(self._variables):
            with procfs.memory_of(self._process.pid) as memory:
                line, text = (memory(at, size) for at, size in zip(self._variables, (4, 8), strict=True))
                words = text_at(memory(int.from_bytes(text, "little"), 200)).split()
            # The line may be that of another file, which the script has sourced.
            on_line = (c for c in self._script.commands if c.line == int.from_bytes(line, "little"))
            return next((c for c in on_line if c.text.split()[:1] == words[:1]), None)
        words = [word for child in youngest for word in _arguments(child)]
        named = [c for c in self._script.commands if words and c.name == os.path.basename(words[0])]
        fitting = [c for c in named if "$" in c.text or all(word in c.text.split() for word in words[1:2])]
        return fitting[0] if len(fitting) == 1 else None

    def _note_retries(self, command: Command, child: FollowedProcess | None, now: float) -> None:
        loop = command.loops[-1] if command.loops and command.loops[-1].retries else None
        pause = _pause_of(child) if loop and child and command.name == "sleep" else 0.0
        long_try = not pause and child and now - max(child.born_at, self._paused_at) > _LONGEST_TRY
        if self._retries and (self._retries.loop is not loop or long_try):
            self._ended.add(self._retries.loop)
            self._retries = None
        if not (loop and child and pause):
            return
        around = self._loops_around(command)
        for_the_next_file = len(around) > 1 and loop.watches_files
        if loop in self._ended or for_the_next_file or any(outer.is_endless for outer in around):
            return  # Waiting for something to turn up is how such a script rests.
        self._retries, self._paused_at = self._retries or _Retries(loop, now, pause), now
        self._retries.pause = pause
        if len(around) > 1 or len(self._script.calls(command)) > 1:
            usage = procfs.with_io(Usage(), self._process.folder)
            # The count is of whole tries only if the pause has not ended meanwhile.
            if procfs.stat(child.folder) and self._retries.has_left(int(usage.reads + usage.writes), now):
                self._ended.add(loop)
                self._retries = None

    def _loops_around(self, command: Command) -> list[Loop]:
        return [loop for one in (command, *self._script.calls(command)) for loop in one.loops]

    def _is_retrying(
        self,
        retries: _Retries,
        children: Sequence[FollowedProcess],
        family: Sequence[FollowedProcess],
        now: float,
    ) -> Insight:
        """The script may be waiting for a job of its own, so its other processes can excuse the wait."""
        tried = next(c for c in (*retries.loop.condition, *retries.loop.body) if c.name not in ("true", ":"))
        trying = {one.pid for one in children if now - one.born_at < retries.pause + _LONGEST_TRY}
        others = (
            one
            for one in family
            if one is not self._process and trying.isdisjoint((one.pid, one.stat.parent))
        )
        return Insight(
            f"retrying {private(printable(tried.text, 60))} without success",
            retries.since,
            self._location(tried),
            may_be_meant=True,
            helpers=tuple(one.pid for one in others),
            for_input=retries.loop.watches_files,  # Beside an idle server, it waits for the sign to stop that.
        )

    def _is_a_step(self, command: Command) -> bool:
        """Whether the command is meant to end. The last one, or one in an endless loop, may be waiting for work."""
        shell = self._process
        if not (shell.active and shell.threads[shell.pid].settled) or (command.is_last and not command.loops):
            return False
        return not any(loop.is_endless for loop in self._loops_around(command))

    def _awaits_input(
        self, command: Command, children: Sequence[FollowedProcess], family: Sequence[FollowedProcess]
    ) -> Insight | None:
        shell, main = self._process, self._process.threads[self._process.pid]
        line = " ".join(other.text for other in self._script.commands if other.line == command.line)
        on_the_line = [shell, *(one for one in children if one.stat.name in line)]
        others = tuple(one.pid for one in family if one not in on_the_line)
        if children and (awaits_a_line := _AWAITS_A_LINE.search(line)):
            what = f"waiting for a line that does not come, in {private(printable(awaits_a_line[0], 60))}"
            # While the log grows, whoever writes it is at work. The youngest child is the `grep` that reads it.
            since = max((thread.ran_at for thread in children[0].threads.values()), default=main.ran_at)
            return Insight(what, since, self._location(command), may_be_meant=True, helpers=others)
        for reader in on_the_line:
            if end := _awaited_input(reader, shell):
                if (
                    end.thing is Thing.FIFO
                    and reader is not shell
                    and not (command.work_follows or command.loops)
                ):
                    return None  # A logger, such as `cat log.pipe`, is the script's whole job.
                source = end.shown if end.thing in (Thing.FIFO, Thing.TERMINAL) else "its standard input"
                name = private(printable(reader.stat.name, 32))
                who = "" if reader is shell else f"for {name}, which is waiting "
                return Insight(
                    f"waiting {who}for input from {source}",
                    max(reader.threads[reader.pid].ran_at, main.ran_at),
                    self._location(command),
                    may_be_meant=True,
                    helpers=() if end.thing is Thing.TERMINAL else others,
                    for_input=True,
                )
        return None


def command_awaiting_input(command: FollowedProcess, family: Sequence[FollowedProcess]) -> Insight | None:
    """For a command that waits for input, while the program that runs it waits to capture its output."""
    by_pid = {one.pid: one for one in family}
    caller = by_pid.get(command.stat.parent)
    if caller and os.path.basename(caller.program) in SHELLS:
        caller = by_pid.get(caller.stat.parent)
    thread = command.threads[command.pid]
    if not (caller and caller.active and thread.wait and thread.call):
        return None
    places = [one.place for one in caller.threads.values() if one.place]
    if any(place.spot is Spot.HELPERS for place in places):  # Python waits for the command to end.
        output, callers = command.descriptors.get(1, ""), caller.descriptors
        captured = output.startswith("pipe:") and output != callers.get(1) and output in callers.values()
        end = _awaited_input(command, caller) if captured else None
        if end is None or (end.thing is Thing.FIFO and end.name != callers.get(0)):
            return None
        what = f"reading {end.shown if end.thing is Thing.TERMINAL else 'the input that it has inherited'}"
        feeders = tuple(pid for pid in end.holders if pid in by_pid)
        return Insight(what, thread.ran_at, may_be_meant=True, helpers=feeders, for_input=True)
    # In another language we cannot see what the caller waits for. A helper that it keeps for later looks the same,
    # so this must be the only child of a program that is no server, and whose earlier commands have ended.
    in_turn = (
        caller.stat.reaped.faults and len(caller.children) == 1 and not any(one.listens for one in family)
    )
    fed_by_caller = [end.holders for end in thread.wait.ends] == [
        (caller.pid,)
    ] and thread.call.descriptors == _STDIN
    own_output = command.descriptors.get(1, "").startswith(("pipe:", "socket:")) and command.descriptors.get(
        1
    ) != caller.descriptors.get(1)
    if in_turn and fed_by_caller and own_output and not (caller.runs_python or command.runs_python):
        return Insight(
            "waiting for input that its caller neither sends nor ends", thread.ran_at, may_be_meant=True
        )
    return None


def _awaited_input(reader: FollowedProcess, shell: FollowedProcess) -> End | None:
    """The terminal, named pipe or standard input of the script on which a simple command is blocked."""
    thread, program = reader.threads.get(reader.pid), os.path.basename(reader.program)
    if not (thread and thread.settled and thread.call and thread.wait) or program.startswith("python"):
        return None
    wait = thread.wait
    if len(wait.ends) != 1 or wait.ends[0].writing or wait.verb not in ("reading", "accessing"):
        return None
    end = wait.ends[0]
    if end.thing is Thing.TERMINAL:
        return None if program in _FOR_PEOPLE else end
    if end.thing is Thing.PIPE and not set(end.holders).isdisjoint(shell.children):
        return None  # It reads from a command of its own. The kernel shows how that fares, and may prove a deadlock.
    inherited = reader.descriptors.get(0) == shell.descriptors.get(0)
    return end if end.thing is Thing.FIFO or (inherited and thread.call.descriptors == _STDIN) else None


def _arguments(process: FollowedProcess) -> list[str]:
    if process.stat.state == "D":
        return []  # They are in its memory, and reading that could hang.
    return os.fsdecode(procfs.read(f"{process.folder}/cmdline", _LARGEST_SCRIPT)).split("\0")[:-1]


def _pause_of(sleep: FollowedProcess) -> float:
    """The seconds for which a `sleep` was started, or 0 if that cannot be told."""
    words = _arguments(sleep)
    given = re.fullmatch(r"(?:\S*/)?sleep ([0-9]*\.?[0-9]+)([sm]?)", " ".join(words))
    return float(given[1]) * (60 if given[2] == "m" else 1) if given else 0.0


def _script_of(shell: FollowedProcess) -> tuple[str, str]:
    """The name of its file, and its text. A script that is given with `-c` has no name."""
    words = _arguments(shell)[1:]
    for option, word in zip(["", *words], words, strict=False):
        if word.startswith(("-", "+")) or option.endswith("o"):
            continue
        if re.fullmatch(r"-\w*c\w*", option):
            return "", word
        # The script may have changed its folder since, but the shell keeps the file open.
        name = os.path.basename(word)
        opened = [f"fd/{n}" for n, target in shell.descriptors.items() if target.endswith(f"/{name}")]
        path = f"{shell.folder}/{next(iter(opened), f'root{word}' if os.path.isabs(word) else f'cwd/{word}')}"
        if stat.S_ISREG(os.stat(path).st_mode):
            return printable(name, 80), procfs.read(path, _LARGEST_SCRIPT).decode(errors="replace")
        break
    raise LookupError("it runs no script")
