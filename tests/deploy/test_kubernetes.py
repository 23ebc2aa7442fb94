"""The chart and the patches, as rendered. `test_cluster.py` installs and runs them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from heartbeat import __version__
from heartbeat.cli.main import build
from heartbeat.monitor.config.settings import load_config
from tests.harness import ROOT, need, need_python, until

DEPLOY = ROOT / "deploy"
IMAGE = {"image": {"repository": "registry.example/heartbeat"}}


@pytest.fixture
def helm(tmp_path):
    def helm(values):
        line = [need("helm"), "template", "prod", DEPLOY / "helm/heartbeat", "--namespace=ops", "--values=-"]
        return subprocess.run(
            line, input=json.dumps(values), env={"HOME": tmp_path}, capture_output=True, text=True
        )

    return helm


def objects(done):
    assert done.returncode == 0, done.stderr
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(done.stdout) if one}


def test_the_daemons_get_lines_and_a_config_that_they_accept(helm, tmp_path):
    values = {"confirmAfter": 90, "agent": {"args": ["--startup-timeout", "30m"]}}
    values["monitor"] = {"config": {"groups": {"web.shop": {"min-up": 2}}}, "persistence": {"enabled": False}}
    made = objects(helm(IMAGE | values))
    for key in ("StatefulSet", "prod-heartbeat-monitor"), ("DaemonSet", "prod-heartbeat-agent"):
        pod = made[key]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        name, *arguments = container["args"]
        given = build(name).commands[name].make_context(name, arguments).params
        assert container["image"] == f"registry.example/heartbeat:{__version__}"
        assert {mount["name"] for mount in container["volumeMounts"]} == {
            one["name"] for one in pod["volumes"]
        }
    assert (given["report_to"], given["confirm_after"]) == (("prod-heartbeat-monitor.ops.svc",), "90")
    (tmp_path / "config.yaml").write_text(
        made["ConfigMap", "prod-heartbeat-monitor"]["data"]["heartbeat.yaml"]
    )
    config = load_config(tmp_path / "config.yaml")
    assert config.accept and config.confirm_after == 90 and "web.shop" in config.groups


def test_the_rules_and_the_dashboard_are_the_shipped_ones_and_the_agent_is_an_option(helm):
    on = {
        part: {"enabled": True, "labels": {"release": "p"}} for part in ("podMonitor", "rules", "dashboard")
    }
    made = objects(helm(IMAGE | on | {"agent": {"enabled": False}, "token": {"existingSecret": "ours"}}))
    assert {kind for kind, _ in made} == {
        "ConfigMap",
        "Service",
        "StatefulSet",
        "PodMonitor",
        "PrometheusRule",
    }
    rules = made["PrometheusRule", "prod-heartbeat"]
    assert rules["spec"] == yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())
    assert rules["metadata"]["labels"]["release"] == "p"
    dashboard = made["ConfigMap", "prod-heartbeat-dashboard"]["data"]["heartbeat.json"]
    assert json.loads(dashboard) == json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    pod, scraping = (
        made["StatefulSet", "prod-heartbeat-monitor"]["spec"]["template"],
        made["PodMonitor", "prod-heartbeat"],
    )
    assert scraping["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert {"name": "token", "secret": {"secretName": "ours"}} in pod["spec"]["volumes"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({}, "--set image.repository="),
        ({"image": {"repository": "host:5000/heartbeat:1"}}, "give that as image.tag"),
        ({"image": {"repository": "heartbeat", "tag": 1.5}}, "/image/tag"),
        (IMAGE | {"agents": {}}, "agents"),
        (IMAGE | {"confirmAfter": "soon"}, "confirmAfter"),
        (IMAGE | {"monitor": {"config": {"listen": ":80"}}}, "is set by the chart"),
    ],
)
def test_bad_values_are_refused(helm, values, complaint):
    done = helm(values)
    assert done.returncode and complaint in done.stderr, done.stderr


def test_the_patch_for_a_pytorchjob_adds_what_that_for_a_deployment_does_and_takes_nothing(tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes/adapters/pytorchjob", tmp_path / "patch")
    own = {
        "name": "pytorch",
        "image": "ours",
        "env": [{"name": name, "value": "/own"} for name in ("PYTHONPATH", "HEARTBEAT_DIR")],
    }
    own["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    template = {"spec": {"containers": [own], "volumes": [{"name": "data", "emptyDir": {}}]}}
    roles = {role: {"replicas": 1, "template": template} for role in ("Master", "Worker")}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "bert"}}
    (folder / "job.yaml").write_text(json.dumps(job | {"spec": {"pytorchReplicaSpecs": roles}}))
    made = objects(subprocess.run([need("kubectl"), "kustomize", folder], capture_output=True, text=True))

    expected = yaml.safe_load((DEPLOY / "kubernetes/adapters/deployment.yaml").read_text())["spec"][
        "template"
    ]
    (added,) = expected["spec"]["containers"]
    expected["spec"]["containers"] = [own | {key: added[key] + own[key] for key in ("env", "volumeMounts")}]
    expected["spec"]["volumes"] += template["spec"]["volumes"]
    patched = made["PyTorchJob", "bert"]["spec"]["pytorchReplicaSpecs"]
    assert patched == {role: {"replicas": 1, "template": expected} for role in roles}


def test_the_sidecars_pod_gets_the_adapters_as_a_patched_one_does():
    patched, with_sidecar = (
        yaml.safe_load((DEPLOY / "kubernetes" / name).read_text())["spec"]["template"]["spec"]["containers"][
            0
        ]
        for name in ("adapters/deployment.yaml", "sidecar.yaml")
    )
    assert patched["volumeMounts"] == with_sidecar["volumeMounts"]
    assert patched["env"] == [{"name": "HEARTBEAT_RUN_DIR", "value": "/run/heartbeat/workers"}]
    assert patched["env"] == with_sidecar["env"][2:]


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_the_copied_library_serves_a_python_that_has_nothing_installed_and_leaves_its_path_alone(
    lab, version
):
    for _ in range(2):  # An init container may be run again.
        assert lab.cli("copy-library", "volume").returncode == 0
    python, image = need_python(version), lab.folder / "image"
    (image / "lib").mkdir(parents=True)
    (image / f"lib/python{version}").symlink_to(Path(python).resolve().parents[1] / f"lib/python{version}")
    env = {
        "PYTHONHOME": str(image),
        "PYTHONPATH": "/own",
        "HEARTBEAT_RUN_DIR": str(lab.folder / "volume/workers"),
    }

    def imports():
        show = "import os, sys; print(sys.path, os.environ['PYTHONPATH'])"
        return subprocess.run([python, "-c", show], env=env, check=True, capture_output=True)

    before = imports()
    # In place of the mount.
    shutil.copytree(
        lab.folder / "volume/start", image / f"lib/python{version.replace('.', '')}.zip", symlinks=True
    )
    after = imports()
    assert (after.stdout, after.stderr) == (before.stdout, before.stderr)
    agent = lab.daemon("agent", "--dir", env["HEARTBEAT_RUN_DIR"], "--leaving-file", "leaving")
    source = "import multiprocessing, time\nwith multiprocessing.Pool(1) as p:\n while 1: p.apply(time.sleep, [0.1])"
    lab.spawn(python, "-c", source, env=env)
    until(lambda: any(worker["work_completed"] for worker in agent.workers().values()), agent.describe)
    (lab.folder / "leaving").touch()
    until(lambda: {worker["state"] for worker in agent.workers().values()} == {"draining"}, agent.describe)
