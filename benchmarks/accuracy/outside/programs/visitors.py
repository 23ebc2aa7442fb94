"""The users of a server, who are not watched. The first argument says how they behave."""

import contextlib
import http.client
import socket
import threading
import time

from common import PORT, chosen, mark

LONGEST = 400  # Seconds. No trial lasts so long.


def visit(path="/"):
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=15)
    try:
        connection.request("GET", path)
        print(time.strftime("%X"), len(connection.getresponse().read()), "bytes", flush=True)
    except OSError as error:
        print(time.strftime("%X"), error, flush=True)
        connection.close()
    return connection


def steady():
    """Two visitors a second. Each gives up after 15 s."""
    for _ in range(2 * LONGEST):
        threading.Thread(target=visit).start()
        time.sleep(0.5)


def crowd():
    """Four visitors who come again as soon as they are served."""

    def again():
        for _ in range(LONGEST):
            visit().close()

    for _ in range(4):
        threading.Thread(target=again).start()
    mark()


def few():
    for _ in range(40):
        visit().close()
        time.sleep(0.2)


def burst():
    """Some visitors, and then none. The last leaves its connection open, as a browser or a proxy does."""
    few()
    with contextlib.closing(visit()):
        mark()
        time.sleep(LONGEST)


def listeners():
    """Three visitors who wait for news that does not come, among ordinary ones."""
    connections = [http.client.HTTPConnection("127.0.0.1", PORT) for _ in range(3)]
    for connection in connections:
        connection.request("GET", "/news")
    burst()


def preconnect():
    """Among steady visitors, a browser opens a connection in case it needs one, and never uses it."""
    few()
    with socket.create_connection(("127.0.0.1", PORT)):
        steady()


def probed():
    """Steady visitors, and a load balancer that asks for /health every 5 s."""
    threading.Thread(target=steady).start()
    for _ in range(LONGEST // 5):
        visit("/health").close()
        time.sleep(5)


def subscribers():
    """Three pages that ask for news, wait for up to a minute, and ask again."""

    def again():
        connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=60)
        for _ in range(LONGEST // 45):
            connection.request("GET", "/news")
            print(connection.getresponse().read(), flush=True)

    few()
    for _ in range(3):
        threading.Thread(target=again).start()
    mark()


def uploader():
    """One visitor sends a file at 20 KB/s."""

    def pieces():
        for _ in range(2 * LONGEST):
            yield bytes(10_000)
            time.sleep(0.5)

    few()
    mark()
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("PUT", "/", pieces(), {"Content-Length": str(2 * LONGEST * 10_000)})


for _ in range(5 * LONGEST):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", PORT)):
        break
    time.sleep(0.2)
chosen(globals())()
