"""Builds the Node's summary annotation from the node state.

Only what stays the same on an idle node goes into it, since each change is a write to the API server.
"""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from agent import __version__
from agent.configuration.schema import Config
from agent.fleet.keys import RELOAD
from agent.fleet.summary import FORMAT_VERSION, Cards, Summary, Vendor
from agent.persistence.memory import Card
from agent.state import NodeState, VendorState
from probes.facts import Device
from probes.utf8 import cut_to_bytes

_NAME_BYTES = 100


def summary_of(state: NodeState, config: Config, namespace: str | None) -> Summary:
    maintenance = config.maintenance
    vendors = (_vendor(state, config, vendor) for vendor in state.vendors)
    return Summary(
        format_version=FORMAT_VERSION,
        agent=__version__,
        kernel=_short(state.facts.kernel.release),
        namespace=namespace,
        lease_namespace=maintenance.lease_namespace if maintenance.remote_reloads else None,
        vendors=tuple(vendor for vendor in vendors if vendor.cards),
        findings=state.troubles,
    )


def _vendor(state: NodeState, config: Config, vendor: VendorState) -> Vendor:
    cards = (card for facts in state.facts.vendors if facts.name == vendor.name for card in facts.cards)
    alike = Counter(_card(state, card) for card in cards)
    # A node that has lost every card of a model is still of the same kind as its peers.
    lost = {_short(state.cards[address].product) for address in state.missing.get(vendor.name, ())}
    for model in sorted(filter(None, lost - {each.model for each in alike})):
        alike[Cards(model, "accelerator", 0)] = 0
    paths = [path for path in state.diagnosis.paths if path.accelerator.vendor == vendor.name]
    return Vendor(
        name=vendor.name,
        driver=_short(vendor.driver_version),
        gpudirect=vendor.gpudirect,
        cards=tuple(replace(cards, count=count) for cards, count in alike.most_common()),
        resources=tuple(offer.resource for offer in vendor.offers if offer.healthy and not offer.yielded),
        held=any(hold.vendor in (vendor.name, "all") and hold.by != "reload" for hold in state.holds),
        installs=bool(config.vendor(vendor.name).install_command),
        token=state.tokens.get(RELOAD + vendor.name),
        proven=bool(paths) and all(path.proven for path in paths),
    )


def _card(state: NodeState, device: Device) -> Cards:
    known = state.cards.get(str(device.address), Card(device.vendor))
    link = state.facts.routes[device.address].card.current
    return Cards(
        model=_short(known.product or device.model or device.function.device_id) or "unknown",
        role=device.role,
        count=1,
        firmware=_short(known.traits.get("firmware")),
        width=link.width if link else None,
        ports=tuple(0 if port.up is False else _whole(port.gigabits) for port in device.ports),
    )


def _whole(rate: float | None) -> int | None:
    return round(rate) if rate and rate < 1e6 else None


def _short(text: str | None) -> str | None:
    return cut_to_bytes(text, _NAME_BYTES) if text else None
