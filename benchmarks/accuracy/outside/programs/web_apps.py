"""Small web servers, and those who talk to them."""

import contextlib
import http.server
import itertools
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen
from wsgiref.simple_server import demo_app, make_server

from common import PORT, chosen, mark


def _connect():
    for _ in range(1500):
        with contextlib.suppress(OSError):
            return socket.create_connection(("127.0.0.1", PORT))
        time.sleep(0.2)
    raise TimeoutError("the server never listened")


def flask_site():
    import flask

    app = flask.Flask(__name__)
    app.get("/")(lambda: "hello")
    app.run("127.0.0.1", PORT)


def unread_access_log():
    """A test suite starts Flask with a pipe for its log and never reads it, until the server cannot answer."""
    subprocess.Popen([sys.executable, __file__, "flask_site"], stderr=subprocess.PIPE)
    _connect().close()
    for number in itertools.count():
        if number == 30:
            mark()
        token = "t" * (10 if number < 30 else 40_000)
        print(urlopen(f"http://127.0.0.1:{PORT}/?token={token}").read())  # here: unread_access_log
        time.sleep(0.2)


def junk_requests(environment, start_response):
    """For gunicorn. Every thread comes to wait for a body that was announced and is never sent."""
    if environment["REQUEST_METHOD"] == "POST":
        mark()
    environment["wsgi.input"].read()  # here: junk_requests
    start_response("200 OK", [("Content-Length", "5")])
    return [b"hello"]


def junk_sender():
    """Not watched: it sends the junk of `junk_requests`."""
    _connect().close()
    urlopen(f"http://127.0.0.1:{PORT}/").read()
    time.sleep(10)
    callers = [_connect() for _ in range(4)]
    for caller in callers:
        caller.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n")
    time.sleep(400)


def demo():
    """Healthy. The standard library's WSGI server, after its last visitor."""
    with make_server("127.0.0.1", PORT, demo_app) as server:
        server.serve_forever()


def file_server():
    """Healthy. Its only thread sends a large file to a slow reader."""
    with Path("film").open("wb") as film:
        film.truncate(200_000_000)
    http.server.HTTPServer(("127.0.0.1", PORT), http.server.SimpleHTTPRequestHandler).serve_forever()


def slow_reader():
    """Not watched: it reads the file of `file_server` at 200 KB/s."""
    _connect().close()
    with urlopen(f"http://127.0.0.1:{PORT}/film") as film:
        mark()
        for _ in range(4000):
            film.read(20_000)
            time.sleep(0.1)


def job_service():
    """Not watched: it says that its job runs for five minutes, and then that it is done."""
    end = time.monotonic() + 300

    def status(_environment, start_response):
        start_response("200 OK", [])
        return [b'"running"' if time.monotonic() < end else b'"done"']

    make_server("127.0.0.1", 8200, status).serve_forever()


if __name__ == "__main__":
    chosen(globals())()
