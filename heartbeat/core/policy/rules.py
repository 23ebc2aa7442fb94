"""The monitor's rules, as the config file spells them. Making one checks it."""

import re
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct, field

from heartbeat.core.errors import UsageError
from heartbeat.core.limits import NAME_LENGTH
from heartbeat.core.model.states import FAILING, Flag, State
from heartbeat.core.parsing.durations import parse_duration
from heartbeat.core.text import is_http_url, quote

RULES = 100
BUDGET = 10_000

Duration = float | str  # As written: `5m`, or bare seconds.
ActionKind = Literal["shutdown", "command", "webhook", "alertmanager"]

_KINDS: tuple[ActionKind, ...] = ("shutdown", "command", "webhook", "alertmanager")
_FLAGS = frozenset(Flag) - {Flag.HELD}
_CONDITIONS = ["failing", *sorted(FAILING), *sorted(_FLAGS)]
_OWN_LABELS = ("group", "rule")
_INFERRED = frozenset({Flag.STRAGGLER, Flag.FLAPPING})


def seconds(duration: Duration, key: str, *, allow_zero: bool = True) -> float:
    text = duration if isinstance(duration, str) else f"{duration:f}"
    try:
        return parse_duration(text, allow_zero=allow_zero)
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


class _Strict(Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    pass


class Endpoint(_Strict, frozen=True, kw_only=True):
    """Where to post. The URL and the headers may hold secrets, so no message quotes them."""

    url: str
    headers: dict[str, str] = field(default_factory=dict)
    token_file: str = ""  # Read for each delivery, and sent as a bearer token.

    def __post_init__(self) -> None:
        if not is_http_url(self.url):
            raise UsageError("url must look like http://host:port/path or https://host/path")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or not value.isprintable():
                raise UsageError(
                    "a header needs a name of letters, digits and dashes, and a value of one line"
                )
        ways = [
            "@" in urlsplit(self.url).netloc,
            bool(self.token_file),
            "authorization" in map(str.lower, self.headers),
        ]
        if sum(ways) > 1:
            raise UsageError("give only one of: a user in the url, token-file, an Authorization header")

    @property
    def host(self) -> str:
        """The part of the URL that is safe to show."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def __repr__(self) -> str:
        return f"<endpoint at {self.host}>"


class Alertmanager(Endpoint, frozen=True, kw_only=True):
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Endpoint.__post_init__(self)
        for name in self.labels:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise UsageError(f"{quote(name)} is not a label name; use letters, digits and underscores")
            if name in _OWN_LABELS:
                raise UsageError(f"Heartbeat sets the label {quote(name)} itself; choose another name")


class Rule(_Strict, frozen=True, kw_only=True):
    """When a state or a flag has lasted so long, do one thing."""

    name: str
    when: str | tuple[str, ...] = "failing"
    for_: Duration = field(default=0.0, name="for")
    groups: str | tuple[str, ...] = ()  # Shell patterns. Empty: every group.

    shutdown: Literal["culprit", "group"] | None = None
    grace: Duration | None = None
    exit_code: int | None = None
    command: tuple[str, ...] | None = None
    webhook: Endpoint | None = None
    alertmanager: Alertmanager | None = None
    timeout: Duration | None = None  # Of a command, or of one attempt to post.

    def __post_init__(self) -> None:
        if not self.name.strip() or not self.name.isprintable() or len(self.name) > NAME_LENGTH:
            raise UsageError(f"a rule's name must be one line of 1 to {NAME_LENGTH} characters")
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise UsageError(f"rule {quote(self.name)} needs exactly one of {', '.join(_KINDS)}")
        self._check_conditions()
        self._check_action()

    def _check_conditions(self) -> None:
        seconds(self.for_, "for")
        for word in _listed(self.when) or ("",):
            if word not in _CONDITIONS:
                near = get_close_matches(word.lower(), _CONDITIONS, n=1, cutoff=0.75)
                mend = f"did you mean '{near[0]}'?" if near else f"choose from {', '.join(_CONDITIONS)}"
                raise UsageError(f"when: {quote(word)} is nothing to act on; {mend}")

    def _check_action(self) -> None:
        if self.shutdown is None and (self.grace is not None or self.exit_code is not None):
            raise UsageError("grace and exit-code belong to a rule with shutdown")
        if self.shutdown is not None and self.timeout is not None:
            raise UsageError("a shutdown has no timeout; set grace")
        if self.shutdown is not None and (inferred := self.flags & _INFERRED):
            raise UsageError(f"{min(inferred)} is inferred, and so only reports; use a command or an alert")
        if self.grace is not None:
            seconds(self.grace, "grace")
        if self.timeout is not None:
            seconds(self.timeout, "timeout", allow_zero=False)
        if self.exit_code is not None and not 0 <= self.exit_code <= 255:
            raise UsageError("exit-code must be from 0 to 255")
        if self.command is not None and (not any(self.command[:1]) or "\0" in "".join(self.command)):
            raise UsageError("command must be a list of a program and its arguments, such as [scancel, '42']")

    @property
    def kind(self) -> ActionKind:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def intervenes(self) -> bool:
        """It can change the fleet, so the budget and the brake apply. The other kinds only tell someone."""
        return self.kind in ("shutdown", "command")

    @property
    def states(self) -> frozenset[State]:
        words = _listed(self.when)
        return FAILING if "failing" in words else frozenset(state for state in FAILING if state in words)

    @property
    def flags(self) -> frozenset[Flag]:
        return frozenset(flag for flag in _FLAGS if flag in _listed(self.when))

    def covers(self, group: str) -> bool:
        patterns = _listed(self.groups)
        return not patterns or any(group == pattern or fnmatchcase(group, pattern) for pattern in patterns)


class ActionSettings(_Strict, frozen=True, kw_only=True):
    rules: tuple[Rule, ...] = ()
    budget: int = 5  # Shutdowns and commands in any one window.
    budget_window: Duration = "1h"

    def __post_init__(self) -> None:
        seconds(self.budget_window, "budget-window", allow_zero=False)
        if not 0 <= self.budget <= BUDGET:
            raise UsageError(f"budget must be from 0 to {BUDGET}")
        if len(self.rules) > RULES:
            raise UsageError(f"there are {len(self.rules)} rules; the limit is {RULES}")
        names = [rule.name for rule in self.rules]
        for name in names:
            if names.count(name) > 1:
                raise UsageError(f"two rules are named {quote(name)}; give each its own name")


def _listed(words: str | tuple[str, ...]) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else words
