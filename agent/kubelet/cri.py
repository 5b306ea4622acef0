"""Asks the running container runtime for its version and configuration, over CRI."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agent.concurrency.threads import in_thread
from agent.kubelet.deadline import in_time
from agent.kubelet.wire import Messages, call
from probes.root import HostRoot
from probes.runtime import Runtime, runtime_sockets
from probes.text import safe_name

_DEADLINE = 3.0

cri = Messages(
    "runtime.v1",
    Empty={},
    Version={2: "name string", 3: "version string"},
    StatusRequest={1: "verbose bool"},
    Status={2: "info Pair[]", 3: "handlers Handler[]"},
    Pair={1: "key string", 2: "value string"},
    Handler={1: "name string"},
)


class _Options(Struct, rename="pascal"):
    binary_name: str = ""


class _Handler(Struct):
    options: _Options | None = None


class _Handlers(Struct, rename="camel"):
    default_runtime_name: str = ""
    runtimes: dict[str, _Handler] | None = None


class _CrioHandler(Struct, rename="pascal"):
    runtime_path: str = ""


class _Crio(Struct, rename="pascal"):
    default_runtime: str = ""
    runtimes: dict[str, _CrioHandler] | None = None
    cdi_directories: list[str] | None = msgspec.field(name="CDISpecDirs", default=None)


class _Config(Struct):
    """The verbose status is each runtime's own structure as JSON."""

    containerd: _Handlers | None = None
    cdi: bool | None = msgspec.field(name="enableCDI", default=None)
    cdi_directories: list[str] | None = msgspec.field(name="cdiSpecDirs", default=None)
    crio: _Crio | None = None


async def ask_runtime(host: HostRoot, socket: str | None) -> Runtime | None:
    """Describes the runtime at `socket`, or else the kubelet's runtime. None if nothing answers."""
    if not host.live:
        return None
    paths = await in_thread(lambda: in_time(("runtime", host.directory, socket), lambda: _find(host, socket)))
    for each, path in (paths or {}).items():
        try:
            service = "/runtime.v1.RuntimeService"
            version = await call(path, f"{service}/Version", cri.Empty(), cri.Version, _DEADLINE)
            verbose = cri.StatusRequest(verbose=True)
            status = await call(path, f"{service}/Status", verbose, cri.Status, _DEADLINE)
        except grpc.RpcError:
            continue
        if version is not None and status is not None:  # gRPC returns None for a reply that did not parse
            return _describe(each, version, status)
    return None


def _find(host: HostRoot, socket: str | None) -> dict[str, Path]:
    """Maps each socket to ask, as the host names it, to its path for this process."""
    paths = {}
    for each in [socket] if socket else runtime_sockets(host):
        with suppress(OSError):
            paths[each] = host.locate(each)
    return paths


def _describe(socket: str, version: Any, status: Any) -> Runtime:
    name = safe_name(version.name).replace("cri-o", "crio")
    runtime = Runtime(
        name,
        safe_name(version.version).removeprefix("v"),
        socket,
        cdi={"crio": True, "docker": False}.get(name),  # cri-dockerd passes no CDI devices on
        handlers=tuple(sorted(each.name for each in status.handlers if each.name)),
    )
    info = {pair.key: pair.value for pair in status.info}
    try:
        config = msgspec.json.decode(info.get("config", ""), type=_Config)
    except (msgspec.DecodeError, RecursionError):
        return runtime
    if containerd := config.containerd:
        # enableCDI came with containerd 1.7, and defaults to true from 2.0.
        cdi = not runtime.version.startswith("1.") if config.cdi is None else config.cdi
        programs = {
            handler: each.options.binary_name if each.options else ""
            for handler, each in (containerd.runtimes or {}).items()
        }
        runtime = replace(runtime, cdi=cdi, cdi_directories=tuple(config.cdi_directories or ()))
        return _with_handlers(runtime, programs, containerd.default_runtime_name)
    if crio := config.crio:
        programs = {handler: each.runtime_path for handler, each in (crio.runtimes or {}).items()}
        runtime = replace(runtime, cdi_directories=tuple(crio.cdi_directories or ()))
        return _with_handlers(runtime, programs, crio.default_runtime)
    return runtime


def _with_handlers(runtime: Runtime, programs: dict[str, str], default: str) -> Runtime:
    program = programs.get(default, "")
    return replace(
        runtime,
        handlers=tuple(sorted(programs)) or runtime.handlers,
        default_handler=default or None,
        default_program=None if program.rpartition("/")[2] in ("", "runc", "crun") else program,
    )
