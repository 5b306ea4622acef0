"""Cambricon, through libcndev."""

from __future__ import annotations

import ctypes
import threading

from probes.readings import MIB, NOT_LISTED, Readings
from probes.vendors.cambricon.cndev_calls import DEVICE_FAULTY, Call, Mlu, describe

# In a pair of calls, the second is for libcndev 3.13 and older.
_COUNT = Call("cndevGetDeviceCount", "4xI")
_PLACE = Call("cndevGetPCIeInfoV2", "12x4I", versioned=False), Call("cndevGetPCIeInfo", "16x4I")
_POWER = Call("cndevGetDevicePowerInfo", "2i", versioned=False), Call("cndevGetPowerInfo", "4x2i")
_MEMORY = Call("cndevGetMemoryUsageV2", "2q", versioned=False), Call("cndevGetMemoryUsage", "8x2q")
_LINK = Call("cndevGetMLULinkStatusV2", "i", versioned=False), Call("cndevGetMLULinkStatus", "4xi")
_PEER = Call("cndevGetMLULinkRemoteInfo", "48x37s")
_TEMPERATURES = Call("cndevGetTemperatureInfo", "4xi112xi8xi", grew=True)
_UTILIZATION = Call("cndevGetDeviceUtilizationInfo", "4xi")
_ECC = Call("cndevGetECCInfo", "40x2Q")
_UUID = Call("cndevGetUUID", "4x37s")
_SERIAL = Call("cndevGetCardSN", "8xQ")
_FIRMWARE = Call("cndevGetVersionInfo", "4x3I")
_HEALTH = Call("cndevGetCardHealthState", "4xi4xi", grew=True)  # health; since 2024 the driver's state
_COMPUTE_MODE = Call("cndevGetComputeMode", "4xi")
_THROTTLE = Call("cndevGetPerformanceThrottleReason", "20x2i")  # power brake, thermal
# The flags: a page awaits retirement; a repair awaits a driver reload; a repair has failed.
_REPAIR = Call("cndevGetRepairStatus", "4x3?"), Call("cndevGetRetiredPagesStatus", "4xI")
_REPAIR_FAULTS = (
    ("page-retirement-pending", "libcndev says that a memory page is waiting to be retired"),
    ("row-remap-pending", "libcndev says that a memory repair is waiting for a reload of the driver"),
    ("row-remap-failed", "libcndev says that a memory repair has failed"),
)
_THROTTLE_FAULTS = (
    ("power-brake", "libcndev says that the power brake slows it down"),
    ("thermal-slowdown", "libcndev says that it is slowed down by heat"),
)

_DRIVER_RUNNING = 4
_PROHIBITED = 2
_MOST_CARDS = 256
_MOST_LINKS = 64
_NO_SENSOR = -100


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        if status := self._library.cndevInit(0):
            raise OSError(f"cndevInit returned {status}")
        # Index and handle by address. Cached, because a failing card stops reporting its address.
        self._cards: dict[str, tuple[int, int]] = {}
        self._locating: dict[int, threading.Lock] = {}  # by index; held for ever if that card hangs

    def read(self, address: str) -> Readings:
        search = Readings(checked=False)
        if address not in self._cards:
            self._locate(address, search)
        if address not in self._cards:
            return search
        index, handle = self._cards[address]
        card = Mlu(self._library, Readings(traits={"index": str(index)}), handle)
        # The health check runs first, so that its failures are the ones reported.
        for read in (_check, _read_links, _read_values, _read_traits):
            read(card)
        return card.readings

    def _locate(self, address: str, search: Readings) -> None:
        """Finds the card at `address`. Asks the likeliest first, to avoid others that hang or fail."""
        count = Mlu(self._library, search).ask(_COUNT, required=True)
        cards = {
            index: self._open(index, search) for index in range(min(count[0], _MOST_CARDS) if count else 0)
        }
        likely = self._guess(address)
        unplaced: list[Mlu | None] = []  # None: it cannot be asked anything
        for index, card in sorted(cards.items(), key=lambda each: not each[1] or each[1].handle != likely):
            lock = self._locating.setdefault(index, threading.Lock())
            if not lock.acquire(blocking=False):
                search.note_failure(f"card {index}", "does not tell its address", health=True)
                unplaced.append(None)
                continue
            try:
                if index not in [known for known, _ in list(self._cards.values())]:
                    if card and (place := card.ask(*_PLACE, required=True)):
                        self._cards["{:04x}:{:02x}:{:02x}.{:x}".format(*place)] = index, card.handle
                    else:
                        unplaced.append(card)
            finally:
                lock.release()
            if address in self._cards:
                return
        if count and not unplaced:
            search.faults[NOT_LISTED] = "it is bound to the driver, but libcndev does not list it"
        elif unplaced and all(card and _failed_check(card) for card in unplaced):
            # The card is either one of the failing ones or not listed, and both are faults.
            search.faults["check-failed"] = (
                "libcndev gives no PCI address for it, and every card without one fails the health check"
            )

    def _guess(self, address: str) -> int | None:
        """The likely handle. Only a hint, since this call's address format is undocumented."""
        handle, find = ctypes.c_int32(), getattr(self._library, "cndevGetDeviceHandleByPciBusId", None)
        return handle.value if find and not find(address.encode(), ctypes.byref(handle)) else None

    def _open(self, index: int, readings: Readings) -> Mlu | None:
        handle = ctypes.c_int32(index)  # before there were handles, calls took the index
        find = getattr(self._library, "cndevGetDeviceHandleByIndex", None)
        if find and (status := find(index, ctypes.byref(handle))):
            readings.note_failure("cndevGetDeviceHandleByIndex", describe(status), health=True)
            return None
        return Mlu(self._library, readings, handle.value)


