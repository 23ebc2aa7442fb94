"""deploy/slurm on a real Slurm of one node, in namespaces whose only network is loopback."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.harness import HEARTBEAT, PATIENCE, ROOT, missing, need, until

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "deploy/slurm/job.sbatch"
UNSHARE = "unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"
CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node1 CPUs=4
PartitionName=all Nodes=node1 Default=YES
"""
# Slurm resolves names only if the host has an address besides 127.0.0.1.
BOOT = """
set -e
hostname node1
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=755 none /run
mkdir /run/slurmctld /run/slurmd /run/cgroup
mungekey --create --keyfile /run/munge.key
munged --force --key-file /run/munge.key --socket /run/munge.socket \
  --pid-file /run/munge.pid --log-file /run/munge.log --seed-file /run/munge.seed
slurmctld -D &
slurmd -D &
touch booted
wait
"""
RANK = """
    import os, pathlib, time, heartbeat
    while not heartbeat.should_stop():
        heartbeat.beat()
        time.sleep(0.1)
    name = f"{os.environ['HEARTBEAT_GROUP']}-{os.environ['SLURM_PROCID']}"
    pathlib.Path(f"checkpoint-{name}").write_text(str(time.time()))
"""


class Node:
    def __init__(self, lab):
        for program in "slurmctld", "slurmd", "sbatch", "munged", "nsenter":
            need(program)
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            missing("the right to make namespaces")
        self.lab, self.log = lab, lab.folder / "slurm.log"
        (lab.folder / "slurm.conf").write_text(CONFIG)
        (lab.folder / "cgroup.conf").write_text("CgroupMountpoint=/run/cgroup\nCgroupPlugin=cgroup/v1\n")
        (lab.folder / "hosts").write_text("127.0.0.1 localhost\n127.0.0.2 node1\n")
        lab.env["SLURM_CONF"] = str(lab.folder / "slurm.conf")
        lab.env["PATH"] = os.pathsep.join([str(Path(HEARTBEAT).parent), lab.env["PATH"], "/usr/sbin"])
        with self.log.open("w") as log:
            outer = lab.spawn(*UNSHARE, "bash", "-c", BOOT, stdout=log, stderr=log)
        until((lab.folder / "booted").exists, self.log.read_text)
        [self.init] = psutil.Process(outer.pid).children()
        until(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle", self.log.read_text)

    def run(self, *command):
        inside = "nsenter", f"--target={self.init.pid}", "--net", "--mount", "--uts", "--pid", "--wd"
        process = self.lab.spawn(*inside, *command, stdout=subprocess.PIPE, text=True)
        return process.communicate(timeout=PATIENCE)[0].strip()

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", "--ntasks-per-node=2", *arguments)

    def output(self, job):
        return (self.lab.folder / f"slurm-{job}.out").read_text()

    def wait_until_healthy(self, job, count):
        access = "--server", "node1:7410", "--token-file", f"heartbeat-{job}/token"
        until(lambda: "Status:" in self.output(job), self.log.read_text)
        assert self.run("heartbeat", "wait", "--count", count, "--timeout=40", *access), self.output(job)
        workers = json.loads(self.run("heartbeat", "status", "--json", *access))["workers"]
        return {(worker["group"], worker["name"]) for worker in workers}

    def wait_for_end(self, job, timeout=PATIENCE):
        """What Slurm says of the job then. It is asked seldom, since each time starts two programs."""
        wait = f'while [ -n "$(squeue --noheader --job {job})" ]; do sleep 1; done; touch ended-{job}'
        self.run("bash", "-c", f"({wait}) >/dev/null &")
        until((self.lab.folder / f"ended-{job}").exists, lambda: self.output(job), timeout)
        words = self.run("env", "SLURM_TIME_FORMAT=%s", "scontrol", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)


def test_a_short_job_works_for_most_of_its_time_and_starts_with_no_incident(lab):
    node = Node(lab)
    job = node.submit("--time=1", SCRIPT, *lab.script(RANK))
    assert node.wait_until_healthy(job, 2) == {(f"job-{job}", "rank-0"), (f"job-{job}", "rank-1")}
    assert (lab.folder / f"heartbeat-{job}/token").stat().st_mode & 0o077 == 0

    ended = node.wait_for_end(job, 60 + PATIENCE)
    assert (ended["JobState"], ended["ExitCode"]) == ("COMPLETED", "0:0"), node.output(job)
    saved_at = [float(path.read_text()) for path in lab.folder.glob("checkpoint-*")]
    assert len(saved_at) == 2 and min(saved_at) - int(ended["StartTime"]) > 45
    assert not list(lab.folder.glob("heartbeat-*/**/incident.json")), node.output(job)
    assert "heartbeat: warning" not in node.output(job)


def test_steps_run_side_by_side_and_a_signal_drains_a_job_that_has_no_limit(lab):
    node = Node(lab)
    # As the hundredth task of a node, it would once have taken the monitor's port.
    step = 'srun --overlap --ntasks=1 env SLURM_LOCALID=99 heartbeat run --group eval -- "$@" &\n'
    (script := lab.folder / "two-steps").write_text(SCRIPT.read_text().replace("\nsrun ", f"\n{step}srun "))
    job = node.submit(script, *lab.script(RANK + "    raise SystemExit(7)"))
    assert {group for group, _ in node.wait_until_healthy(job, 3)} == {f"job-{job}", "eval"}
    assert not list(lab.folder.glob("checkpoint-*"))

    node.run("scancel", "--batch", "--signal=USR1", job)
    assert node.wait_for_end(job)["ExitCode"] == "7:0", node.output(job)
    assert list(lab.folder.glob(f"checkpoint-job-{job}-*"))
