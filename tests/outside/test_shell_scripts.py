"""What the view makes of shell scripts and pipelines."""

import signal
import subprocess
from types import SimpleNamespace

import pytest

from heartbeat.agent.outside.descendants import _is_a_loss
from heartbeat.agent.outside.languages.shell_source import Script
from heartbeat.core.text import revealed
from tests.outside.watch import Watch


def start(lab, name, source, shell="bash"):
    (lab.folder / f"{name}.sh").write_text(source)
    # The tests themselves may run under `nohup`. A child inherits that SIGHUP is ignored, but not a handler for it.
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        return lab.spawn(
            shell, lab.folder / f"{name}.sh", stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        ).pid
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_filter_is_held_up_by_a_daemon_but_not_by_jobs_whose_output_it_merges(lab):
    sources = {
        "merged": "(sleep 999 & sleep 999 &) | cat",
        "setsid": "(setsid sleep 999 &) | cat",
        "nohup": "(nohup sleep 999 &) | cat",
    }
    with Watch({name: start(lab, name, source) for name, source in sources.items()}) as watch:
        watch.until(lambda name, seen: name == "merged" or "left behind" in revealed(seen.what))
        assert all(not watch.look()["merged"].deadline for _ in range(4))


def retries(source):
    return [command.loops[-1].retries for command in Script(source).commands if command.name == "sleep"]


@pytest.mark.parametrize(
    "source",
    [
        "until curl -sf $URL; do echo 'not yet; done' >&2; sleep 2; done",
        "while ! nc -z db 5432 2>&1\ndo\n  n=$((n + 1)) # it's slow\n  sleep 1\ndone",
        'while [[ "$(curl -w "%{http_code}" $URL)" != 200 ]]; do sleep 5; done',
        "while [ -f app.lock ]; do sleep 1; done",
        "until curl -s $URL | grep -q 200; do sleep 1; done",
        'while :; do pg_isready; if [ "$?" -eq 0 ]; then break; fi; sleep 1; done',
        "while :; do redis-cli ping | grep -q PONG && break; sleep 1; done",
        "while true; do pg_isready; if [ $? = 0 ]; then break; fi; sleep 1; done",
        "cat <<EOF\ndon't do\nEOF\nup() { until ping -c1 db; do sleep 1; done; }",
    ],
)
def test_a_loop_that_only_tries_one_thing_retries(source):
    assert retries(source) == [True]


@pytest.mark.parametrize(
    "source",
    [
        "while true; do rsync a b; sleep 5; done",
        "until [ -f last ]; do rsync a b; sleep 5; done",
        "until [ -f last ]; do rsync a b && echo ok; sleep 5; done",
        "while true; do rsync a b && echo ok; [ -f last ] && break; sleep 5; done",
        "until ! curl -f $URL; do sleep 1; done",
        'until [ -z "$(pgrep backup)" ]; do sleep 1; done',
        "until curl $URL || [ $waited -gt 600 ]; do sleep 2; waited=$((waited + 2)); done",
        'until [ "$n" = 500 ]; do n=$((n + 1)); sleep 1; done',
        "until flock -n 9; do sleep 3; done",
        "until grep -q FATAL app.log; do sleep 2; done",
        'while [ "$got" != 1 ]; do sleep 1; done',
        "until false; do sleep 1; done",
        'while [ "$(cat left)" != 0 ]; do echo "$(cat left) left"; sleep 2; done',
        "until [ $(ls spool | wc -l) -eq 0 ]; do sleep 2; done",
        'until [[ "$(free_memory)" -gt 8000 ]]; do sleep 2; done',
        "while [ -f redis.pid ]; do sleep 2; done",
        "while kill -0 $pid; do sleep 1; done",
        "while true; do curl -f $URL || exit 1; sleep 1; done",
        "while true; do if curl -f $URL; then echo fine; else break; fi; sleep 1; done",
        "while [ ! -f stop ]; do sleep 1; done",
        'until [ "$(status $job)" = COMPLETED ]; do sleep 5; done',
        "until curl $URL; do n=$((n + 1)); [ $n -ge 300 ] && exit 1; sleep 1; done",
        "for n in $(seq 300); do curl $URL && break; sleep 1; done",
    ],
)
def test_a_loop_that_works_watches_or_gives_up_does_not_retry(source):
    assert retries(source) == [False]


