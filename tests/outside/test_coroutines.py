"""Suspended coroutines are read from the memory of a real Python."""

import asyncio
import os
import sys

import pytest

from heartbeat.agent.outside.python.coroutines import Coroutines
from heartbeat.agent.stacks.py_spy import StackTaker
from tests.harness import need_python, until

SOURCE = f"""\
import asyncio, sys

async def größe(rows):
    await rows.get()

class Wrapped:
    def __init__(self, inner):
        self.inner = inner
    def __await__(self):
        return self.inner.__await__()

async def outer(rows):
    kept = größe(rows)
    {"pass" + chr(10) * 200}
    for _ in range(2):
        try:
            await Wrapped(größe(rows))
        finally:
            pass

async def main():
    await asyncio.sleep(0)
    tasks = [asyncio.create_task(outer(asyncio.Queue())) for _ in range(3)]
    await asyncio.sleep(0)
    open("version", "w").write("%d.%d" % sys.version_info[:2])
    await asyncio.gather(*tasks)

asyncio.run(main())
"""


def line(text):
    return next(n for n, one in enumerate(SOURCE.splitlines(), 1) if text in one)


@pytest.mark.parametrize("version", ["", pytest.param("3.13", marks=pytest.mark.slow)])
def test_each_task_is_a_chain_of_frames(lab, version):
    script = lab.script(SOURCE, "tâche.py")[1]
    pid = lab.spawn(need_python(version) if version else sys.executable, script).pid
    reader = Coroutines(pid, until(lambda: (lab.folder / "version").read_text()))

    def own_frames():
        chains = (
            [f for f in chain.frames if os.path.basename(f.file) == "tâche.py"] for chain in reader.read()
        )
        return sorted([(frame.function, frame.line) for frame in frames] for frames in chains)

    waiting = [("größe", line("rows.get")), ("outer", line("await Wrapped"))]
    until(lambda: own_frames() == [waiting, waiting, waiting, [("main", line("gather"))]])
    assert set(reader.read()) == set(reader.read())

    def listed():
        stacks = asyncio.run(StackTaker().take("worker", "group", pid))
        return [(thread.name, thread.frames[-1].function) for thread in stacks.threads if thread.is_task]

    until(lambda: listed() == [("asyncio: 1 task", "main"), ("asyncio: 3 tasks", "outer")])


def test_a_python_whose_layout_is_not_known_has_none():
    assert Coroutines(os.getpid(), "3.14t").read() == []
