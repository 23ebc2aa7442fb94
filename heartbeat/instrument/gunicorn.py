"""gunicorn: the master, and the requests of its sync and gthread workers.

Its own hooks belong to the configuration, which a SIGHUP replaces and the user may have set, so classes are patched.
"""

from __future__ import annotations

import functools
import os
import sys
import threading

from heartbeat.instrument import requests
from heartbeat.instrument.requests import Request
from heartbeat.instrument.service import REVIEW_SECONDS, ServiceAdapter, next_slot
from heartbeat.worker import work

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WATCHED_WORKERS = ("gunicorn.workers.sync", "gunicorn.workers.gthread")


class GunicornAdapter(ServiceAdapter):
    package = "gunicorn"
    versions = ("21", "28")

    def install(self) -> None:
        from gunicorn.arbiter import Arbiter
        from gunicorn.http import wsgi
        from gunicorn.workers.base import Worker

        self._slots: dict[int, int] = {}  # By the worker's age, which is its serial number.
        self._open: set[Request] = set()
        self.wrap(Arbiter, "start", self._start_master)
        self.wrap(Arbiter, "spawn_worker", self._choose_slot)
        self.wrap(Arbiter, "reap_workers", _tell_exits)
        self.wrap(
            Worker,
            "init_process",
            lambda worker: self.serve_in_pool(self._slots.get(worker.age)),
            _tell_error,
        )
        self.wrap(
            Worker, "load_wsgi", lambda worker: (worker, work.enter("start-up", patient=True)), self._loaded
        )
        self.patch(wsgi, "create", _keeping_response)
        self.when_imported(_WATCHED_WORKERS[0], lambda module: self._hook(module.SyncWorker, 2))
        self.when_imported(_WATCHED_WORKERS[1], lambda module: self._hook(module.ThreadWorker, 1))

    def _start_master(self, _: object) -> None:
        self.supervise()
        self.stop_by_signal()

    def _choose_slot(self, arbiter: Any) -> None:
        ages = sorted(worker.age for worker in list(arbiter.WORKERS.values()))
        self._slots = {age: self._slots[age] for age in ages if age in self._slots}
        self._slots[arbiter.worker_age + 1] = next_slot(list(self._slots.values()), arbiter.num_workers)

    def _loaded(self, token: Any, *_: object) -> None:
        worker, phase = token
        work.leave(phase)
        if any(kind.__module__ in _WATCHED_WORKERS for kind in type(worker).__mro__):
            self.every(REVIEW_SECONDS, self._review)
        elif not work.explicit():
            work.life_only(True)  # Until another adapter, such as uvicorn's, sees its requests.

    def _hook(self, worker: type, position: int) -> None:
        def begin(*args: Any) -> Request:
            request_id = ""
            for name, value in args[position].headers:
                if name == "X-REQUEST-ID":
                    request_id = value
            request = Request(request_id)
            request.thread = threading.get_ident()
            requests.current.set(request)
            self._open.add(request)
            return request

        self.wrap(worker, "handle_request", begin, self._end)

    def _end(self, request: Request, _: object, error: BaseException | None) -> None:
        self._open.discard(request)
        requests.current.set(None)
        request.status = getattr(request.response, "status_code", None) or 0
        if error is None:
            request.end()
        elif isinstance(error, SystemExit):
            request.end("its process was told to exit, as by gunicorn's timeout" if error.code else None)
        elif isinstance(error, StopIteration):
            request.end(error.__context__)  # How gunicorn passes on an error after the response has begun.
        else:
            # A client that has gone away is no failure of the server's.
            request.end(None if self._is_gunicorns(_innermost(error)) else error)

    def _review(self) -> None:
        """A response that grows is progress. So is waiting for a slow client, or for the next event of a stream."""
        for request in list(self._open):
            response = request.response
            if response is None:
                continue
            sent, request.sent = request.sent, response.sent
            stream = any(str(value).startswith(requests.EVENT_STREAM) for _, value in response.headers)
            if (
                sent != response.sent
                or stream
                or self._is_gunicorns(sys._current_frames().get(request.thread))
            ):
                work.renew(request.finish)

    def _is_gunicorns(self, frame: Any) -> bool:
        """Whether the frame is gunicorn reading from the client or writing to it."""
        while frame is not None and frame.f_globals.get("__name__") in ("socket", "ssl", "selectors"):
            frame = frame.f_back
        return frame is not None and frame.f_globals.get("__name__", "").startswith(
            ("gunicorn.http", "gunicorn.util")
        )


def _innermost(error: BaseException) -> Any:
    trace = error.__traceback__ if isinstance(error, OSError) else None
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace and trace.tb_frame


def _keeping_response(create: Any) -> Any:
    """This runs for each request and cannot fail, so it goes without the cost of a guard."""

    @functools.wraps(create)
    def keep(*args: Any, **kwargs: Any) -> Any:
        made = create(*args, **kwargs)
        if (request := requests.current.get()) and type(made) is tuple and made:
            request.response = made[0]
        return made

    return keep


def _tell_error(token: object, result: object, error: BaseException | None) -> None:
    if isinstance(error, Exception):
        work.dying_of(error)


def _tell_exits(arbiter: Any) -> None:
    """Looks at the status of each worker that has ended, and leaves it for gunicorn to collect."""
    for pid in list(arbiter.WORKERS):
        try:
            ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            continue
        if ended is not None:
            work.child_ended(pid, ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)
