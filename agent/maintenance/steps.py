"""The steps of a reload. Each is idempotent, so that a killed agent can resume from its journal.

A step returns None when it is done. Otherwise it returns what it is waiting for, and is called again.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from msgspec import Struct

from agent.cluster import cordon
from agent.cluster.node import Node
from agent.cluster.pods import Pod, evict, list_pods
from agent.cluster.writes import Write
from agent.concurrency.threads import in_thread
from agent.configuration.schema import ReloadOptions
from agent.decide.layouts import awaits_layout
from agent.maintenance.assess import DRIVER_POD, Subject, would_lose
from agent.maintenance.install import InstallError
from agent.persistence.memory import Reload, ReloadStep
from modules.command import Completed
from modules.explain import explain
from modules.modprobe import Load, attempt_load
from modules.systemd import systemctl
from modules.unload import removal_order, remove_module
from probes.kernel import read_kernel
from probes.processes import find_users
from probes.root import HostRoot

_SYSTEMCTL_DEADLINE = 120.0
_NO_SUCH_UNIT = 5  # systemctl's exit status; an install may have removed the service


class StepError(Exception):
    """A failure that waiting will not fix. With `driverless`, the node cannot return to service as it is."""

    def __init__(self, message: str, *, driverless: bool = False) -> None:
        super().__init__(message)
        self.driverless = driverless


class Steps(Struct, frozen=True):
    subject: Subject
    reload: Reload
    node: Node | None
    hands_off: bool  # the agent has closed the vendor's library, and is running no modprobe or card test

    def named(self, step: ReloadStep) -> Callable[[], Awaitable[str | None]]:
        steps: Mapping[ReloadStep, Callable[[], Awaitable[str | None]]] = {
            "withdraw": self._withdraw,
            "cordon": partial(
                write_node, self.subject, partial(cordon.cordon, why=f"to reload {self.reload.vendor}")
            ),
            "evict": partial(in_thread, self._evict),
            "stop": self._stop,
            "unload": self._unload,
            "install": self._install,
            "load": self._load,
            "start": partial(start_services, self.subject.host, self.reload.services),
            "verify": self._verify,
            "uncordon": partial(write_node, self.subject, cordon.uncordon),
        }
        return steps[step]

    async def running_services(self) -> list[str]:
        return await running_services(self.subject.host, self.subject.vendor.profile.driver.services)

    async def _withdraw(self) -> str | None:
        """Waits for the loop, which sees the journal, to raise the wait flags and close the library."""
        flag = f"accelnode.io/{self.reload.vendor}.wait"
        if self.subject.api and (self.node is None or self.node.labels.get(flag) != "true"):
            return "raising the wait flags"
        return None if self.hands_off else "closing the driver's library"

    def _evict(self) -> str | None:
        using = self.subject.users().pods
        return evict_pods(self.subject, using, self.reload.options, draining=self.reload.draining)

    async def _stop(self) -> str | None:
        subject = self.subject
        await stop_services(subject.host, self.reload.services)
        if subject.containerised and subject.api:
            selector = f"{DRIVER_POD}={self.reload.vendor}"
            if pods := await in_thread(partial(list_pods, subject.api, subject.node, selector)):
                return f"waiting for the driver's pod {pods[0]} to end"
        return None

    async def _unload(self) -> str | None:
        host, vendor = self.subject.host, self.subject.vendor
        kernel = await in_thread(partial(read_kernel, host))
        for name in removal_order(vendor, kernel, self.subject.state.facts.vendors):
            done = await remove_module(host, name, self.subject.config.modules.timeout_seconds)
            if done.status != 0:
                users = await in_thread(partial(find_users, host, vendor.nodes))
                said = done.output.removeprefix("rmmod: ERROR: ") or f"rmmod {name} did not finish"
                return said + "".join(f"; {process} has a device open" for process in users)
        return None

    async def _install(self) -> str | None:
        if (install := self.subject.install(self.reload.options, self.reload.token)) is None:
            raise StepError("the configuration no longer has an installCommand")
        try:
            return await install.advance()
        except InstallError as error:
            raise StepError(str(error)) from None

    async def _load(self) -> str | None:
        """Waits for the loop to load the driver, then restores the other modules that were using it."""
        subject, vendor = self.subject, self.subject.vendor
        for step in (
            step for step in subject.state.steps if step.vendor == vendor.name and step.part == "driver"
        ):
            if step.verdict.state == "failed" and not subject.containerised:
                raise StepError(f"{step.verdict.message}. {step.verdict.remedy}", driverless=True)
            if step.verdict.state != "ready":
                return step.verdict.message
        theirs = {name for each in subject.state.facts.vendors for m in each.all_modules for name in m.names}
        root = next((module.file.root for module in vendor.modules if module.file), "/")
        present = subject.state.facts.kernel.modules or {}
        for name in reversed([name for name in self.reload.modules if name not in {*theirs, *present}]):
            load = Load(vendor.name, name, root)
            attempt = await attempt_load(subject.host, load, subject.config.modules.timeout_seconds)
            if not attempt.loaded:
                raise StepError(explain(attempt).message)
        return None

    async def _verify(self) -> str | None:
        state, components = self.subject.state, self.subject.verdicts.components
        for verdict in (components[name] for name in ("driver", "fabric") if name in components):
            if verdict.reason == "reboot-required":
                raise StepError(verdict.message, driverless=True)
            if not verdict.done:
                return verdict.message
        for step in (s for s in state.steps if s.part == "peermem" and s.module in self.reload.modules):
            if step.verdict.state == "failed":  # only GPUDirect is lost, but the rollout must stop here
                raise StepError(f"{step.verdict.message}. {step.verdict.remedy}")
            if not step.verdict.done and step.verdict.reason != "held":
                return step.verdict.message
        health, was_down = components.get("health"), any(t.code == "rdma-port-down" for t in state.troubles)
        if health and health.reason == "rdma-port-down" and not was_down:
            return health.message
        # Wait for a first sample: only the vendor's library can tell whether the new driver sees the cards.
        if (readings := components.get("metrics")) and readings.reason == "starting":
            return readings.message
        # Unloading removes the MIG instances.
        if (layout := components.get("mig")) and awaits_layout(self.subject.verdicts):
            if layout.state == "failed":  # the rollout must stop here
                raise StepError(layout.message)
            return layout.message
        plugin = components.get("device-plugin")
        return plugin.message if plugin and plugin.because("registering", "no-devices") else None


async def write_node(subject: Subject, plan: Callable[[Node], Write | None]) -> None:
    if api := subject.api:
        # Fetch the Node, because the watch may not have delivered our own last write yet.
        node = await in_thread(partial(Node.fetch, api, subject.node))
        if write := plan(node):
            await in_thread(partial(write.send, api))


def evict_pods(
    subject: Subject, using: Sequence[Pod], options: ReloadOptions, *, draining: bool
) -> str | None:
    """Evicts pods as `options` allow. Returns what it is waiting for, or None once they have all ended.

    Does blocking I/O.
    """
    doomed = using if options.evict else ()
    if draining and subject.api:
        doomed = [*using, *list_pods(subject.api, subject.node, options.pod_selector)]
    doomed = list({pod.uid: pod for pod in doomed if not pod.pinned}.values())
    if losses := [loss for pod in doomed if not pod.terminating and (loss := would_lose(pod, options))]:
        raise StepError(losses[0])
    refusals = {str(pod): subject.api and evict(subject.api, pod) for pod in doomed if not pod.terminating}
    if blocked := [f"{name} cannot be evicted: {why}" for name, why in refusals.items() if why]:
        return "; ".join(blocked)
    left = sorted({str(pod) for pod in (*using, *doomed)})
    return f"waiting for {', '.join(left)} to end" if left else None


async def running_services(host: HostRoot, names: Sequence[str]) -> list[str]:
    return [name for name in names if (await _systemctl(host, "is-active", name)).status == 0]


async def stop_services(host: HostRoot, names: Sequence[str]) -> None:
    for name in reversed(names):
        if (done := await _systemctl(host, "stop", name)).status not in (0, _NO_SUCH_UNIT):
            raise StepError(f"{name} cannot be stopped: {done.output}")


async def start_services(host: HostRoot, names: Sequence[str]) -> None:
    results = {name: await _systemctl(host, "start", name) for name in names}
    for name, done in results.items():
        if done.status != 0:
            raise StepError(f"{name} does not start: {done.output}")


async def _systemctl(host: HostRoot, verb: str, service: str) -> Completed:
    return await systemctl(host, verb, "--", service, deadline=_SYSTEMCTL_DEADLINE)
