"""What an install asks of the user's environment, read from a wheel that is really built."""

import email
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.harness import ROOT

BUILD = """
import platform, sys, hatchling.build
platform.libc_ver = lambda: (sys.argv[1], "")
hatchling.build.build_wheel(sys.argv[2])
"""


def required(folder, libc, machine):
    subprocess.run([sys.executable, "-c", BUILD, libc, folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA")))
    lines = map(Requirement, email.message_from_bytes(metadata).get_all("Requires-Dist"))
    host = {"platform_machine": machine, "sys_platform": "linux", "extra": ""}
    return {line.name: line.specifier for line in lines if not line.marker or line.marker.evaluate(host)}


def test_nothing_would_upgrade_a_pinned_grpcio_or_protobuf(tmp_path):
    wanted = required(tmp_path, "glibc", "x86_64")
    assert "1.62.0" in wanted["grpcio"] and "4.25.0" in wanted["protobuf"] and "py-spy" in wanted
    # Each release of these asks for the newest grpcio and protobuf.
    assert not [name for name in wanted if name.startswith("grpcio-")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has several C libraries")
@pytest.mark.parametrize(("libc", "machine"), [("", "x86_64"), ("glibc", "ppc64le")], ids=["Alpine", "POWER"])
def test_py_spy_is_not_required_where_it_has_no_wheel(tmp_path, libc, machine):
    assert "py-spy" not in required(tmp_path, libc, machine)
