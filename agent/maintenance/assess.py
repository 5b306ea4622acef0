"""Works out what a driver reload would do and what prevents it, without changing anything."""

from __future__ import annotations

import os
import time
from collections.abc import Container, Iterator, Mapping, Sequence

from msgspec import Struct

from agent.cluster.api import Api, ApiError
from agent.cluster.node import Node
from agent.cluster.pods import Pod, list_pods
from agent.configuration.schema import Config, ReloadOptions
from agent.decide.claims import claims_of
from agent.decide.intents import EVERY_VENDOR, asked_holds
from agent.decide.labels import wait_flags
from agent.decide.offers import resource_of
from agent.maintenance.install import Install
from agent.persistence.memory import Memory
from agent.state import NodeState, VendorState
from modules.plan import unusable_rule
from modules.policy import installer_at_work, left_alone, opted_out
from modules.unload import in_use_by_others, removal_order
from probes.document import Section
from probes.facts import VendorFacts
from probes.globs import matches
from probes.network import essential_interfaces
from probes.processes import Process, find_users
from probes.root import HostRoot
from probes.versions import OnDisk, read_module_file

DRIVER_POD = "accelnode.io/driver"  # the label of a driver container's pod; its value is the vendor


class Plan(Section, frozen=True):
    vendor: str
    objections: tuple[str, ...] = ()
    loaded_version: str | None = None
    new_version: str | None = None
    pods: tuple[str, ...] = ()
    services: tuple[str, ...] = ()  # the driver's services; the running ones are stopped and restarted
    modules: tuple[str, ...] = ()
    install: tuple[str, ...] = ()  # the install command; with one, the new version is not known in advance


class Users(Struct, frozen=True):
    """Who is using a vendor's devices now."""

    pods: Sequence[Pod]
    strangers: Sequence[Process]  # processes that neither an eviction nor stopping a service would end


class Subject(Struct, frozen=True):
    host: HostRoot
    config: Config
    state: NodeState
    memory: Memory
    vendor: VendorFacts
    verdicts: VendorState
    api: Api | None
    node: str

    @property
    def containerised(self) -> bool:
        return self.vendor.name in self.state.policy.containerised

    def install(self, options: ReloadOptions, token: str = "") -> Install | None:
        """Returns the reload's install command, if any. A driver container brings its own files instead."""
        command = self.config.vendor(self.vendor.name).install_command
        if not (command and options.install) or self.containerised:
            return None
        seconds = self.config.maintenance.install_timeout_seconds
        return Install(self.host, command, seconds, self.vendor.name, token)

    def users(self) -> Users:
        """Finds the pods and processes that use the devices. Does blocking I/O, and raises ApiError."""
        pods = list_pods(self.api, self.node) if self.api else []
        return sort_users(self, pods, find_users(self.host, self.vendor.nodes))

    def assess(self, options: ReloadOptions) -> Plan:
        """Returns the plan of a reload, with every objection to it. Does blocking I/O."""
        vendor = self.vendor
        files = {
            module.name: read_module_file(self.host.nested(module.file.root), module.file.path)
            for module in (*vendor.modules, *vendor.peer_modules)
            if module.file and not self.containerised
        }
        objections, install = list(_policy_objections(self)), self.install(options)
        # A loaded driver must be able to load again if the install fails. An unloaded one risks nothing.
        if not install or vendor.loaded:
            objections += _load_objections(self, files)
        objections += _shared_core(self, installs=bool(install))
        if install and self.host.live and not install.is_there:
            objections.append(f"this host has no {install.command[0]}, which installCommand names")
        users = Users((), ())
        try:
            users = self.users()
            if vendor.profile.provides_rdma and self.host.live:
                objections += cut_off(vendor, self._essential_interfaces())
        except (ApiError, OSError) as error:
            objections.append(f"cannot find out what uses the devices: {error}")
        return Plan(
            vendor=vendor.name,
            objections=(*objections, *irremovable(self, users, options)),
            loaded_version=vendor.driver.version,
            new_version=self.config.vendor(vendor.name).driver_image
            if self.containerised
            else next((file.version for file in files.values() if not install), None),
            pods=tuple(map(str, users.pods)),
            services=vendor.profile.driver.services,
            modules=tuple(removal_order(vendor, self.state.facts.kernel, self.state.facts.vendors)),
            install=tuple(install.command) if install else (),
        )

    def _essential_interfaces(self) -> dict[str, str]:
        if self.api is None:
            return essential_interfaces(self.host, None, ())
        # In a pod the API server's address is a Service IP, whose route does not show the real interface.
        # So the interfaces with the Node's own addresses count too.
        return essential_interfaces(self.host, self.api.server(), Node.fetch(self.api, self.node).addresses)


