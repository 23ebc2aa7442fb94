import fcntl
import os
import random
import signal
import struct
import subprocess
import termios
import threading
import time

import pytest

from heartbeat.agent.sources.output.lines import BACKLOG_BYTES, LINE_BYTES, Lines
from heartbeat.agent.sources.output.pattern import compile_pattern
from heartbeat.agent.sources.output.source import OutputSource
from heartbeat.core.errors import UsageError
from tests.agent.watching import Watching
from tests.harness import PATIENCE, until


def start(lab, source, *command, **options):
    out, err = source.descriptors()
    child = lab.spawn(*command, stdout=out, stderr=err, **options)
    source.spawned()
    return child


def steps(pattern, *chunks):
    lines, found = Lines(compile_pattern(pattern)), []
    for chunk in chunks:
        lines.feed(chunk)
        found += lines.scan().steps
    return found


@pytest.mark.parametrize(
    ("pattern", "chunks", "expected"),
    [
        (r"step (\d+)", [b"step 1\nnoise\nstep 2\r\n"], [1, 2]),
        (r"step (\d+)", [b"st", b"ep 12", b"34", b" loss", b" 0.3\n"], [1234]),
        (r"step (\d+)", [b"step 9", b""], [9]),
        (r"step (\d+)", [b"\rstep 1", b"\rstep 2"], [1, 2]),
        (r"(\d+)/\d+", ["\r 10%|█ | 1/10 [".encode(), b"\x08\x08 2/10 ["], [1, 2]),
        (r"^step (\d+)$", [b"\x1b[1;32mstep\x1b[0m \x1b[1m5\x1b[0m\n"], [5]),
        (r"(train|eval) (?P<step>[\d,]+)", [b"train 1,200\n"], [1200]),
        (r"(train|eval)", [b"eval\n\xff\xfe train\n"], [None, None]),
        (r"done|step (\d+)", [b"done\nstep " + b"9" * 30 + b"\n"], [None, None]),
        (r"\.", [b".", b".", b" ", b".", b"\n"], [None] * 3),
        (r"step (\d+)", [b"step 1 " + b"x" * 100_000, b"x" * 100_000, b"\nstep 2\n"], [1, 2]),
        (r"step (\d+)", [b"step 1\n" + b"x" * BACKLOG_BYTES + b"\nstep 2\n"], [2]),
    ],
)
def test_lines(pattern, chunks, expected):
    assert steps(pattern, *chunks) == expected


def test_a_step_between_megabytes_of_noise_is_found():
    noise = (b"DEBUG " + b"0.123 " * 30 + b"\n") * 10_000
    assert steps(r"step (\d+)", noise + b"step 7\n" + noise) == [7]


@pytest.mark.parametrize(
    "output",
    [b"step 1\n" + b"x\n" * BACKLOG_BYTES, b"x" * LINE_BYTES + b" step 1\n"],
    ids=["flood", "long line"],
)
def test_skipped_output_is_not_taken_for_silence(output):
    with open(os.devnull, "wb") as out:
        source = OutputSource(r"step (\d+)", (out.fileno(),) * 2)
        with open(source.descriptors()[0], "wb", closefd=False) as inlet:
            inlet.write(output)
        source.spawned()
        source.drain(PATIENCE)
    (first,), (second,) = source.poll(time.monotonic()), source.poll(time.monotonic())
    assert first.blind and first.step is None
    assert not second.blind


def test_patterns_of_ordinary_size_are_taken():
    for pattern in (
        r"\d{4}-\d{2}-\d{2} (\w+ )+step (\d+)",
        r"(?x) step \s+ (\d{1,9})  # {a comment}",
        r"\{ 5\}",
    ):
        compile_pattern(pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "(",
        "a" * 2000,
        "a{99999999999999999999}",
        "(a{9999}){9999}",
        "(?x)((a{ 1000}){ 1000}){ 1000}",
        "(?x)(a{1 0 0 0}){1#c\n000}",
        "(" * 30 + "a" + ")+" * 30,
        "(" * 14 + "a" + "){2,}" * 14,
        "(?:" + "[ab]" * 200 + "){40000}",
    ],
)
def test_a_bad_pattern(pattern):
    with pytest.raises(UsageError, match="--progress-regex"):
        OutputSource(pattern)


