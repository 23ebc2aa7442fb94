"""Stands in for the scheduler and the kubelets: it runs the API server's pods, and reports on them as a kubelet does.

It knows only what the tests need, and runs no probes. A container that runs counts as ready.
"""

import base64
import contextlib
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.cluster.containers import Container, Sandbox

_BACKOFF = 2.0
_TICK = 0.2
_STARTING = threading.Semaphore(3)  # Pods at once.


class Node(NamedTuple):
    """It names cgroups of version 2 as systemd and containerd do, and those of version 1 as cgroupfs and CRI-O."""

    name: str
    version: str
    cgroups: Path

    def pod_cgroup(self, uid):
        if self.version == "V1":
            return self.cgroups / "kubepods/burstable" / f"pod{uid}"
        name = f"kubepods-burstable-pod{uid.replace('-', '_')}.slice"
        return self.cgroups / "kubepods.slice/kubepods-burstable.slice" / name

    def container_cgroup(self, pod, id):
        return pod / (f"crio-{id}" if self.version == "V1" else f"cri-containerd-{id}.scope")


class Kubelets:
    """A pod goes to the node that its label `node` or its Job's index names, and else to the first."""

    def __init__(self, plane, nodes):
        self.plane, self.nodes = plane, {node.name: node for node in nodes}
        self.pods = {}  # By uid.
        self.resting = False  # It does not ask for news, so that a benchmark has the cores.
        self.hosts = plane.folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.hosts.chmod(0o644)
        for node in nodes:
            metadata = {"name": node.name, "labels": {"kubernetes.io/os": "linux"}}
            plane.call("POST", "/api/v1/nodes", {"metadata": metadata})
        threading.Thread(target=self._run, daemon=True).start()

    def running(self, prefix):
        """The pods whose names begin so and whose containers have all started, by name."""
        found = (pod for pod in list(self.pods.values()) if pod.name.startswith(prefix) and pod.is_up())
        return sorted(found, key=lambda pod: pod.name)

    def _run(self):
        while True:
            with contextlib.suppress(OSError):
                for pod in () if self.resting else self.plane.call("GET", "/api/v1/pods")["items"]:
                    self._take(pod)
            time.sleep(0.5 * (1 + len(self.pods) // 20))

    def _take(self, pod):
        metadata, spec = pod["metadata"], pod["spec"]
        if "nodeName" not in spec:
            binding = {"metadata": {"name": metadata["name"]}, "target": {"name": self._choose(pod)}}
            self.plane.call("POST", f"{_path(pod)}/binding", binding)
        elif metadata["uid"] not in self.pods:
            self.pods[metadata["uid"]] = Pod(self, pod)
        elif "deletionTimestamp" in metadata:
            self.pods[metadata["uid"]].deleted = True

    def _choose(self, pod):
        if affinity := pod["spec"].get("affinity"):  # A DaemonSet's.
            (term,) = affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
                "nodeSelectorTerms"
            ]
            return term["matchFields"][0]["values"][0]
        labels = pod["metadata"].get("labels", {})
        return (
            labels.get("node")
            or list(self.nodes)[int(labels.get("batch.kubernetes.io/job-completion-index", 0))]
        )


class Pod:
    def __init__(self, kubelets, pod):
        self.name, self.deleted, self.eviction = pod["metadata"]["name"], False, ""
        self.containers = {}  # By name, the latest start of each.
        self.hooks = []  # How its preStop commands have ended.
        self.folder = kubelets.plane.folder / "pods" / f"{self.name}-{pod['metadata']['uid'][:8]}"
        self.node = kubelets.nodes[pod["spec"]["nodeName"]]
        self._kubelets, self._plane, self._pod, self._spec = kubelets, kubelets.plane, pod, pod["spec"]
        self._before, self._restarts, self._told = {}, {}, None
        self._volumes = {}
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def main(self):
        return self.containers[self._spec["containers"][0]["name"]]

    def is_up(self):
        ours = [self.containers.get(spec["name"]) for spec in self._spec["containers"]]
        return not self.deleted and all(one and one.exit_code is None for one in ours)

    def _begin(self):
        self._volumes = {volume["name"]: self._volume(volume) for volume in self._spec.get("volumes", ())}
        self.sandbox = Sandbox(self._pod, self.node, self.folder / "sandbox")
        self._publish_address()
        for spec in self._spec.get("initContainers", ()):
            container = self._start(spec)
            while "restartPolicy" not in spec and not container.has_ended():
                time.sleep(_TICK)
        for spec in self._spec["containers"]:
            self._start(spec)

    def _run(self):
        with _STARTING:
            self._begin()
        while not (self.deleted or self.eviction or self._is_over()):
            self._restart_the_dead()
            self._report("Running")
            time.sleep(_TICK * (1 + len(self._kubelets.pods) // 20))
        self._stop()
        self.sandbox.close()
        self._report("Running")  # A kubelet tells of the containers first, and only then of the pod.
        phase = "Failed" if self.eviction or self.main.exit_code else "Succeeded"
        while not self._report(
            phase, **({"reason": "Evicted", "message": self.eviction} if self.eviction else {})
        ):
            time.sleep(_TICK)
        while not self.deleted:
            time.sleep(_TICK)
        with contextlib.suppress(OSError):
            self._plane.call("DELETE", _path(self._pod), {"gracePeriodSeconds": 0})

    def _start(self, spec):
        mounts = [(str(self._kubelets.hosts), "/etc/hosts", True)]
        for mount in spec.get("volumeMounts", ()):
            source = self._volumes[mount["name"]] / mount.get("subPath", "")
            mounts.append((str(source), mount["mountPath"], mount.get("readOnly", False)))
        self.containers[spec["name"]] = Container(self.sandbox, spec, mounts)
        return self.containers[spec["name"]]

    def _is_over(self):
        policy = self._spec["restartPolicy"]
        return self.main.has_ended() and (
            policy == "Never" or (policy == "OnFailure" and not self.main.exit_code)
        )

    def _restart_the_dead(self):
        for spec in self._spec["containers"] if self._spec["restartPolicy"] != "Never" else ():
            name, last = spec["name"], self.containers[spec["name"]]
            if last.has_ended() and time.time() - last.finished > _BACKOFF * 2 ** self._restarts.get(name, 0):
                self._before[name], self._restarts[name] = last, self._restarts.get(name, 0) + 1
                self._start(spec)

    def _stop(self):
        """All hooks begin at once. A sidecar gets its SIGTERM when the other containers have ended."""
        deadline = time.monotonic() + self._spec["terminationGracePeriodSeconds"]

        def stop(container):
            hook = container.spec.get("lifecycle", {}).get("preStop", {})
            if "exec" in hook:
                self.hooks.append(container.exec(*hook["exec"]["command"]))
            time.sleep(hook.get("sleep", {}).get("seconds", 0))
            while "restartPolicy" in container.spec and self.main.exit_code is None:
                time.sleep(_TICK)
            container.signal(signal.SIGTERM)
            while not container.has_ended():
                if time.monotonic() > deadline:
                    container.signal(signal.SIGKILL)
                time.sleep(_TICK)

        living = [container for container in self.containers.values() if not container.has_ended()]
        threads = [threading.Thread(target=stop, args=[container], daemon=True) for container in living]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _report(self, phase, **more):
        """Whether the API server has this status now."""
        ready = {"type": "Ready", "status": str(phase == "Running" and self.is_up())}
        status = {"phase": phase, "conditions": [ready], "podIP": self.sandbox.address, **more}
        status["containerStatuses"] = [self._status(spec) for spec in self._spec["containers"]]
        if status != self._told:
            with contextlib.suppress(OSError):
                self._plane.call("PATCH", f"{_path(self._pod)}/status", {"status": status})
                self._told = status
        return status == self._told

    def _status(self, spec):
        name, container = spec["name"], self.containers[spec["name"]]
        runtime = "cri-o" if self.node.version == "V1" else "containerd"

        def state(one):
            if one.exit_code is None:
                return {"running": {"startedAt": _stamp(one.started)}}
            times = {"startedAt": _stamp(one.started), "finishedAt": _stamp(one.finished)}
            ended = {"exitCode": one.exit_code, "reason": one.reason, "containerID": f"{runtime}://{one.id}"}
            return {"terminated": ended | times}

        states = {
            "state": state(container),
            "lastState": state(self._before[name]) if name in self._before else {},
        }
        if container.exit_code is not None and name in self._before and not (self.deleted or self.eviction):
            states = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": states["state"]}
        known = {
            "name": name,
            "image": spec["image"],
            "imageID": "",
            "containerID": f"{runtime}://{container.id}",
        }
        return (
            known
            | states
            | {"ready": container.exit_code is None, "restartCount": self._restarts.get(name, 0)}
        )

    def _publish_address(self):
        """One hosts file stands in for the cluster's DNS. A service's name leads to its first pod."""
        metadata = self._pod["metadata"]
        names = [self.sandbox.hostname]
        for service in self._plane.call("GET", f"/api/v1/namespaces/{metadata['namespace']}/services")[
            "items"
        ]:
            if (selector := service["spec"].get("selector")) and selector.items() <= metadata[
                "labels"
            ].items():
                names.append(f"{service['metadata']['name']}.{metadata['namespace']}.svc")
        with self._kubelets.hosts.open("a") as hosts:
            hosts.write(f"{self.sandbox.address} {' '.join(names)}\n")

    def _volume(self, volume):
        if "hostPath" in volume:
            assert volume["hostPath"]["path"] == "/sys/fs/cgroup"
            return self.node.cgroups
        folder = self.folder / "volumes" / volume["name"]
        folder.mkdir(parents=True)
        folder.chmod(0o777)
        for name, content in self._files(volume).items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(0o644)
        return folder

    def _files(self, volume):
        base = f"/api/v1/namespaces/{self._pod['metadata']['namespace']}"
        if "secret" in volume:
            data = self._plane.call("GET", f"{base}/secrets/{volume['secret']['secretName']}")["data"]
            return {name: base64.b64decode(value) for name, value in data.items()}
        if "configMap" in volume:
            data = self._plane.call("GET", f"{base}/configmaps/{volume['configMap']['name']}")["data"]
            return {name: value.encode() for name, value in data.items()}
        if "projected" in volume:  # The service account's.
            path = f"{base}/serviceaccounts/{self._spec['serviceAccountName']}/token"
            token = self._plane.call("POST", path, {"spec": {}})["status"]["token"]
            return {"token": token.encode(), "ca.crt": (self._plane.folder / "ca.crt").read_bytes()}
        return {}


def _path(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def _stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
