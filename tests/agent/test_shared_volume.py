"""A pod whose sidecar is root and whose worker is not."""

import os
import tempfile
from pathlib import Path

import pytest

from heartbeat.agent import folders

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

# It loads the library first, since that user may be unable to read this Python's files.
WORKER = """
    import os, time
    import heartbeat
    import binascii, ctypes, json, mmap, threading
    os.setgid(10001)
    os.setuid(10001)
    heartbeat.init("guest")
    heartbeat.beat()
    time.sleep(600)
"""


@pytest.mark.parametrize("mode", [0o777, 0o1777])
def test_the_worker_can_report_in_the_folder_that_the_sidecar_made(lab, mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as volume:
        os.chmod(volume, mode)
        env = {"HEARTBEAT_DIR": f"{volume}/workers"}
        daemon = lab.daemon("agent", env=env)
        lab.spawn(*lab.script(WORKER), env=env)
        daemon.wait_for("guest", "healthy")


def test_a_folder_in_the_hosts_own_tmp_stays_private():
    folder = Path(tempfile.mktemp(dir="/tmp"))
    folders._make(folder)
    mode = folder.stat().st_mode & 0o7777
    folder.rmdir()
    assert mode == 0o700
