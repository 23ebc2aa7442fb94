"""A cluster with the chart installed, for a module that `isolation.run_isolated` runs."""

import json
import sys
import urllib.request

import yaml

from benchmarks.cluster import isolation
from benchmarks.cluster.control_plane import ControlPlane, until
from benchmarks.cluster.kubelet import Kubelets, Node

CHART = isolation.ROOT / "deploy/helm/heartbeat"


class Cluster:
    """Its nodes take turns at the versions of cgroups that this machine has."""

    def __init__(self, folder, nodes):
        versions = list(isolation.cgroups().items()) * nodes
        self.nodes = [
            Node(f"node{number}", version, cgroup / f"node{number}")
            for number, (version, cgroup) in enumerate(versions[:nodes], 1)
        ]
        self.plane = ControlPlane(folder)
        self.kubelets = Kubelets(self.plane, self.nodes)

    def install(self, *settings):
        self.plane.namespace("heartbeat", {"pod-security.kubernetes.io/enforce": "privileged"})
        values = ",".join(["image.repository=heartbeat", *settings])
        self.plane.run("helm", "install", "heartbeat", CHART, "--namespace", "heartbeat", "--set", values)
        (self.monitor,) = self.pods("heartbeat-monitor", 1)
        self.token = (self.monitor.folder / "volumes/token/token").read_text()
        until(self.status, "the monitor")

    def pods(self, prefix, count):
        """Waits until just so many of them run."""

        def found():
            running = self.kubelets.running(prefix)
            return len(running) == count and running

        return until(found, f"{count} pods of {prefix}", 240)

    def get(self, path):
        """From the monitor, with its token."""
        url = f"http://{self.monitor.sandbox.address}:7511{path}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.token}"})
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)

    def status(self):
        return self.get("/api/v1/status")

    def workers(self):
        return {worker["name"]: worker for worker in self.status()["workers"]}


def adapters_patch():
    """The shipped one, with the line that the manual has a user add for a Python under another prefix."""
    patch = yaml.safe_load((isolation.ROOT / "deploy/kubernetes/adapters/deployment.yaml").read_text())
    mounts = patch["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    place = next(entry for entry in sys.path if entry.endswith(".zip"))
    if all(mount["mountPath"] != place for mount in mounts):
        mounts.append(mounts[-1] | {"mountPath": place})
    return patch


def pod_template(name, source, *, image="python", labels=None, restart="Always", **container):
    """One that runs this Python source, as a user other than root."""
    container = {"name": "app", "image": image, "command": ["python3", "-c", source], **container}
    spec = {"containers": [container], "restartPolicy": restart, "terminationGracePeriodSeconds": 3}
    spec["securityContext"] = {"runAsUser": 1000}
    return {"metadata": {"labels": {"app": name, **(labels or {})}}, "spec": spec}


def deployment(name, source, replicas=1, **options):
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
    spec["template"] = pod_template(name, source, **options)
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}
