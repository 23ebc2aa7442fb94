import math
import struct

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_tensor_proto

from heartbeat.agent.sources.tfevents import records as tfevents_records
from heartbeat.agent.sources.tfevents.messages import decode
from heartbeat.agent.sources.tfevents.records import RecordReader, checksum
from tests.agent.event_files import record, summary

PAYLOADS = [b"first", b"second" * 5000, b"third", b"fourth"]
WHOLE = b"".join(map(record, PAYLOADS))


def read(reader, data):
    found = reader.records(lambda count, offset: data[offset : offset + count], len(data))
    return [payload for payload in found if payload is not None]


def decoded(**value):
    return decode(read(RecordReader(), summary(1, **value))[0])


def test_the_known_checksum():
    assert checksum(b"123456789") == 0xC78AB0E5


@given(st.lists(st.integers(0, len(WHOLE))))
def test_a_file_may_arrive_in_any_pieces(cuts):
    reader = RecordReader()
    assert [found for cut in [*sorted(cuts), len(WHOLE)] for found in read(reader, WHOLE[:cut])] == PAYLOADS
    assert not reader.problem


@given(st.integers(0, len(record(PAYLOADS[1])) - 1), st.integers(0, 7))
def test_a_flipped_bit_costs_one_record(place, bit):
    data, reader = bytearray(WHOLE), RecordReader()
    data[len(record(PAYLOADS[0])) + place] ^= 1 << bit
    assert read(reader, bytes(data)) == [PAYLOADS[0], *PAYLOADS[2:]]
    assert "bad checksum at byte 21" in reader.problem


def test_records_after_one_that_was_cut_short():
    assert read(RecordReader(), record(b"x" * 100)[:30] + WHOLE) == PAYLOADS


def test_zeros_from_a_network_file_system_get_a_second_look():
    reader = RecordReader()
    assert read(reader, WHOLE[:21].ljust(len(WHOLE), b"\0")) + read(reader, WHOLE) == PAYLOADS
    holed = WHOLE + bytes(50_000) + record(b"last")
    assert read(reader, holed) + read(reader, holed) == [b"last"]


def test_a_record_over_the_limit_is_skipped_unread(monkeypatch):
    monkeypatch.setattr(tfevents_records, "RECORD_BYTES", 1000)
    reader = RecordReader()
    assert read(reader, WHOLE[:100]) + read(reader, WHOLE) == [PAYLOADS[0], *PAYLOADS[2:]]
    assert "30000 bytes, over the limit" in reader.problem


@pytest.mark.parametrize(
    "value",
    [
        {"simple_value": 0.25},
        {"tensor": TensorProto(dtype=1, tensor_content=struct.pack("<f", 0.25))},
        {"tensor": TensorProto(dtype=2, tensor_content=struct.pack("<d", 0.25))},
        {"tensor": make_tensor_proto(numpy.float32(0.25))},
        {"tensor": make_tensor_proto(numpy.float64(0.25))},
    ],
)
def test_each_way_to_write_a_scalar(value):
    assert decoded(tag="loss", **value).scalars == [("loss", 0.25)]


@pytest.mark.parametrize("content", [numpy.array([[-math.inf, math.inf, 3.0]]), "text", numpy.int32(3)])
def test_other_tensors_are_only_progress(content):
    event = decoded(tag="histogram", tensor=make_tensor_proto(content))
    assert (event.is_summary, event.scalars, event.pills) == (True, [], [])


@pytest.mark.parametrize(("index", "expected"), [(2, ["nan"]), (3, ["-inf"]), (7, ["inf"]), (5, [])])
def test_health_pills(index, expected):
    counts = numpy.zeros(14)
    counts[[0, 1, index]] = 1
    counts[8] = math.inf  # The least finite element, of which there may be none.
    event = decoded(tag="dense", node_name="dense:0:DebugNumericSummary", tensor=make_tensor_proto(counts))
    assert [(name, str(number)) for name, number in event.pills] == [("dense:0", bad) for bad in expected]


def test_what_is_no_event():
    assert decode(b"\xff\xff\xff") is None
