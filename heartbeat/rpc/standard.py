"""The messages of gRPC's health and reflection services.

The packages grpcio-health-checking and grpcio-reflection have them, but installing those upgrades a pinned
grpcio and protobuf. Ours live in a descriptor pool of their own, so a process can import both.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor

POOL = descriptor_pool.DescriptorPool()

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "bytes": _Field.TYPE_BYTES, "int32": _Field.TYPE_INT32}

# Each field is "[repeated | oneof NAME] TYPE NAME NUMBER", as in a .proto file.
_HEALTH = {
    "HealthCheckRequest": ["string service 1"],
    "HealthCheckResponse": ["HealthCheckResponse.ServingStatus status 1"],
}
_REFLECTION = {
    "ServerReflectionRequest": [
        "string host 1",
        "oneof message_request string file_by_filename 3",
        "oneof message_request string file_containing_symbol 4",
        "oneof message_request ExtensionRequest file_containing_extension 5",
        "oneof message_request string all_extension_numbers_of_type 6",
        "oneof message_request string list_services 7",
    ],
    "ExtensionRequest": ["string containing_type 1", "int32 extension_number 2"],
    "ServerReflectionResponse": [
        "string valid_host 1",
        "ServerReflectionRequest original_request 2",
        "oneof message_response FileDescriptorResponse file_descriptor_response 4",
        "oneof message_response ExtensionNumberResponse all_extension_numbers_response 5",
        "oneof message_response ListServiceResponse list_services_response 6",
        "oneof message_response ErrorResponse error_response 7",
    ],
    "FileDescriptorResponse": ["repeated bytes file_descriptor_proto 1"],
    "ExtensionNumberResponse": ["string base_type_name 1", "repeated int32 extension_number 2"],
    "ListServiceResponse": ["repeated ServiceResponse service 1"],
    "ServiceResponse": ["string name 1"],
    "ErrorResponse": ["int32 error_code 1", "string error_message 2"],
}


def _file(package: str, stem: str, messages: dict[str, list[str]]) -> descriptor_pb2.FileDescriptorProto:
    path = f"{package.replace('.', '/')}/{stem}.proto"
    file = descriptor_pb2.FileDescriptorProto(name=path, package=package, syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for line in fields:
            *marks, kind, name, number = line.split()
            label = _Field.LABEL_REPEATED if marks == ["repeated"] else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type = _Field.TYPE_MESSAGE if kind in messages else _Field.TYPE_ENUM
                field.type_name = f".{package}.{kind}"
            if marks[:1] == ["oneof"]:
                field.oneof_index = 0  # No message has two.
                if not message.oneof_decl:
                    message.oneof_decl.add(name=marks[1])
    return file


def _health() -> FileDescriptor:
    file = _file("grpc.health.v1", "health", _HEALTH)
    statuses = file.message_type[1].enum_type.add(name="ServingStatus")
    for number, name in enumerate(["UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN"]):
        statuses.value.add(name=name, number=number)
    methods = file.service.add(name="Health").method
    request, response = (f".{file.package}.{name}" for name in _HEALTH)
    methods.add(name="Check", input_type=request, output_type=response)
    methods.add(name="Watch", input_type=request, output_type=response, server_streaming=True)
    return _add(file)


def _reflection(version: str) -> FileDescriptor:
    file = _file(f"grpc.reflection.{version}", "reflection", _REFLECTION)
    file.service.add(name="ServerReflection").method.add(
        name="ServerReflectionInfo",
        input_type=f".{file.package}.ServerReflectionRequest",
        output_type=f".{file.package}.ServerReflectionResponse",
        client_streaming=True,
        server_streaming=True,
    )
    return _add(file)


def _add(file: descriptor_pb2.FileDescriptorProto) -> FileDescriptor:
    POOL.AddSerializedFile(file.SerializeToString())
    added: FileDescriptor = POOL.FindFileByName(file.name)
    return added


def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


HEALTH = _health().services_by_name["Health"]
REFLECTION = [_reflection(version).services_by_name["ServerReflection"] for version in ("v1", "v1alpha")]
HealthCheckRequest = message_class("grpc.health.v1.HealthCheckRequest")
HealthCheckResponse = message_class("grpc.health.v1.HealthCheckResponse")
