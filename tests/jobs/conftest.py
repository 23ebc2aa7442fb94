import importlib.util
import os
import subprocess
import sys

import pytest

from tests.harness import free_port, missing, need


@pytest.fixture
def torchrun(lab):
    """Makes torchrun's command lines. Its store listens on every interface, so it gets none but loopback."""
    if importlib.util.find_spec("torch") is None:
        missing("the Python package torch")
    lab.env |= {"OMP_NUM_THREADS": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    enter = _loopback_only(lab) if sys.platform == "linux" else []

    def command(ranks, *script, nodes=1, node=0, port=None):
        options = [f"--nproc-per-node={ranks}", f"--nnodes={nodes}", f"--node-rank={node}"]
        options += ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
        return [*enter, sys.executable, "-m", "torch.distributed.run", *options, *script]

    return command


@pytest.fixture
def loopback_only(lab):
    """Each call gives the start of a command that runs in another new network namespace."""
    return lambda: _loopback_only(lab)


def _loopback_only(lab):
    """The start of a command that runs in a new network namespace; empty if this user can make none."""
    make, enter = (
        ([], []) if os.getuid() == 0 else (["--map-root-user"], ["--user", "--preserve-credentials"])
    )
    script = f"{need('ip')} link set lo up && echo up && exec sleep 3600"
    holder = lab.spawn(need("unshare"), *make, "--net", "sh", "-c", script, stdout=subprocess.PIPE)
    return [need("nsenter"), f"--target={holder.pid}", *enter, "--net"] if holder.stdout.readline() else []
