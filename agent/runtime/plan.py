"""Plans which keys of which file to edit, to give containerd, CRI-O or Docker the wanted settings."""

from __future__ import annotations

import difflib
import os
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent.runtime.documents import ConfigFile
from agent.runtime.toml import Keys, Tree
from agent.runtime.wanted import Handler, RefusedError, Wanted, is_program, release
from modules.command import find_program
from modules.verdict import failed
from probes.document import DocumentError, Section
from probes.root import HostRoot
from probes.runtime import Runtime, command_lines, flag_value

FILES = {
    "containerd": "/etc/containerd/config.toml",
    "crio": "/etc/crio/crio.conf.d/99-accelnode.conf",
    "docker": "/etc/docker/daemon.json",
}
_CRI_TABLES = {  # by the file's version
    1: "cri",
    2: "io.containerd.grpc.v1.cri",
    3: "io.containerd.cri.v1.runtime",
    4: "io.containerd.cri.v1.runtime",
}
_SHIM = "io.containerd.runc.v2"
_MAX_IMPORTS = 100
_MAX_PATTERNS = 1000
# Parts of the socket's or the file's path -> (who generates that file, where to make changes instead).
_GENERATED = {
    ("/k3s/", "/rke2/"): (
        "k3s or rke2",
        "/var/lib/rancher/{k3s,rke2}/agent/etc/containerd: in a drop-in in config-v3.toml.d, "
        "if config.toml imports that, or else in a template",
    ),
    ("/k0s/",): ("k0s", "a file in /etc/k0s/containerd.d"),
    ("/microk8s/",): ("microk8s", "/var/snap/microk8s/current/args/containerd-template.toml"),
    ("/etc/cri/",): ("Talos", "/etc/cri/conf.d/20-customization.part, through machine.files"),
    ("/nix/store/",): ("NixOS", "virtualisation.containerd.settings"),
}


class Edit(Section, frozen=True):
    keys: Keys
    new: Any
    old: Any = None  # None: the key was absent
    new_tables: int = 0  # how many of the key's parent tables were absent
    chosen_by: Keys | None = None  # the default runtime's key; an undo keeps a handler that it names
    scaffold: bool = False  # a supporting key; an undo keeps it while its table has other keys


class Plan(Struct, frozen=True):
    before: ConfigFile
    after: ConfigFile
    edits: tuple[Edit, ...] = ()
    main_file: str | None = None  # containerd's main file, which may import the edited one

    def set(self, keys: Keys, value: Any, *, chosen_by: Keys | None = None, scaffold: bool = False) -> Plan:
        if (old := self.after.get(keys)) == value:
            return self
        new_tables = sum(self.after.get(keys[:depth]) is None for depth in range(1, len(keys)))
        edit = Edit(keys, value, old, new_tables, chosen_by, scaffold)
        return replace(self, after=self.after.put(keys, value), edits=(*self.edits, edit))

    def diff(self) -> str:
        files = self.before, self.after
        old, new = (file.text.splitlines() for file in files)
        names = [os.devnull if file.data is None else file.path for file in files]
        return "\n".join(difflib.unified_diff(old, new, names[0], names[1], lineterm=""))


def make_plan(host: HostRoot, name: str, path: str | None, wanted: Wanted, running: Runtime | None) -> Plan:
    if name == "containerd":
        path = path or _given_file(host, "containerd", "--config", "-c") or FILES[name]
        _refuse_generated(f"{path} {running.socket if running else ''}")
        return _containerd(host, ConfigFile.read(host, path, "toml"), wanted, release(running))
    if name == "crio":
        return _crio(host, ConfigFile.read(host, path or FILES[name], "toml"), wanted.handler)
    path = path or _given_file(host, "dockerd", "--config-file") or FILES[name]
    return _docker(host, ConfigFile.read(host, path, "json"), wanted, release(running))


def _given_file(host: HostRoot, command: str, *flags: str) -> str | None:
    paths = (flag_value(arguments, *flags) for arguments in command_lines(host, command))
    # Docker may run a containerd of its own, from a file that it writes below /run.
    return next((path for path in paths if path and "/run/docker/" not in path), None)


