"""Flask: gives the requests that a server's adapter reports their routes and exceptions."""

from __future__ import annotations

import flask

from heartbeat.instrument import requests
from heartbeat.instrument.adapter import Adapter


class FlaskAdapter(Adapter):
    package = "flask"
    versions = ("2.2", "4")

    def install(self) -> None:
        current_request = flask.request._get_current_object  # The proxy is slow.

        def name(*_: object) -> None:
            if rule := current_request().url_rule:
                requests.route(rule.rule)

        self.wrap(flask.Flask, "full_dispatch_request", name)
        self.wrap(flask.Flask, "handle_exception", lambda *args: requests.failed(args[-1]))
