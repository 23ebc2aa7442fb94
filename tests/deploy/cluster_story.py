"""What `test_cluster.py` runs in namespaces of its own: the chart in a real control plane, and a day of its pods."""

import json
import re
import signal
import sys
import time
from pathlib import Path

import yaml

from benchmarks.cluster import containers
from benchmarks.cluster.cluster import CHART, Cluster, adapters_patch, deployment, pod_template
from benchmarks.cluster.control_plane import until
from benchmarks.cluster.isolation import ROOT

OUTAGE = 60
WATCH = {"heartbeat/watch": "true"}
ACCOUNT = "system:serviceaccount:heartbeat:heartbeat-agent"

# As process 1 it would ignore SIGTERM. Many programs end on it with an error.
SERVER = """
import http.server, os, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
http.server.HTTPServer(("", 8000), http.server.SimpleHTTPRequestHandler).serve_forever()
"""
RANK = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
while True:
    if os.path.exists("/tmp/hang"):
        time.sleep(3600)
    dist.all_reduce(torch.ones(1))
    time.sleep(0.2)
"""
POOL = """
import concurrent.futures, os, time
with concurrent.futures.ProcessPoolExecutor(1) as pool:
    while not os.path.exists("/tmp/fail"):
        pool.submit(time.sleep, 0.2).result()
raise ValueError("the password is hunter2")
"""
# Its wait lasts for minutes, so it has a count. An endless poll would be a stall.
GREEDY = """
import os, time
for _ in range(10**6):
    if os.path.exists("/tmp/grow"):
        break
    time.sleep(0.2)
held = b"x" * 2**28 if os.path.exists("/sys/fs/cgroup/memory.limit_in_bytes") else os._exit(137)
"""
# It reads a pipe that nobody in view writes to, which makes the outside view search for the other end.
READER = """
import os
reader, writer = os.pipe()
os.read(reader, 1)
"""
# Put into the node agents, it notes each process of which anything is opened, listed or given to py-spy.
AUDIT = """
import os, re, sys
log, noted = os.open("/var/lib/heartbeat/read", os.O_WRONLY | os.O_CREAT | os.O_APPEND), set()
def note(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "subprocess.Popen"):
        for pid in set(re.findall(r"(?:/proc/|'--pid', ')(\\d+)", str(arguments))) - noted:
            noted.add(pid)
            os.write(log, f"{pid} ".encode())
