"""The container runtime: where it listens, and how it describes itself."""

from __future__ import annotations

import re

from msgspec import Struct
from msgspec.structs import replace

from probes.root import HostRoot

K3S_SOCKET = "/run/k3s/containerd/containerd.sock"  # RKE2's too
K0S_SOCKET = "/run/k0s/containerd.sock"
MICROK8S_SOCKET = "/var/snap/microk8s/common/run/containerd.sock"
# A stock containerd comes last: it also runs below Docker, beside whichever serves the kubelet.
KNOWN_SOCKETS = {
    K3S_SOCKET: "containerd",
    K0S_SOCKET: "containerd",
    MICROK8S_SOCKET: "containerd",
    "/run/crio/crio.sock": "crio",
    "/run/cri-dockerd.sock": "docker",
    "/run/containerd/containerd.sock": "containerd",
}
_ENDPOINT_KEY = re.compile(r"""^[^#\n]*?\bcontainerRuntimeEndpoint["']?\s*:\s*["']?([^\s"',}]+)""", re.M)


class Runtime(Struct, frozen=True):
    """What the running process does, which its configuration file may no longer say."""

    name: str  # containerd, crio or docker; any other as it calls itself
    version: str
    socket: str  # as the host names it
    cdi: bool | None = None  # None: it does not say
    cdi_directories: tuple[str, ...] = ()  # empty: it does not say
    handlers: tuple[str, ...] = ()
    default_handler: str | None = None
    default_program: str | None = None  # None: plain runc, or it does not say


def runtime_sockets(host: HostRoot) -> list[str]:
    """The CRI sockets to try, best first. If the kubelet names a socket, only that one."""
    named = _kubelet_endpoint(host)
    return [socket for socket in ([named] if named else KNOWN_SOCKETS) if host.exists(socket)]


def command_lines(host: HostRoot, command: str) -> list[list[str]]:
    """The command lines of the host's processes of this name, excluding clusters nested in containers.

    Without psutil, which would stay in memory: the daemon looks for the kubelet and the runtime from its
    start on. psutil also needs each process's `stat`, which a snapshot does not have.
    """
    processes = replace(host, recording=None).at("/proc")
    namespace = processes.link("1/ns/pid")
    return [
        (processes.text(f"{pid}/cmdline") or "").split("\0")
        for pid in processes.names(".", "[0-9]*") or ()
        if processes.text(f"{pid}/comm") == command and processes.link(f"{pid}/ns/pid") == namespace
    ]


def flag_value(arguments: list[str], *flags: str) -> str | None:
    """A flag's value. As in Go, `--flag value` equals `--flag=value`, and the last one wins."""
    found = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        name, equals, value = argument.partition("=")
        if name in flags:
            found = value if equals else following
    return found or None


def kubelet_root(host: HostRoot) -> str | None:
    """The running kubelet's --root-dir, as k0s sets it."""
    roots = (flag_value(arguments, "--root-dir") for arguments in command_lines(host, "kubelet"))
    return next((root for root in roots if root and root.startswith("/")), None)


def kubelet_config_files(host: HostRoot, arguments: list[str]) -> list[str]:
    """The kubelet's --config, then the drop-ins below its --config-dir. A later file overrides an earlier."""
    files = [file] if (file := flag_value(arguments, "--config")) else []
    if directory := flag_value(arguments, "--config-dir"):
        files += sorted(path for depth in range(3) for path in host.glob(f"{directory}/{'*/' * depth}*.conf"))
    return files


def _kubelet_endpoint(host: HostRoot) -> str | None:
    for arguments in command_lines(host, "kubelet"):
        endpoint = flag_value(arguments, "--container-runtime-endpoint")
        for file in reversed(kubelet_config_files(host, arguments)):
            if not endpoint and (match := _ENDPOINT_KEY.search(host.text(file) or "")):
                endpoint = match[1]
        if endpoint:
            return endpoint.removeprefix("unix://")
    return None
