"""Django: gives the requests that a server's adapter reports their routes and exceptions."""

from __future__ import annotations

import sys

from django.core import signals
from django.core.handlers.base import BaseHandler

from heartbeat.instrument import requests
from heartbeat.instrument.adapter import Adapter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class DjangoAdapter(Adapter):
    package = "django"
    versions = ("4.2", "7")

    def install(self) -> None:
        self.wrap(BaseHandler, "resolve_request", after=_name)
        failed = self.guard(lambda **_: requests.failed(sys.exc_info()[1]))
        signals.got_request_exception.connect(failed, weak=False)


def _name(_: object, match: Any, error: BaseException | None) -> None:
    if match is not None:
        requests.route("/" + match.route.removeprefix("^"))
