"""The commands of the README and of docs/start, run as they are written."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from tests.harness import PATIENCE, ROOT, missing, need, until

README = (ROOT / "README.md").read_text()
START = ROOT / "docs/start"
RECIPES = dict(re.findall(r"^### (.+)\n\n```sh\n(.+)\n```", (START / "recipes.md").read_text(), re.M))

# For each recipe: its adapter, and the program that its command names, unless examples/unmodified has that.
PROGRAMS = {
    "PyTorch": ("torch", None, ""),
    "Hugging Face Trainer": ("transformers", None, ""),
    "Accelerate": ("accelerate", "loop.py", """
        import time, torch
        from accelerate import Accelerator
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
        while not time.sleep(0.05):
            accelerator.backward(model(torch.ones(4)).square().sum())
            optimizer.step()
            optimizer.zero_grad()
    """),
    "Lightning": ("lightning", "fit.py", """
        import time, lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)
            def training_step(self, batch):
                time.sleep(0.05)
                return self.layer(batch).square().sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)
        from lightning.pytorch.plugins.environments import LightningEnvironment
        trainer = lightning.Trainer(accelerator="cpu", logger=False, plugins=LightningEnvironment())
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(9999, 4)))
    """),
    "Ray": ("ray", "driver.py", f"""
        import os, sys, time
        sys.path.append({str(ROOT / "benchmarks/accuracy/jobs")!r})
        import offline_ray
        os.environ.update(offline_ray.environment(os.environ["XDG_RUNTIME_DIR"]))
        offline_ray.init(cpus=1)
        import ray
        @ray.remote
        class Rollout:
            def generate(self):
                while not time.sleep(0.05) and os.path.exists("hang"):
                    pass
        rollout = Rollout.remote()
        while True:
            ray.get(rollout.generate.remote())
    """),
    "JAX": ("jax", "train.py", """
        import jax
        jax.distributed.initialize("127.0.0.1:29500", 2, 0, cluster_detection_method="deactivate")
    """),
    "Celery": ("celery", None, ""),
    "RQ": ("rq", None, ""),
    "Dramatiq": ("dramatiq", "actors.py", "import dramatiq; work = dramatiq.actor(lambda: None, actor_name='work')"),
    "gunicorn": ("gunicorn", "shop.py", "import flask; app = flask.Flask('shop')"),
    "uvicorn": ("uvicorn", "api.py", "import fastapi; app = fastapi.FastAPI()"),
    "grpcio": ("grpc", "server.py", """
        import concurrent.futures, grpc
        server = grpc.server(concurrent.futures.ThreadPoolExecutor())
        server.add_insecure_port("127.0.0.1:50051")
        server.start()
        server.wait_for_termination()
    """),
    "Pools": ("pools", None, ""),
}  # fmt: skip


def blocks(text):
    return re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)


class Terminal:
    """The manual's commands use the default ports, so they get a network namespace."""

    def __init__(self, lab, enter):
        self.lab, self.log = lab, lab.folder / "terminal.log"
        self.enter = enter or missing("a network namespace")
        lab.env |= {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
        lab.env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "C_FORCE_ROOT": "1"}
        # For torchrun: the host's name may lead out of the namespace.
        lab.env["PET_LOCAL_ADDR"] = "127.0.0.1"
        shutil.copytree(ROOT / "examples", lab.folder / "examples")
        shutil.copytree(ROOT / "examples/unmodified", lab.folder, dirs_exist_ok=True)

    def start(self, script):
        with self.log.open("a") as log:
            return self.lab.spawn(*self.enter, "bash", "-ec", script, stdout=log, stderr=log)

    def run(self, script):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        return self.lab.spawn(*self.enter, "bash", "-ec", script, **pipes).communicate(timeout=PATIENCE)[0]

    def workers(self):
        """Through the command, which has the token that attributes need."""
        return json.loads(self.run("heartbeat status --json") or "{}").get("workers", [])

    def until(self, condition):
        """Wait until some worker is so. Each look starts processes, so they are further apart than usual."""
        until(lambda: any(map(condition, self.workers())) or time.sleep(0.25), self.story, 3 * PATIENCE)

    def story(self):
        return f"{self.run('heartbeat status')}\n{self.log.read_text()[-4000:]}"

    def hangs_at(self, sentence):
        (self.lab.folder / "hang").touch()
        self.until(lambda worker: worker["state"] == "stalled" and worker["location"])
        until(lambda: re.search(sentence, self.run("heartbeat status")), self.story)


@pytest.fixture
def terminal(lab, loopback_only):
    need("curl")
    return Terminal(lab, loopback_only())


def start_recipe(terminal, title):
    adapter, name, source = PROGRAMS[title]
    if adapter != "pools" and importlib.util.find_spec(adapter) is None:
        missing(f"the Python package {adapter}")
    if name:
        terminal.lab.script(source, name)
    if adapter in ("celery", "rq", "dramatiq"):
        terminal.start(f"exec {need('redis-server')} --bind 127.0.0.1 --save ''")
        until(lambda: "Ready to accept" in terminal.log.read_text(), terminal.log.read_text)
    sidecar = terminal.start(f"exec {RECIPES[title]}")
    terminal.until(lambda worker: adapter in worker["attributes"].get("adapters", ""))
    return sidecar


