"""A first reading that is slow, or that fails, does not leave a process unread for good."""

import os
import threading

import pytest

from heartbeat.agent.outside import descendants
from heartbeat.agent.outside import followed as following
from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.languages import insights
from heartbeat.agent.outside.source import lines
from heartbeat.core.model.stacks import Frame
from tests.harness import PATIENCE, until


@pytest.fixture
def held_up(monkeypatch):
    """Makes a function of a module block until the event is set. Gives that event, and the list of the calls."""
    go_on, calls = threading.Event(), []

    def hold_up(module, name, limit="_READ_SECONDS"):
        real = getattr(module, name)

        def slow(*arguments):
            calls.append(arguments)
            go_on.wait(PATIENCE)
            return real(*arguments)

        monkeypatch.setattr(module, name, slow)
        monkeypatch.setattr(module, limit, 0.01)
        return go_on, calls

    yield hold_up
    go_on.set()


def followed(pid):
    process = FollowedProcess(pid, procfs.stat(f"/proc/{pid}"), 0.0)
    process.glance(0.0)
    return process


@pytest.fixture
def script_line(lab):
    """Gives the line at which a waiting script is seen by a look at the given time."""
    (lab.folder / "job.sh").write_text("cd .\nsleep 999\necho after\n")
    pid = lab.spawn("bash", lab.folder / "job.sh").pid
    until(lambda: procfs.children(f"/proc/{pid}/task/{pid}") and procfs.stat(f"/proc/{pid}").state == "S")
    shell, reader = followed(pid), insights.Insights()

    def look(now):
        reader.read([shell], now)
        return shell.insight and shell.insight.location

    return look


def test_a_script_whose_first_reading_is_slow_is_followed_once_that_ends(script_line, held_up):
    go_on, calls = held_up(insights, "Executable")
    assert [script_line(now) for now in (10.0, 100.0, 1000.0)] == [None] * 3
    go_on.set()
    until(lambda: script_line(1001.0) == "job.sh:2")
    assert len(calls) == 1


def test_a_first_reading_that_fails_is_repeated_ever_more_rarely(script_line, monkeypatch):
    calls = []

    def fail(pid):
        calls.append(pid)
        raise OSError

    with monkeypatch.context() as patch:
        patch.setattr(insights, "_READ_SECONDS", PATIENCE)
        patch.setattr(insights, "Executable", fail)
        assert not any(script_line(float(now)) for now in range(2, 1000))
    assert len(calls) == 9
    until(lambda: script_line(2000.0) == "job.sh:2")


def test_a_source_file_that_is_slow_to_read_is_used_once_it_has_come(held_up):
    go_on, calls = held_up(lines, "_source")
    source, frame = lines.SourceLines(), Frame("<module>", __file__, 3)
    assert [source.line(os.getpid(), "job", frame).text for _ in range(3)] == [""] * 3
    go_on.set()
    until(lambda: source.line(os.getpid(), "job", frame).text == "import os")
    assert len(calls) == 1


def test_a_rank_whose_variables_are_slow_to_read_gets_its_seat(lab, held_up):
    variables = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1"}
    pid = lab.spawn("sleep", "999", env=variables).pid
    until(lambda: b"WORLD_SIZE" in procfs.read(f"/proc/{pid}/environ", 2**20))
    rank, found = followed(pid), descendants.Descendants(short=True)
    rank.born_at = -100.0
    go_on, _ = held_up(descendants, "_identity_of")
    assert found._identity(rank).seat is None
    go_on.set()
    assert until(lambda: found._identity(rank).seat).rank == 1


def test_a_program_that_embeds_python_is_known_as_one_once_its_slow_maps_have_come(lab, held_up):
    process = followed(os.getpid())
    (lab.folder / "maps").write_text("7f00-7f01 r-xp 0 08:01 5 /usr/lib/libpython3.11.so.1.0\n")
    process.program, process.folder = "/usr/bin/uwsgi", str(lab.folder)
    go_on, calls = held_up(following, "_has_loaded_python", "_MEMORY_SECONDS")
    assert not process.runs_python
    go_on.set()
    until(lambda: process.runs_python)
    assert len(calls) == 1