def sort_users(subject: Subject, pods: Sequence[Pod], processes: Sequence[Process]) -> Users:
    """Picks out the pods that use the devices, and the processes that a reload cannot end.

    A pod uses the devices if it was allocated one, or if it has one open, as a privileged pod can.
    """
    vendor, resource = subject.vendor, resource_of(subject.vendor.profile, subject.config)
    names = (*subject.verdicts.resources, *(resource.aliases if resource else ()))
    if vendor.profile.provides_rdma:
        names += tuple(pool.resource_name for pool in subject.config.rdma.pools)
        names += tuple(pool.resource_name for pool in subject.config.rdma.sriov)
    uids = {process.pod_uid for process in processes}
    uids.update(uid for claim in claims_of(vendor.name, subject.memory) for uid in claim.pods)
    owners = {owner[:2] for device in subject.verdicts.devices for owner in device.owners}
    using = [
        pod
        for pod in pods
        if pod.cgroup_uid in uids
        or any(matches(name, names) for name in pod.resources)
        or (pod.namespace, pod.name) in owners
    ]
    listed, services = {pod.cgroup_uid for pod in pods}, vendor.profile.driver.services
    return Users(
        pods=[
            pod for pod in using if not (subject.containerised and pod.labels.get(DRIVER_POD) == vendor.name)
        ],
        strangers=[
            process
            for process in processes
            if os.getpid() not in (process.pid, process.parent)
            and process.pod_uid not in listed
            and (process.unit or "").removesuffix(".service") not in services
        ],
    )


def countermanded(subject: Subject) -> str | None:
    """Returns why the agent may not load the driver again, such as a hold or an opt-out, or None."""
    vendor, policy = subject.vendor, subject.state.policy
    if verdict := left_alone(vendor, policy) or opted_out(vendor.name, "driver", policy):
        return verdict.message
    for hold in asked_holds(subject.memory, time.time()):
        if hold.by != "reload" and hold.vendor in (vendor.name, EVERY_VENDOR):
            return f"{vendor.name} is on hold ({hold.reason}); release it first"
    return None


def _policy_objections(subject: Subject) -> Iterator[str]:
    if reason := countermanded(subject):
        yield reason
    if why := subject.vendor.profile.driver.never_reload:
        yield f"{subject.vendor.name}'s driver is never reloaded: {why.rstrip('.')}. Upgrade it by a reboot"
    if not subject.containerised and (installer := installer_at_work(subject.vendor, subject.state.policy)):
        yield installer.message


def _shared_core(subject: Subject, *, installs: bool) -> Iterator[str]:
    """Objects if the RDMA core would have to be replaced while another vendor's driver is using it.

    New NIC modules do not load against an old RDMA core.
    """
    vendor, facts = subject.vendor, subject.state.facts
    shared = vendor.rdma_core & in_use_by_others(vendor, facts.kernel, facts.vendors)
    outdated = [module.name for module in vendor.modules if module.name in shared and module.outdated]
    brings_core = any(root.overrides_host for root in vendor.profile.driver.roots)
    if outdated or (shared and brings_core and (installs or subject.containerised)):
        others = (
            each.name
            for each in facts.vendors
            if each is not vendor and any(c.rdma_devices for c in each.cards)
        )
        yield (
            f"{min(outdated or shared)} would have to be replaced too, and {' and '.join(others)} uses it; "
            "upgrade this driver by a reboot"
        )


