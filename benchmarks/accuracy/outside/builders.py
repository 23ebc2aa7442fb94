"""Short ways to write a case, and the unwatched programs that cases share."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.accuracy import training_cases
from benchmarks.accuracy.case import Command
from benchmarks.accuracy.outside.case import PROGRAMS, Beside, Program, marked_lines


def start(program: str) -> Command:
    """The command for `FILE FUNCTION`. The Makefile builds each Go file into a program of its name."""
    file, *arguments = program.split()
    path = PROGRAMS / file
    runners = {".py": (sys.executable,), ".sh": ("bash",), ".js": ("node",)}
    return (path.stem, *arguments) if path.suffix == ".go" else (*runners[path.suffix], str(path), *arguments)


def visitors(kind: str) -> Beside:
    return Beside(start(f"visitors.py {kind}"))


def peer(kind: str, port: int = 0) -> Beside:
    return Beside(start(f"peers.py {kind}"), port)


UPSTREAM = Beside(start("upstream.py"), 8100)
POSTGRES = Beside(start("postgres.sh"), 5432)
REDIS = Beside(("redis-server", "--bind", "127.0.0.1", "--save", ""), 6379)


def fault(family: str, program: str, source: str, *beside: Beside, **more: Any) -> Program:
    """`program` is `FILE FUNCTION`. `more` has any field of a Program."""
    file, function = program.split()
    fields = {
        "name": f"outside-fault-{Path(file).stem.removeprefix('with_')}-{function}".replace("_", "-"),
        "command": start(program),
        "beside": beside,
        "lines": marked_lines(file, function),
    }
    return Program(family=family, source=source, faulty=True, **fields | more)


def healthy(family: str, program: str, source: str, *beside: Beside, **more: Any) -> Program:
    case = fault(family, program, source, *beside, **more)
    return replace(case, name=case.name.replace("-fault-", "-healthy-"), faulty=False)


def with_input(make: Any, program: str, source: str, sender: str) -> Program:
    """Its standard input is a connection to a peer."""
    command = ("bash", "-c", 'exec "$@" </dev/tcp/127.0.0.1/8200', "-", *start(program))
    return make("Plain loops", program, source, peer(sender, 8200), command=command)


def huey(
    make: Any, function: str, source: str, workers: str, module: str = "with_huey", **more: Any
) -> Program:
    """The consumer is watched, and the function sends the tasks."""
    consumer = (sys.executable, "-m", "huey.bin.huey_consumer", f"{module}.huey", "-w", "2", "-k", workers)
    sender = Beside(start(f"{module}.py {function}"))
    more |= {"command": consumer, "env": {"PYTHONPATH": str(PROGRAMS)}}
    return make("Huey", f"{module}.py {function}", source, UPSTREAM, REDIS, sender, **more)


def gunicorn(
    make: Any, function: str, source: str, options: str, *beside: Beside, module: str = "sites"
) -> Program:
    """The function is a WSGI application in the module."""
    command = (
        "gunicorn",
        "--control-socket=control",
        *options.split(),
        f"--pythonpath={PROGRAMS}",
        f"{module}:{function}",
    )
    return make("Python servers", f"{module}.py {function}", source, *beside, command=command)


def dask(function: str, source: str) -> Program:
    """A function of the script reaches a worker with its line numbers, but without the name of its file."""
    case = fault("Dask", f"with_dask.py {function}", source, UPSTREAM)
    return replace(
        case, lines=case.lines | {one.replace("with_dask.py", "<dynamic-code>") for one in case.lines}
    )


def mpi(make: Any, function: str, source: str, rank: int | None = None, file: str = "with_mpi.py") -> Program:
    program = f"{file} {function}"
    command = ("mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "3", *start(program))
    return make("mpi4py", program, source, UPSTREAM, command=command, says=_names(rank), computes=True)


def torchrun(
    make: Any, function: str, source: str, rank: int | None = None, file: str = "epochs.py"
) -> Program:
    """Two ranks of the file."""
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    )
    command = (*launcher, "--master-port=29500", str(PROGRAMS / file), function)
    more = {"command": command, "env": {"GLOO_SOCKET_IFNAME": "lo"}, "says": _names(rank)}
    return make("Training", f"{file} {function}", source, UPSTREAM, **more)


def training(family: str, ranks: int, event: str, options: str, source: str) -> Program:
    """A job of the first part, without `--auto`. It writes `fault.json` in place of a mark."""
    job = training_cases.job(family, ranks, event, options, steps=5000)
    return Program(
        name=f"outside-{'fault' if job.fault else 'healthy'}-{job.name}",
        family="Training",
        source=source,
        command=job.commands[0],
        env=job.env,
        faulty=bool(job.fault),
        says=_names(int(event.split()[2]) if job.fault else None),
    )


def _names(rank: int | None) -> str:
    return "" if rank is None else rf"rank.{rank}\b|\b(pid|process) {{pid}}\b"


DIED = "crashed|died|dead|killed|SIGKILL"
COMMON = "common practice; no one report"
