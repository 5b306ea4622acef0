"""Explains why a module did not load, from modprobe's error and the kernel log of that attempt."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from modules.modprobe import Attempt, Load
from modules.reasons import Reason
from modules.verdict import Verdict, failed
from probes.kernel import module_name
from probes.vendors import files_named
from probes.vendors.rdma_stacks import RDMA_STACKS

# Trying again changes nothing until a module file, its options or the RDMA stack has changed.
HOPELESS: frozenset[Reason] = frozenset(
    {
        *("not-installed", "not-root", "not-permitted", "unsigned", "bad-parameter", "wrong-format"),
        *("built-without-peer-api", "peer-api-missing", "rdma-stack-mismatch", "symbol-mismatch"),
        "missing-dependency",
    }
)

_SIGNING = re.compile(
    r"unsigned module|module with unavailable key|Key was rejected|Required key not available"
)
# The module loader logs these without naming the module.
_ANONYMOUS = re.compile(
    rf"{_SIGNING.pattern}|^Lockdown: |ELF header magic|decompression failed|is blacklisted"
)
_RDMA_SYMBOL = re.compile(r"disagrees about version of symbol (ib|rdma)_")
# The kernel's errno for a symbol: ENOENT if no loaded module exports it, EINVAL if its checksum differs.
_ABSENT_SYMBOL = re.compile(r"Unknown symbol (\w+) \(err -2\)")
_NOT_REGISTERED = re.compile(r"(?i)(error while|cannot|failed to|unable to) register")
# After this line modprobe gives a made-up errno, EPERM or EINVAL by its version, for the rule's exit status.
_RULE_FAILED = re.compile(r"(?i)error running install command")
_EVIDENCE_LINES = 12

# `accelnode doctor` gives these remedies too, when it finds the cause before any load is attempted.
SIGN_IT = "Sign the module with a key enrolled through mokutil, or turn off Secure Boot and lockdown."
REBUILD_WITH_PEER_API = "Rebuild the accelerator's driver now that the RDMA stack has the API."

_STACKS = " or ".join(stack.name for stack in RDMA_STACKS)
_STACK_PACKAGES = " or ".join(stack.packages for stack in RDMA_STACKS)
_INSTALL_STACK = f"Install {_STACK_PACKAGES}, then rebuild the accelerator's driver."
_INSTALL_DRIVER = "Install the driver for this kernel, or rebuild it (dkms autoinstall), then run depmod."
# By the ID in os-release, for systems that have neither DKMS nor a writable module tree.
_INSTALL_DRIVER_ON: dict[str | None, str] = {
    "talos": "Add the driver's system extension to the Talos image, and list it in machine.kernel.modules.",
    "nixos": "Add the driver to boot.extraModulePackages or hardware.nvidia, run nixos-rebuild, and reboot.",
}


def explain(attempt: Attempt) -> Verdict:
    lines = _own_lines(attempt)
    verdict = _diagnose(attempt, "\n".join(lines))
    if attempt.load.peermem and attempt.load.dmabuf:
        verdict = replace(verdict, message=f"{verdict.message}; GPUDirect can use DMA-BUF instead")
    said = _first_error(attempt.modprobe.output) or attempt.modprobe.output
    return replace(verdict, evidence=(*said.splitlines()[-3:], *lines[:_EVIDENCE_LINES]))


def not_installed(module: str, where: str, distribution: str | None = None) -> Verdict:
    remedy = _INSTALL_DRIVER_ON.get(distribution, _INSTALL_DRIVER)
    return failed("not-installed", f"{module} is not installed {where}", remedy)


def never_permitted(module: str, distribution: str | None) -> Verdict | None:
    if distribution != "talos":
        return None
    return failed(
        "not-permitted",
        f"Talos lets no pod load a module, not even a privileged one, and {module} is not loaded",
        f"List {module} under machine.kernel.modules in the machine's configuration, and apply that.",
    )


def peer_api_missing(module: str, nic_vendors: Sequence[str] = ()) -> Verdict:
    """Returns the verdict for a missing peer-memory API. Advises a vendor's RDMA stack only for its NICs."""
    remedy = _INSTALL_STACK
    if nic_vendors and files_named("rdma_stack.yaml").keys().isdisjoint(nic_vendors):
        remedy = (
            f"Install {nic_vendors[0]}'s own driver package, which has the API, then rebuild the "
            "accelerator's driver. Or use a build of that driver that can do DMA-BUF."
        )
    return failed(
        "peer-api-missing",
        f"{module} needs the peer-memory API, which the running RDMA stack does not export",
        remedy,
    )


