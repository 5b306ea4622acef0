"""A container runtime and its systemd unit, for fast tests. The lab has the real containerd."""

import asyncio
import json
import sys

from agent.configuration.schema import ToolkitConfig
from agent.kubelet.cri import cri
from agent.runtime.toolkit import ensure
from modules.command import Completed
from probes.root import HostRoot
from probes.runtime import Runtime
from probes.vendors import load_profiles
from tests.support.kubelet import _serve

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # a dependency of pytest before Python 3.11

CONFIG = "/etc/containerd/config.toml"
CRI = "io.containerd.grpc.v1.cri"
PROGRAM = "/usr/bin/nvidia-container-runtime"
DEBIAN = f"""\
version = 2

[plugins]
  [plugins."{CRI}"]
    [plugins."{CRI}".cni]
      bin_dir = "/usr/lib/cni"
      conf_dir = "/etc/cni/net.d"
  [plugins."io.containerd.internal.v1.opt"]
    path = "/var/lib/containerd/opt"
"""


def parse(text):
    return tomllib.loads(text.removeprefix("\ufeff"))


def serve_cri(socket, name, version, config=None, handlers=()):
    info = [] if config is None else [{"key": "config", "value": json.dumps(config)}]
    return _serve(
        socket,
        "runtime.v1.RuntimeService",
        Version=lambda _: cri.Version(name=name, version=version),
        Status=lambda request: cri.Status(
            info=info if request == b"\x08\x01" else [], handlers=[{"name": each} for each in handlers]
        ),
    )


class Machine:
    """A live host whose containerd reads its file when it starts, and at no other time."""

    def __init__(self, directory):
        self.root, self.state = directory / "host", directory / "state"
        self.root.mkdir()
        self.host = HostRoot(str(self.root), live=True)
        self.version, self.socket = "1.7.24", "/run/containerd/containerd.sock"
        self.accepts = lambda text: True
        self.has_unit, self.restarts, self.running = True, 0, None
        self.write(PROGRAM, "").chmod(0o755)

    def path(self, name=CONFIG):
        return self.root / name.lstrip("/")

    def write(self, name, text):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.path(name)

    def read(self, name=CONFIG):
        return self.path(name).read_bytes().decode()

    def start(self):
        text = self.read() if self.path().exists() else ""
        table = parse(text).get("plugins", {}).get(CRI, {})
        section = table.get("containerd", {})
        running = Runtime(
            "containerd",
            self.version,
            self.socket,
            cdi=table.get("enable_cdi", False),
            handlers=tuple(section.get("runtimes", ["runc"])),
            default_handler=section.get("default_runtime_name", "runc"),
        )
        self.running = running if self.accepts(text) and running.default_handler in running.handlers else None

    async def ask(self, *_):
        return self.running

    async def run(self, host, command, deadline):
        if "show" in command:
            return Completed(0, f"LoadState={'loaded' if self.has_unit else 'not-found'}")
        if "restart" in command:
            self.restarts += 1
            self.start()
            if not self.running:
                return Completed(1, "Job for containerd.service failed.\nSee the journal.")
        return Completed(0, "")

    def ensure(self, **settings):
        config = ToolkitConfig(**{"enabled": True} | settings)
        return asyncio.run(ensure(self.host, config, PROFILES, self.state, self.ask))


PROFILES = load_profiles([])


def make_machine(directory, monkeypatch):
    machine = Machine(directory)
    monkeypatch.setattr("modules.command.run", machine.run)
    monkeypatch.setattr("agent.runtime.restart._ANSWER_SECONDS", 0)
    return machine
