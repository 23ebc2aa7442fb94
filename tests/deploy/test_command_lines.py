"""Each `heartbeat` command line in the deployment files and their manual goes through the real parser."""

import json
import re
import shlex

import pytest
import yaml

from heartbeat.cli.main import COMMANDS, build
from heartbeat.monitor.config.settings import load_config
from tests.harness import ROOT, until

DEPLOY = ROOT / "deploy"
FILES = [ROOT / "Dockerfile", *(path for path in sorted(DEPLOY.rglob("*")) if path.is_file())]
RENDERED = list(
    DEPLOY.glob("helm/*/templates/*")
)  # test_kubernetes.py renders these, and parses their lines.
PAGES = [
    ROOT / f"docs/{name}.md" for name in ("guides/deployment", "guides/fleet", "reference/configuration")
]
SHELL_LINE = re.compile(rf"\bheartbeat(?::local)? ((?:{'|'.join(COMMANDS)}) [^`\n&|#]*)")


def in_yaml(node):
    if isinstance(node, dict):
        for key in ("command", "args"):
            words = node.get(key) or [""]
            if words[0] == "heartbeat" or words[0] in COMMANDS:
                yield words[words[0] == "heartbeat" :]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from in_yaml(child)


def command_lines(path):
    text = path.read_text().replace("\\\n", " ")
    if path.suffix == ".yaml":
        return list(in_yaml(list(yaml.safe_load_all(text))))
    return [shlex.split(line[:-1] if line.count('"') % 2 else line) for line in SHELL_LINE.findall(text)]


@pytest.fixture(scope="module")
def commands():
    return build().commands


def test_every_command_line_parses(commands):
    lines = {path.name: command_lines(path) for path in FILES + PAGES if path not in RENDERED}
    for name, *arguments in (line for found in lines.values() for line in found):
        commands[name].make_context(name, arguments)
    assert {
        name: [line[0] for line in lines[name]] for name in lines if lines[name] and ".md" not in name
    } == {
        "compose.yaml": ["demo"],
        "sidecar.yaml": ["copy-library", "agent"],
        "deployment.yaml": ["copy-library"],
        "patch.yaml": ["copy-library"] * 2,
        "job.sbatch": ["monitor", "status", "shutdown", "run"],
        "heartbeat-agent@.service": ["agent"],
        "heartbeat-monitor.service": ["monitor", "check-config"],
    }


def test_every_variable_is_read_by_something(commands):
    known = {option.envvar for command in commands.values() for option in command.params}
    for path in (ROOT / "heartbeat/worker").rglob("*.py"):
        known.update(re.findall(r'"(HEARTBEAT_\w+)"', path.read_text()))
    assert {name for path in FILES for name in re.findall(r"HEARTBEAT_\w+", path.read_text())} <= known


def test_the_config_is_valid():
    assert load_config(DEPLOY / "systemd/heartbeat.yaml").sources()


def test_what_compose_mounts_is_there():
    services = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"]
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        for volume in service.get("volumes", ()):
            assert (DEPLOY / "compose" / volume.partition(":")[0]).exists()


def test_the_health_check_of_the_image(lab):
    check = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", FILES[0].read_text(), re.MULTILINE)[1])
    monitor = lab.daemon("monitor", f"unix:{lab.env['XDG_RUNTIME_DIR']}/nobody")
    until(lambda: any(group["state"] == "unreachable" for group in monitor.status()["groups"]), "a failure")
    assert lab.spawn(*check, env={"HEARTBEAT_HTTP": monitor.http}).wait() == 0
    monitor.process.terminate()
    monitor.process.wait()
    assert lab.spawn(*check, env={"HEARTBEAT_HTTP": monitor.http}).wait() == 1