def _refuse_generated(paths: str) -> None:
    for marks, (owner, instead) in _GENERATED.items():
        if any(mark in paths for mark in marks):
            message = f"{owner} generates containerd's configuration, so an edit would be lost"
            raise RefusedError(failed("runtime-config-generated", message, f"Make the change in {instead}."))


def _containerd(host: HostRoot, main: ConfigFile, wanted: Wanted, running: tuple[int, int] | None) -> Plan:
    merges = running >= (2, 0) if running else (_stated_version(main) or 1) >= 3
    version = _version(main, merges)
    files = _with_imports(host, main)
    for file in files:
        if {*_CRI_TABLES.values()} & {*_strings(file, "disabled_plugins")}:
            raise DocumentError(f"{file.path}: disabled_plugins turns off CRI, which Kubernetes needs")
    # Imports win. containerd 1 takes a plugin's whole table from the last file that has it; 2 merges them.
    tables = [(file, ("plugins", _CRI_TABLES[_stated_version(file) or version])) for file in files]
    having = [(file, cri) for file, cri in tables if file.get(cri) is not None] or tables[:1]
    target, cri = having[-1]
    effective: Tree = {}
    for file, keys in having if merges else having[-1:]:
        for name in file.table(*keys, "containerd", "runtimes"):
            file.table(*keys, "containerd", "runtimes", name, "options")  # refuses what is not a table
        effective = _merged(effective, file.table(*keys))

    plan = Plan(target, target, main_file=main.path)
    if target is main and version > 1:
        plan = plan.set(("version",), version, scaffold=True)
    if wanted.cdi and effective.get("enable_cdi", merges) is not True:
        plan = plan.set((*cri, "enable_cdi"), True)
    if wanted.handler:
        section = effective.get("containerd", {})
        plan = _containerd_handler(host, plan, (*cri, "containerd"), section, wanted.handler)
    if plan.edits and merges and version == 1:
        raise DocumentError(f"{main.path}: containerd 2 ignores CRI settings in a version 1 file; convert it")
    return plan if any(not edit.scaffold for edit in plan.edits) else Plan(target, target)


def _containerd_handler(host: HostRoot, plan: Plan, at: Keys, section: Tree, handler: Handler) -> Plan:
    runtimes, chooser = section.get("runtimes", {}), (*at, "default_runtime_name")
    keys, default = (*at, "runtimes", handler.name), str(section.get("default_runtime_name", "runc"))
    if handler.name not in runtimes:
        if default == "runc" and "runc" not in runtimes:
            # In containerd 1 the first handler in the file displaces the built-in one.
            plan = plan.set((*at, "runtimes", "runc"), {"runtime_type": _SHIM}, scaffold=True)
        # Without runc's SystemdCgroup, the handler would disagree with the kubelet about cgroups.
        models = (runtimes.get(name, {}) for name in (default, "runc"))
        model: Tree = next((each for each in models if each and each.get("runtime_type", _SHIM) == _SHIM), {})
        table = _merged(model, {"runtime_type": _SHIM, "options": {"BinaryName": handler.program}})
        plan = plan.set(keys, table, chosen_by=chooser)
    elif not _works(host, runtimes[handler.name].get("options", {}).get("BinaryName")):
        plan = plan.set((*keys, "options", "BinaryName"), handler.program)
    return plan.set(chooser, handler.name) if handler.default and default != handler.name else plan


def _stated_version(file: ConfigFile) -> int | None:
    version = file.tree.get("version")
    if version is not None and (type(version) is not int or version not in _CRI_TABLES):
        raise DocumentError(f"{file.path}: version is {version!r}, not a number from 1 to {max(_CRI_TABLES)}")
    return version