def _load_objections(subject: Subject, files: Mapping[str, OnDisk]) -> Iterator[str]:
    """Yields why a module could not be loaded again after the unload. A driver container brings its own."""
    vendor, facts = subject.vendor, subject.state.facts
    release, present = facts.kernel.release, facts.kernel.modules or {}
    for link in () if subject.containerised else (*vendor.chain, vendor.peer_modules):
        peermem, loaded = link is vendor.peer_modules, [module for module in link if module.loaded]
        if (peermem and not loaded) or any(present.keys().isdisjoint(module.names) for module in loaded):
            continue  # not wanted, or built in
        yield from (verdict.message for each in link if (verdict := unusable_rule(each)))
        module = next((module for module in (*loaded, *link) if module.file), None)
        if module is None or module.file is None:
            if not any(each.unclear_rule for each in link):
                yield f"{link[0].name if link else 'the driver'} is not installed for kernel {release}"
            continue
        file, path = files[module.name], module.file.path
        if file.signed is None:
            yield f"{path} is missing or cannot be read"
        # A distribution with a stable module interface links other kernels' modules there on purpose.
        elif file.kernel not in (None, release) and "/weak-updates/" not in path:
            yield f"{path} was built for kernel {file.kernel}, and this is {release}"
        elif facts.kernel.lockdown and not file.signed:
            yield f"{path} has no signature, and the kernel demands one ({facts.kernel.lockdown})"
        elif facts.kernel.lockdown_unknown and not file.signed:
            yield f"{path} has no signature, and the kernel may demand one: {facts.kernel.lockdown_unknown}"
        elif place := module.forbidden_by(facts.modprobe):
            yield f"{module.name} is blacklisted by {place}"


def cut_off(vendor: VendorFacts, carrying: Mapping[str, str]) -> list[str]:
    """Returns an objection for each essential interface, in `carrying`, that the unload would take down."""
    return [
        f"{name} ({device.address}) carries {carrying[name]}; upgrade this driver by a reboot"
        for device in vendor.devices
        for name in device.interfaces
        if name in carrying
    ]


def irremovable(
    subject: Subject, users: Users, options: ReloadOptions, cards: Container[str] | None = None
) -> Iterator[str]:
    """Yields an objection for each pod or process that cannot be moved off the devices.

    `cards` limits this to some cards, for a change of MIG layout, which raises no wait flag.
    """
    devices = [
        each for each in subject.verdicts.devices if cards is None or str(each.device.address) in cards
    ]
    for process in users.strangers:
        yield f"{process} has a device open"
    if subject.api is None:
        for owner in sorted({"/".join(o[:2]) for device in devices for o in device.owners}):
            yield f"the pod {owner} holds a device, and without a kubeconfig it cannot be evicted"
    flags = wait_flags(subject.state.facts, subject.vendor, subject.config) if cards is None else ()
    for pod in (pod for pod in users.pods if not pod.terminating):
        if pod.controller == "DaemonSet" and any(pod.node_selector.get(key) == "false" for key in flags):
            continue  # the DaemonSet controller deletes this pod when the wait flag turns true
        if pod.pinned:
            kind = "static pod" if pod.controller == "Node" else "DaemonSet's pod"
            yield f"the {kind} {pod} uses a device, and eviction would not keep it away"
        elif (options.evict or options.drain) and (reason := would_lose(pod, options)):
            yield reason


def would_lose(pod: Pod, options: ReloadOptions) -> str | None:
    """Returns what an eviction would lose, as `kubectl drain` judges it, unless `options` allow that."""
    if pod.controller is None and not options.force:
        return f"no controller would recreate the pod {pod}; --force evicts it anyway"
    if pod.has_empty_dir and not options.delete_empty_dir_data:
        return f"the pod {pod} would lose its emptyDir; --delete-emptydir-data evicts it anyway"
    return None
