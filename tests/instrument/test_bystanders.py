"""A pool that an ordinary program uses in passing neither raises an alarm nor hides one."""

import subprocess
import time

import pytest

from heartbeat.agent.sources.record.source import RecordSource
from heartbeat.core.model.observation import Role
from heartbeat.instrument import loader
from tests.harness import need_python, until

USES_A_POOL = """
    import concurrent.futures, os, subprocess, sys, threading, time

    def task():
        pass

    with concurrent.futures.{kind}PoolExecutor(1) as pool:
        pool.submit(task).result()
"""


def environment(lab):
    return lab.env | loader.environment(lab.env) | {"HEARTBEAT_DIR": str(lab.folder / "records")}


@pytest.mark.parametrize("kind", ["Thread", "Process"])
def test_a_workers_tool_gets_no_row_for_its_pool_but_a_job_beneath_a_driver_is_a_worker(lab, kind):
    uses_a_pool = USES_A_POOL.format(kind=kind)
    tool = lab.script(uses_a_pool + "\n    open('tool', 'w').write(str(os.getpid())); sys.exit(1)", "tool.py")
    job = lab.script("import heartbeat, time; heartbeat.beat(step=7); time.sleep(600)", "train.py")
    starts = "".join(f"\n    subprocess.run({[str(word) for word in command]})" for command in (tool, job))
    driver = lab.spawn(*lab.script(uses_a_pool + starts, "driver.py"), env=environment(lab))
    source = RecordSource(lab.folder / "records")
    pids = set()

    def trains():
        found = source.poll(time.monotonic())
        pids.update(seen.pid for seen in found)
        return next((seen for seen in found if seen.step == 7), None)

    assert until(trains).role is Role.WORKER
    assert driver.pid in pids and int((lab.folder / "tool").read_text()) not in pids


def test_a_fork_warns_of_the_jobs_threads_and_not_of_ours(lab):
    forks = """
    while len(os.listdir("/proc/self/task")) > 2:  # The thread of the pool has yet to go.
        time.sleep(0.01)
    os.fork() or os._exit(0)
    print("now with a thread", file=sys.stderr)
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    os.fork() or os._exit(0)
    """
    # Before 3.12 Python does not warn.
    command = need_python("3.13"), lab.script(USES_A_POOL.format(kind="Thread") + forks)[1]
    errors = subprocess.run(command, env=environment(lab), capture_output=True, text=True, check=True).stderr
    assert errors.startswith("now with a thread") and "multi-threaded" in errors
