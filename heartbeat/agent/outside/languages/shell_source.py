"""What the text of a shell script says about each of its commands: which loops it is in, and what those are for.

This is no full parser. It splits the text into commands and follows `do` and `done`, which is enough to tell a loop
that retries from one that works. Where it loses its way it finds no such loop, and the script is taken to be well.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

_TOKEN = re.compile(
    r"""(?P<skipped>\\\n|[ \t]+|\#[^\n]*|<<-?[ ]*['"]?(?P<mark>[A-Za-z_]\w*+)['"]?.*?(?:\n\t*+(?P=mark)$|\Z))
    |(?P<end>&&|\|\||[;|\n]|&(?!>)|\(\)|[{}](?=\s|$))
    |(?P<word>(?:\\.|'[^']*'|"(?:\\.|\$\([^()]*\)|[^"\\])*+"|\$?\((?:[^()]|\([^()]*\))++\)|[<>]&|&>|[^\s;&|()'"\\])+)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_LOOPS = ("while", "until", "for", "select")
_KEYWORDS = (*_LOOPS, "do", "done", "if", "elif", "then", "else", "fi", "!")
_ENDS_WELL = re.compile(r"break|(?:return|exit)(?: 0)?$")
# Commands that a loop may run between two tries, and that do no work.
_IDLE = re.compile(
    r"(?:sleep|echo|printf|log\w*|warn\w*|info|date|true|:|let|local|continue|break|return|exit|>&2)$|\w+\+?=|\(\("
)
_BRACKETS = ("[", "[[", "test")
_COMPARES = re.compile(r"-(?:[lg][te]|eq|ne)\b|\(\([^()]*[<>]")
_COUNTS = re.compile(r"\(\(|\+=|\b(?:let|expr)\b")
_NAMES = re.compile(r"[A-Za-z_]\w*")
# The condition of a `while` that says "not yet", or that another holds a lock.
_NOT_YET = re.compile(
    r"^\[\[? (?:! |-z |.* (?:!=|-ne) |-[efd] \S*lock)|^test ! |\b(?:fuser|lsof) .*lock", re.IGNORECASE
)
# A script may wait for as long as it likes to be told to stop, for a job or a process to end, for a time of day, for a
# failure on which it is to act, or as a standby for a lock that a living process holds.
_UNHURRIED = re.compile(
    r"stop|shut_?down|quit|terminat|done|complete|finish|succe|pending|progress|halt|exit|fatal|(?<!show-)error"
    r"|\b(?:pgrep|pidof|ps|kill|jobs|squeue|qstat|date|flock|SECONDS)\b",
    re.IGNORECASE,
)
# A level, or a count that goes down to 0, may be getting nearer all the time. The status `$?` is no such thing.
_A_LEVEL = re.compile(r""" -[lg][te] |(?<!\$\?)(?<!\$\?") (?:[!=]?=|-eq|-ne) ["']?0["']?(?: |$)""")
_MOST_CALLS_DEEP, _MOST_LOOPS_DEEP = 3, 16


@dataclass(eq=False)
class Loop:
    keyword: str
    condition: list["Command"] = field(default_factory=list)
    body: list["Command"] = field(default_factory=list)

    @property
    def is_endless(self) -> bool:
        """Whether it may be meant to go on for as long as the script does, as `while true` and `while read` are."""
        if self.keyword == "for":
            return any(re.match(r"\(\([^;]*;\s*;", command.text) for command in self.condition)
        counts = any(_COMPARES.search(command.text) for command in self.condition)
        return not (counts or self.retries)

    @property
    def watches_files(self) -> bool:
        """Whether what it tries is only a look at a file or a variable, and no request to a service."""
        tests = [*self.condition, *(command for command in self.body if command.is_test)]
        return all(
            c.name in (*_BRACKETS, "grep", "ls", "cat", "true", ":") and "$(" not in c.text for c in tests
        )

    @cached_property
    def retries(self) -> bool:
        """Whether it does nothing but try one thing until that succeeds, with no limit."""
        tests = " ".join(command.text for command in (*self.condition, *(c for c in self.body if c.is_test)))
        counted = {
            name
            for c in (*self.condition, *self.body)
            if _COUNTS.search(c.text)
            for name in _NAMES.findall(c.text)
        }
        limited = not counted.isdisjoint(_NAMES.findall(tests))
        if self.keyword == "for" or not self.condition or limited or _UNHURRIED.search(tests):
            return False
        if any(_A_LEVEL.search(c.text) for c in (*self.condition, *self.body) if c.name in _BRACKETS):
            return False
        first = self.condition[0]
        if not any(command.looks_outside for command in (*self.condition, *self.body)):
            return False  # It only tests its own variables, as when it waits for a trap to set one.
        programs = [c for c in self.body if not (_IDLE.match(c.text.split()[0]) or c.name in _BRACKETS)]
        if (self.keyword == "until") != ("!" in first.after) or _NOT_YET.search(first.text):
            gives_up = any(command.name in ("break", "return", "exit") for command in self.body)
            return not (programs or gives_up)
        return first.name in ("true", ":") and self._ends_on_success(programs)

    def _ends_on_success(self, programs: list["Command"]) -> bool:
        """As `while true; do COMMAND && break; ...` does. A watchdog ends when its command fails."""
        end = next((n for n, command in enumerate(self.body) if _ENDS_WELL.match(command.text)), 0)
        tests = [command for command in self.body[:end] if command.is_test]
        turns = {word for command in self.body[: end + 1] for word in command.after}
        # If it runs a program, and tests something else than how that has fared, then the program is its work.
        works = programs and any(test.name in _BRACKETS and "$?" not in test.text for test in tests)
        return (
            bool(tests)
            and set(programs) <= set(tests)
            and not works
            and turns.isdisjoint({"!", "||", "else"})
        )


@dataclass(eq=False)
class Command:
    line: int
    text: str
    after: tuple[str, ...]  # The operators and keywords between the last command and this one.
    loops: tuple[Loop, ...]  # Around it in the text, the outermost first.
    function: str
    is_test: bool = False  # Whether it succeeds decides what comes next.
    is_last: bool = False  # Of its function, or of the script.
    work_follows: bool = False  # Some later command of those does more than to print, tidy up or exit.

    @property
    def looks_outside(self) -> bool:
        """Whether it tests a file, or runs a program in order to test or keep the result."""
        runs = self.name not in (*_BRACKETS, "false") and not _IDLE.match(self.text.split()[0])
        printed = self.name in ("echo", "printf")
        return runs or bool(not printed and re.search(r"\$\((?!\()|`| -[defrsSx] ", self.text))

    @cached_property
    def name(self) -> str:
        """The program, without its folder and the variables that are set for it."""
        return next((word for word in self.text.split() if "=" not in word), "").rpartition("/")[2]


class Script:
    def __init__(self, text: str) -> None:
        self.commands = list(_commands(text))
        for command, following in zip(self.commands, [*self.commands[1:], None], strict=False):
            decides = following and (
                "$?" in following.text or {"&&", "||", "|", "then"} & set(following.after)
            )
            command.is_test = bool(decides)
            command.is_last = following is None or following.function != command.function

        for command, following in reversed(list(pairwise(self.commands))):
            tidies = _IDLE.match(following.text.split()[0]) or following.name in ("rm", "kill", "wait")
            command.is_last |= following.is_last and following.name in ("exit", "return")
            command.work_follows = not command.is_last and (following.work_follows or not tidies)

    def calls(self, command: Command) -> list[Command]:
        """The commands that call its function, directly or not."""
        found: list[Command] = []
        functions = {command.function}
        for _ in range(_MOST_CALLS_DEEP):
            callers = [other for other in self.commands if other.name and other.name in functions]
            found += callers
            functions = {caller.function for caller in callers}
        return found


def _commands(text: str) -> Iterator[Command]:
    loops: list[Loop] = []
    in_condition = False
    blocks: list[str] = []  # For each open brace, the function that it is in.
    defined = ""
    after: list[str] = []
    for line, words, end in _statements(text):
        if len(loops) > _MOST_LOOPS_DEEP:
            return
        while words and words[0] in _KEYWORDS:
            after.append(keyword := words.pop(0))
            if keyword in _LOOPS:
                loops.append(Loop(keyword))
            if keyword == "done":
                loops, words = loops[:-1], []
            in_condition = keyword in _LOOPS or (in_condition and keyword != "do")
        if words and (end == "()" or words[0] == "function"):
            defined = words[-1]
        elif words:
            command = Command(line, " ".join(words), tuple(after), tuple(loops), "".join(blocks[-1:]))
            for loop in loops:
                (loop.condition if in_condition and loop is loops[-1] else loop.body).append(command)
            after = []
            yield command
        after.append(end)
        if end == "{":
            blocks, defined = [*blocks, defined or "".join(blocks[-1:])], ""
        elif end == "}":
            blocks = blocks[:-1]


def _statements(text: str) -> Iterator[tuple[int, list[str], str]]:
    """The line of each, its words, and the operator that ends it."""
    words: list[str] = []
    line = first_line = 1
    for token in _TOKEN.finditer(text + "\n"):
        if token["word"]:
            first_line = first_line if words else line
            words.append(token["word"])
        elif token["end"]:
            yield first_line, words, token["end"]
            words = []
        line += token[0].count("\n")