def _own_lines(attempt: Attempt) -> list[str]:
    """Picks the kernel log lines about this load from those of parallel loads and the rest of the kernel."""
    load = attempt.load
    words = load.module, *load.other_names, *load.needs, *load.log_tags
    names = re.compile(rf"\b({'|'.join(map(re.escape, words))})\b")
    lines = attempt.kernel_lines or ()
    return [line for line in lines if names.search(module_name(line)) or _ANONYMOUS.search(line)]


def _first_error(output: str) -> str:
    """Returns modprobe's output up to its report of a failed `install` rule, whose errno is made up."""
    return "\n".join(takewhile(lambda line: not _RULE_FAILED.search(line), output.splitlines()))


def _diagnose(attempt: Attempt, logged: str) -> Verdict:
    module, said = attempt.load.module, _first_error(attempt.modprobe.output)
    if attempt.modprobe.timed_out:
        return failed(
            "timed-out",
            f"modprobe {module} did not finish in time",
            "Look for a stuck card in the kernel log, or raise modules.timeoutSeconds.",
        )
    if attempt.modprobe.status is None:
        return failed(
            "no-modprobe", f"modprobe could not be started for {module}", "Install kmod on the host."
        )
    if not attempt.privileged:
        return failed("not-root", f"only root can load {module}", "Run accelnode as root.")
    if attempt.modprobe.status == 0:
        return failed(
            "not-loaded",
            f"modprobe succeeded, yet {module} is not loaded",
            f"Look for an install or alias rule: modprobe --showconfig | grep {module}",
        )
    if "not found in directory" in said:
        return not_installed(module, "for this kernel", attempt.load.distribution)
    if _SIGNING.search(said + logged) or ("Operation not permitted" in said and attempt.locked_down):
        return failed(
            "unsigned",
            f"the kernel accepts only signed modules and does not trust {module}",
            SIGN_IT,
        )
    if "Operation not permitted" in said:
        return failed(
            "not-permitted",
            f"the kernel did not permit loading {module}",
            "Run with CAP_SYS_MODULE (a privileged container), and check sysctl kernel.modules_disabled.",
        )
    return _diagnose_refusal(attempt, said, logged)


def _diagnose_refusal(attempt: Attempt, said: str, logged: str) -> Verdict:
    load, module = attempt.load, attempt.load.module
    if _RDMA_SYMBOL.search(logged):
        return failed(
            "rdma-stack-mismatch",
            f"{module} was built against another RDMA stack than the one running",
            f"Rebuild {module} against the running RDMA stack: reinstall its driver after {_STACKS}.",
        )
    if re.search(r"Unknown symbol ib_(un)?register_peer_memory_client", logged):
        return peer_api_missing(module)
    if "Exec format error" in said or "nvalid module format" in said:
        return failed(
            "wrong-format",
            f"the kernel cannot use the file of {module}",
            f"Rebuild it for this kernel. If it is compressed, check `kmod --version` under {load.root}.",
        )
    absent = _ABSENT_SYMBOL.search(logged)
    if absent and "disagrees about version" not in logged and not load.after_upgrade:
        return failed(
            "missing-dependency",
            f"{module} needs {absent[1]} from a module that is not installed for this kernel",
            "Install the kernel's other modules (linux-modules-extra, kernel-modules-extra), and run depmod.",
        )
    if "disagrees about version" in logged or "Unknown symbol" in logged + said:
        return failed(
            "symbol-mismatch",
            f"{module} was built against other modules than the ones loaded",
            "Rebuild the driver. If it was just upgraded, reboot to replace the loaded version.",
        )
    if re.search(r"invalid for parameter|invalid \w+ param", logged):
        return failed(
            "bad-parameter",
            f"{module} refused one of its parameters",
            f"Correct vendors.{load.vendor}.moduleParameters or the options in /etc/modprobe.d.",
        )
    if "probe routine was not called" in logged or "No such device" in said:
        return failed(
            "no-device",
            f"{module} found no card that it could take",
            "Check that this driver version supports the card, and that no other driver holds it (lspci -k).",
        )
    if load.peermem and "Invalid argument" in said:
        return _diagnose_peermem(load, logged, log_read=attempt.kernel_lines is not None)
    return failed("load-failed", f"modprobe {module} failed", "Read the evidence, and dmesg around it.")


def _diagnose_peermem(load: Load, logged: str, *, log_read: bool) -> Verdict:
    if _NOT_REGISTERED.search(logged):
        return failed(
            "registration-refused",
            f"the RDMA core refused to register {load.module}",
            "Unload the other peer-memory module that holds its name, and disable that module's service.",
        )
    # A module built without the API is a stub, whose init returns EINVAL and logs nothing.
    doubt = "" if log_read else "probably "
    return failed(
        "built-without-peer-api",
        f"{load.module} was {doubt}built without the peer-memory API, so it can only refuse to load",
        REBUILD_WITH_PEER_API if load.peer_api else _INSTALL_STACK,
    )
