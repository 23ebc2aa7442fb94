"""Flask: gives the requests that a server's adapter reports their routes and exceptions."""

from __future__ import annotations

import flask

from heartbeat.instrument import requests
from heartbeat.instrument.adapter import Adapter


class FlaskAdapter(Adapter):
    package = "flask"
    versions = ("2.2", "4")

    def install(self) -> None:
        self.wrap(flask.Flask, "full_dispatch_request", _name)
        self.wrap(flask.Flask, "handle_exception", lambda *args: requests.failed(args[-1]))


def _name(*_: object) -> None:
    if rule := flask.request.url_rule:
        requests.route(rule.rule)
