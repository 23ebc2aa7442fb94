import os
import subprocess

import pytest

from heartbeat.core.model.observation import Role
from heartbeat.worker import identity, launchers
from tests.harness import need, until

TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN |= {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "n1", "MASTER_PORT": "29500"}
SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "8", "PMIX_NAMESPACE": "job9"}
MPICH = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
LIGHTNING = {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "n1", "MASTER_PORT": "7"}
POD = {"RANK": "1", "WORLD_SIZE": "4", "PET_NODE_RANK": "1", "MASTER_ADDR": "n1", "MASTER_PORT": "7"}
UUID = "3f2a9c1b-7d41-4c0e-9a55-0b8e6d2f1c77"
HOST = os.uname().nodename.partition(".")[0]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, (None, None, None)),
        (TORCHRUN, (2, 0, "torch-n1-29500")),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "exp"}, (2, 0, "exp")),
        (SLURM, (1, 1, "slurm-77")),
        (SLURM | TORCHRUN, (2, 0, "torch-n1-29500")),
        (SLURM | MPI, (3, None, "mpi-job9")),
        (SLURM | MPICH, (5, 1, "slurm-77")),
        (SLURM | {"PMI_RANK": "5", "PMI_SIZE": "8"}, (1, 1, "slurm-77")),
        (SLURM | {"SLURM_PROCID": "0"}, (None, None, "slurm-77")),
        (SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0"}, (0, 1, "slurm-77")),
        (LIGHTNING, (1, 1, "torch-n1-7")),
        (LIGHTNING | {"NODE_RANK": "1"}, (None, 1, "torch-n1-7")),
        (POD, (1, None, "torch-n1-7")),
        (POD | LIGHTNING | {"NODE_RANK": "1", "LOCAL_RANK": "0"}, (None, 0, "torch-n1-7")),
        (POD | TORCHRUN | {"NODE_RANK": "1"}, (2, 0, "torch-n1-29500")),
        (TORCHRUN | {"MASTER_ADDR": "127.0.0.1"}, (2, 0, f"torch-{os.uname().nodename}-29500")),
        (TORCHRUN | {"MASTER_ADDR": "algo-1", "TRAINING_JOB_NAME": "bert-7"}, (2, 0, "bert-7")),
        ({"RANK": "2"}, (None, None, None)),
        ({"RANK": "-1", "WORLD_SIZE": "4"}, (None, None, None)),
        ({"SLURM_PROCID": "²"}, (None, None, None)),
    ],
)
def test_the_innermost_launcher_gives_rank_and_group(env, expected):
    assert (identity.launcher_rank(env), identity.local_rank(env), launchers.job_name(env)) == expected


