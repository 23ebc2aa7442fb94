"""Programs whose command never ends its output, and twins that are well."""

import subprocess

import pytest

from heartbeat.core.text import revealed
from tests.harness import need
from tests.outside.watch import Watch, script

AWAITS = """
async def main():
    await asyncio.sleep(0.1)
    hook = await asyncio.create_subprocess_shell({command!r}, stdout=subprocess.PIPE)
    await hook.communicate()  # here
asyncio.run(main())
"""
PROGRAMS = {
    "daemon": (AWAITS.format(command="tail -f /dev/null &"), "left behind", "task"),
    "stdin": (
        "busy(4)\nsubprocess.run(['grep', 'x'], capture_output=True)  # here",
        "that it has inherited",
        "limited",
    ),
    "slow": (AWAITS.format(command="sleep 300"), ""),
    "filter": ("busy()\nsubprocess.run(['grep', 'x'])", ""),
}


@pytest.mark.slow
def test_a_command_that_inherits_input_or_leaves_a_daemon_holds_up_its_caller(lab):
    scripts = {name: script(lab, source, name) for name, (source, *_) in PROGRAMS.items()}
    pids = {name: lab.spawn(*command, stdin=subprocess.PIPE).pid for name, (command, _) in scripts.items()}

    def is_right(name, seen):
        if words := PROGRAMS[name][1]:
            return (seen.standstill, seen.location) == (
                PROGRAMS[name][2],
                scripts[name][1],
            ) and words in revealed(seen.what)
        return seen.doing == "resting" and not seen.deadline

    with Watch(pids) as watch:
        watch.until(is_right)


@pytest.mark.slow
def test_the_same_in_node_where_no_stack_shows_what_the_caller_waits_for(lab):
    start = "const {exec, execSync} = require('child_process'); const done = () => {};"
    later = "setTimeout(() => {{ execSync('true'); exec({!r}, done) }}, 4000);".format
    programs = {
        "neither sends nor ends": later("cat") + "setInterval(done, 1000)",
        "left behind": later("tail -f /dev/null &"),
        "": "exec('cat', done); setInterval(done, 1000)",
    }
    pids = {
        words or "well": lab.spawn(need("node"), "-e", start + text).pid for words, text in programs.items()
    }
    with Watch(pids) as watch:
        watch.until(lambda name, seen: seen.doing == "resting" if name == "well" else name in seen.what)
