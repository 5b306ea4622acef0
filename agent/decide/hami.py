"""What to offer the kubelet, and what to register with HAMi's scheduler, when HAMi divides the cards."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from agent.allocation import hami
from agent.allocation.offer import Offer
from agent.configuration.schema import Config, HamiConfig
from agent.decide.list_size import too_many
from agent.decide.offers import OfferGroup, cards_of, make_offer
from agent.persistence.memory import Card, Memory
from agent.state import DeviceState, VendorState
from modules.verdict import Verdict, failed, waiting
from probes.facts import HostFacts, VendorFacts
from probes.profile import Resource


def uses_hami(vendor: str, config: Config) -> bool:
    return config.allocation.mode == "hami" and hami.divides(vendor)


def hami_group(
    facts: HostFacts,
    vendor: VendorFacts,
    state: VendorState,
    resource: Resource,
    config: HamiConfig,
    memory: Memory,
) -> OfferGroup:
    cards = list(cards_of(state, memory))
    # Report no NUMA node, or the kubelet's topology manager would pick a card other than HAMi's choice.
    units = [
        replace(whole, id=card.uuid or whole.id, healthy=whole.healthy and _is_known(card), numa_node=None)
        for card, _, whole in cards
    ]
    excess = too_many(resource.name, units, config.split, "-", "allocation.hami.split")
    shares = (replace(unit, id=f"{unit.id}-{index}") for unit in units for index in range(config.split))
    offer = replace(
        make_offer(vendor, resource.name, () if excess else shares), env=resource.env, assigned=True
    )
    if excess:
        return OfferGroup(resource, [offer], excess)
    missing = [path for path in hami.limiter_files(config.directory) if path not in facts.found_files]
    trouble = None
    if missing:
        trouble = failed(
            "limiter-missing",
            f"{missing[0]} does not exist, so pods would run without their limits",
            "Copy it from HAMi's image. The chart's init container does so.",
        )
    elif any(whole.healthy for *_, whole in cards) and not offer.healthy:
        trouble = waiting(
            "identifying", f"HAMi needs each card's UUID and memory, which {hami.CARDS.LIBRARY} has not given"
        )
    return OfferGroup(resource, [offer], trouble)


def _is_known(card: Card) -> bool:
    return bool(card.uuid) and card.traits.get("memory", "").isdecimal()


def registration(
    offer: Offer, cards: Mapping[str, Card], config: HamiConfig, devices: Sequence[DeviceState] = ()
) -> dict[str, str]:
    """The Node annotation that lists the cards for HAMi's scheduler.

    While another plugin has the resource, every card is unhealthy, so that the scheduler sends no pod.
    """
    numa = {str(each.device.address): each.device.function.numa_node for each in devices}
    shares = {device.card: device for device in offer.devices.values() if device.card}
    listed = [
        hami.Registration(
            id=share.variables["uuid"],
            count=config.split,
            devmem=int(int(card.traits["memory"]) * config.memory_scaling),
            devcore=int(100 * config.core_scaling),
            type=_type(card.product or "unknown"),
            numa=numa.get(address, share.numa_node) or 0,
            health=share.healthy and not offer.yielded,
            index=index,
        )
        for index, (address, share) in enumerate(shares.items())
        if _is_known(card := cards[address])
    ]
    return {hami.REGISTER: hami.encode_register(listed, config.encoding)} if listed else {}


def _type(product: str) -> str:
    return re.sub("[,:;]", "", hami.CARDS.card_type(product))


def displaced_by(resource: str, other_plugin: str) -> Verdict:
    return failed(
        "displaced",
        f"{other_plugin} has taken {resource}, so new pods get whole cards without HAMi's limits",
        "Keep that plugin off this node: switch off the cloud's GPU add-on, or add a node affinity to its "
        "DaemonSet. The agent registers again when it has left.",
    )