def test_deepspeed_names_the_size_of_a_node_in_its_own_way():
    assert launchers.placement({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_SIZE": "4"}).local_world_size == 4


@pytest.mark.parametrize(
    ("env", "group"),
    [
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": UUID}, "train-3f2a9c1b"),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "exp"}, "exp"),
        (LIGHTNING | {"MASTER_ADDR": "127.0.0.1"}, f"train-{os.uname().nodename}-7"),
        (MPI | {"OMPI_NUM_APP_CTX": "1"}, "train-mpi-job9"),
        (MPI | {"OMPI_NUM_APP_CTX": "2"}, "mpi-job9"),
    ],
)
def test_a_job_with_a_random_id_is_named_after_its_script(env, group):
    assert identity.group_name(env, ["python", "-u", "jobs/train.py"]) == group


@pytest.mark.parametrize(
    ("env", "command", "rank"),
    [(SLURM, "python train.py", 1), (SLURM, "torchrun train.py", None), (POD, "sh start.sh", None)],
)
def test_a_launcher_is_not_named_after_a_rank_that_it_inherited(env, command, rank):
    assert identity.command_rank(env, command.split()) == rank


def test_the_ranks_of_each_real_mpich_job_share_a_group(lab):
    script = lab.script("""
        import os
        from heartbeat.worker import identity
        os.write(1, f"{identity.launcher_rank(os.environ)} {identity.group_name(os.environ)}\\n".encode())
    """)
    command = need("mpiexec.mpich"), "-hosts", "127.0.0.1", "-n", "2", *script
    jobs = [lab.spawn(*command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    said = [dict(line.split() for line in job.stdout) for job in jobs]
    assert [sorted(ranks) for ranks in said] == [["0", "1"]] * 2
    [[first], [second]] = [set(ranks.values()) for ranks in said]
    assert first.startswith("job-mpi-")
    assert first != second


@pytest.mark.parametrize(
    ("command", "stem"),
    [
        ("/usr/bin/python3.11 -u -W ignore jobs/train.py --lr 1", "train"),
        ("python -m app.worker", "app.worker"),
        ("python -c print(1)", "python"),
        ("sh -ec true", "sh"),
        ("./server --port 1", "server"),
        ("", "worker"),
    ],
)
def test_default_name(command, stem):
    assert identity.default_name(command.split()) == f"{stem}-{HOST}"


def test_names_groups_and_lockstep(stage):
    stage.puppet("heartbeat.beat()")
    stage.puppet("heartbeat.beat()", TORCHRUN | SLURM)
    stage.puppet("heartbeat.beat()", SLURM | {"HEARTBEAT_NAME": "etl", "HEARTBEAT_GROUP": "night"})
    stage.puppet("heartbeat.init('mine', 'ours')", MPI | {"HEARTBEAT_LOCKSTEP": "false"})
    stage.puppet("heartbeat.beat(); heartbeat.init(name='late\\n\\x1b')", {"HEARTBEAT_LOCKSTEP": "1"})
    assert {name: (w.group, w.rank, w.world_size, w.lockstep) for name, w in stage.all().items()} == {
        f"puppet-{HOST}": ("default", None, 0, False),
        "rank-2": ("torch-n1-29500", 2, 4, True),
        "etl-rank-1": ("night", 1, 2, False),
        "mine": ("ours", 3, 8, False),
        "late \ufffd": ("default", None, 0, True),
    }


FAMILY = """
    import multiprocessing, os, sys, time
    import heartbeat

    def work(variables):
        os.environ.update(variables)
        with heartbeat.phase("decode"):
            time.sleep(600)

    def start(method, **variables):
        multiprocessing.get_context(method).Process(target=work, args=(variables,)).start()

    if __name__ == "__main__":
        exec(sys.argv[1])
        time.sleep(600)
"""


def family(stage, code, size, env=None):
    stage.lab.spawn(*stage.lab.script(FAMILY), code, env=env)
    until(lambda: len(stage.all()) == size, stage.all)
    return stage.all()


def test_a_first_process_that_starts_the_other_ranks_as_lightning_does(stage):
    first = LIGHTNING | {"LOCAL_RANK": "0"}
    code = f"heartbeat.init(); os.environ.update({first}); start('spawn', LOCAL_RANK='1'); start('fork')"
    family(stage, f"{code}; heartbeat.beat()", 3)

    def seen():
        return {
            ("child" if "-child-" in w.name else w.name, w.rank, w.lockstep) for w in stage.all().values()
        }

    until(lambda: seen() == {("rank-0", 0, True), ("rank-1", 1, True), ("child", None, False)}, seen)
    assert stage.all()["rank-0"].group == stage.all()["rank-1"].group == "torch-n1-7"


def test_children_of_a_rank_never_report_as_the_rank(stage):
    code = "heartbeat.beat(step=7); start('fork'); start('spawn'); start('forkserver')"
    workers = family(stage, code, 4, TORCHRUN)
    parent = workers.pop("rank-2")
    assert (parent.step, parent.activities, parent.lockstep) == (7, (), True)
    assert sorted(workers) == ["rank-2-child-1", "rank-2-child-2", "rank-2-child-3"]
    traits = {(w.role, w.rank, w.lockstep, w.group, w.step) for w in workers.values()}
    assert traits == {(Role.CHILD, None, False, parent.group, None)}


def test_a_loader_that_reports_before_its_rank_does_not_take_the_rank(stage):
    for name, child in family(stage, "start('fork'); start('spawn')", 2, TORCHRUN).items():
        assert name.startswith("rank-2-child-")
        assert (child.role, child.rank) == (Role.CHILD, None)


def test_a_pool_becomes_children_once_its_parent_reports(stage):
    code = "start('fork')\nwhile not os.path.exists('go'): time.sleep(0.02)\nheartbeat.beat()"
    (child,) = family(stage, code, 1, {"HEARTBEAT_NAME": "app"}).values()
    assert child.role is Role.WORKER
    (stage.lab.folder / "go").touch()
    until(lambda: stage.all()[child.name].role is Role.CHILD)
    assert stage.all()["app"].role is Role.WORKER


def test_the_processes_of_a_pool_are_children_though_their_parent_never_reports(stage):
    code = (
        "from concurrent.futures import ProcessPoolExecutor as Executor\n"
        "pool = multiprocessing.get_context('spawn').Pool(1); pool.apply_async(work, [{}])\n"
        "executor = Executor(1); executor.submit(work, {})"
    )
    for name, child in family(stage, code, 2, {"HEARTBEAT_NAME": "app"}).items():
        assert name.startswith("app-child-") and child.role is Role.CHILD


def test_ranks_that_a_reporting_script_starts_are_workers(stage):
    code = "heartbeat.init('main'); start('fork', RANK='1', WORLD_SIZE='2')"
    rank = family(stage, code, 2)["rank-1"]
    assert (rank.role, rank.rank, rank.lockstep) == (Role.WORKER, 1, True)


def test_a_fork_inside_a_phase_leaves_the_parents_record_alone(stage):
    stage.puppet("""
        heartbeat.init("app")
        outer = heartbeat.phase("outer")
        outer.__enter__()
        if not (pid := os.fork()):
            heartbeat.beat(step=99)
            outer.__exit__()
            sys.exit(0)
        os.waitpid(pid, 0)
    """)
    assert stage.ending("app-child-1").clean
    parent = stage.all()["app"]
    assert ([a.phase for a in parent.activities], parent.step, parent.ending) == (["outer"], None, None)
