"""Whether each resource is ours to serve, and how that is going."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent.allocation.offer import DRA_DRIVER, Offer
from agent.configuration.schema import Config
from agent.decide.acceptance.idle import used_by_pods
from agent.decide.affinity import affinity_of
from agent.decide.claims import claimable, claims_of
from agent.decide.delivery import Delivery
from agent.decide.hami import hami_group, registration, uses_hami
from agent.decide.holders import held_under_other_ids, with_owners, withhold
from agent.decide.intents import stands_down
from agent.decide.nic_pools import NO_VENDOR, NicVendor, Pool, beside_pools, named_groups, pools_of, shares
from agent.decide.offers import OfferGroup, card_group, resource_of
from agent.decide.other_plugins import OtherPlugins
from agent.persistence.memory import Memory, NodeChoice
from agent.state import DeviceState, KubeletFacts, VendorState
from modules.policy import Policy, opted_out
from modules.verdict import Verdict, failed, ready, skipped, waiting
from probes.facts import HostFacts, VendorFacts
from probes.globs import matches
from probes.profile import Resource, Role
from probes.topology import Topology


class Serving(Struct):
    facts: HostFacts
    config: Config
    policy: Policy
    kubelet: KubeletFacts | None
    topology: Topology
    delivery: Delivery
    # Tracks the resources that are left to other device plugins.
    rivals: OtherPlugins
    dra: Verdict | None  # what is wrong with publishing slices or with serving claims
    taken: set[str] = set()  # the names of the pools that have a vendor's NICs
    choice: NodeChoice = NodeChoice()
    wanted_for_test: frozenset[str] = frozenset()  # addresses
    _pools: list[Pool] = []
    _nics: list[DeviceState] = []
    _served: dict[str, tuple[Offer, Verdict]] = {}  # by resource, so that the vendors of a pool agree

    def judge_all(self, memory: Memory, states: Sequence[VendorState]) -> list[VendorState]:
        """Runs `judge` for each vendor, after building the pools from the NICs of all served vendors."""
        pairs = list(zip(self.facts.vendors, states, strict=True))
        nics = [self._nic_vendor(*pair) for pair in pairs if _has_role(pair[0], "nic")]
        served = [each for each in nics if not self._unwanted(each.state)]
        self._pools = list(pools_of(served, self.config.rdma, self.facts.named_rdma))
        self._nics = [device for each in served for device in each.state.devices]
        self.taken.update(pool.group.resource.name for pool in self._pools)
        judged = [self.judge(memory, *pair) for pair in pairs]
        return _with_one_offer_each(judged) if self.wanted_for_test else judged

    def _nic_vendor(self, vendor: VendorFacts, state: VendorState) -> NicVendor:
        return NicVendor(vendor, state, resource_of(vendor.profile, self.config))

    def judge(self, memory: Memory, vendor: VendorFacts, state: VendorState) -> VendorState:
        """Adds the offers, the owners of their devices, and the `device-plugin` component."""
        groups = self._groups(memory, vendor, state)
        if groups is None:
            return state
        kubelet, by_claims = self.kubelet, self.config.allocation.mode == "dra"
        if kubelet and kubelet.containers:
            state = with_owners(state, groups, kubelet, memory.cards)
        if by_claims or memory.claims:
            state = replace(state, claimable=tuple(claimable(state, memory, self.topology, vendor.profile)))
        idle = self._unwanted(state) or (None if by_claims else _awaits_claims(vendor.name, memory))
        if idle or kubelet is None:
            idle = idle or skipped("no-kubelet", "no kubelet is served")
            names = (
                [DRA_DRIVER] if by_claims else [offer.resource for group in groups for offer in group.offers]
            )
            state = replace(state, resources=dict.fromkeys(names, idle))
        elif by_claims:
            state = self._offer_to_claims(state, groups, kubelet)
        else:
            for group in groups:
                state = self._offer(state, group, kubelet, memory)
        verdict = idle or _overall(list(state.resources.values()))
        state = replace(state, components={**state.components, "device-plugin": verdict})
        return self._keep_for_test(memory, vendor, state) if self.wanted_for_test else state

    def serve_named_devices(self, memory: Memory) -> VendorState | None:
        """Serves the pools whose RDMA devices all lack a profile. Call it after `judge_all`."""
        groups = [s for s in named_groups(self.facts, self.config.rdma) if s.resource.name not in self.taken]
        unserved = (
            self.config.allocation.mode in ("dra", "off") or stands_down(memory) or not self.choice.known
        )
        if not groups or unserved or self.kubelet is None:
            return None
        usable = ready("verified", "its verbs device is there")
        state = VendorState(NO_VENDOR, None, (), {"driver": usable, "health": usable}, None)
        for group in groups:
            state = self._offer(state, group, self.kubelet, memory)
        return replace(state, components={"device-plugin": _overall(list(state.resources.values()))})

    def _keep_for_test(self, memory: Memory, vendor: VendorFacts, state: VendorState) -> VendorState:
        """Withholds the cards wanted for a test. Runs last, so it changes no label, condition or Event."""
        own = {str(card.address): card for card in vendor.cards}
        used = used_by_pods(vendor, state, self.config, memory, self.kubelet)
        cards = (own.keys() & self.wanted_for_test) - used
        nics = [own[address] for address in cards if own[address].role == "nic"]
        offers = tuple(withhold(offer, None if shares(offer, nics) else cards) for offer in state.offers)
        claimable = tuple(replace(c, offered=False) if c.address in cards else c for c in state.claimable)
        state = replace(state, offers=offers, claimable=claimable, under_test=frozenset(cards))
        for offer in (each for each in offers if each.assigned and state.annotations):
            state = self._register(state, offer, memory)
        return state

    def _register(self, state: VendorState, offer: Offer, memory: Memory) -> VendorState:
        annotations = registration(offer, memory.cards, self.config.allocation.hami, state.devices)
        return replace(state, annotations=annotations)

    def _offer(
        self, state: VendorState, group: OfferGroup, kubelet: KubeletFacts, memory: Memory
    ) -> VendorState:
        first = not all(offer.resource in self._served for offer in group.offers)
        left = self.rivals.verdict_on(state.name, group, kubelet) if first else None
        pooled = any(group is pool.group for pool in self._pools)
        owners = replace(state, devices=tuple(self._nics)) if pooled else state
        held = held_under_other_ids(group, owners, kubelet.holdings, memory.cards)
        for offer in group.offers:
            offer = replace(withhold(offer, None if group.trouble else held), yielded=left is not None)
            verdict = left or group.trouble or _progress(offer, state, kubelet, held)
            if pooled:
                offer, verdict = self._served.setdefault(offer.resource, (offer, verdict))
            state = replace(
                state, offers=(*state.offers, offer), resources={**state.resources, offer.resource: verdict}
            )
            if offer.assigned and (left or not group.trouble):
                state = self._register(state, offer, memory)
        return state

    def _offer_to_claims(
        self, state: VendorState, groups: Sequence[OfferGroup], kubelet: KubeletFacts
    ) -> VendorState:
        others = (self.rivals.verdict_on(state.name, group, kubelet) for group in groups)
        obstacle = next(filter(None, others), None) or _awaits_pods(groups, kubelet)
        if obstacle is None and self.delivery.reads_our_specs is False:
            message = "claims are delivered by CDI, and the container runtime does not read our specs"
            obstacle = failed("cdi-disabled", message, "Run `accelnode runtime configure --restart`.")
        devices = tuple(replace(each, offered=not (obstacle or each.trouble)) for each in state.claimable)
        count = sum(each.offered for each in devices)
        serving = ready("serving", f"serving {count} of {len(devices)} devices as {DRA_DRIVER}")
        verdict = obstacle or self.dra or (serving if count else _none_usable("device", state))
        return replace(state, claimable=devices, resources={DRA_DRIVER: verdict})

    def _groups(self, memory: Memory, vendor: VendorFacts, state: VendorState) -> list[OfferGroup] | None:
        resource, config = resource_of(vendor.profile, self.config), self.config
        pools = self._pools
        if self._unwanted(state) or not pools:  # list the pools that it would be in, without serving them
            pools = list(pools_of([self._nic_vendor(vendor, state)], config.rdma, self.facts.named_rdma))
        groups = [pool.group for pool in pools if vendor.name in pool.vendors]
        if resource is None or not _has_role(vendor, "accelerator", "nic"):
            return groups or None
        if resource.pooled:
            return groups
        own = self._own_group(memory, vendor, state, resource)
        return (
            [*groups, *beside_pools(own, vendor, pools, config.rdma)]
            if vendor.profile.provides_rdma
            else [own]
        )

    def _own_group(
        self, memory: Memory, vendor: VendorFacts, state: VendorState, resource: Resource
    ) -> OfferGroup:
        config = self.config
        if uses_hami(vendor.name, config):
            group = hami_group(self.facts, vendor, state, resource, config.allocation.hami, memory)
        else:
            group = card_group(vendor, state, resource, config, memory)
        delivery = self.delivery
        if opted_out(vendor.name, "container-toolkit", self.policy):
            delivery = replace(delivery, wanted="runtime")
        affinity = affinity_of(vendor.name, self.topology, memory.cards)
        offers = [
            delivery.equip(replace(offer, affinity=affinity), vendor, state.cdi) for offer in group.offers
        ]
        return replace(group, offers=offers)

    def _unwanted(self, state: VendorState) -> Verdict | None:
        if state.components["driver"].state == "skipped":
            return state.components["driver"]
        if not self.choice.known:
            message = "the Node has not been read yet, and its labels choose what is offered"
            return waiting("node-unread", message, "Check the agent's access to the API server.")
        if self.config.allocation.mode == "off":
            return skipped("disabled", "allocation.mode is off")
        if not self.config.vendor(state.name).device_plugin:
            return skipped("disabled", f"vendors.{state.name}.devicePlugin is false")
        if verdict := opted_out(state.name, "device-plugin", self.policy):
            return verdict
        if state.name in self.choice.unserved:
            return failed("bad-plugin-config", self.choice.errors[state.name], "Correct it.")
        return None


def _has_role(vendor: VendorFacts, *roles: Role) -> bool:
    return any(device.role in roles for device in vendor.devices)


def _with_one_offer_each(states: Sequence[VendorState]) -> list[VendorState]:
    """Merges the vendors' copies of each pool: a slot withheld for one vendor's test is withheld in all."""
    offers: dict[str, Offer] = {}
    for offer in (offer for state in states for offer in state.offers):
        before = offers.get(offer.name, offer).devices
        devices = {
            name: each if before[name].healthy else before[name] for name, each in offer.devices.items()
        }
        offers[offer.name] = replace(offer, devices=devices)
    return [replace(state, offers=tuple(offers[each.name] for each in state.offers)) for state in states]


def _awaits_claims(vendor: str, memory: Memory) -> Verdict | None:
    """Waits for the vendor's DRA claims to end: the kubelet's device manager does not know of them."""
    names = sorted(f"{claim.namespace}/{claim.name}" for claim in claims_of(vendor, memory))
    message = f"the mode changes once the claims {', '.join(names)} have been released"
    return waiting("mode-change", message, "Let their pods end, or go back to dra.") if names else None


def _awaits_pods(groups: Sequence[OfferGroup], kubelet: KubeletFacts) -> Verdict | None:
    aliases = [alias for group in groups for alias in group.resource.aliases]
    resources = sorted({each.resource for each in kubelet.holdings if matches(each.resource, aliases)})
    pods = sorted({"/".join(h.owner[:2]) for h in kubelet.containers if h.owner and h.resource in resources})
    message = (
        f"the mode changes once no pod holds {', '.join(resources)}"
        + f"; now: {', '.join(pods)}" * bool(pods)
    )
    return (
        waiting("mode-change", message, "Let them end, or go back to the earlier mode.")
        if resources
        else None
    )


def _none_usable(what: str, state: VendorState) -> Verdict:
    driver = state.components["health" if state.components["driver"].done else "driver"]
    own_cause = next(
        (each.verdict for each in state.devices if each.verdict.because("nodes-unknown", "virtual-devices")),
        None,
    )
    return own_cause or waiting("no-devices", f"no {what} is usable: {driver.message}")


def _overall(verdicts: Sequence[Verdict]) -> Verdict:
    if not verdicts:
        return skipped("no-match", "no configured pool selects a NIC of this host")
    worst = min(verdicts, key=lambda each: ("failed", "waiting", "ready", "skipped").index(each.state))
    alike = (each.message for each in verdicts if worst.done or each.state == worst.state)
    return replace(worst, message="; ".join(dict.fromkeys(alike)))


def _progress(offer: Offer, state: VendorState, kubelet: KubeletFacts, held: set[str]) -> Verdict:
    if kubelet.socket in kubelet.errors and offer.resource not in kubelet.registered:
        message = f"{offer.resource} cannot be registered: {kubelet.registration_error(offer.resource)}"
        return failed("not-registered", message, "Check the file system that holds it.")
    if not kubelet.present:
        return skipped("no-kubelet", f"no kubelet listens at {kubelet.socket}")
    held = held & {device.card for device in offer.devices.values()}
    if not offer.devices or not (offer.healthy or held):
        return _none_usable(offer.resource, state)
    if offer.resource in kubelet.errors:
        return failed(
            "not-registered",
            f"{offer.resource} cannot be registered: {kubelet.registration_error(offer.resource)}",
            "Check that the agent runs, its --device-plugin-dir, and the kubelet's log.",
        )
    if offer.resource not in kubelet.registered:
        return waiting("registering", f"registering {offer.resource} with the kubelet")
    message = f"serving {offer.healthy} of {len(offer.devices)} {offer.resource}"
    if held:
        return ready(
            "withholding",
            f"{message}; withholding cards that pods hold under other ids: {', '.join(sorted(held))}",
        )
    return ready("serving", message)
