import os
import threading
import time

import pytest

from heartbeat.agent.sources import watch_file
from heartbeat.agent.sources.watch_file import FileSource
from heartbeat.core.errors import UsageError
from tests.agent.watching import Watching
from tests.harness import PATIENCE, until


class Counted(FileSource):
    looks = 0

    def _fingerprint(self):
        self.looks += 1
        return super()._fingerprint()

    def beats(self):
        """After a whole look that began later than this call."""
        enough = self.looks + 2
        until(lambda: self.looks >= enough)
        return self.poll(time.monotonic())[0].position.beats


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(watch_file, "_PERIOD", 0.01)
    monkeypatch.setattr(watch_file, "_LONGEST_REST", 0.01)


def test_a_file_that_comes_changes_and_goes(tmp_path):
    path = tmp_path / "log"
    source = Counted(path)
    with Watching(source) as watching:
        watching.wait(progress_at=None, of_command=True, status=f"{path} does not exist")
        path.touch()
        assert source.beats() == 1
        assert watching.woken.is_set()
        os.utime(path, (1, 1))  # The file server's clock may be anywhere.
        assert source.beats() == 2
        path.unlink()
        assert source.beats() == 2
        source.reset()
        watching.wait(progress_at=None)


def test_the_newest_part_of_a_large_folder_is_watched(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(watch_file, "ENTRIES", 15)
    for number in range(5):
        (folder := tmp_path / f"step-{number}").mkdir()
        for shard in range(8):
            (folder / f"shard-{shard}").touch()
        os.utime(folder, (number, number))
    (tmp_path / "circle").symlink_to(tmp_path)
    source = Counted(tmp_path)
    with Watching(source):
        assert source.beats() == 0
        (tmp_path / "step-4/shard-3").write_text("weights")
        assert source.beats() >= 1
    assert "only 15 entries" in caplog.text


def test_the_burst_of_a_first_checkpoint_does_not_set_the_deadline(tmp_path):
    source = FileSource(tmp_path)
    began = source.poll(0)[0].started_at
    for at in (1800, 1801, 1802):
        source._note(True, "", began + at)
    assert source.poll(began + 1803)[0].least_deadline > 1800
    source._note(True, "", began + 3700)
    assert source.poll(began + 3701)[0].least_deadline < 10


def test_a_file_system_that_hangs_blocks_no_poll_and_accuses_nobody(tmp_path, monkeypatch):
    hanging, answer = threading.Event(), threading.Event()
    monkeypatch.setattr(FileSource, "_fingerprint", lambda _: hanging.set() or answer.wait())
    with Watching(FileSource(tmp_path)) as watching:
        assert hanging.wait(PATIENCE)
        seen = watching.source.poll(time.monotonic() + 100)[0]
    answer.set()
    assert "has not answered" in seen.blind
    assert seen.least_deadline > 100


def test_a_path_that_can_never_exist(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Not a directory"):
        FileSource(tmp_path / "file/inside")
