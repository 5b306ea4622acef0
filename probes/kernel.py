"""The running kernel: its release, its loaded modules and its device numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from probes.root import HostRoot, text_of
from probes.unknown import NotRead, Unreadable
from probes.vendors.rdma_stacks import RDMA_STACKS

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
_SIGNING_RULES = ("/sys/kernel/security/lockdown", "/sys/module/module/parameters/sig_enforce")
_DEVICES = "/proc/devices"
_RELEASE = "/proc/sys/kernel/osrelease"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
RDMA_MODULES = ("ib_", "rdma_", *(prefix for stack in RDMA_STACKS for prefix in stack.module_prefixes))


def module_name(name: str) -> str:
    """The name as the kernel spells it, with `_`. File names and modprobe also accept `-`."""
    return name.replace("-", "_")


class LoadedModule(Struct, frozen=True):
    size: str
    users: tuple[str, ...]
    live: bool  # False while it is loading or unloading
    address: str
    references: int | None = None  # its use count


class Kernel(Struct, frozen=True):
    release: str | None
    boot_id: str | None
    modules: Mapping[str, LoadedModule] | None
    majors: Mapping[str, int]
    lockdown: str | None  # why it refuses unsigned modules
    uptime: float | None
    lockdown_unknown: str | None = None  # why it cannot be told whether it refuses them

    @property
    def version(self) -> tuple[int, ...]:
        found = re.match(r"([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?", self.release or "")
        return tuple(int(part) for part in found.groups() if part) if found else ()

    @property
    def rdma_stack(self) -> str:
        """A fingerprint that changes when a module of the RDMA stack is loaded, removed or replaced."""
        modules = sorted((self.modules or {}).items())
        return " ".join(
            f"{name}:{m.size}:{m.address}" for name, m in modules if name.startswith(RDMA_MODULES)
        )


def read_kernel(host: HostRoot) -> Kernel:
    modules, devices, release, boot_id, uptime = host.texts(
        ("/proc/modules", _DEVICES, _RELEASE, _BOOT_ID, "/proc/uptime"), needed=(_DEVICES, _RELEASE, _BOOT_ID)
    )
    lockdown, lockdown_unknown = _lockdown(host)
    return Kernel(
        release=release if release and re.fullmatch(r"\w[-\w.+~]*", release) else None,
        boot_id=boot_id or None,
        modules=None if modules is None else _parse_unless_same(modules),
        majors=parse_majors(devices or ""),
        lockdown=lockdown,
        uptime=_seconds(uptime),
        lockdown_unknown=lockdown_unknown,
    )


def read_uptime(host: HostRoot) -> float | None:
    return _seconds(host.text("/proc/uptime"))


def _seconds(text: str | None) -> float | None:
    seconds = re.match(r"[0-9]{1,12}(\.[0-9]+)?", text or "")
    return float(seconds[0]) if seconds else None


def _lockdown(host: HostRoot) -> tuple[str | None, str | None]:
    """Why the kernel refuses unsigned modules, or else why that cannot be told."""
    contents = host.contents(_SIGNING_RULES)
    modes, enforced = (text_of(each) if isinstance(each, bytes) else None for each in contents)
    mode = re.search(r"\[(integrity|confidentiality)\]", modes or "")
    if mode or enforced == "Y":
        # Secure Boot enforces nothing by itself. Distributions turn these on when they see it.
        secure_boot = (host.read(_SECURE_BOOT) or b"").endswith(b"\1")
        rule = f"lockdown={mode[1]}" if mode else "module.sig_enforce"
        return rule + (", under Secure Boot" if secure_boot else ""), None
    for path, content in zip(_SIGNING_RULES, contents, strict=True):
        if isinstance(content, (NotRead, Unreadable)):
            return None, f"{path} cannot be read ({content.why or 'no answer'})"
    return None, None


def read_boot_id(host: HostRoot) -> str | None:
    return host.text(_BOOT_ID) or None


def parse_modules(text: str) -> dict[str, LoadedModule]:
    """/proc/modules: name, size, use count, users, state, address, and perhaps taints."""
    modules = {}
    for name, size, count, users, state, *rest in (
        row for row in map(str.split, text.splitlines()) if len(row) > 4
    ):
        holders = tuple(user for user in users.split(",") if user not in ("", "-", "[permanent]"))
        address, references = (
            rest[0] if rest else "",
            int(count) if re.fullmatch("[0-9]{1,10}", count) else None,
        )
        modules[module_name(name)] = LoadedModule(size, holders, state == "Live", address, references)
    return modules


_parse_unless_same = lru_cache(maxsize=1)(parse_modules)


def parse_majors(text: str) -> dict[str, int]:
    characters = text.partition("Block devices:")[0]
    return {name: int(major) for major, name in re.findall(r"(?m)^ *([0-9]{1,4}) +(\S+)", characters)}
