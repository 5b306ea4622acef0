"""Ascend, through libdcmi: which chips are on a PCI function, and their readings taken together."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from probes.readings import NOT_LISTED, Readings
from probes.vendors.ascend.dcmi_calls import OUT, At, Call, Caller, Dcmi
from probes.vendors.ascend.dcmi_chip import read_chip

_MOST = 64  # cards, or chips
_LIST = (
    Call("dcmi_get_card_list", f"{1 + _MOST}i", (OUT, At(4), _MOST)),
    Call("dcmiv2_get_device_list", f"{1 + _MOST}i", (At(4), OUT, _MOST)),
)
_CHIP_COUNT = Call("dcmi_get_device_num_in_card", "i")
_PLACE = Call("dcmi_get_device_pcie_info_v2", "8x2Ii3I"), Call("dcmiv2_get_device_pcie_info", "8x2Ii3I")
_OLD_PLACE = Call("dcmi_get_device_pcie_info", "I8x4I")  # without the domain
_NUMBER = Call("dcmi_get_device_phyid_from_logicid", "I"), Call("dcmiv2_get_chip_phy_id_by_dev_id", "I")
_CARD_POWER = Call("dcmi_mcu_get_power_info", "i")
_LINK = Call("dcmi_get_topo_info_by_device_id", "i")
_DIRECT = 3, 6  # HCCS, and the link between the two dies of a 910C
_310P, _DUO = (0xD500, 0xD501), 0x0110  # device ids, and the subsystem id of a function with two chips
_PATIENCE = 0.5  # seconds to wait for a call about a chip that may be another function's
# How the readings of a function's chips are combined. Those not listed are summed.
_FOLDS: dict[str, Callable[[Sequence[float]], float]] = {
    **dict.fromkeys(("temperature", "memory_temperature"), max),
    **dict.fromkeys(("utilization", "memory_utilization", "clock", "memory_clock"), fmean),
}

Handle = tuple[int, ...]


class Chip(NamedTuple):
    number: int  # the N of /dev/davinciN
    logic_id: int  # its index among the chips that this process sees
    handle: Handle
    address: str  # lacks the PCI domain with an old release
    device_id: int
    subsystem_id: int

    def is_at(self, address: str) -> bool:
        return self.address in (address, address.partition(":")[2])


class Library:
    def __init__(self, path: str) -> None:
        self._dcmi = Dcmi(path)
        self._known: dict[Hashable, Any] = {}  # cached, because a failing chip stops reporting its address
        self._asking: dict[Hashable, threading.Thread] = {}

    def read(self, address: str) -> Readings:
        search = Readings(checked=False)
        handles = self._handles(Caller(self._dcmi, search))
        found = {each: self._once(each, partial(_locate, handle=each), search) for each in handles}
        everyone: list[Chip] = sorted(filter(None, found.values()))
        chips = [chip for chip in everyone if chip.is_at(address)]
        if not chips:
            if not search.failures:
                search.faults[NOT_LISTED] = "it is bound to the driver, but DCMI does not list it"
            return search
        first = chips[0]
        on_card = [each for each in handles if each[0] == first.handle[0]]
        if first.address != address and any(chip.handle not in on_card for chip in chips):
            search.note_failure(_OLD_PLACE.function, "several PCI domains have this address", health=True)
            return search
        if first.device_id in _310P and not all(found[each] for each in on_card):
            return search  # the chip that was not found may be on this function
        if first.device_id in _310P and first.subsystem_id == _DUO and len(chips) == 1:
            search.faults[NOT_LISTED] = "it has two chips, and DCMI lists only one"
            return search
        readings = _together([self._read_chip(chip) for chip in chips])
        readings.traits |= {
            "index": str(first.logic_id),
            "minor": " ".join(str(chip.number) for chip in chips),
        }
        if len(on_card) > len(chips):
            readings.traits["board"] = str(first.handle[0])
        elif first.device_id in _310P:  # only the card's controller measures a 310P's power
            power = Caller(self._dcmi, readings, first.handle[:1]).ask(_CARD_POWER)
            readings.values |= {"power": power[0] / 10} if power and power[0] > 0 else {}
        if not search.failures and first.address == address:
            self._add_peers(readings, first, everyone)
        return readings

    def _read_chip(self, chip: Chip) -> Readings:
        read_chip(caller := Caller(self._dcmi, Readings(), chip.handle), chip.number)
        return caller.readings

    def _handles(self, dcmi: Caller) -> list[Handle]:
        """The handles of the chips that the library listed at start. Card ids are slot numbers, with gaps."""
        count, *ids = dcmi.ask(*_LIST, required=True) or (0,)
        ids = ids[: max(count, 0)]
        if self._dcmi.prefix == "dcmiv2_":
            return [(each,) for each in ids]
        counts = {card: dcmi.about(card).ask(_CHIP_COUNT, required=True) or (0,) for card in ids}
        return [(card, chip) for card, (chips,) in counts.items() for chip in range(min(chips, _MOST))]

    def _add_peers(self, readings: Readings, chip: Chip, everyone: Sequence[Chip]) -> None:
        """Adds the `peers` trait, but only if complete, since a missing link would mislead allocation."""
        others = [each for each in everyone if each.address != chip.address]
        if (peers := self._once(chip, partial(_peers, chip=chip, others=others), Readings())) is not None:
            readings.traits |= {"peers": " ".join(peers)} if peers else {}

    def _once(self, key: Hashable, ask: Callable[[Caller], Any], readings: Readings) -> Any:
        """Asks once and caches the answer. Asks in a thread, so that a hung chip holds up no other."""
        if key in self._known:
            return self._known[key]
        own = Readings()

        def run() -> None:
            if (answer := ask(Caller(self._dcmi, own))) is not None:
                self._known[key] = answer

        if key not in self._asking or not self._asking[key].is_alive():
            self._asking[key] = thread = threading.Thread(target=run, daemon=True)
            thread.start()
            thread.join(_PATIENCE)
        if (known := self._known.get(key)) is None:
            for call, answer in (dict(own.failures) or {f"chip {key}": "does not answer"}).items():
                readings.note_failure(call, answer, health=True)
        return known


def _locate(dcmi: Caller, handle: Handle) -> Chip | None:
    chip = dcmi.about(*handle)
    if place := chip.ask(*_PLACE, required=len(handle) == 1):
        device_id, subsystem_id, *numbers = place
        address = "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers)
    elif not chip.status and (place := chip.ask(_OLD_PLACE, required=True)):
        device_id, subsystem_id, slot, bus, function = place
        address = f"{bus:02x}:{slot:02x}.{function:x}"
    else:
        return None
    logic_id = Call("dcmi_get_device_logic_id", "i", (OUT, *handle))
    index = dcmi.ask(logic_id, required=True) if len(handle) > 1 else handle
    number = index and dcmi.about(*index).ask(*_NUMBER, required=True)
    return Chip(number[0], index[0], handle, address, device_id, subsystem_id) if number else None


def _peers(dcmi: Caller, chip: Chip, others: Sequence[Chip]) -> list[str] | None:
    links = {each.address: dcmi.about(*chip.handle, *each.handle).ask(_LINK) for each in others}
    direct = [address for address, link in links.items() if link and link[0] in _DIRECT]
    return None if dcmi.readings.failures else direct


def _together(chips: Sequence[Readings]) -> Readings:
    """Combines the chips' readings. One that any chip lacks is left out, as a partial sum would mislead."""
    whole = Readings(traits=chips[0].traits)
    for name in chips[0].values:
        if all(name in chip.values for chip in chips):
            whole.values[name] = _FOLDS.get(name, sum)([chip.values[name] for chip in chips])
    for chip in chips:
        for code, said in chip.faults.items():
            whole.faults[code] = f"{whole.faults[code]}; {said}" if code in whole.faults else said
        for call, answer in chip.failures.items():
            whole.note_failure(call, answer, health=not chip.checked)
    # A pod gets one chip, so report the smallest chip's memory.
    if sizes := [int(chip.traits["memory"]) for chip in chips if "memory" in chip.traits]:
        whole.traits["memory"] = str(min(sizes))
    return whole
