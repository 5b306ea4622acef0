"""What follows when an installed package's reader fails, or a vendor has no profile any more."""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide.labels import vendor_of
from agent.fleet.keys import DOMAIN
from agent.persistence.memory import Memory
from agent.state import OWN_FAMILY, VendorState
from modules.verdict import Verdict, failed
from probes.devices import is_sought
from probes.facts import VendorFacts
from probes.profile import Profile
from probes.vendors.failure import FailedDriver, FailedIdentity

REPAIR_PACKAGE = "Repair or uninstall the vendor's package, and restart the agent."
_PCI_LABEL = re.compile(r"/pci-(?:[0-9a-f]{4}_)?([0-9a-f]{4})\.")


def _failure(answer: object) -> Verdict | None:
    if isinstance(answer, (FailedDriver, FailedIdentity)):
        return failed("package-failed", answer.failure, REPAIR_PACKAGE)
    return None


def reader_failure(vendor: VendorFacts) -> Verdict | None:
    answers = vendor.driver, *(device.identity for device in vendor.devices if device.managed)
    return next(filter(None, map(_failure, answers)), None)


def with_reader_failure(vendor: VendorFacts, state: VendorState) -> VendorState:
    """Fails the driver and the affected devices if the vendor's reader failed, as its facts are defaults."""
    failure = reader_failure(vendor)
    if failure is None or state.components["driver"].state == "skipped":
        return state
    devices = tuple(
        replace(each, verdict=own)
        if each.device.managed and (own := _failure(each.device.identity) or _failure(vendor.driver))
        else each
        for each in state.devices
    )
    return replace(state, devices=devices, components={**state.components, "driver": failure})


def retired_vendors(memory: Memory, profiles: Sequence[Profile], config: Config) -> set[str]:
    """The remembered vendors that scans no longer search for."""
    if not profiles:
        return set()
    drivers = (name.removesuffix(".driver") for name in memory.boot.reported if name.endswith(".driver"))
    remembered = {*(card.vendor for card in memory.cards.values()), *drivers}
    return remembered - {each.name for each in profiles if is_sought(each, config.vendors)}


def forget_vendors(memory: Memory, names: set[str], profiles: Sequence[Profile]) -> Memory:
    """Erases the vendors from memory, so that no card is reported missing and their labels go at once."""
    if not names:
        return memory
    boot, gone = memory.boot, {address for address, card in memory.cards.items() if card.vendor in names}
    prefixes = tuple(f"{DOMAIN}{name}." for name in names)
    others = [each for each in profiles if each.name not in names]

    def stays(family: str, key: str) -> bool:
        if pci := _PCI_LABEL.search(key):
            return any(each.pci.vendor == pci[1] for each in others)
        of_the_host = family in (OWN_FAMILY, "nfd")
        return not key.startswith(prefixes) and (of_the_host or vendor_of(key, others) is not None)

    labels = {f: {k: v for k, v in keys.items() if stays(f, k)} for f, keys in boot.labels.items()}
    cards = {address: card for address, card in memory.cards.items() if address not in gone}
    return replace(memory, cards=cards).with_boot(
        seen=boot.seen - gone,
        to_repair=boot.to_repair - gone,
        labels={family: keys for family, keys in labels.items() if keys},
        reported={name: each for name, each in boot.reported.items() if name.partition(".")[0] not in names},
        troubles={name: each for name, each in boot.troubles.items() if name not in names},
    )
