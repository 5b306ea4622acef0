"""An API server with one Node: list, watch and server-side apply, and the ways in which they fail."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

NODE = "soak"
_APPLIED = ("labels", "annotations")


def _status(code):
    return {"kind": "Status", "status": "Failure", "code": code, "message": "the soak says no"}


class ApiServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.errors = []  # the status codes of the next answers; 200 sends HTML, as a proxy might
        self.down = False
        self._changed = threading.Condition()
        self._version = 1
        self._applied = {}  # by field manager
        self._conditions = []
        self._watch_endings = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def kubeconfig(self):
        return {
            "current-context": "soak",
            "contexts": [{"name": "soak", "context": {"cluster": "soak", "user": "soak"}}],
            "clusters": [{"name": "soak", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "soak", "user": {"token": "soak"}}],
        }

    @property
    def node(self):
        with self._changed:
            metadata = {"name": NODE, "uid": NODE, "resourceVersion": str(self._version), "managedFields": []}
            metadata |= {part: {} for part in _APPLIED}
            for manager, applied in self._applied.items():
                owned = {f"f:{part}": {f"f:{key}": {} for key in applied[part]} for part in _APPLIED}
                metadata["managedFields"].append({"manager": manager, "fieldsV1": {"f:metadata": owned}})
                for part in _APPLIED:
                    metadata[part] |= applied[part]
            return {"kind": "Node", "metadata": metadata, "status": {"conditions": self._conditions}}

    def apply(self, manager, body):
        with self._changed:
            before = self.node
            if "status" in body:
                self._conditions = body["status"]["conditions"]
            else:
                self._applied[manager] = {part: body["metadata"].get(part, {}) for part in _APPLIED}
            self._version += self.node != before
            self._changed.notify_all()
            return self.node

    def strip_labels(self):
        with self._changed:
            for manager in self._applied:
                self.apply(manager, {"metadata": {}})

    def end_watches(self, code=None):
        with self._changed:
            self._watch_endings.append(code)
            self._changed.notify_all()

    def watch(self, version):
        endings = len(self._watch_endings)
        while not self.down:
            with self._changed:
                while str(self._version) == version and len(self._watch_endings) == endings:
                    self._changed.wait()
            if len(self._watch_endings) > endings:
                if code := self._watch_endings[endings]:
                    yield {"type": "ERROR", "object": _status(code)}
                return
            node = self.node
            version = node["metadata"]["resourceVersion"]
            yield {"type": "MODIFIED", "object": node}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):  # the agent was killed
            super().handle()

    def log_message(self, *_):
        pass

    def _answer(self):
        server, url = self.server, urlsplit(self.path)
        query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.down or not (body or self.command == "GET"):
            self.close_connection = True
        elif code := self._next_error():
            self._send(code, "<html>" if code == 200 else _status(code))
        elif self.command == "PATCH":
            self._send(200, server.apply(query["fieldManager"], json.loads(body)))
        elif url.path.endswith("/events"):
            self._send(201, {"kind": "Event", "metadata": {"resourceVersion": "1"}})
        elif url.path != "/api/v1/nodes":
            self._send(404, _status(404))
        elif "watch" in query:
            self._stream(server.watch(query["resourceVersion"]))
        else:
            node = server.node
            self._send(
                200, {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "items": [node]}
            )

    do_GET = do_PATCH = do_POST = _answer

    def _next_error(self):
        with suppress(IndexError):
            return self.server.errors.pop()
        return None

    def _send(self, code, answer):
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(data)))
        if code == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, events):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            line = f"{json.dumps(event)}\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")
