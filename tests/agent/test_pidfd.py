import os

from heartbeat.agent import process_state
from tests.harness import until


def test_a_python_without_pidfd_open_still_gets_a_pidfd(lab, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    process = lab.spawn("sleep", "300")
    pidfd = process_state.open_pidfd(process.pid)
    try:
        assert not os.get_inheritable(pidfd) and not process_state.has_ended(pidfd)
        process.kill()
        until(lambda: process_state.has_ended(pidfd))
        assert process_state.returncode_of(process.pid, pidfd) == -9
    finally:
        os.close(pidfd)
    assert process_state.open_pidfd(2**31 - 1) is None