sys.addaudithook(note)
"""


def training_job():
    """Each pod has the variables that Kubeflow gives it, and runs its rank with no launcher."""
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    env = [{"name": name, "valueFrom": index} for name in ("RANK", "PET_NODE_RANK")]
    plain = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "train-0",
        "MASTER_PORT": "23456",
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    env += [{"name": name, "value": value} for name, value in plain.items()]
    template = pod_template("train", RANK, image="torch", labels=WATCH, restart="Never", env=env)
    spec = {"completions": 2, "parallelism": 2, "completionMode": "Indexed", "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": spec}


class Story:
    def __init__(self, folder):
        self.cluster = cluster = Cluster(folder, 2)
        self.plane, self.pods = cluster.plane, cluster.pods

    def kubectl(self, namespace, *arguments):
        return self.plane.run("kubectl", "-n", namespace, *arguments)

    def worker(self, name, state, **fields):
        def found():
            worker = self.cluster.workers().get(name, {})
            return {"state": state, **fields}.items() <= worker.items() and worker

        return until(found, f"{name} to be {state} {fields}")

    def group(self, name):
        return next((group for group in self.cluster.status()["groups"] if group["name"] == name), {})

    def history(self):
        done = self.cluster.monitor.main.exec("heartbeat", "events", "--json", "--last", "10000")
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def alarms(self):
        failing = ("stalled", "frozen", "unhealthy", "crashed", "unreachable")
        return {event["group"] for event in self.history() if event["state"] in failing}

    def events(self, namespace):
        events = self.plane.call(
            "GET", f"/api/v1/namespaces/{namespace}/events?fieldSelector=source=heartbeat"
        )
        return [(one["involvedObject"]["name"], one["reason"], one["message"]) for one in events["items"]]

    def event_on(self, namespace, pod):
        return until(
            lambda: [event[1:] for event in self.events(namespace) if event[0] == pod.name], "an Event"
        )[0]

    def install(self):
        # On a crowded machine an agent may take seconds to answer a ping.
        self.cluster.install("confirmAfter=5s", "dashboard.enabled=true", "monitor.config.timeout=60s")
        self.agents = self.pods("heartbeat-agent", 2)
        for name, labels in (
            ("shop", WATCH),
            ("ml", {}),
            ("strict", {"pod-security.kubernetes.io/warn": "restricted"}),
        ):
            self.plane.namespace(name, labels)
        self.plane.apply("ml", training_job(), deployment("private", READER, labels={"node": "node2"}))
        limited = {"labels": {"node": "node2"}, "resources": {"limits": {"memory": "64Mi"}}}
        self.plane.apply(
            "shop",
            deployment("web", SERVER, 3),
            deployment("pool", POOL, env=[{"name": "PYTHONPATH", "value": "/own"}]),
            deployment("greedy", GREEDY, **limited),
            deployment("reader", READER, labels={"node": "node2"}),
            deployment("shy", SERVER, labels={"heartbeat/watch": "false"}),
        )
        self.pods("pool", 1)
        self.kubectl("shop", "patch", "deployment", "pool", "--patch", json.dumps(adapters_patch()))
        self.kubectl(
            "strict",
            "create",
            "secret",
            "generic",
            "heartbeat-token",
            f"--from-literal=token={self.cluster.token}",
        )
        pattern = yaml.safe_load((ROOT / "deploy/kubernetes/sidecar.yaml").read_text())
        pattern["spec"]["replicas"] = 1
        self.plane.apply("strict", pattern)

    def the_agent_may_do_no_more_than_it_must(self):
        def rights(user):
            return set(
                self.kubectl("shop", "auth", "can-i", "--list", "--no-headers", f"--as={user}").splitlines()
            )

        own = {" ".join(line.split()) for line in rights(ACCOUNT)}
        own -= {" ".join(line.split()) for line in rights("system:serviceaccount:heartbeat:default")}
        assert own == {
            "events [] [] [create]",
            "jobs.batch [] [] [get]",
            "namespaces [] [] [list watch]",
            "pods [] [] [list watch]",
        }, own

    def an_upgrade_keeps_the_token(self):
        def token():
            return self.plane.call("GET", "/api/v1/namespaces/heartbeat/secrets/heartbeat-token")["data"]

        before = token()
        self.plane.run("helm", "upgrade", "heartbeat", CHART, "--namespace", "heartbeat", "--reuse-values")
        assert token() == before

    def without_agents_the_chart_meets_the_restricted_policy(self):
        values = "image.repository=heartbeat,agent.enabled=false"
        rendered = self.plane.run(
            "helm", "template", "other", CHART, "--namespace", "strict", "--set", values
        )
        flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
        assert "statefulset" in self.plane.run("kubectl", "apply", "-f", "-", *flags, input=rendered)

    def a_rolling_update_and_a_scale_down_raise_nothing(self):
        old = self.pods("web", 3)
        for pod in old:
            self.worker(pod.name, "healthy", group="web.shop", host="node1", coverage="outside")
        self.kubectl("shop", "rollout", "restart", "deployment", "web")
        for pod in old:
            assert self.worker(pod.name, "finished")["reason"].endswith("; its pod was deleted)")
        new = self.pods("web", 3)
        for pod in new:
            self.worker(pod.name, "healthy")
        self.kubectl("shop", "scale", "deployment", "web", "--replicas=1")
        (self.web,) = self.pods("web", 1)
        for pod in set(new) - {self.web}:
            self.worker(pod.name, "finished")

    def the_sidecar_pattern_watches_an_unmodified_server_and_lets_it_go(self):
        (pod,) = self.pods("example", 1)
        self.worker(pod.name, "healthy", group="example", coverage="outside")
        self.kubectl("strict", "scale", "deployment", "example", "--replicas=0")
        self.worker(pod.name, "finished")
        (hook,) = until(lambda: pod.hooks, "the hook")
        assert hook.returncode == 0, hook

    def the_patch_brings_the_adapters(self):
        def counted():
            children = (one for one in self.cluster.workers().values() if one["group"] == "pool.shop")
            return next(
                (one for one in children if one["work_completed"] and one["coverage"] == "adapter"), None
            )

        child = until(counted, "a task to be counted")
        (self.pool,) = self.pods("pool", 1)
        assert child["name"].startswith(f"{self.pool.name}."), child
        assert self.pool.main.env["PYTHONPATH"] == "/own"

    def a_minute_without_the_api_server_changes_no_verdict(self):
        self.ranks = self.pods("train", 2)
        for rank, pod in enumerate(self.ranks):
            self.worker(pod.name, "healthy", group="train.ml", rank=rank, host=f"node{rank + 1}")
        assert self.alarms() <= {"reader.shop"}
        self.plane.stop_server()
        back_at, heard = time.monotonic() + OUTAGE, len(self.history())

        self.ranks[1].main.touch("/tmp/hang")
        self.web.main.signal(signal.SIGKILL)
        self.worker(self.web.name, "healthy", restarts=1)

        def decided():
            job = self.group("train.ml")
            return job["confirmed"] and job["culprits"] and job

        job = until(decided, "the hang to be confirmed, and a culprit to be named", 180)
        assert job["culprits"] == [self.ranks[1].name], job
        self.worker(self.ranks[0].name, "waiting")
        time.sleep(max(back_at - time.monotonic(), 0))

        self.plane.start_server()
        until(lambda: all("following pods again" in self.log(agent) for agent in self.agents), "the watches")
        changes = [event for event in self.history()[heard:] if event["kind"] in ("state", "gone")]
        changes = [event for event in changes if event["group"] not in ("train.ml", "reader.shop")]
        assert {event["group"] for event in changes} == {"web.shop"}, changes
        states = [event["state"] for event in changes if event["state"] != "draining"]
        assert states == ["crashed", "healthy"], changes

    def the_culprit_gets_an_event(self):
        culprit = self.ranks[1]
        reason, message = self.event_on("ml", culprit)
        assert reason == "Stalled" and re.match(
            rf"{culprit.name} on node2 stuck for .* at <string>:6", message
        ), message
        assert message in self.kubectl("ml", "describe", "pod", culprit.name)
        assert {name for name, *_ in self.events("ml")} == {culprit.name}

    def deaths_get_the_kubelets_reason(self):
        (greedy,) = self.pods("greedy", 1)
        greedy.main.touch("/tmp/grow")
        self.pool.main.touch("/tmp/fail")
        self.web.eviction = "The node was low on resource: memory."
        reason = self.worker(self.web.name, "finished")["reason"]
        assert reason.endswith("its pod was evicted: The node was low on resource: memory)"), reason
        reason, message = self.event_on("shop", greedy)
        has_limit = greedy.node.version == "V1"  # The memory controller of version 2 may not be ours to use.
        assert reason == "Crashed" and ("OOMKilled" in message) == has_limit, message
        reason, message = self.event_on("shop", self.pool)
        assert "ValueError: [private]" in message and "hunter2" not in message, message

    def a_pod_that_has_not_opted_in_is_never_read(self):
        (private,), (shy,), (reader,) = (self.pods(name, 1) for name in ("private", "shy", "reader"))
        read = {
            int(pid)
            for agent in self.agents
            for pid in (agent.folder / "volumes/state/read").read_text().split()
        }
        assert reader.main.pid in read and self.ranks[1].main.pid in read
        assert not read & {private.main.pid, shy.main.pid, self.cluster.monitor.main.pid}
        assert not {private.name, shy.name} & {event["worker"] for event in self.history()}
        self.kubectl("ml", "label", "pod", private.name, "heartbeat/watch=true")
        until(lambda: private.name in self.cluster.workers(), "it to be listed")
        self.kubectl("ml", "label", "pod", private.name, "heartbeat/watch-")
        until(lambda: private.name not in self.cluster.workers(), "it to go")

    def replacing_a_node_agent_raises_nothing(self):
        def is_healthy():
            return self.cluster.workers().get(pod.name, {}).get("state") == "healthy"

        (pod,) = self.pods("web", 1)
        until(is_healthy, "the pod that replaced the evicted one")
        old, heard = next(agent for agent in self.agents if agent.node is pod.node), len(self.history())
        self.kubectl("heartbeat", "delete", "pod", old.name)
        until(
            lambda: any(e["kind"] == "gone" and e["worker"] == pod.name for e in self.history()[heard:]),
            "goodbye",
        )
        until(is_healthy, "the new agent")
        assert old.main.exit_code == 0
        assert not [
            e for e in self.history()[heard:] if e["state"] == "unreachable" and e["group"] == "web.shop"
        ]
        assert not [agent.name for agent in self.agents if "Traceback" in self.log(agent)]

    @staticmethod
    def log(pod):
        return (pod.folder / "sandbox" / f"{pod.main.spec['name']}.log").read_text()


def main(folder):
    (folder / "audit").mkdir()
    (folder / "audit/sitecustomize.py").write_text(AUDIT)
    containers.ADDITIONS["agent"] = {"PYTHONPATH": "/audit"}, [(str(folder / "audit"), "/audit", True)]
    began, story = time.monotonic(), Story(folder)
    try:
        for step in (
            story.install,
            story.the_agent_may_do_no_more_than_it_must,
            story.an_upgrade_keeps_the_token,
            story.without_agents_the_chart_meets_the_restricted_policy,
            story.a_rolling_update_and_a_scale_down_raise_nothing,
            story.the_sidecar_pattern_watches_an_unmodified_server_and_lets_it_go,
            story.the_patch_brings_the_adapters,
            story.a_minute_without_the_api_server_changes_no_verdict,
            story.the_culprit_gets_an_event,
            story.deaths_get_the_kubelets_reason,
            story.a_pod_that_has_not_opted_in_is_never_read,
            story.replacing_a_node_agent_raises_nothing,
        ):
            print(f"{time.monotonic() - began:4.0f} s  {step.__name__}", flush=True)
            step()
        print(f"{time.monotonic() - began:4.0f} s  done")
    except BaseException:
        for log in sorted(folder.glob("pods/*/sandbox/*.log")):
            print(f"--- {log.relative_to(folder)}\n{log.read_text(errors='replace')[-3000:]}")
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