def test_output_is_unchanged_whatever_the_pattern_costs(lab, caplog):
    data = random.Random(1).randbytes(3_000_000) + (b"\n" + b"a" * 60 + b"!") * 2000 + b"\nstep 3\n"
    (lab.folder / "data").write_bytes(data)
    with open(lab.folder / "out", "wb") as out, open(lab.folder / "err", "wb") as err:
        source = OutputSource(r"^(?:a|aa)+$|^step (\d+)", (out.fileno(), err.fileno()))
        with Watching(source) as watching:
            assert start(lab, source, "sh", "-c", "cat data; printf 'a\\r\\nb' >&2").wait(PATIENCE) == 0
            source.drain(PATIENCE)
            watching.wait(step=3, of_command=True)
    assert (lab.folder / "out").read_bytes() == data
    assert (lab.folder / "err").read_bytes() == b"a\r\nb"
    assert "too slow" in caplog.text


def test_one_destination_keeps_the_order_and_a_redrawn_step_is_no_progress(lab):
    with open(lab.folder / "out", "wb") as out, open(os.dup(out.fileno()), "wb") as err:
        source = OutputSource(r"step (\d+)", (out.fileno(), err.fileno()))
        with Watching(source) as watching:
            watching.wait(progress_at=None, expects_progress=True)
            script = "for i in $(seq 200); do echo step $i; echo step $i again >&2; done"
            start(lab, source, "sh", "-c", script).wait(PATIENCE)
            source.drain(PATIENCE)
            assert watching.wait(step=200).position.beats == 200
            source.reset()
            watching.wait(progress_at=None, step=None)
    assert (lab.folder / "out").read_text() == "".join(f"step {i}\nstep {i} again\n" for i in range(1, 201))


def test_a_fault_of_ours_loses_no_output(lab, monkeypatch):
    monkeypatch.setattr(Lines, "feed", lambda *_: 1 / 0)
    with open(lab.folder / "out", "wb") as out, Watching(OutputSource("x", (out.fileno(),) * 2)) as watching:
        start(lab, watching.source, "echo", "kept").wait(PATIENCE)
        watching.source.drain(PATIENCE)
    assert (lab.folder / "out").read_text() == "kept\n"


def test_a_closed_reader_breaks_the_commands_pipe(lab):
    reader, writer = os.pipe()
    with open(writer, "wb"), Watching(OutputSource("y", (writer, writer))) as watching:
        child = start(lab, watching.source, "yes")
        assert os.read(reader, 2) == b"y\n"
        os.close(reader)
        assert child.wait(PATIENCE) == -signal.SIGPIPE


def test_draining_waits_for_a_slow_reader_but_not_for_a_process_left_behind(lab):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with (
        open(reader, "rb") as pipe,
        open(writer, "wb"),
        Watching(OutputSource("y", (writer,) * 2)) as watching,
    ):
        start(lab, watching.source, "sh", "-c", "sleep 600 & head -c 70000 /dev/zero").wait(PATIENCE)
        asked = threading.Event()
        draining = threading.Thread(target=watching.source.drain, args=(0, asked.set))
        draining.start()
        assert asked.wait(PATIENCE)
        assert pipe.read(70000) == bytes(70000)
        draining.join(PATIENCE)
        assert not draining.is_alive()


def test_a_terminal_stays_a_terminal(lab):
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def resize(rows, columns):
        fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def shows(text):
        until(lambda: shown.extend(os.read(screen, 4096)) or text in shown, lambda: shown)

    resize(30, 100)
    script = lab.script("""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        for step in (1, 2):
            print("step", step, *os.get_terminal_size(1), os.isatty(2), flush=True)
            signal.sigwait([signal.SIGWINCH])
        """)
    with open(screen), open(terminal), Watching(OutputSource(r"step (\d)", (terminal,) * 2)) as watching:
        child = start(lab, watching.source, *script, stdin=subprocess.DEVNULL)
        shows(b"\n")
        resize(40, 120)
        shows(b"40 True\r\n")
        watching.wait(step=2)
        child.kill()
        watching.source.drain(PATIENCE)
    assert shown == b"step 1 100 30 True\r\nstep 2 120 40 True\r\n"
