"""Stands in for a pager or a chat service: prints the text of each webhook that is posted to 127.0.0.1:8000."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer


class Pager(BaseHTTPRequestHandler):
    def do_POST(self):
        notice = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print("PAGE", notice["text"], flush=True)
        self.send_response_only(204)
        self.end_headers()


HTTPServer(("127.0.0.1", 8000), Pager).serve_forever()
