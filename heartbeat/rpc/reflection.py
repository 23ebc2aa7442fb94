"""gRPC server reflection, by which tools such as grpcurl learn our services without their .proto files."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor

from heartbeat.rpc import standard

# Its two versions have the same messages under two names.
_Response = standard.message_class("grpc.reflection.v1.ServerReflectionResponse")


class ReflectionService:
    def __init__(self, services: Iterable[ServiceDescriptor]) -> None:
        self._names = sorted(service.full_name for service in services)

    async def ServerReflectionInfo(self, requests: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
        async for request in requests:
            response = _Response(valid_host=request.host)
            response.original_request.MergeFromString(request.SerializeToString())
            try:
                self._answer(request, response)
            except KeyError:
                response.error_response.error_code = grpc.StatusCode.NOT_FOUND.value[0]
                response.error_response.error_message = "not found"
            yield response

    def _answer(self, request: Any, response: Any) -> None:
        files = response.file_descriptor_response.file_descriptor_proto
        match request.WhichOneof("message_request"):
            case "list_services":
                for name in self._names:
                    response.list_services_response.service.add(name=name)
            case "file_by_filename":
                files.extend(_with_imports(_find(lambda pool: pool.FindFileByName(request.file_by_filename))))
            case "file_containing_symbol":
                files.extend(_with_imports(_file_of(request.file_containing_symbol)))
            case "all_extension_numbers_of_type":
                name = request.all_extension_numbers_of_type
                _find(lambda pool: pool.FindMessageTypeByName(name))
                response.all_extension_numbers_response.base_type_name = name
            case _:  # We have no extensions.
                raise KeyError


def _find(look_up: Callable[[Any], Any]) -> Any:
    with contextlib.suppress(KeyError):
        return look_up(standard.POOL)
    return look_up(descriptor_pool.Default())


def _file_of(symbol: str) -> FileDescriptor:
    try:
        file: FileDescriptor = _find(lambda pool: pool.FindFileContainingSymbol(symbol))
    except KeyError:  # A pool does not know methods as symbols.
        service, _, method = symbol.rpartition(".")
        found = _find(lambda pool: pool.FindServiceByName(service))
        file = found.methods_by_name[method].containing_service.file
    return file


def _with_imports(file: FileDescriptor) -> list[bytes]:
    imports = (data for each in file.dependencies for data in _with_imports(each))
    return list(dict.fromkeys([file.serialized_pb, *imports]))
