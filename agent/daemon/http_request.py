"""One HTTP request, parsed and answered by the standard library."""

from __future__ import annotations

import gzip
import logging
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from io import BytesIO
from typing import Any
from urllib.parse import parse_qs, urlsplit

from agent.daemon.http_routes import Reply, Route

log = logging.getLogger(__name__)


class Request(BaseHTTPRequestHandler):
    """The standard library's parser and formatter, on bytes in place of a socket."""

    wfile: BytesIO
    accepted = False  # if False, `wfile` holds the error response

    def __init__(self, data: bytes) -> None:
        self.rfile, self.wfile = BytesIO(data), BytesIO()
        self.handle_one_request()

    def _accept(self) -> None:
        self.accepted = True

    do_GET = do_HEAD = do_POST = _accept

    def answer(self, route: Route) -> bytes:
        try:
            reply = route(parse_qs(urlsplit(self.path).query))
        except Exception:
            log.exception("cannot answer %s %s", self.command, urlsplit(self.path).path)
            reply = Reply(b"it failed; see the agent's log\n", HTTPStatus.INTERNAL_SERVER_ERROR)
        return self.format(reply)

    def format(self, reply: Reply) -> bytes:
        body = reply.body
        self.send_response(reply.status)
        if len(body) > 1024 and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.getvalue() + (b"" if self.command == "HEAD" else body)

    def log_message(self, format: str, *args: Any) -> None:
        return
