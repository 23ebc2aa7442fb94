"""The pages on the commands, gRPC and coordinators against the real thing."""

import re
import shlex
import subprocess
import sys

import pytest

import heartbeat
from heartbeat.cli.main import COMMANDS, build
from heartbeat.v1 import heartbeat_pb2, monitor_pb2
from tests.client.jobs import sidecar
from tests.harness import PATIENCE, ROOT, need


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/reference" / page).read_text(), re.DOTALL)


def test_the_option_tables_are_those_of_the_real_commands():
    command = [sys.executable, ROOT / "scripts/generate-command-tables", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_that_it_accepts(name):
    command = build(name).commands[name]
    examples = command.help.partition("Example")[2]
    assert f"heartbeat {name}" in examples
    for example in re.findall(rf"^\s+heartbeat {name}\b(.*)", examples, re.MULTILINE):
        command.make_context(name, shlex.split(example, comments=True))


def test_the_pages_name_every_method():
    page = (ROOT / "docs/reference/grpc.md").read_text()
    for module in heartbeat_pb2, monitor_pb2:
        for service in module.DESCRIPTOR.services_by_name.values():
            assert [method.name for method in service.methods if f"| `{method.name}` |" not in page] == []
    page = (ROOT / "docs/reference/coordinator.md").read_text()
    for kind in heartbeat.Client, heartbeat.Fleet:
        methods = {name for name, member in vars(kind).items() if callable(member) and name[0] != "_"}
        assert {name for name in methods - {"close"} if f"`{name}(" not in page} == set()


def test_the_python_examples_run(lab, capsys):
    job = sidecar(lab, "job", group="train")
    for source in blocks("coordinator.md", "python"):
        exec(re.sub(r"(monitor|node\d):7411", job.address, source), {"coordinate": lambda: None})
    printed = capsys.readouterr().out
    assert "job healthy" in printed
    assert f"{job.address} OK" in printed


def test_the_grpcurl_examples_run(lab):
    grpcurl, job = need("grpcurl"), sidecar(lab, "job")
    for line in blocks("grpc.md", "sh")[0].splitlines():
        arguments = shlex.split(line.replace("127.0.0.1:7411", job.address))[1:]
        result = subprocess.run([grpcurl, *arguments], capture_output=True, text=True, timeout=PATIENCE)
        assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr
