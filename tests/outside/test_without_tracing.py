"""What is left to see where system calls, memory and stacks may not be read, as under Yama."""

import pytest

from heartbeat.agent.outside import followed
from heartbeat.agent.outside.kernel import procfs
from heartbeat.core.text import revealed
from tests.outside.programs import HANGS, WELL
from tests.outside.watch import Watch, start


@pytest.fixture
def untraced(monkeypatch):
    read = procfs.read
    monkeypatch.setattr(
        procfs, "read", lambda path, *most: b"" if path.endswith("/syscall") else read(path, *most)
    )
    monkeypatch.setattr(procfs, "memory", lambda *_: b"")
    monkeypatch.setattr(followed, "may_trace", lambda pid: False)


def test_it_says_so_and_still_sees_work_that_waits_and_a_full_pipe(lab, untraced):
    names = "a server's handler spins", "wait with a full pipe"
    pids = {name: start(lab, HANGS[name].source, f"job{n}")[0].pid for n, name in enumerate(names)}
    with Watch(pids) as watch:
        seen = watch.until(lambda _, seen: seen.doing == "still" and seen.deadline)
    assert "not accepted" in revealed(seen[names[0]].what)
    assert seen[names[1]].standstill != "deadlock", "with no timeouts to read, nothing is proven"
    assert all("ptrace is denied" in one.blind and "CAP_SYS_PTRACE" in one.blind for one in seen.values())


@pytest.mark.slow
def test_it_raises_no_alarm_for_what_it_cannot_see(lab, untraced):
    pids = {name: start(lab, source, f"job{n}")[0].pid for n, (name, (source, _)) in enumerate(WELL.items())}
    with Watch(pids) as watch:
        for _ in range(20):
            seen = watch.look()
    assert {name: one for name, one in seen.items() if one.deadline} == {}
