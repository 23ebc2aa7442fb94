import signal

from heartbeat.worker.record import layout
from tests.harness import until

REPORTER = "reporter = heartbeat.worker.reporter.current(); record = reporter.record"


def section(stage):
    stage.one()
    (owner,) = stage.source._writers.values()
    return owner.file.cells.section


def test_attributes_change_and_go_without_new_notes(stage):
    worker = stage.puppet(REPORTER)
    generation = worker.run(f"print(record.ints[{layout.GENERATION}])")
    worker.run("record.set_attribute('device', 'cuda:0'); record.set_attribute('queue', 'm\\xe9l\\n\\x1b')")
    assert stage.one().attributes == {"device": "cuda:0", "queue": "m\xe9l \ufffd"}
    worker.run("record.set_attribute('device', 'cpu'); record.set_attribute('queue', '')")
    assert stage.one().attributes == {"device": "cpu"}
    assert worker.run(f"print(record.ints[{layout.GENERATION}])") == generation


def test_attributes_and_the_section_are_bounded(stage):
    worker = stage.puppet(REPORTER)
    said = worker.run("for n in range(99): record.set_attribute(str(n).ljust(99, 'x'), '\\u20ac' * 999)")
    attributes = stage.one().attributes
    assert (len(attributes), said.count("more than 16 attributes")) == (layout.MOST_ATTRIBUTES, 1)
    assert attributes["0" + "x" * 63] == "\u20ac" * 61
    assert (
        worker.run("print(record.set_section(b'x' * 16376), record.set_section(b'y' * 16377))")
        == "True False"
    )
    assert section(stage) == b"x" * 16376


def test_a_task_id_belongs_to_its_phase_and_those_inside(stage):
    worker = stage.puppet(REPORTER)
    worker.run("task = reporter.enter('resize', None, 'id-1'); inner = reporter.enter('upload')")
    assert [(a.phase, a.task) for a in stage.one().activities] == [("upload", "id-1")]
    worker.run("reporter.leave(inner); reporter.leave(task); reporter.enter('rest')")
    assert [(a.phase, a.task) for a in stage.one().activities] == [("rest", "")]


def test_no_attribute_or_section_is_read_half_written(stage):
    worker = stage.puppet(
        REPORTER + "; record.set_attribute('a', '0' * 200); record.set_section(b'0' * 9000)"
    )
    stage.one()
    worker.send("""
        for n in range(10**9):
            record.set_attribute("a", str(n % 10) * 200)
            record.set_section(str(n % 10).encode() * 9000)
    """)
    digits = set()

    def look():
        for number in (signal.SIGCONT, signal.SIGSTOP):
            worker.process.send_signal(number)
            for _ in range(50):
                value, content = stage.one().attributes["a"], section(stage)
                assert (value, content) == (value[0] * 200, content[:1] * 9000) and content
                digits.add(value[0])
        return len(digits) >= 5

    until(look)


def test_attributes_reach_the_json_and_the_status(lab):
    job = lab.script("""
        import time, heartbeat
        heartbeat.init("app"); heartbeat.checkpoint("/saved/<b>.pt")
        reporter = heartbeat.worker.reporter.current()
        reporter.record.set_attribute("device", "cpu"); reporter.enter("resize", None, "id-1")
        time.sleep(600)
    """)
    run = lab.daemon("run", "--", *job)
    run.wait_for(
        "app", "starting", attributes={"checkpoint": "/saved/<b>.pt", "device": "cpu", "task": "id-1"}
    )
    shown = lab.cli("status", "--server", run.address, env={"COLUMNS": "200"}).stdout
    assert "checkpoint: /saved/<b>.pt; device: cpu; task: id-1" in shown
