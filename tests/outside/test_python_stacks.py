"""When a stack that was read earlier still says where a thread is."""

import os

from heartbeat.agent.outside.followed import FollowedProcess, FollowedThread
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.python.stacks import PythonStacks
from heartbeat.agent.outside.source.lines import SourceLines
from heartbeat.core.model.stacks import Frame, Thread


def test_one_stack_without_its_outer_frames_does_not_place_a_main_thread_for_good(monkeypatch):
    pid = os.getpid()
    process = FollowedProcess(pid, procfs.stat(f"/proc/{pid}"), 0.0)
    main = process.threads[pid] = FollowedThread(pid, pid, 0.0)
    main.manner = ("pipe:[7]",)
    stacks = PythonStacks(process, SourceLines())
    frame = Frame(
        function="<module>", file="/lib/python3.11/site-packages/torch/distributed/utils.py", line=1
    )
    monkeypatch.setattr(
        stacks, "_dump", lambda **_: ([Thread(id=pid, pid=pid, name="MainThread", frames=(frame,))], {})
    )

    stacks.read("rank-1", (), 1.0)
    main.ran_at = 2.0
    assert stacks.has_run() and stacks.place(main, 0.0, 60.0) is None

    stacks.read("rank-1", (), 61.0)
    main.ran_at = 62.0
    assert not stacks.has_run() and stacks.place(main, 0.0, 120.0).chore

    main.manner, main.settled = ("socket:[8]",), True  # It has gone on to wait for something else.
    assert stacks.has_run() and stacks.place(main, 0.0, 120.0) is None
