"""One vendor's readings, from whichever source its profile names."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import partial
from types import ModuleType

from msgspec.structs import replace

from agent.concurrency.threads import in_thread
from agent.state import Sample
from agent.telemetry.library import LibraryWorker, SourceError
from agent.telemetry.tool import Tool
from modules.verdict import Verdict, failed, ready, skipped
from probes.facts import Device, VendorFacts
from probes.kernel_files import NoAnswerError
from probes.readings import NOT_LISTED, Readings, sysfs
from probes.root import HostRoot
from probes.slow_reads import SlowReads
from probes.text import safe_name
from probes.vendors import sources

_REMEDY = "Read dmesg. The devices stay allocatable, and the agent keeps trying."
_START_AGAIN = 300.0
_CALLS_NAMED = 2  # failed calls of each card that a verdict names


class Sampler:
    def __init__(self, host: HostRoot, *, opens_devices: bool = True) -> None:
        self._opens_devices = opens_devices
        self.source_failed = False  # the last sample failed as a whole, and not just for some cards
        self._host = host
        self._verdict: Verdict | None = None
        self._deadline = 0.0
        self._worker: LibraryWorker | None = None
        self._slow = SlowReads(remember=False)
        self._tool: Tool | None = None

    @property
    def has_worker(self) -> bool:
        return self._worker is not None and self._worker.running

    async def sample(self, vendor: VendorFacts, deadline: float) -> Sample:
        self._deadline = deadline
        cards = [card for card in vendor.cards if card.function.driver]
        addresses = [str(card.address) for card in cards]
        devices = {address: Readings(checked=False) for address in addresses}  # unless the source answers
        try:
            verdict, devices = await self._from_vendor(vendor, addresses)
        except SourceError as error:
            verdict = replace(failed(error.reason, str(error), _REMEDY), evidence=error.evidence)
        except OSError as error:
            verdict = failed("library-failed", f"no worker could be started: {error}", _REMEDY)
        self.source_failed = verdict.state == "failed"
        from_sysfs = await in_thread(partial(self._from_sysfs, vendor, cards, devices))
        silent = tuple(address for address in addresses if address not in from_sysfs)
        devices |= from_sysfs
        has_read = verdict.state == "ready" or (verdict.state == "skipped" and vendor.profile.telemetry.sysfs)
        if has_read and (failure := _failed_calls(devices, within_reach(vendor))):
            verdict = replace(failure, evidence=verdict.evidence)
        elif verdict.state == "ready":
            verdict = replace(verdict, evidence=())
        # A library's output may carry the time, and every change of a verdict wakes the loop.
        if self._verdict is None or replace(self._verdict, evidence=verdict.evidence) != verdict:
            self._verdict = verdict
        return Sample(self._verdict, devices, silent)

    async def close(self) -> None:
        if self._worker:
            await self._worker.stop()

    async def _from_vendor(
        self, vendor: VendorFacts, addresses: list[str]
    ) -> tuple[Verdict, dict[str, Readings]]:
        telemetry = vendor.profile.telemetry
        if telemetry.source is None or telemetry.kind == "sysfs":
            return ready("sampling", "reading sysfs"), {}
        if not self._host.live:
            return skipped("no-source", "no library or tool is run in a snapshot"), {}
        if not self._opens_devices:
            verdict = skipped(
                "no-source", "no agent answers, and this command does not open the vendor's library"
            )
            return verdict, {address: Readings(checked=False) for address in addresses}
        if telemetry.kind == "tool":
            return await self._from_tool(vendor, sources()[telemetry.source].load(), addresses)
        if vendor.library is None:
            await self.close()
            if telemetry.sysfs:
                return ready("sampling", f"reading sysfs; {telemetry.library} is not installed"), {}
            return skipped("no-source", f"{telemetry.library} is not installed, so readings are unknown"), {}
        self._worker = self._worker or LibraryWorker(telemetry.source)
        root = self._host.nested(vendor.library.root).directory
        devices = await self._worker.read(root, vendor.library.path, addresses, self._deadline)
        reachable = within_reach(vendor)
        for address in devices.keys() - reachable:
            devices[address].faults.pop(NOT_LISTED, None)
        unlisted = [NOT_LISTED in each.faults for each in devices.values()]
        # A library lists and opens the cards once. Restarting it reopens every card, so do that seldom, and
        # not while it hangs on one card: the others would lose the worker that checks them.
        checked = [devices[address].checked for address in devices.keys() & reachable]
        needs_restart = (any(unlisted) and not self._worker.stuck) or (checked and not any(checked))
        output = self._worker.output
        if needs_restart and time.monotonic() - self._worker.started_at > _START_AGAIN:
            await self.close()
        if unlisted and all(unlisted):
            verdict = failed("none-listed", f"{vendor.library.path} lists no card", "Read dmesg.")
        else:
            verdict = ready("sampling", f"reading {vendor.library.path}")
        return replace(verdict, evidence=output), devices

    async def _from_tool(
        self, vendor: VendorFacts, source: ModuleType, addresses: list[str]
    ) -> tuple[Verdict, dict[str, Readings]]:
        program = vendor.profile.telemetry.program or ""
        if (stamp := self._host.stamp(program)) is None:
            return skipped("no-source", f"{program} is not installed, so readings are unknown"), {}
        if self._tool is None or self._tool.stamp != stamp:
            self._tool = Tool(self._host, source, program, stamp)
        if await self._tool.is_foreign(self._deadline):
            return skipped("no-source", f"{program} is another vendor's tool of that name"), {}
        bound = sum(device.function.driver is not None for device in vendor.devices)  # excluded ones too
        devices = await self._tool.read(addresses, bound, self._deadline)
        return ready("sampling", f"reading {program}"), devices

    def _from_sysfs(
        self, vendor: VendorFacts, cards: list[Device], known: Mapping[str, Readings]
    ) -> dict[str, Readings]:
        """Adds sysfs readings to `known`, and returns the cards that answer in time.

        An earlier reading is never reused, because Prometheus would take it for a fresh one.
        """
        host, telemetry = replace(self._host, strict=True), vendor.profile.telemetry
        own = telemetry.source if telemetry.kind == "sysfs" else None

        def read(card: Device) -> Readings:
            entry = host.inside(card.function.path)
            # A copy, since this thread may outlive its deadline.
            readings = deepcopy(known.get(str(card.address), Readings()))
            try:
                sysfs.add_aer(entry, readings)
                for source in filter(None, (own, telemetry.sysfs)):
                    sources()[source].load().add_readings(entry, readings)
                if card.role == "nic":
                    sysfs.add_rdma_firmware(entry.at("infiniband"), readings)
                if card.role == "nic" or card.ports:
                    sysfs.add_rdma_counters(entry.at("infiniband"), readings, vendor.profile.rdma)
            except NoAnswerError:
                raise
            except Exception as error:
                readings.note_failure("sysfs", safe_name(f"{type(error).__name__}: {error}"), health=True)
            return readings

        answers = self._slow.gather({str(card.address): partial(read, card) for card in cards})
        self._slow.forget_unasked()
        return {address: each for address, each in answers.items() if self._slow.has_answer(address)}


def _failed_calls(devices: Mapping[str, Readings], reachable: Collection[str]) -> Verdict | None:
    """A failed verdict that names the cards whose calls failed, or None.

    Cards that are unreachable or not listed are left out, as they have verdicts of their own.
    """
    cards: dict[str, list[str]] = {}  # by what failed, as that is often the same for all
    for address, each in sorted(devices.items()):
        if address in reachable and each.failures and not each.checked:
            calls = [f"{call}: {answer}" for call, answer in each.failures.items()]
            named = ", ".join(calls[:_CALLS_NAMED]) + (", and more" if len(calls) > _CALLS_NAMED else "")
            cards.setdefault(named, []).append(address)
    if not cards:
        return None
    message = "; ".join(f"{', '.join(each)} could not be checked ({calls})" for calls, each in cards.items())
    first = next(iter(cards.values()))[0]
    remedy = (
        "Read `dmesg --level=err,warn`. The agent keeps trying. "
        f"After a reset of the card, `accelnode clear-fault {first}` has it opened afresh."
    )
    return failed("calls-failed", message, remedy)


def within_reach(vendor: VendorFacts) -> set[str]:
    """The cards that a library must list: not those that the driver refuses, or that lack a device node."""
    return {
        str(card.address)
        for card in vendor.cards
        if not card.identity.refusal and all(node.usable for node in card.nodes if node.required)
    }
