"""Cards that work, but worse than their peers on the node or than their own link allows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from probes.facts import Device
from probes.pcie import Rate
from probes.rdma import RdmaPort
from probes.readings import WHOLE, Readings
from probes.topology import Place, Topology

FROM_SYSFS = ("link-degraded", "port-slow")
_FEW_LINKS = 12  # cards with fewer links than this are often wired unevenly by design

Found = Iterator[tuple[Device, str, str]]  # the card, the fault code and the evidence


def in_readings(
    cards: Sequence[Device], readings: Mapping[str, Readings], most: Mapping[str, int], *, switched: bool
) -> Found:
    """Finds uncorrected ECC errors and card-to-card links that are down.

    `most` is the highest number of links that each card has had up. `switched` cards connect through a fabric
    switch, so all their links are wired.
    """
    read = [(card, each) for card in cards if (each := readings.get(str(card.address)))]
    for card, each in read:
        told = any(code.endswith("-uncorrectable") for code in each.faults)  # the library reports it already
        if (errors := each.values.get("ecc_uncorrected")) and not told:
            yield card, "ecc-uncorrected", f"its memory has had uncorrected ECC errors: {errors:.0f}"
    # A card that is partitioned has its links switched off.
    linked = [
        (card, int(each.values["links_up"]), int(each.values.get("links_down", 0)))
        for card, each in read
        if "links_up" in each.values and each.traits.get("partitions", WHOLE) == WHOLE
    ]
    for card, up, down in linked:
        peers = [count for other, count, _ in linked if _model(other) == _model(card)]
        expected = max(
            _expected_links(up, up + down, peers, switched=switched), most.get(str(card.address), 0)
        )
        if up < expected:
            yield card, "links-down", f"{up} of its {expected} links to other cards are up"


def _expected_links(up: int, ports: int, peers: Sequence[int], *, switched: bool) -> int:
    best = max(peers)
    if up == 0 and not switched:  # no link bridge is fitted
        return 0
    if ports < _FEW_LINKS:
        return best if 2 * peers.count(best) > len(peers) else 0
    # A design that leaves links unused leaves a third or more.
    return ports if 3 * best > 2 * ports else best


def on_the_bus(topology: Topology) -> Found:
    places = (*topology.accelerators, *topology.nics)
    widths: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for place in places:
        if rate := place.route.card.current:
            widths[_model(place.device)].append(rate.width)
    for place in places:
        if troubles := [*_slow_hops(place)] or [*_narrower(place, widths[_model(place.device)])]:
            yield place.device, "link-degraded", "; ".join(troubles)
    yield from _slow_ports(topology)


def _model(card: Device) -> tuple[str, str | None]:
    return card.vendor, card.function.device_id


def _slow_hops(place: Place) -> Iterator[str]:
    for upper, lower in () if place.hidden or place.stated else place.route.links():
        actual = lower.current or upper.current
        if not (actual and upper.best and lower.best):
            continue
        possible = Rate(min(upper.best.speed, lower.best.speed), min(upper.best.width, lower.best.width))
        # An idle accelerator slows its own link down to save power.
        may_idle = lower is place.route.card and place.device.role == "accelerator"
        if actual.width < possible.width or (actual.speed < possible.speed and not may_idle):
            has, allowed = (f"x{rate.width}" if may_idle else rate for rate in (actual, possible))
            link = f"the link from {upper.address} to {lower.address}"
            yield f"{link} trained at {has}; both ends allow {allowed}"


def _narrower(place: Place, peers: Sequence[int]) -> Iterator[str]:
    """Reports a PCIe link that is narrower than those of other cards of the same model.

    In a VM, or in a misconfigured slot, only those cards show what the width should be.
    """
    card, bridges = place.route.card, place.route.bridges
    if card.current is None or (card.best and card.current.width >= card.best.width):
        return
    wider = sum(width > card.current.width for width in peers)
    slot_is_known = not (place.hidden or place.stated) and bridges and bridges[-1].best
    if 2 * wider > len(peers) if slot_is_known else wider:
        yield f"its PCIe link is x{card.current.width}, and its peers have x{max(peers)}"


def _slow_ports(topology: Topology) -> Found:
    """Finds ports that are slower than comparable ones.

    One NIC model may serve the compute fabric, storage and management, each at a different rate.
    """
    paired = {pair.nic.device.address for pair in topology.pairs}
    functions = Counter(nic.device.address.slot for nic in topology.nics)
    alike: dict[object, list[tuple[Device, RdmaPort, float]]] = defaultdict(list)
    for card in (nic.device for nic in topology.nics):
        for port in card.ports:
            if rate := port.gigabits:
                alike[_model(card), functions[card.address.slot], port.link_layer].append((card, port, rate))
    for ports in alike.values():
        fastest = max(rate for *_, rate in ports)
        for card, port, rate in (each for each in ports if each[2] < fastest):
            peers = [other for nic, _, other in ports if (nic.address in paired) == (card.address in paired)]
            if 2 * sum(other > rate for other in peers) >= len(peers) or 4 * rate < fastest:
                yield card, "port-slow", f"{port.name} runs at {rate:g} Gb/s, and its peers at {fastest:g}"
