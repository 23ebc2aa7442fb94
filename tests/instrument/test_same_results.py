"""Every kind of call gives the same result under `--auto`, and is counted under its name."""

import json
import subprocess

import pytest

from heartbeat.instrument import loader

COUNTS = """
    from heartbeat.worker import reporter
    from heartbeat.worker.record import layout

    def counts():
        if (active := reporter.active) is None:
            return None
        record = active.record
        return [record.notes["phases"][2:], record.ints[layout.WORK_COMPLETED], record.ints[layout.WORK_FAILED]]
"""
GRPC = """
    import asyncio, json, sys
    from concurrent.futures import ThreadPoolExecutor
    import grpc

    def one(request, context):
        if request == b"raise":
            raise KeyError("no")
        if request != b"a":
            context.abort(grpc.StatusCode[request.decode()], "no")
        return request
    def spread(request, context): yield from (request, request)
    def gather(requests, context): return b"".join(requests)
    def echo(requests, context): yield from requests

    async def aio_one(request, context):
        if request == b"raise":
            raise KeyError("no")
        if request != b"a":
            await context.abort(grpc.StatusCode[request.decode()], "no")
        return request
    async def aio_spread(request, context):
        await context.write(request)
        await context.write(request)
    async def aio_gather(requests, context): return b"".join([part async for part in requests])
    async def aio_echo(requests, context):
        async for request in requests:
            yield request

    def prepare(server, *behaviors):
        kinds = "unary_unary", "unary_stream", "stream_unary", "stream_stream"
        methods = {k: getattr(grpc, k + "_rpc_method_handler")(b) for k, b in zip(kinds, behaviors)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.S", methods)])
        return server.add_insecure_port("127.0.0.1:0")

    def call(port):
        channel, results = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]), []
        for request in b"a", b"raise", b"NOT_FOUND", b"INTERNAL":
            try:
                results.append(channel.unary_unary("/shop.S/unary_unary")(request))
            except grpc.RpcError as error:
                results.append((error.code(), error.details()))
        results.append(list(channel.unary_stream("/shop.S/unary_stream")(b"b")))
        results.append(channel.stream_unary("/shop.S/stream_unary")(iter([b"c", b"d"])))
        results.append(list(channel.stream_stream("/shop.S/stream_stream")(iter([b"e", b"f"]))))
        return repr(results)

    async def serve(*behaviors):
        server = grpc.aio.server()
        port = prepare(server, *behaviors)
        await server.start()
        results = await asyncio.to_thread(call, port)
        await server.stop(5)
        return results

    if sys.argv[1] == "sync":
        server = grpc.server(ThreadPoolExecutor(2))
        port = prepare(server, one, spread, gather, echo)
        server.start()
        results = call(port)
        server.stop(5).wait()
    else:
        results = asyncio.run(serve(aio_one, aio_spread, aio_gather, aio_echo))
    print(json.dumps([results, counts()]))
"""
POOLS = """
    import json, multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor

    def half(number, by=2):
        return number / by

    def outcome(call):
        try:
            return call()
        except ZeroDivisionError as error:
            return repr(error)

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        with context.Pool(1) as pool:
            results = [pool.map(half, range(4), 2), list(pool.imap(half, range(2)))]
            results += [pool.starmap(half, [(6, 3)]), outcome(lambda: pool.apply(half, [1], {"by": 0}))]
            seen = pool.apply(counts)
        with ProcessPoolExecutor(1, context) as pool:
            results += [list(pool.map(half, range(4), chunksize=2)), outcome(pool.submit(half, 1, by=0).result)]
            print(json.dumps([results, seen and [seen, pool.submit(counts).result()]]))
"""


def counted(lab, source, argument):
    command = [*lab.script(COUNTS + source), argument]
    (plain, nothing), (watched, counts) = (
        json.loads(subprocess.run(command, env=env, capture_output=True, check=True, timeout=60).stdout)
        for env in (lab.env, lab.env | loader.environment(lab.env))
    )
    assert (watched, nothing) == (plain, None)
    return counts


@pytest.mark.parametrize("server", ["sync", "aio"])
def test_grpc_calls_of_every_kind_and_only_the_servers_faults_are_failures(lab, server):
    names = ["S/unary_unary", "S/unary_stream", "S/stream_unary", "S/stream_stream"]
    assert counted(lab, GRPC, server) == [names, 5, 2]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_calls_of_pools(lab, method):
    assert counted(lab, POOLS, method) == [[["half", "counts"], 5, 1], [["half", "counts"], 2, 1]]


THREADS = """
    import json, sys, threading
    from concurrent.futures import ThreadPoolExecutor

    def double(number):
        return 2 * number

    with ThreadPoolExecutor(1) as pool:
        results = list(pool.map(double, range(3)))
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    print(json.dumps([[results, threading.active_count()], counts()]))
"""


def test_a_job_that_joins_all_its_threads_does_not_wait_for_ours(lab):
    assert counted(lab, THREADS, "") == [["double"], 3, 0]


INTERPRETERS = """
    import json, pickle, sys, types
    import concurrent.futures as futures

    class Pickling(futures.ThreadPoolExecutor):
        def submit(self, function):
            super().submit(function)
            return pickle.loads(pickle.dumps(self._work_queue.get().fn))

        def _adjust_thread_count(self):
            pass

    def seven():
        return 7

    if sys.version_info >= (3, 14):
        result = futures.InterpreterPoolExecutor(1).submit(seven).result()
    else:
        sys.modules["concurrent.futures.interpreter"] = types.SimpleNamespace(InterpreterPoolExecutor=Pickling)
        result = Pickling().submit(seven)()
    print(json.dumps([result, counts()]))
"""


def test_a_pool_of_interpreters_gets_a_function_that_it_can_pickle(lab):
    assert counted(lab, INTERPRETERS, "") is None
