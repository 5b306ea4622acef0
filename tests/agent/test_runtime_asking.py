"""Finding the runtime's socket and understanding its answer."""

import asyncio
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from agent.kubelet.cri import ask_runtime
from agent.runtime.docker import ask_docker
from probes.root import HostRoot
from probes.runtime import K3S_SOCKET, Runtime, runtime_sockets
from tests.support.runtimes import serve_cri

SOCKET = "/run/containerd/containerd.sock"
RUNC = {"containerd": {"defaultRuntimeName": "runc", "runtimes": {"runc": {"options": None}}}}


def answer(root, *served, live=True, socket=None, **more):
    server = serve_cri(root / SOCKET[1:], *served, **more)
    try:
        return asyncio.run(ask_runtime(HostRoot(str(root), live), socket))
    finally:
        server.stop(0).wait()


def test_containerd_describes_itself(short_path):
    runtimes = {"runc": {}, "nvidia": {"options": {"BinaryName": "/usr/bin/wrapper", "SystemdCgroup": True}}}
    config = {"containerd": {"defaultRuntimeName": "nvidia", "runtimes": runtimes}}
    config |= {"enableCDI": True, "cdiSpecDirs": ["/etc/cdi"]}
    assert answer(short_path, "containerd", "v1.7.24", config) == Runtime(
        "containerd", "1.7.24", SOCKET, True, ("/etc/cdi",), ("nvidia", "runc"), "nvidia", "/usr/bin/wrapper"
    )


@pytest.mark.parametrize(
    ("name", "version", "config", "cdi"),
    [
        ("containerd", "1.6.20~ds1", RUNC, False),
        ("containerd", "v1.7.2", RUNC | {"enableCDI": False}, False),
        ("containerd", "v2.2.0", RUNC, True),
        ("containerd", "v2.2.0", RUNC | {"enableCDI": None}, True),
        ("containerd", "v2.0.0", RUNC | {"enableCDI": False}, False),
        ("containerd", "v2.0.0", ["something else"], None),
        ("cri-o", "1.31.0", {"sandboxImage": "pause"}, True),
        ("docker", "28.3.0", None, False),
        ("other", "1", None, None),
    ],
)
def test_whether_cdi_is_on(short_path, name, version, config, cdi):
    assert answer(short_path, name, version, config).cdi is cdi


def test_crio_lists_its_handlers_outside_its_configuration(short_path):
    found = answer(short_path, "cri-o", "1.31.0", {}, handlers=["crun", "", "nvidia"])
    assert (found.name, found.handlers, found.default_handler) == ("crio", ("crun", "nvidia"), None)


def test_a_dead_socket_is_passed_over_unless_it_was_named(short_path):
    (stale := short_path / K3S_SOCKET[1:]).parent.mkdir(parents=True)
    stale.touch()
    assert answer(short_path, "containerd", "1.7.0").socket == SOCKET
    assert answer(short_path, "containerd", "1.7.0", socket=K3S_SOCKET) is None


def test_a_snapshot_is_not_asked(short_path):
    assert answer(short_path, "containerd", "1.7.0", live=False) is None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--container-runtime-endpoint=unix:///run/flag.sock --config /k.yaml", ["/run/flag.sock"]),
        ("--container-runtime-endpoint /run/flag.sock", ["/run/flag.sock"]),
        ("--config=/k.yaml", ["/run/file.sock"]),
        ("--config=/k.yaml --config-dir=/k.d", ["/run/json.sock"]),
        ("--container-runtime-endpoint=unix:///run/down.sock", []),
        ("--v=2", [SOCKET]),
    ],
)
def test_the_kubelets_choice_comes_first(host, arguments, expected):
    for path in (SOCKET, "/run/flag.sock", "/run/file.sock", "/run/json.sock"):
        host.write(path)
    host.write(
        "/k.yaml", "# containerRuntimeEndpoint: old\r\ncontainerRuntimeEndpoint: unix:///run/file.sock\r\n"
    )
    host.write("/k.d/10.conf", '{"kind": "x", "containerRuntimeEndpoint": "unix:///run/json.sock"}')
    host.write("/proc/7/comm", "kubelet")
    host.write("/proc/7/cmdline", "\0".join(["kubelet", *arguments.split(), ""]))
    assert runtime_sockets(HostRoot.open(host.root)) == expected


def test_docker_is_asked_on_its_own_socket(short_path):
    info = {"ServerVersion": "26.1.5", "DefaultRuntime": "runc", "Runtimes": {"runc": {}}, "CDISpecDirs": []}

    class Info(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(info).encode())

    host = HostRoot(str(short_path), live=True)
    assert asyncio.run(ask_docker(host, "/d.sock")) is None
    with socketserver.UnixStreamServer(str(short_path / "d.sock"), Info) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        found = asyncio.run(ask_docker(host, "/d.sock"))
    assert found == Runtime("docker", "26.1.5", "/d.sock", False, (), ("runc",), "runc")
