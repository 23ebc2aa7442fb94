"""What the client commands print, for fleets that are too large or too odd to start."""

import io
import re
import sys

import pytest
from rich.cells import cell_len

from heartbeat.cli.render.events import EventLines
from heartbeat.cli.render.stacks import stacks_lines
from heartbeat.cli.render.status import status_lines
from heartbeat.cli.render.terminal import Terminal
from heartbeat.client.server import Status
from heartbeat.core.model.stacks import Frame, Process, Stacks, Thread
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.view import Event, Group, Kind, Worker, trouble_first

NOW = 1_800_000_000.0
SUMMARY = "rank-2 on node0 stuck in data for 12 s at train.py:44; 511 ranks waiting"


class Screen(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    """What a view prints: to a terminal of this width, or else to a pipe."""

    def show(view, *arguments, width=None, encoding="utf-8", colour=False):
        out = (Screen if width else io.TextIOWrapper)(io.BytesIO(), encoding=encoding)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            patch.delenv("FORCE_COLOR", raising=False)
            for name, value in {
                "TERM": "xterm",
                "COLUMNS": width or 40,
                "NO_COLOR": "1" * (not colour),
            }.items():
                patch.setenv(name, str(value))
            terminal = Terminal()
            terminal.show(view(terminal, *arguments))
        return out.buffer.getvalue().decode(encoding)

    return show


def hung_job(size=512):
    def rank(n):
        state, reason = (State.STALLED, "no progress in phase data") if n == 2 else (State.WAITING, "waits")
        more = {"host": f"node{n // 8}", "since": NOW - 12, "step": 6}
        return Worker(name=f"rank-{n}", group="train", state=state, reason=reason, **more)

    group = Group(name="train", state=State.STALLED, summary=SUMMARY)
    return Status(sorted(map(rank, range(size)), key=trouble_first), [group])


def test_the_sentence_comes_first_and_a_large_job_folds(shown):
    lines = shown(status_lines, hung_job(), NOW).splitlines()
    assert lines[0] == f"STALLED  train: {SUMMARY}"
    assert lines[2] == "512 workers in group train: 1 stalled, 511 waiting"
    assert re.fullmatch(r"rank-2 +stalled +12 s +6 +0 +node0 +no progress in phase data", lines[5])
    assert re.fullmatch(r"rank-\[0-1,3-511\] +waiting .* 64 hosts +511 workers; waits", lines[6])
    assert len(lines) == 7
    assert shown(status_lines, hung_job(), NOW, None).count(" waiting  ") == 511


def test_many_groups_stay_on_one_screen_with_the_flagged_before_the_quiet(shown):
    workers = [Worker(name="w", group=f"g{n}", state=State.HEALTHY) for n in range(1000)]
    workers[-1].flags, workers[-1].straggler_factor = (Flag.STRAGGLER,), 3.04
    groups = [Group(name=one.group, state=State.HEALTHY, summary="w is slow") for one in workers]
    lines = shown(status_lines, Status(workers, groups), NOW).splitlines()
    assert lines[0] == "NOTE  g999: w is slow"
    assert "straggler (3.0x slower)" in lines[5]
    assert lines[-1] == "and 970 more; select some, or pass --all"


@pytest.mark.parametrize("width", [20, 40, 60, 80, 120])
def test_a_narrow_window_wraps_and_keeps_the_reason(shown, width):
    status = hung_job(4)
    status.workers[1].name = "訓練-0"
    text = shown(status_lines, status, NOW, width=width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert SUMMARY in " ".join(text.split())
    assert "no progress in phase data" in " ".join(text.split())


def test_colour_only_on_a_terminal_and_never_with_no_color(shown):
    assert "\x1b[" in shown(status_lines, hung_job(4), NOW, width=80, colour=True)
    assert "\x1b" not in shown(status_lines, hung_job(4), NOW, width=80)
    assert "\x1b" not in shown(status_lines, hung_job(4), NOW, colour=True)


def test_names_and_reasons_stay_text_in_any_encoding(shown):
    odd = Worker(name="[bold]é:smile:[/x]", group="g", state=State.CRASHED, reason="a\x1b[2Jb\nc…")
    status = Status([odd], [Group(name="g", state=State.CRASHED, summary=odd.reason)])
    text = shown(status_lines, status, NOW, width=100, colour=True)
    assert "[bold]é:smile:[/x]" in text
    assert "\x1b[2J" not in text
    text = shown(status_lines, status, NOW, encoding="ascii")
    assert r"[bold]\xe9:smile:[/x]" in text
    assert "[2Jb c..." in text


def event_lines(terminal, events):
    return [line for lines in EventLines(terminal).of(events) for line in lines]


def change(second, worker, previous, state, **more):
    states = {"previous": previous and State(previous), "state": State(state)}
    return Event(time=NOW + second, worker=worker, stored=True, **states, **{"group": "train"} | more)


def without_times(text):
    return [re.sub(r"^[-0-9]+ [:0-9]+  ", "", line) for line in text.splitlines()]


def test_a_group_that_is_no_longer_listed_is_gone(shown):
    event = Event(time=NOW, kind=Kind.GROUP, group="g", previous=State.CRASHED, reason="why", stored=True)
    assert without_times(shown(event_lines, [event])) == ["group g  gone: why"]


def test_workers_lost_in_a_fleet_event_fold_under_it(shown):
    ranks = [f"rank-{n}" for n in range(100)]
    fleet = {"kind": Kind.FLEET, "group": ""}
    events = [
        *(change(0, name, "healthy", "suspect") for name in ranks),
        change(2, "", None, "unreachable", reason="50 of 60 agents lost", **fleet),
        *(change(2, name, "suspect", "unreachable") for name in ranks),
        None,
        change(3, "rank-100", "healthy", "unreachable"),
        *(change(60, name, "unreachable", "healthy") for name in ranks),
        change(60, "rank-100", "unreachable", "crashed", reason="exit code 1"),
        change(61, "", "unreachable", "healthy", reason="they are back", **fleet),
        change(90, "rank-7", "healthy", "unreachable", reason="timed out"),
    ]
    assert without_times(shown(event_lines, events)) == [
        "fleet  unreachable: 50 of 60 agents lost",
        "    train/rank-[0-99] unreachable (100)",
        "fleet  still in the fleet event",
        "    train/rank-100 unreachable (1)",
        "train/rank-100  unreachable -> crashed: exit code 1",
        "fleet  unreachable -> healthy: they are back",
        "    train/rank-[0-99] healthy (100)",
        "train/rank-7  healthy -> unreachable: timed out",
    ]


def test_many_agents_lost_fold_even_before_the_fleet_event_is_told(shown):
    events = [change(0, f"rank-{n}", "healthy", "suspect", reason=f"node{n}: no answer") for n in range(50)]
    assert without_times(shown(event_lines, events)) == [
        "fleet  many at once",
        "    train/rank-[0-49] suspect (50), first node0: no answer",
    ]


def test_equal_events_share_a_line_and_a_gap_is_told(shown):
    events = [change(0, f"rank-{n}", "healthy", "waiting", reason="for rank-9") for n in range(9)]
    events.append(change(1, "rank-9", "healthy", "stalled", missed=7, flags=(Flag.FLAPPING,)))
    assert without_times(shown(event_lines, events)) == [
        "train/rank-[0-8] (9)  healthy -> waiting: for rank-9",
        "(7 events missed here)",
        "train/rank-9  healthy -> stalled [flapping]",
    ]


def test_equal_stacks_fold_with_the_odd_one_first_and_errors_are_told(shown):
    def stacks(n, function):
        thread = Thread(pid=n, name="MainThread", frames=(Frame(function, "/src/train.py", 44),))
        return Stacks(worker=f"rank-{n}", group="g", threads=(thread,), location="train.py:44" * (n == 2))

    found = [stacks(n, "load" if n == 2 else "reduce") for n in range(4)]
    denied = Stacks(
        worker="rank-4", group="g", error="no ptrace", processes=(Process(pid=4, status="stopped"),)
    )
    text = shown(stacks_lines, [*found, denied])
    assert text.startswith("rank-2  MainThread\n> load /src/train.py:44\n\nrank-[0-1,3] (3 workers)")
    assert text.endswith("rank-4: a process is stopped\n\nrank-4: no ptrace\n")
    alone = shown(stacks_lines, [denied])
    assert "stopped" in alone
    assert "no ptrace" in alone
