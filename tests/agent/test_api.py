"""The API client on the wire, against a server that misbehaves as real ones have."""

import asyncio
import base64
import json
import ssl
import subprocess
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import urllib3.util
from kubernetes.config import incluster_config

from agent.cluster import service, watch
from agent.cluster.api import Api, ApiError
from agent.configuration.schema import Config
from agent.configuration.settings import ClusterAccess
from tests.support.certificates import write_certificates
from tests.support.waiting import becomes


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        authorised = self.headers.get("Authorization", "").lower() == f"bearer {server.token}"
        self.send_response(200 if authorised else 401)
        self.end_headers()
        if "watch=1" not in self.path:
            self.wfile.write(
                json.dumps({"items": [], "metadata": {"resourceVersion": str(len(server.paths))}}).encode()
            )
        elif server.watch_event:
            self.wfile.write(json.dumps(server.watch_event).encode() + b"\n")
        else:
            server.closing.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    write_certificates(tmp_path, "127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.paths, server.token, server.watch_event, server.closing = [], "one", None, threading.Event()
        (tmp_path / "token").write_text("one")
        cluster = {"server": f"https://127.0.0.1:{server.server_port}", "certificate-authority": "ca.crt"}
        kubeconfig = {
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"tokenFile": "token"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        }
        server.kubeconfig = tmp_path / "kubeconfig"
        server.kubeconfig.write_text(json.dumps(kubeconfig))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def api_of(kubeconfig):
    return Api(kubeconfig, lambda *_: None)


def modules_after_a_request(kubeconfig, then=""):
    script = (
        "import pathlib, sys; from agent.cluster.api import Api;"
        f"Api(pathlib.Path(sys.argv[1])).request('GET', '/api/v1/nodes'); print(*sys.modules); {then}"
    )
    return set(subprocess.check_output([sys.executable, "-c", script, kubeconfig], text=True).split())


def test_a_request_imports_little_of_the_client_and_the_rest_still_works(server):
    rest = (
        "import kubernetes; from kubernetes.client import ApiClient;"
        "assert isinstance(ApiClient(), ApiClient) and kubernetes.watch.Watch"
    )
    modules = modules_after_a_request(server.kubeconfig, rest)
    assert "kubernetes.client.rest" in modules
    assert not modules & {"pydantic", "requests", "websocket", "oauthlib.oauth2.rfc6749", "zipfile"}


def test_an_expired_oidc_token_is_refreshed_through_the_deferred_imports(server, tmp_path):
    class Issuer(Handler):
        def do_GET(self):
            if "openid" not in self.path:
                return super().do_GET()
            return self.answer(token_endpoint=f"{issuer}/token")

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(id_token=server.token, access_token="access", refresh_token="next")

        def answer(self, **fields):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body := json.dumps(fields).encode())))
            self.end_headers()
            self.wfile.write(body)

    server.RequestHandlerClass, issuer = Issuer, f"https://127.0.0.1:{server.server_port}"
    claims = base64.urlsafe_b64encode(b'{"exp": 1}').decode().rstrip("=")
    oidc = {"id-token": f"e30.{claims}.e30", "refresh-token": "old", "client-id": "a", "client-secret": "b"}
    oidc |= {"idp-issuer-url": issuer, "idp-certificate-authority": str(tmp_path / "ca.crt")}
    kubeconfig = json.loads(server.kubeconfig.read_text())
    kubeconfig["users"][0]["user"] = {"auth-provider": {"name": "oidc", "config": oidc}}
    server.kubeconfig.write_text(json.dumps(kubeconfig))
    assert {"pydantic", "requests"} <= modules_after_a_request(server.kubeconfig)


def test_renewing_the_client_under_a_watch_leaves_no_idle_connection(server, monkeypatch):
    class KeepAlive(Handler):
        protocol_version = "HTTP/1.1"

        def handle(self):
            connections.add(self)
            with suppress(OSError):
                super().handle()
            connections.discard(self)

        def do_GET(self):
            body = b'{"metadata": {"resourceVersion": "1"}}\n'
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            ending = b"" if "watch=1" in self.path else b"0\r\n\r\n"
            self.wfile.write(b"%x\r\n%s\r\n%s" % (len(body), body, ending))

    connections, server.RequestHandlerClass = set(), KeepAlive
    api = api_of(server.kubeconfig)
    with closing(api.watch("/api", {}, 60)) as events:
        next(events)
        api.request("GET", "/api")
        monkeypatch.setattr("agent.cluster.api._CREDENTIALS_LIFETIME", -1)
        api.request("GET", "/api")
        becomes(lambda: len(connections), 2, 10)  # the watch's connection and the new client's


def test_in_cluster_credentials_are_sent(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    assert api_of(None).request("GET", "/api")["items"] == []


def test_a_rotated_token_is_read_after_one_refusal(server, tmp_path):
    api = api_of(server.kubeconfig)
    api.request("GET", "/api")
    server.token = "two"
    with pytest.raises(ApiError, match="401"):
        api.request("GET", "/api")
    (tmp_path / "token").write_text("two")
    assert api.request("GET", "/api")["items"] == []


def test_only_the_strict_certificate_checks_are_relaxed(server, tmp_path, monkeypatch):
    def as_in_python_313(create=urllib3.util.create_urllib3_context):
        context = create()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(urllib3.util, "create_urllib3_context", as_in_python_313)
    assert api_of(server.kubeconfig).request("GET", "/api")["items"] == []

    kubeconfig = server.kubeconfig.read_text()
    server.kubeconfig.write_text(kubeconfig.replace('"server"', '"tls-server-name": "other", "server"'))
    with pytest.raises(ApiError, match="mismatch"):
        api_of(server.kubeconfig).request("GET", "/api")
    server.kubeconfig.write_text(kubeconfig)
    write_certificates(tmp_path, "127.0.0.1")
    with pytest.raises(ApiError, match="certificate verify failed"):
        api_of(server.kubeconfig).request("GET", "/api")


@pytest.mark.parametrize(
    "event", [None, {"status": "ok"}, {"type": "ERROR", "object": {"code": 410, "message": "too old"}}]
)
def test_a_silent_or_expired_watch_starts_over_from_a_fresh_list(server, monkeypatch, event):
    monkeypatch.setattr(watch, "WATCH_SILENCE", 0.2)
    server.watch_event = event

    async def watch_twice():
        cluster = service.ClusterService(
            ClusterAccess("a", server.kubeconfig), Config(), lambda: None, lambda *_: None
        )
        task = asyncio.create_task(cluster.watch())
        for _ in range(400):
            await asyncio.sleep(0.05 * (len(server.paths) < 4))
        task.cancel()

    asyncio.run(watch_twice())
    assert ["watch=1" in path for path in server.paths[:4]] == [False, True, False, True]
    assert "resourceVersion=3" in server.paths[3]


def test_a_watch_without_events_ends_without_an_error(server):
    assert list(api_of(server.kubeconfig).watch("/api", {}, silence=0.2)) == []


def test_a_server_that_is_no_api_server_is_an_ordinary_error(server):
    server.watch_event = {"status": "ok"}
    with pytest.raises(ApiError, match="is this an API server"):
        api_of(server.kubeconfig).request("GET", "/api", {"watch": "1"})


def test_a_malformed_kubeconfig_is_named(tmp_path):
    (tmp_path / "kubeconfig").write_text("clusters: 5")
    with pytest.raises(ApiError, match="kubeconfig cannot be used"):
        api_of(tmp_path / "kubeconfig").request("GET", "/api")
