"""A stand-in for the API server that fails in chosen ways, and records every request."""

import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

Request = namedtuple("Request", "verb resource path body at")
Answer = namedtuple("Answer", "code body headers", defaults=({},))
Stream = namedtuple("Stream", "events stays_open", defaults=(False,))


def status(code, message="refused", **details):
    return {"kind": "Status", "status": "Failure", "code": code, "message": message, "details": details}


def refusal(code, retry_after=None, **more):
    return Answer(code, status(code, **more), {"Retry-After": retry_after} if retry_after else {})


def error_event(code, **details):
    return Stream([{"type": "ERROR", "object": status(code, **details)}])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        server, url = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        verb = ("watch" if "watch=1" in url.query else "read") if self.command == "GET" else "write"
        request = Request(verb, url.path.rpartition("/")[2], url.path, body, server.clock())
        answer = server.fault(request) or server.sound_answer(request)
        server.requests.append(request)
        if isinstance(answer, Stream):
            self.begin(200, {"Transfer-Encoding": "chunked"})
            for event in answer.events:
                line = json.dumps(event).encode() + b"\n"
                for part in (line[:9], line[9:]):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            if answer.stays_open:
                server.closing.wait()
            self.wfile.write(b"0\r\n\r\n")
        else:
            data = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
            self.begin(answer.code, {"Content-Length": len(data), **answer.headers})
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def begin(self, code, headers):
        self.send_response_only(code)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()


class FailingApi(ThreadingHTTPServer):
    """`fault` is called with each request, and returns an Answer, a Stream, or None to answer normally."""

    def __init__(self, directory, clock):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.clock, self.closing = clock, threading.Event()
        self.requests, self.items, self.fault = [], {}, lambda _: None
        self.kubeconfig = directory / "kubeconfig"
        kubeconfig = {
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "a", "user": {"token": "any"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def sound_answer(self, request):
        if request.verb == "watch":
            return Stream([], stays_open=True)
        if request.verb == "read":
            items = self.items.get(request.resource, [])
            return Answer(200, {"items": items, "metadata": {"resourceVersion": "1"}})
        body = request.body or {}
        return Answer(200, body | {"metadata": body.get("metadata", {}) | {"resourceVersion": "2"}})

    def sent(self, verb):
        return [request for request in self.requests if request.verb == verb]

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
