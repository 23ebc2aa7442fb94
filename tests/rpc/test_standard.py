"""Our own health and reflection services, against the packages of gRPC's makers."""

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from heartbeat.rpc import standard

DIRECT = ("grpc.enable_http_proxy", 0)


def shape(message):
    return {
        (
            field.name,
            field.number,
            field.type,
            field.message_type and field.message_type.name,
            field.enum_type and tuple((value.name, value.number) for value in field.enum_type.values),
            field.containing_oneof and field.containing_oneof.name,
            field.has_presence,
            field.default_value == [],
        )
        for field in message.fields
    }


@pytest.mark.parametrize("theirs", [health_pb2, reflection_pb2])
def test_our_messages_are_theirs(theirs):
    package = theirs.DESCRIPTOR.package
    for message in theirs.DESCRIPTOR.message_types_by_name.values():
        if not message.name.startswith("HealthList"):  # A later addition, which we do not serve.
            assert shape(standard.POOL.FindMessageTypeByName(f"{package}.{message.name}")) == shape(message)


def test_their_reflection_client_finds_every_method(lab):
    with grpc.insecure_channel(lab.daemon("agent").address, [DIRECT]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool, services = descriptor_pool.DescriptorPool(database), database.get_services()
        assert {"grpc.health.v1.Health", "heartbeat.v1.MonitorService"} < set(services)
        for service in map(pool.FindServiceByName, services):
            for method in service.methods:
                file = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(method.full_name)
                assert isinstance(file, descriptor_pb2.FileDescriptorProto) and file.name == service.file.name
        for unknown in "no.Such", "heartbeat.v1.MonitorService.Nothing", "":
            with pytest.raises(KeyError):
                ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(unknown)


@pytest.mark.slow
def test_a_watch_outlasts_its_callers_keepalive_pings(lab):
    eager = [DIRECT, ("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(lab.daemon("agent").address, eager) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=8)
        with pytest.raises(grpc.RpcError) as ended:
            list(watch)
    assert ended.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
