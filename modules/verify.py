"""Checks each card's driver binding, nodes and firmware from the facts: a loaded module is not enough."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from modules.history import History
from modules.plan import held_by
from modules.verdict import Verdict, failed, ready, skipped, waiting
from probes.document import Section
from probes.facts import Device, VendorFacts
from probes.globs import matches
from probes.kernel import Kernel
from probes.nodes import DeviceNode

FABRIC_DEADLINE = 300.0


class Firmware(Section, frozen=True):
    """The last answer of the vendor's tool about one card's firmware."""

    binding: int | None  # None in a snapshot
    running: bool | None  # None: the tool cannot be run


def verify_device(vendor: VendorFacts, device: Device, firmware: Mapping[str, Firmware] | None) -> Verdict:
    """Returns whether the device is usable, and why not. `firmware` is None if no vendor tool can be run."""
    if device.reserved:
        return skipped("passthrough", f"{device.address} is reserved for a virtual machine")
    if device.excluded:
        return skipped("excluded", f"vendors.{vendor.name}.exclude lists {device.address}")
    if device.function.physical_function:
        return skipped("virtual-function", f"{device.address} belongs to {device.function.physical_function}")
    if verdict := _only_listed(vendor, device):
        return verdict
    verdict = _binding(vendor, device)
    if verdict is None and device.virtual:
        return skipped("virtual-devices", f"{device.virtual}, so it is not offered whole")
    if verdict is None and device in vendor.cards:
        pending = waiting("card-starting", device.pending, _read_dmesg(device)) if device.pending else None
        verdict = (
            pending or _rdma(vendor, device) or _firmware(vendor, device, firmware) or _nodes(vendor, device)
        )
    return verdict or ready("verified", f"{device.address} is bound to {device.function.driver}")


def _only_listed(vendor: VendorFacts, device: Device) -> Verdict | None:
    overrule = f"to count it, list it in vendors.{vendor.name}.include"
    if device.role == "display":
        return skipped("display", f"{device.address} seems only to drive a screen; {overrule}")
    if device.role == "vm-network":
        return skipped("vm-network", f"{device.address} is the VM's own network port; {overrule}")
    if device.role == "data-direct":
        return skipped("data-direct", f"{device.address} is a NIC's Data Direct function")
    return None


def _binding(vendor: VendorFacts, device: Device) -> Verdict | None:
    address, driver = device.address, device.function.driver
    if device.identity.refusal:
        return skipped("excluded", f"the driver leaves {address} out: {device.identity.refusal}")
    if driver is None:
        return failed(
            "unbound",
            f"no driver has taken {address}",
            f"See why in `dmesg | grep {address}`, or list it in vendors.{vendor.name}.exclude.",
        )
    wanted = vendor.profile.driver
    own_modules = {module.name for module in vendor.modules}
    ours = matches(driver, wanted.binds) or device.function.driver_module in own_modules
    return None if ours and not matches(driver, wanted.conflicts) else held_by(driver, str(address))


def _rdma(vendor: VendorFacts, device: Device) -> Verdict | None:
    if device.role != "nic" or device.rdma_devices:
        return None
    message = f"{device.address} has no RDMA device"
    # The members of a bond share one RDMA device, and a management port may have RoCE switched off.
    if any(card.rdma_devices for card in vendor.cards):
        return skipped("no-rdma-device", message)
    return failed("no-rdma-device", message, _read_dmesg(device))


def _read_dmesg(device: Device) -> str:
    return f"See why in `dmesg | grep {device.address}`."


def _nodes(vendor: VendorFacts, device: Device) -> Verdict | None:
    key = f"vendors.{vendor.name}.deviceNodes"
    if not device.nodes:
        return failed(
            "nodes-unknown",
            f"sysfs shows no device node for {device.address}",
            f"List each card's nodes in {key}.",
        )
    for node in device.nodes:
        if node.usable and len(cards := vendor.cards_by_node.get(node.path, ())) > 1:
            return failed(
                "nodes-ambiguous",
                f"{' and '.join(cards)} each claim {node.path}",
                f"List each card's nodes in {key}.",
            )
    for node in (*device.nodes, *vendor.shared_nodes):
        if not node.required or node.usable:
            continue
        if node.unserved:
            remedy = f"Correct vendors.{vendor.name}.imex, or the driver's parameters."
            return failed("nodes-missing", f"{node.path} is required, but {node.unserved}", remedy)
        if node.present is None:
            return waiting("unknown", "/dev cannot be read")
        if "{minor}" in node.path and (source := vendor.profile.attributes.get("minor")):
            where = source.file or source.entry or "the driver's files or its library"
            message = f"the number in the name of {device.address}'s node was not found in {where}"
            return waiting(
                "nodes-missing",
                message,
                f"Run as root, and check its driver. Or list each card's nodes in {key}.",
            )
        if "{" in node.path:
            return waiting("nodes-missing", f"the driver has not said which {node.path} is {device.address}")
        if node.stale:
            return failed(
                "stale-node",
                f"{node.path} is {_spell(node.number)}, but the driver now has {_spell(node.expected)}",
                f"Remove {node.path} and create it again.",
            )
        remedy = (
            f"The agent creates it. If no agent runs, run `accelnode load {device.vendor}`." * node.creatable
        )
        return waiting("nodes-missing", f"{node.path} does not exist", remedy)
    return None


def _firmware(vendor: VendorFacts, device: Device, firmware: Mapping[str, Firmware] | None) -> Verdict | None:
    check = vendor.profile.driver.firmware
    if check is None or firmware is None or not vendor.has_firmware_tool:
        return None
    last = firmware.get(str(device.address))
    if last and last.binding in (None, device.function.binding) and last.running is not False:
        return None
    return waiting(
        "firmware",
        f"the firmware of {device.address} is not running yet",
        f"{check.service} loads it, which can take a minute. Check `systemctl status {check.service}`.",
    )


def verify_library(vendor: VendorFacts) -> Verdict | None:
    """Fails if the library's version differs from the loaded driver's.

    Running jobs keep the library that they have mapped, but no new job could start.
    """
    loaded, library = vendor.driver.version, vendor.library_version
    if not loaded or not library or loaded == library:
        return None
    return failed(
        "reboot-required",
        f"the loaded driver is {loaded}, but {vendor.profile.driver.library} is {library}",
        f"The driver was upgraded under a running kernel. {how_to_reload(vendor)}",
    )


def how_to_reload(vendor: VendorFacts) -> str:
    never = vendor.profile.driver.never_reload
    return "Reboot." if never else f"Run `accelnode reload {vendor.name}`, or reboot."


def verify_fabric(
    vendor: VendorFacts, kernel: Kernel, history: History, pending: Sequence[str]
) -> Verdict | None:
    """Checks that the fabric service runs and that no card is `pending`, which means yet to join.

    Returns None if there is nothing to check, as on a host without switches, where the service refuses to
    start.
    """
    service = vendor.profile.driver.fabric
    if service is None or not vendor.cards:
        return None
    unjoined = f"{', '.join(pending)} has not joined the fabric"
    if not vendor.needs_fabric:  # its switches are in trays of their own, or on the hypervisor's side
        remedy = f"Read the log of the {service.name} that runs this host's switches."
        late = failed("fabric-incomplete", unjoined, remedy)
        return _in_time(late, vendor, kernel, history) if pending else None
    if vendor.fabric_runs is None:
        return skipped("unknown", f"the process list cannot be read, so {service.name} may or may not run")
    if vendor.fabric_runs and not pending:
        return ready("running", f"{service.name} is running")
    if not vendor.loaded:
        return waiting("after-driver", "the driver has to load first")
    if vendor.fabric_runs:
        late = failed("fabric-incomplete", unjoined, f"Read `journalctl -u {service.unit}`.")
    else:
        remedy = (
            f"Install the {service.name} of this driver version; `systemctl enable --now {service.unit}`."
        )
        late = failed(
            "fabric-manager-missing", f"this host has switches, and {service.name} is not running", remedy
        )
    return _in_time(late, vendor, kernel, history)


def _in_time(late: Verdict, vendor: VendorFacts, kernel: Kernel, history: History) -> Verdict:
    """Returns `late`, softened to a wait for FABRIC_DEADLINE seconds after boot or the driver's load."""
    loads = (history[m.name].loaded_at or 0.0 for m in vendor.modules if m.name in history)
    if kernel.uptime is not None and kernel.uptime < max(loads, default=0.0) + FABRIC_DEADLINE:
        return waiting("fabric-starting", f"{late.message} yet", late.remedy)
    return late


def nodes_to_repair(vendor: VendorFacts) -> tuple[DeviceNode, ...]:
    """Nodes that only user space creates, and that are missing, stale or without their /dev/char link."""
    if vendor.driver.node_owner is None:
        return ()
    return tuple(node for node in vendor.nodes if node.creatable and not (node.usable and node.linked))


def _spell(number: tuple[int, int] | None) -> str:
    return ":".join(map(str, number or ()))
