"""WSGI applications. A function with no arguments also starts its own server."""

import itertools
from pathlib import Path
from urllib.request import urlopen
from wsgiref.simple_server import make_server

from common import PORT, UPSTREAM, chosen, mark

visits = itertools.count(1)


def _hello(start_response):
    start_response("200 OK", [("Content-Length", "5")])
    return [b"hello"]


def silent_browser():
    """The server's only thread waits for a request on a connection that a browser has opened in advance."""

    def index(_environment, start_response):
        if next(visits) == 40:
            mark()
        return _hello(start_response)

    make_server("127.0.0.1", PORT, index).serve_forever()  # here: silent_browser


def calls_itself(_environment, start_response):
    """The only worker asks its own server for a token."""
    if next(visits) == 20:
        mark()
        urlopen(f"http://127.0.0.1:{PORT}/token").read()  # here: calls_itself
    return _hello(start_response)


def one_worker_stuck(_environment, start_response):
    """One of three workers waits for a service that never answers. The others serve every visitor."""
    if next(visits) > 5 and not Path("mark").exists():
        mark()
        urlopen(f"{UPSTREAM}/silent").read()  # here: one_worker_stuck
    return _hello(start_response)


def slow_upload(environment, start_response):
    """Healthy. One call reads the whole of a body, which takes minutes to arrive."""
    print(len(environment["wsgi.input"].read()))
    return _hello(start_response)


if __name__ == "__main__":
    chosen(globals())()