def _version(main: ConfigFile, merges: bool) -> int:
    """Returns the configuration version to write in.

    A file without `version` is version 1, unless nothing in it depends on the version.
    """
    stated = _stated_version(main)
    if (stated or 1) == 1 and (long := [name for name in main.table("plugins") if "." in name]):
        raise DocumentError(f"{main.path}: the table {long[0]} needs `version = 2` or later at the top")
    if stated:
        return stated
    if any(main.tree.get(key) for key in ("plugins", "disabled_plugins", "required_plugins", "imports")):
        return 1
    return 3 if merges else 2


def _with_imports(host: HostRoot, main: ConfigFile) -> list[ConfigFile]:
    """Returns `main` and the files that it imports, in the order in which containerd reads them.

    From 2.2 containerd prints a default for `imports`, but follows only those written in a file.
    """
    files, patterns = [main], set()
    for file in files:
        for written in _strings(file, "imports"):
            pattern = os.path.normpath(os.path.join(os.path.dirname(file.path), written))
            if pattern in patterns:
                continue
            patterns.add(pattern)
            if len(patterns) > _MAX_PATTERNS:
                raise DocumentError(f"{main.path}: imports more than the limit of {_MAX_PATTERNS} patterns")
            for path in host.glob(pattern):
                if all(path != each.path for each in files):
                    files.append(ConfigFile.read(host, path, "toml"))
                if len(files) > _MAX_IMPORTS:
                    raise DocumentError(f"{main.path}: imports more than the limit of {_MAX_IMPORTS} files")
    return files


def _crio(host: HostRoot, own: ConfigFile, handler: Handler | None) -> Plan:
    plan = Plan(own, own)
    if not handler:  # CDI is always on
        return plan
    at, chooser = ("crio", "runtime"), ("crio", "runtime", "default_runtime")
    drop_ins = sorted({*host.glob("/etc/crio/crio.conf.d/*"), own.path})
    default = ""
    runtimes: Tree = {}
    for path in ["/etc/crio/crio.conf", *drop_ins]:
        file = ConfigFile.read(host, path, "toml")
        default = str(file.get(chooser) or default)
        runtimes |= {name: file.table(*at, "runtimes", name) for name in file.table(*at, "runtimes")}
        later = path in drop_ins and path > own.path
        if handler.default and later and file.get(chooser) not in (None, handler.name):
            raise DocumentError(f"{path}: sets default_runtime, and is read after {own.path}")
    if not _works(host, runtimes.get(handler.name, {}).get("runtime_path")):
        # CRI-O's own packages keep conmon off the PATH, and name it in each handler.
        model = runtimes.get(default) or runtimes.get("crun") or runtimes.get("runc") or {}
        monitor = {key: value for key, value in model.items() if key.startswith("monitor_")}
        table = (runtimes.get(handler.name) or {"runtime_type": "oci", **monitor}) | {
            "runtime_path": handler.program
        }
        plan = plan.set((*at, "runtimes", handler.name), table, chosen_by=chooser)
    return plan.set(chooser, handler.name) if handler.default and default != handler.name else plan


def _docker(host: HostRoot, file: ConfigFile, wanted: Wanted, running: tuple[int, int] | None) -> Plan:
    plan, chooser = Plan(file, file), ("default-runtime",)
    if wanted.cdi and file.table("features").get("cdi", bool(running and running >= (28, 2))) is not True:
        plan = plan.set(("features", "cdi"), True)
    if handler := wanted.handler:
        present = file.table("runtimes", handler.name)
        if not _works(host, present.get("path")):
            plan = plan.set(
                ("runtimes", handler.name), present | {"path": handler.program}, chosen_by=chooser
            )
        if handler.default:
            plan = plan.set(chooser, handler.name)
    return plan


def _works(host: HostRoot, program: object) -> bool:
    """Whether a handler's program is an executable on the host. If so, the plan leaves it in place."""
    if not isinstance(program, str) or not program:
        return False
    return is_program(host, program if "/" in program else find_program(host, program) or "/")


def _strings(file: ConfigFile, key: str) -> list[str]:
    value = file.tree.get(key, [])
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise DocumentError(f"{file.path}: {key} is not a list of strings")
    return value


def _merged(base: Tree, over: Tree) -> Tree:
    return base | {
        key: _merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in over.items()
    }
