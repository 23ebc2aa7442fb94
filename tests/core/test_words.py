import pytest

from heartbeat.core.errors import UsageError
from heartbeat.core.parsing.durations import parse_duration, spell
from heartbeat.core.text import fold, natural, printable


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("30s", 30), ("1h30m", 5400), ("45", 45), (" 1.5 H ", 5400), ("2d", 172800)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "soon", "-1s", "1h30", "nan", "1e3", "0", "400d", "5 minutes", "9" * 999]
)
def test_bad_durations(text):
    with pytest.raises(UsageError):
        parse_duration(text)


def test_spelling():
    spelled = [spell(seconds) for seconds in (0.25, 12.4, 245, 7800, 200_000, float("nan"))]
    assert spelled == ["0.2 s", "12 s", "4 min 5 s", "2 h 10 min", "2 d 7 h", "0 s"]


def test_folding_and_order():
    assert fold(f"rank-{n}" for n in range(512) if n != 2) == "rank-[0-1,3-511]"
    assert fold(["n09", "n10", "api"]) == "api, n[09-10]"
    assert sorted(["rank-10", "rank-2"], key=natural) == ["rank-2", "rank-10"]


def test_text_cannot_command_a_terminal():
    assert printable("a\x1b[2J\nb\u202e", 50) == "a\ufffd[2J b\ufffd"
    assert printable("x" * 50, 5) == "xxxx…"
