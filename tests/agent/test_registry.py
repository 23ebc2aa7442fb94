"""A new source is one module and one line in the registry."""

import pytest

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
    flags = ["--queue", "mail", "--queue", "images"]
    daemon = lab.daemon(command[0], *flags, *command[1:], program=lab.script(WITH_A_NEW_SOURCE))
    daemon.wait_for("mail", "healthy")
    daemon.wait_for("images", "healthy")