def test_a_script_that_is_cut_short_or_is_no_script_has_no_retries():
    for text in (
        'echo "' + "$(a) " * 5000,
        "(" * 5000,
        "done } fi ;; \0 do do until",
        "function",
        "while a; do " * 9000,
        "cat <<A\n" * 9000,
    ):
        assert not any(loop.retries for command in Script(text).commands for loop in command.loops)


WARM = "for step in 1 2 3 4 5 6 7 8; do sleep 0.4; done\n"
SCRIPTS = {
    "retries": "cd .\nuntil cat ready; do\n  sleep 0.3\ndone",
    "stdin": f"{WARM}grep pattern $EMPTY\necho after",
    "fifo": f"mkfifo reply; {WARM}read answer <reply\necho $answer",
    "log": f"touch log; {WARM}tail -f log | grep -q started\necho after",
    "follower": f"touch log; {WARM}tail -f log | grep started\necho after",
    "consumer": "while true; do\n  until cat job; do sleep 0.3; done\n  rm job\ndone",
    "sensor": "for day in 1 2; do\n  until [ -e $day.csv ]; do sleep 0.3; done\ndone",
    "sidecar": "tail -f /dev/null &\nuntil [ -e over ]; do sleep 0.3; done\nkill $!",
    "logger": f"mkfifo lines; {WARM}cat lines\necho ended; rm lines",
    "filter": f"{WARM}grep pattern",
    "reader": f"{WARM}while read -r line; do echo $line; done\necho after",
}


@pytest.mark.slow
def test_a_script_that_retries_or_waits_for_input_in_the_middle_of_its_work_is_seen_at_its_line(lab):
    stuck = {"retries": "retrying cat ready", "stdin": "from its standard input", "fifo": "input from reply"}
    stuck["log"] = "a line that does not come"
    pids = {name: start(lab, name, source) for name, source in SCRIPTS.items()}
    pids["sh"], stuck["sh"] = start(lab, "sh", SCRIPTS["retries"], "sh"), stuck["retries"]

    def is_right(name, seen):
        if name not in stuck:
            return seen.doing in ("working", "resting") and not seen.deadline
        return (seen.standstill, seen.location) == ("limited", f"{name}.sh:2") and stuck[name] in revealed(
            seen.what
        )

    with Watch(pids) as watch:
        watch.until(is_right)


@pytest.mark.slow
def test_a_script_that_waits_for_a_coprocess_which_waits_for_it_is_deadlocked(lab):
    script = f'{WARM}coproc sed s/a/b/\necho a >&"${{COPROC[1]}}"\nread answer <&"${{COPROC[0]}}"\necho after'
    with Watch({"coprocess": start(lab, "coprocess", script)}) as watch:
        watch.until(lambda name, seen: seen.standstill == "deadlock")


@pytest.mark.parametrize(("command_began", "is_lost"), [(1.0, True), (41.0, False)])
def test_a_server_in_the_background_is_lost_unless_the_script_has_gone_on_since_its_death(
    command_began, is_lost
):
    shell = SimpleNamespace(pid=1, born_at=0.0, program="/bin/bash")
    server = SimpleNamespace(pid=2, born_at=0.5, alive_at=40.0, listens=True)
    command = SimpleNamespace(born_at=command_began, stat=SimpleNamespace(parent=1))
    assert _is_a_loss(server, shell, SimpleNamespace(at=41.0), {3: command}) is is_lost
