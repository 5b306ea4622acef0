"""Which devices a line of the kernel log is about."""

from __future__ import annotations

import os
from collections import defaultdict

from agent.persistence.memory import Memory
from probes.facts import HostFacts
from probes.incidents import Incident, Minor
from probes.pci import PciAddress
from probes.pcie import bridge_paths


class Concerned:
    def __init__(self, facts: HostFacts, memory: Memory) -> None:
        devices = [device for device in facts.devices if device.managed]
        self._known = {*memory.cards, *(str(device.address) for device in devices)}  # missing cards too
        self._others = {str(device.address) for device in facts.devices if not device.managed}
        self._below: dict[str, list[str]] = defaultdict(list)
        self._slots: dict[tuple[int, int, int], list[str]] = defaultdict(list)
        self._accelerators = {str(device.address) for device in devices if device.role == "accelerator"}
        for device in devices:
            self._slots[device.address.slot].append(str(device.address))
            for path in bridge_paths(device.function.path):
                self._below[os.path.basename(path)].append(str(device.address))

    def by(self, incident: Incident) -> list[str]:
        """The keys to store the incident under: addresses, or a minor number until its card is known."""
        place, name = incident.address, str(incident.address)
        if isinstance(place, Minor):
            return [name]
        if name in self._below:
            return self._below[name]
        if name in self._others:  # a fault of a VF or a passed-through function affects no other function
            return [name] if name in self._known else []
        own = [name] if name in self._known else []
        return list(dict.fromkeys((*own, *self._other_functions(place, incident, known=bool(own)))))

    def _other_functions(self, address: PciAddress, incident: Incident, *, known: bool) -> list[str]:
        functions = self._slots.get(address.slot, [])
        if incident.vendor is None:  # a slot's functions share the link, and AER recovers them together
            return functions if incident.code.startswith("aer-") else []
        # GPU drivers log an address without the function number. NIC drivers name the exact one, even a VF.
        return [] if known else [each for each in functions if each in self._accelerators]
