"""What some programs talk to, which is not watched."""

import contextlib
import os
import signal
import socket
import socketserver
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from common import PORT, chosen, mark

LONGEST = 400  # Seconds. No trial lasts so long.


def collector():
    """It reads 30 MB of each connection, and then no more."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if self.rfile.read(30_000_000):
                time.sleep(LONGEST)

    socketserver.ThreadingTCPServer(("127.0.0.1", 8200), Handler).serve_forever()


def chat():
    """It has 30 updates. It holds each later request for 50 s."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            has_news = int(self.path.rpartition("/")[2]) < 30
            time.sleep(0.2 if has_news else 50)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'["hello"]' if has_news else b"[]")

    ThreadingHTTPServer(("127.0.0.1", 8200), Handler).serve_forever()


def echo():
    """It sends each message back: a line with its length in bytes, and then those."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while size := self.rfile.readline():
                self.wfile.write(size + self.rfile.read(int(size)))

    socketserver.ThreadingTCPServer(("127.0.0.1", 8200), Handler).serve_forever()


def feed():
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for number in range(5):
                self.wfile.write(b"line %d\n" % number)
                time.sleep(1)
            time.sleep(LONGEST)

    socketserver.ThreadingTCPServer(("127.0.0.1", 8200), Handler).serve_forever()


def datagrams():
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for number in range(100):
            sender.sendto(b"<14>line %d" % number, ("127.0.0.1", PORT))
            time.sleep(0.2)
    mark()


def _connect():
    for _ in range(5 * LONGEST):
        with contextlib.suppress(OSError):
            return socket.create_connection(("127.0.0.1", PORT))
        time.sleep(0.2)
    raise TimeoutError("the server never listened")


def metrics():
    """Three hosts keep a connection each, and send a figure once a minute."""
    hosts = [_connect() for _ in range(3)]
    mark()
    for _ in range(LONGEST // 60):
        for host in hosts:
            host.sendall(b"load 0.5 %d\n" % time.time())
            time.sleep(20)


def browsers():
    """Three pages that listen to a stream of events."""
    pages = [_connect() for _ in range(3)]
    for page in pages:
        page.sendall(b"GET /events HTTP/1.1\r\nHost: localhost\r\n\r\n")
    mark()
    for _ in range(LONGEST // 30):
        print([page.recv(4096) for page in pages], flush=True)


def records():
    """It sends 30 records of 100 bytes, and hangs up in the middle of the next."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                for size in [100] * 30 + [40]:
                    self.wfile.write(bytes(size))
                    time.sleep(0.2)

    socketserver.ThreadingTCPServer(("127.0.0.1", 8200), Handler).serve_forever()


def console():
    """The standard input of a service: it stays open, and nobody types."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            time.sleep(LONGEST)

    socketserver.ThreadingTCPServer(("127.0.0.1", 8200), Handler).serve_forever()


def gateway():
    """It sends 30 events and one that is broken. From then on it says nothing."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                for event in [b"event\n"] * 30 + [b"broken\n"]:
                    self.wfile.write(event)
                    time.sleep(0.2)
                time.sleep(LONGEST)

    socketserver.ThreadingTCPServer(("127.0.0.1", 8200), Handler).serve_forever()


def late():
    """A service that takes a minute to come up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    time.sleep(60)
    ThreadingHTTPServer(("127.0.0.1", 8200), Handler).serve_forever()


def commands():
    """It sends 25 commands through a named pipe."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo("commands")
    for number in range(25):
        Path("commands").write_text(f"command {number}\n")
        time.sleep(0.2)
    mark()


def memory_killer():
    """It kills the service of the trial when that has run for 40 s."""
    time.sleep(40)
    pid = int(Path("service.pid").read_text())
    mark(pid)
    os.kill(pid, signal.SIGKILL)


chosen(globals())()
