"""One agent with its fake host, disks, configuration, kubelet and API server."""

import fcntl
import json
import os
import socket
import struct
from contextlib import suppress

from tests.soak.api_server import NODE, ApiServer
from tests.soak.config_file import ConfigFile
from tests.soak.daemon import Daemon
from tests.soak.host import Host, mount
from tests.soak.kubelet import Kubelet

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_DISK_BYTES = 1 << 20


class Disk:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        mount("--types", "tmpfs", "--options", f"size={_DISK_BYTES}", "tmpfs", path)

    def fill(self):
        with suppress(OSError):
            (self.path / "ballast").write_bytes(bytes(_DISK_BYTES))

    def free(self):
        (self.path / "ballast").unlink()


class Rig:
    """Must run as PID 1 of new mount, network and PID namespaces, so nothing outlives that process."""

    def __init__(self, directory, cards, log):
        assert os.getpid() == 1
        mount("--types", "tmpfs", "tmpfs", directory)
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        self.host = Host(directory, cards)
        self.disks = {name: Disk(directory / name) for name in ("state", "run")}
        self.state_file = directory / "state/state.json"
        self.config = ConfigFile(directory / "etc")
        self.kubelet = Kubelet(directory / "kubelet")
        self.api = ApiServer()
        (directory / "kubeconfig").write_text(json.dumps(self.api.kubeconfig))
        self.daemon = Daemon(
            log,
            common_options=(
                *("--host-root", self.host.root, "--config", self.config.path),
                *("--state-dir", directory / "state", "--run-dir", directory / "run"),
            ),
            run_options=(
                *("--require-live", "--cdi-dir", directory / "cdi"),
                *("--kubelet-dir", self.kubelet.root, "--device-plugin-dir", self.kubelet.directory),
                *("--kubeconfig", directory / "kubeconfig", "--node-name", NODE),
            ),
        )

    def start_agent(self):
        self.host.log.attach()
        self.daemon.start()

    def kill_agent(self):
        self.daemon.kill()
        self.host.log.detach()
