"""A server of one method, whose messages are plain text. With the argument `aio` it runs on asyncio."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from work import work, work_in_loop


def resize(kind, context):
    return work(kind)


async def resize_in_loop(kind, context):
    return await work_in_loop(kind)


def prepare(server, behavior):
    # As generated code does.
    methods = {"Resize": grpc.unary_unary_rpc_method_handler(behavior, bytes.decode, str.encode)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Images", methods)])
    if hasattr(server, "add_registered_method_handlers"):
        server.add_registered_method_handlers("shop.Images", methods)
    server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
    return server


async def serve_in_loop():
    server = prepare(grpc.aio.server(), resize_in_loop)
    await server.start()
    await server.wait_for_termination()


if sys.argv[1:] == ["aio"]:
    asyncio.run(serve_in_loop())
else:
    server = prepare(grpc.server(ThreadPoolExecutor(4)), resize)
    server.start()
    server.wait_for_termination()