def test_each_framework_of_the_readme_has_a_recipe_that_is_run():
    commands = re.findall(r"^\| .* \| `(.+)` \|$", README, re.M)
    assert len(commands) == len(RECIPES)
    for command, recipe in zip(commands, RECIPES.values(), strict=True):
        assert recipe.partition(" -- ")[2].startswith(command)
    # vLLM is an install of 3 GB, so only the trials of `make accuracy` start it.
    assert RECIPES.keys() == PROGRAMS.keys() | {"vLLM"}
    assert blocks(README)[0] == RECIPES["PyTorch"] + "\n"


@pytest.mark.slow
def test_the_first_screen_gives_its_verdict(terminal):
    start_recipe(terminal, "PyTorch")
    terminal.until(lambda worker: worker["name"] == "rank-1" and (worker["step"] or 0) > 5)
    shown = re.search(r"^\$ heartbeat status\n(STALLED .*)", README, re.M)[1]
    terminal.hangs_at(re.sub(r"train\\-\w+|node1|14", r"\\S+", re.escape(shown)))


@pytest.mark.slow
@pytest.mark.parametrize("title", ["Hugging Face Trainer", "Accelerate", "Lightning"])
def test_a_training_recipe_shows_steps_and_loss(terminal, title):
    start_recipe(terminal, title)
    terminal.until(lambda worker: (worker["step"] or 0) > 1 and "loss" in worker["numbers"])


@pytest.mark.slow
def test_the_jax_recipe_lists_a_rank_while_its_peer_has_yet_to_join(terminal):
    start_recipe(terminal, "JAX")
    terminal.until(lambda worker: worker["name"] == "rank-0")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_ray_recipe_names_the_actor_and_its_driver_waits(terminal):
    start_recipe(terminal, "Ray")
    terminal.until(
        lambda worker: worker["name"].startswith("Rollout-") and (worker["work_completed"] or 0) > 9
    )
    terminal.hangs_at(r"Rollout-\w{6} on \S+ stuck in generate for .* at driver.py:11; 1 worker waiting")


@pytest.mark.slow
@pytest.mark.parametrize("title", ["Celery", "RQ", "Dramatiq", "gunicorn", "uvicorn", "grpcio"])
def test_a_service_recipe_is_idle_and_drains(terminal, title):
    sidecar = start_recipe(terminal, title)
    terminal.until(lambda worker: worker["state"] == "idle")
    if title == "Celery":
        assert terminal.start("python tasks.py 4").wait(PATIENCE) == 0, terminal.story()
        terminal.until(lambda worker: worker["work_completed"])
    terminal.run(f"heartbeat shutdown --group {terminal.workers()[0]['group']} --grace 5m")
    if title == "RQ":  # Its own exit takes another minute now and then, also without Heartbeat.
        until(lambda: "warm shut down requested" in terminal.log.read_text(), terminal.story)
    else:
        assert sidecar.wait(PATIENCE) == 0, terminal.story()


@pytest.mark.slow
def test_the_recipe_for_pools_and_the_commands_for_troubleshooting(terminal):
    start_recipe(terminal, "Pools")
    terminal.until(lambda worker: worker["work_completed"])
    (commands,) = blocks((START / "troubleshooting.md").read_text())
    assert terminal.start(commands).wait(PATIENCE) == 0, terminal.story()


@pytest.mark.slow
def test_the_tutorial_ends_with_a_page_and_an_incident(terminal):
    page = (START / "tutorial.md").read_text()
    install, *steps = blocks(page)
    assert "pip install ." in install  # tests/project/test_package.py does that.
    shell = terminal.start("".join(steps) + "wait")
    until(lambda: shell.poll() is not None, terminal.story, 3 * PATIENCE)
    printed = terminal.log.read_text()
    assert shell.returncode == 0, printed
    shown = re.search(r"^PAGE .* stuck in resize for", page, re.M)[0]
    assert re.search(re.sub(r"2|node1", r"\\S+", shown) + r".* at resize.py:10.*#incident=\w", printed), (
        printed
    )
    assert "PAGE Resolved: images" in printed
    assert "Ended: images" in printed


@pytest.mark.slow
def test_the_readme_queries_and_scrapes_a_plain_sidecar(terminal):
    sidecar, query, scrape = blocks(README)[1].splitlines()
    query = query.replace("grpcurl", str(need("grpcurl")))
    terminal.start(f"exec {sidecar.removesuffix(' &')}")
    until(lambda: '"name": "checksums"' in terminal.run(query), terminal.story)
    until(lambda: re.search(r'worker="checksums"\} 1', terminal.run(scrape)), terminal.story)


@pytest.mark.slow
def test_the_readme_joins_a_sidecar_to_a_monitor(terminal):
    token, monitor, sidecar, status = blocks(README)[2].replace("monitor-host", "127.0.0.2").splitlines()
    assert terminal.start(token).wait(PATIENCE) == 0
    terminal.start(f"exec {monitor}")
    until(lambda: terminal.run(status), terminal.story)
    terminal.start(f"exec {sidecar}")
    until(lambda: "Adapters: celery" in terminal.run(status), terminal.story)