def _failed_check(card: Mlu) -> bool:
    health = card.ask(_HEALTH)
    return card.status is not None or (health is not None and not health[0])


def _check(card: Mlu) -> None:
    faults = card.readings.faults
    health = card.ask(_HEALTH, health=True)
    if card.status == DEVICE_FAULTY or (health and not health[0]):
        faults["check-failed"] = "libcndev says that the card is not healthy"
    elif card.status is not None:  # as in Cambricon's own device plugin
        faults["check-failed"] = f"libcndev's health check fails: {describe(card.status)}"
    elif health and health[1] >= 0 and health[1] != _DRIVER_RUNNING:
        faults["not-running"] = f"libcndev gives the driver's state as {health[1]}"
    if card.ask(_COMPUTE_MODE, health=True) == (_PROHIBITED,):
        faults["not-running"] = "its compute mode is 'prohibited'"
    for calls, meanings in ((_REPAIR, _REPAIR_FAULTS), ((_THROTTLE,), _THROTTLE_FAULTS)):
        flags = card.ask(*calls, health=True) or ()
        faults.update(fault for fault, flag in zip(meanings, flags, strict=False) if flag)
    if errors := card.ask(_ECC, health=True):
        card.readings.values |= {"ecc_corrected": errors[0], "ecc_uncorrected": errors[1]}


def _read_links(card: Mlu) -> None:
    """Adds MLULink counts and peers, but only if complete, since a missing link would look down."""
    readings, failures = card.readings, card.readings.errors
    ports = range(min(card.link_count(), _MOST_LINKS))
    states = {port: state[0] for port in ports if (state := card.ask(*_LINK, port=port, health=True))}
    if states and readings.errors == failures:
        up = [port for port, state in states.items() if state]
        readings.values |= {"links_up": len(up), "links_down": len(states) - len(up)}
        peers = [_uuid(peer[0]) for port in up if (peer := card.ask(_PEER, port=port))]
        if readings.errors == failures:
            readings.traits["peers"] = " ".join(peers)


def _read_values(card: Mlu) -> None:
    values = card.readings.values
    if degrees := card.ask(_TEMPERATURES):
        names = "board_temperature", "temperature", "memory_temperature"
        values |= {name: value for name, value in zip(names, degrees, strict=True) if value > _NO_SENSOR}
    if watts := card.ask(*_POWER):
        values |= {"power": watts[0], "power_limit": watts[1]}
    if memory := card.ask(*_MEMORY):
        values |= {"memory_total": memory[0] * MIB, "memory_used": memory[1] * MIB}
        card.readings.traits["memory"] = str(memory[0])
    if busy := card.ask(_UTILIZATION):
        values["utilization"] = busy[0] / 100


def _read_traits(card: Mlu) -> None:
    traits = card.readings.traits
    if uuid := card.ask(_UUID):
        traits["uuid"] = _uuid(uuid[0])
    if serial := card.ask(_SERIAL):
        traits["serial"] = f"{serial[0]:x}"
    if firmware := card.ask(_FIRMWARE):
        traits["firmware"] = "v{}.{}.{}".format(*firmware)


def _uuid(field: bytes) -> str:
    return "MLU-" + field.partition(b"\0")[0].decode(errors="surrogateescape")
