import dataclasses
import math
import subprocess

import msgspec
import pytest

from heartbeat.core import limits
from heartbeat.core.model.cause import Cause
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.incident import Availability, Incident, WaitBox
from heartbeat.core.model.lost_time import HostCost, LostTime
from heartbeat.core.model.observation import Nonfinite, Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.stacks import Frame, Process, Stacks, Thread
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.verdict import GroupAdvice, Verdict
from heartbeat.core.model.view import Event, Group, Kind, Selection, Worker
from heartbeat.core.model.waits import Channel
from heartbeat.core.model.work import Work
from heartbeat.rpc.codec import decode, encode
from heartbeat.rpc.reports import read_report, read_reports
from heartbeat.v1 import heartbeat_pb2, monitor_pb2, report_pb2
from tests.harness import ROOT, need

WORKER = Worker(name="w", group="g", state=State.WAITING, step=0, flags=(Flag.HELD,), numbers={"loss": 0.5})
STACKS = Stacks(
    worker="w",
    group="g",
    threads=(Thread(pid=1, frames=(Frame("f", "a.py", 3),)),),
    processes=(Process(pid=1),),
)
EVENT = Event(time=5.0, state=State.CRASHED, kind=Kind.GROUP)
ADVICE = {"i": Verdict(State.WAITING, "why", ("rank-1",), (Flag.STRAGGLER,))}
PAIRS = [
    (WORKER, monitor_pb2.Worker),
    (Group(name="g", state=State.STALLED, culprits=("w",), counts={State.IDLE: 2}), monitor_pb2.Group),
    (EVENT, monitor_pb2.Event),
    (Selection(names=frozenset({"w"}), states=frozenset({State.IDLE})), monitor_pb2.Selection),
    (STACKS, heartbeat_pb2.Stacks),
    (
        Availability(worker="w", group="g", up_seconds=1, failing_seconds=2, failures=3),
        monitor_pb2.Availability,
    ),
    (
        LostTime(
            group="g",
            productive_seconds=5,
            lost_seconds={"hang": 2},
            hosts=(HostCost(host="h", lost_seconds={"hang": 2}, failures=1),),
        ),
        monitor_pb2.LostTime,
    ),
    (
        WaitBox(column=1, state=None, location="not seen", count=1, name="w", workers=("w",)),
        monitor_pb2.WaitBox,
    ),
    (
        GroupAdvice(group="g", size=2, state=State.STALLED, summary="s", verdicts=ADVICE),
        heartbeat_pb2.GroupAdvice,
    ),
    (
        Incident(
            id="i",
            time=1,
            group="g",
            state=State.FROZEN,
            summary="s",
            workers=(WORKER,),
            stacks=(STACKS,),
            events=(EVENT,),
        ),
        monitor_pb2.Incident,
    ),
]


@pytest.mark.parametrize(("item", "message_class"), PAIRS, ids=lambda value: type(value).__name__)
def test_a_class_and_its_message_say_the_same(item, message_class):
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else msgspec.structs.fields(item)
    assert {field.name for field in fields} == set(message_class.DESCRIPTOR.fields_by_name)
    wire = encode(item, message_class).SerializeToString()
    assert decode(message_class.FromString(wire), type(item)) == item


def test_workers_that_a_client_gets_share_no_mapping():
    one, other = (decode(monitor_pb2.Worker(name=name), Worker) for name in "ab")
    one.attributes["note"] = "mine"
    assert (other.attributes, one.numbers) == ({}, {})


def test_values_of_a_later_release_are_read_as_harmless_ones():
    event = decode(monitor_pb2.Event(kind=99, state=99, flags=[99, "FLAG_HELD"]), Event)
    assert (event.kind, event.state, event.flags) == (Kind.ACTION, None, (Flag.HELD,))
    assert decode(monitor_pb2.Worker(state=99), Worker).state is State.SUSPECT


def test_every_field_of_a_report_crosses_the_wire():
    special = {
        "state": State.STALLED,
        "flags": (Flag.PLATEAU,),
        "numbers": {"loss": 1.5},
        "phase_seconds": {"data": 2.5},
        "attributes": {"task": "7"},
        "work": {"/orders": Work(9, 1, 2.5)},
        "causes": (Cause("cpu", "starved"),),
        "doing": Doing.WAITING,
        "channels": (Channel("0", "0-3", 41, 40, "barrier", "4 float32", "a.py:1"),),
        "standstill": Standstill.TASK,
        "coverage": Coverage.OUTSIDE,
        "answers_to": ("actor-7",),
        "holders": ("pid-7-1",),
        "exhausted": False,
        "nonfinite": Nonfinite("loss", 7, math.inf),
    }

    def filled(kind):
        values = {}
        for number, field in enumerate(msgspec.structs.fields(kind), 1):
            plain = {str: field.name, bool: True}.get(field.type, number)
            values[field.name] = (
                filled(field.type) if field.type in (Position, Stance) else special.get(field.name, plain)
            )
        return kind(**values | ({"marks": (Channel("steps", "", 6, 5, place=-1),)} if kind is Stance else {}))

    for report in (filled(Report), Report(name="w", incarnation="i", state=State.IDLE)):
        assert read_report(encode(report, report_pb2.Report)) == report
    sent = {field.name for field in report_pb2.Report.DESCRIPTOR.fields if not field.GetOptions().deprecated}
    assert set(Report.__struct_fields__) == sent


def test_a_reply_is_trusted_no_further_than_the_limits():
    reply = heartbeat_pb2.PingResponse()
    numbers = {str(number): 1.0 for number in range(1000)}
    reply.workers.add(
        name="\x1b" * 9999,
        state=99,
        reason="r" * 9999,
        state_age=math.nan,
        progress_age=math.inf,
        numbers=numbers,
    )
    for number in range(limits.WORKERS_PER_AGENT):
        reply.workers.add(incarnation=str(number))
    reports = read_reports(reply)
    odd = reports[""]
    assert len(reports) == limits.WORKERS_PER_AGENT
    assert odd.name.isprintable() and len(odd.name) < 300
    assert (len(odd.reason), len(odd.numbers)) == (limits.REASON_LENGTH, limits.NAMED_NUMBERS)
    assert (odd.state, odd.state_age) == (State.SUSPECT, 0.0) and math.isfinite(odd.progress_age)


def test_a_state_from_a_later_release_is_suspect_and_says_why():
    report = read_report(report_pb2.Report(state=99, reason="overheated", actionable=True))
    assert (report.state, report.actionable) == (State.SUSPECT, False)
    assert "upgrade" in report.reason and report.reason.endswith("overheated")


def test_workers_beyond_the_limit_are_told_of_and_those_in_trouble_stay(caplog):
    states = [State.FINISHED, *[State.HEALTHY] * (limits.WORKERS_PER_AGENT - 1), State.CRASHED]
    reports = [Report(name="w", incarnation=str(i), state=state) for i, state in enumerate(states)]
    workers = [encode(report, report_pb2.Report) for report in reports]
    kept = read_reports(heartbeat_pb2.PingResponse(hostname="crowded", workers=workers))
    assert {report.state for report in kept.values()} == {State.HEALTHY, State.CRASHED}
    assert "the agent on crowded lists 2049 workers" in caplog.text


def buf(*arguments):
    done = subprocess.run([need("buf"), *arguments], cwd=ROOT / "protos", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_protos_pass_buf_lint():
    buf("lint")


def test_protos_break_nothing_that_was_released():
    buf("breaking", "--against", ROOT / "tests/formats/protos-v1.binpb")
