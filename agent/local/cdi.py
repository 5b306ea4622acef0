"""CDI specs, as files that container runtimes read."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.allocation.offer import CdiHook, CdiSpec, Mount
from agent.local.files import write_if_changed

OWN_SPECS = "accelnode.io-*.json"
COMPATIBLE = ".compat"  # suffix of a spec's copy under the CDI kind that the vendor's own tools use
_VERSION = "0.5.0"  # the oldest that lets a name start with a digit; a runtime refuses one newer than itself


def spec_path(directory: Path, name: str) -> Path:
    return directory / OWN_SPECS.replace("*", name)


def spec_json(spec: CdiSpec) -> dict[str, Any]:
    devices = [(name, _edits(each.nodes, (), each.env)) for each in spec.devices for name in each.names]
    if everything := [node for each in spec.devices if each.whole for node in each.nodes]:
        devices.append(("all", _edits(everything, (), {})))
    shared = _edits(spec.shared_nodes, spec.mounts, spec.env)
    for node in (each for each in shared.get("deviceNodes", ()) if each["path"] in spec.renamed):
        node.update(hostPath=node["path"], path=spec.renamed[node["path"]])
    if spec.hooks:
        shared["hooks"] = list(map(_hook, spec.hooks))
    return {
        "cdiVersion": _VERSION,
        "kind": spec.kind,
        "devices": [{"name": name, "containerEdits": edits} for name, edits in devices],
        **({"containerEdits": shared} if shared else {}),
    }


def _hook(hook: CdiHook) -> dict[str, Any]:
    arguments = [os.path.basename(hook.path), *hook.arguments]
    return {"hookName": "createContainer", "path": hook.path, "args": arguments, **_edits((), (), hook.env)}


def _edits(nodes: Iterable[str], mounts: Iterable[Mount], env: Mapping[str, str]) -> dict[str, Any]:
    edits = {
        "env": [f"{key}={value}" for key, value in env.items()],
        # No major or minor number: the runtime reads them from the host, so a reload leaves none stale.
        "deviceNodes": [{"path": path, "permissions": "rw"} for path in nodes],
        "mounts": [
            {
                "hostPath": mount.host_path,
                "containerPath": mount.container_path,
                "options": ["rw" if mount.writable else "ro", "nosuid", "nodev", "rbind", "rprivate"],
            }
            for mount in mounts
        ],
    }
    return {key: values for key, values in edits.items() if values}


def publish_specs(directory: Path, specs: Mapping[str, CdiSpec | None]) -> None:
    """Writes the specs. None removes one: a container should fail rather than get an old driver's files."""
    for name, spec in sorted(specs.items(), key=lambda pair: pair[1] is not None):
        if spec is None:
            spec_path(directory, name).unlink(missing_ok=True)
            continue
        _write(spec_path(directory, name), spec)
        copy = spec_path(directory, name + COMPATIBLE)
        if name + COMPATIBLE not in specs and (kind := _kind_of(copy)):
            _write(copy, replace(spec, kind=kind))


def _write(path: Path, spec: CdiSpec) -> None:
    write_if_changed(path, msgspec.json.format(msgspec.json.encode(spec_json(spec)), indent=1) + b"\n")


def _kind_of(path: Path) -> str | None:
    try:
        return str(json.loads(path.read_bytes())["kind"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
