"""The analysis of a source file ends, whatever is in the file."""

import ast
import sys
import time
from types import SimpleNamespace

import pytest

from heartbeat.agent.outside.source import allowance, lines


def joined(pattern, separator="\n", times=6000):
    return separator.join(pattern.format(n, n + 1) for n in range(times))


# With no limit, each of these takes from several seconds to many minutes.
INTRICATE = {
    "a chain of names": joined("a{0}=a{1}", times=15000) + "\nwhile not a1: sleep(1)",
    "variables that feed each other": f"while not a0: ({joined('(a{0}:=a{1})', ',', 2000)}); sleep(1)",
    "functions of one name": joined("def f(a): pass\nf(b{0})") + "\nwhile not a1: sleep(1)",
    "many first values": joined("a{0}=1") + "\nthread.join()",
}


@pytest.mark.parametrize("source", INTRICATE.values(), ids=INTRICATE)
def test_of_a_file_that_takes_too_long_only_the_text_is_read(source, monkeypatch):
    monkeypatch.setattr(lines, "_ANALYSIS_SECONDS", 0.3)
    profiler, rows = sys.getprofile(), source.splitlines()
    assert lines.line_of(source.encode(), len(rows)) == lines.Line(rows[-1][:1000])
    assert sys.getprofile() is profiler
    monkeypatch.setattr(lines, "SourceObjects", lambda *_: None)
    monkeypatch.setattr(lines, "_line", lambda *_: lines.Line("analysed again"))
    assert lines.line_of(source.encode(), 1) == lines.Line(rows[0][:1000])


@pytest.fixture
def clocks(monkeypatch):
    class Clocks:
        now = cpu = 0.0
        monotonic = staticmethod(lambda: Clocks.now)
        thread_time = staticmethod(lambda: Clocks.cpu)

    monkeypatch.setattr(allowance, "time", Clocks)
    return Clocks


def test_many_lines_of_a_file_that_is_only_large_are_all_analysed(clocks, monkeypatch):
    def slow_parse(*arguments):
        clocks.cpu += 0.5
        return ast.parse(*arguments)

    monkeypatch.setattr(lines, "ast", SimpleNamespace(**vars(ast) | {"parse": slow_parse}))
    source = joined("while not ready{0}(): sleep(1)", times=20).encode()
    assert all(lines.line_of(source, number).in_loop for number in range(1, 21))


def test_an_allowance_is_renewed_each_minute_unless_it_was_used_up(clocks):
    two_seconds = allowance.Allowance(2.0)

    def spend(at):
        clocks.now = at
        with two_seconds.spending():
            clocks.cpu += 1.5
            for _ in range(1000):
                time.time()

    for at in 0.0, 61.0, 122.0:
        spend(at)
    for at in 123.0, 999.0:
        with pytest.raises(TimeoutError):
            spend(at)
