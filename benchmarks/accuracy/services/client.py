"""Sends tasks, as each framework's own client does: `client.py FRAMEWORK KIND...`. It prints their ids."""

import contextlib
import os
import sys
import time
import urllib.error
import urllib.request
import uuid

PORT = int(os.environ["PORT"])


def celery(kinds):
    from with_celery import resize

    return [resize.delay(kind).id for kind in kinds]


def rq(kinds):
    from redis import Redis
    from rq import Queue

    queue = Queue(connection=Redis("127.0.0.1", PORT))
    return [queue.enqueue("work.work", kind).id for kind in kinds]


def dramatiq(kinds):
    from with_dramatiq import resize

    return [resize.send(kind).message_id for kind in kinds]


def http(kinds):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for kind in kinds:
        yield (name := uuid.uuid4().hex)
        request = urllib.request.Request(
            f"http://127.0.0.1:{PORT}/resize/{kind}", headers={"X-Request-ID": name}
        )
        # A server that is starting, or replacing a process, may drop a connection that it has not begun to serve.
        for _ in range(600 if kind == "ok" else 1):
            with contextlib.suppress(OSError), direct.open(request, timeout=170):
                break
            time.sleep(0.1)


def grpc(kinds):
    import grpc

    with grpc.insecure_channel(f"127.0.0.1:{PORT}", [("grpc.enable_http_proxy", 0)]) as channel:
        resize = channel.unary_unary("/shop.Images/Resize", str.encode, bytes.decode)
        for kind in kinds:
            yield (name := uuid.uuid4().hex)
            with contextlib.suppress(grpc.RpcError):
                resize(kind, 170, [("x-request-id", name)], wait_for_ready=True)


def pool(kinds):
    with open("queue", "a") as queue:
        queue.write("".join(f"{kind}\n" for kind in kinds))
    return []


if __name__ == "__main__":
    for name in globals()[sys.argv[1]](sys.argv[2:]):
        print(name, flush=True)
