"""A new source is one module and one line in the registry."""

import subprocess

import pytest

from tests.harness import Daemon, free_port

WITH_A_NEW_SOURCE = """
    import sys, types
    from heartbeat.agent.sources import registry
    from heartbeat.agent.sources.base import Source
    from heartbeat.cli.main import main
    from heartbeat.core.model.observation import Observation

    class QueueSource(Source):
        def __init__(self, name):
            self.name = name

        def poll(self, now):
            return [Observation(incarnation=self.name, name=self.name, started_at=0, expects_progress=False)]

    sys.modules["heartbeat.agent.sources.queue"] = types.SimpleNamespace(QueueSource=QueueSource)
    option = registry.SourceOption("--queue", "NAME", list[str], "Watch this queue.")
    registry.SOURCES += (registry.SourceKind("queue:QueueSource", registry.BOTH, option),)
    main()
"""


@pytest.mark.parametrize("command", [["agent"], ["run", "sleep", "600"]], ids=["agent", "run"])
def test_a_registered_source_brings_its_option_and_its_workers(lab, command):
    address, http, log = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", lab.folder / "log"
    flags = ["--listen", address, "--http", http, "--queue", "mail", "--queue", "images"]
    with log.open("w") as out:
        line = [*lab.script(WITH_A_NEW_SOURCE), command[0], *flags, *command[1:]]
        process = lab.spawn(*line, stdout=out, stderr=subprocess.STDOUT)
    daemon = Daemon(process, address, http, log, None)
    daemon.wait_for("mail", "healthy")
    daemon.wait_for("images", "healthy")
