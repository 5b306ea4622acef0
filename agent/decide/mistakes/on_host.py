"""Settings that name a card or a module which their vendor does not have on this host."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from agent.configuration.schema import Config, VendorConfig
from agent.decide.extended import unshared_group
from agent.decide.mistakes.in_file import loads_by_modalias, modules_of, not_its_module
from agent.decide.mistakes.mistake import Mistake, suggestion
from agent.decide.offers import is_model, model_of
from agent.persistence.memory import Card
from agent.state import VendorState
from modules.verdict import Verdict
from probes.document import closest
from probes.facts import Device, HostFacts, VendorFacts
from probes.kernel import module_name
from probes.pci import PciAddress

_CORRECT = "Correct or remove it. `accelnode probe` lists the cards."


def on_host(
    config: Config, facts: HostFacts, states: Sequence[VendorState], cards: Mapping[str, Card]
) -> Iterator[Mistake]:
    """Skips absent and disabled vendors, and whatever cannot be determined yet."""
    unanswered = {*facts.unreadable, *facts.silent_cards}
    for vendor, state in zip(facts.vendors, states, strict=False):
        if (wanted := config.vendors.get(vendor.name)) and wanted.enabled and not vendor.silence:
            check = _Check(wanted, unanswered, vendor, state.components.get("metrics"), cards)
            for rule in (check.exclusions, check.inclusions, check.device_nodes, check.models, check.modules):
                yield from rule()
            yield from check.channels()
            if config.allocation.mode == "dra" and wanted.mig_strategy == "single":
                yield from _not_uniform(config, vendor, state, cards)


def _not_uniform(
    config: Config, vendor: VendorFacts, state: VendorState, cards: Mapping[str, Card]
) -> Iterator[Mistake]:
    """Reports `migStrategy: single` on mixed layouts in `dra` mode.

    Claims still work, so nothing else explains why pods that request the extended resource stay pending.
    """
    group = unshared_group(vendor, state, config, cards)
    if group and group.trouble and any(device.offered for device in state.claimable):
        yield Mistake(f"vendors.{vendor.name}.migStrategy", group.trouble.message, group.trouble.remedy)


@lru_cache(maxsize=1024)
def _address(text: str) -> str | None:
    """The PCI address as sysfs spells it, or None if `text` is not an address, such as a UUID."""
    address = PciAddress.parse(text)
    return str(address) if address else None


class _Check(Struct, frozen=True):
    wanted: VendorConfig
    unanswered: set[str]  # addresses
    vendor: VendorFacts
    readings: Verdict | None  # None: nothing is being sampled
    cards: Mapping[str, Card]

    def _key(self, rest: str) -> str:
        return f"vendors.{self.vendor.name}.{rest}"

    def _by_address(self) -> dict[str, Device]:
        return {str(device.address): device for device in self.vendor.devices}

    def _unseen(self, address: str) -> bool:
        """Whether the address may be that of a card that is missing or does not answer."""
        card = self.cards.get(address)
        return address in self.unanswered or (card is not None and card.vendor == self.vendor.name)

    def _awaits_driver(self, device: Device) -> bool:
        return device.role == "accelerator" and not (
            self.vendor.loaded and device.function.driver and device.managed and device.identity.final
        )

    @property
    def _has_library(self) -> bool:
        return self.vendor.profile.telemetry.kind in ("library", "tool")

    @property
    def _never_asked(self) -> bool:
        """Whether the library is not queried, because it is not installed or readings are turned off."""
        return (
            self.readings is not None and self.readings.state == "skipped" and self.readings.reason != "held"
        )

    def _wrong_card(self, key: str, name: str, choices: Sequence[str]) -> Mistake:
        vendor = self.vendor.name
        owners = (card.vendor for address, card in self.cards.items() if name in (address, _uuid(card)))
        if owner := next(owners, None):
            return Mistake(key, f"{name} is a card of {owner}", f"Move it below vendors.{owner}.")
        hint = f"; {suggestion(name, tuple(choices))}" if choices else ""
        return Mistake(key, f"{vendor} has no card {name} on this host{hint}", _CORRECT)

    def exclusions(self) -> Iterator[Mistake]:
        if not self.wanted.exclude:
            return
        devices = self._by_address()
        uuids = {
            address: _uuid(card) for address, card in self.cards.items() if card.vendor == self.vendor.name
        }
        uuids |= {address: d.identity.uuid.lower() for address, d in devices.items() if d.identity.uuid}
        known = dict.fromkeys(filter(None, uuids.values()))
        foreign = {_uuid(card) for card in self.cards.values()} - known.keys()
        nameless = [d for address, d in devices.items() if d.role == "accelerator" and not uuids.get(address)]
        in_doubt = self._has_library and (
            any(not uuids.get(address) for address in self.unanswered)
            or any(self._awaits_driver(device) or not self._never_asked for device in nameless)
        )
        for index, name in enumerate(self.wanted.exclude):
            key = self._key(f"exclude[{index}]")
            if address := _address(name):
                if address not in devices and not self._unseen(address):
                    yield self._wrong_card(key, address, list(devices))
            elif name in known or (in_doubt and name not in foreign):
                continue
            elif nameless and self._has_library and self.readings and name not in foreign:
                cause = (
                    f"only {self.vendor.name}'s library can tell which card this is: {self.readings.message}"
                )
                yield Mistake(key, cause, "Give the card's PCI address instead.")
            else:
                yield self._wrong_card(key, name, list(known or devices))

    def inclusions(self) -> Iterator[Mistake]:
        """Checks the addresses in `include`. Device ids are skipped: they may be meant for other hosts."""
        for index, address in enumerate(map(_address, self.wanted.include)):
            if address and address not in self._by_address() and not self._unseen(address):
                yield self._wrong_card(self._key(f"include[{index}]"), address, list(self._by_address()))

    def device_nodes(self) -> Iterator[Mistake]:
        devices, seen = self._by_address() if self.wanted.device_nodes else {}, set()
        for name in self.wanted.device_nodes:
            key, address = self._key(f"deviceNodes.{name}"), _address(name) or name
            device = devices.get(address)
            if address in seen:
                yield Mistake(key, f"{address} is given twice", "Remove one.")
            elif device is None and not self._unseen(address):
                yield self._wrong_card(key, address, list(devices))
            elif device and device.role not in ("accelerator", "nic"):
                yield Mistake(key, f"{address} has the role {device.role}, which no pod gets", _CORRECT)
            seen.add(address)

    def channels(self) -> Iterator[Mistake]:
        """Reports unusable optional IMEX channels. An unusable required channel fails the cards instead."""
        vendor, key = self.vendor, self._key("imex.channelIDs")
        for node in vendor.imex_channels.values() if vendor.loaded else ():
            if node.required or node.usable:
                continue
            if node.unserved:
                cause = f"containers do not get {node.path}, because {node.unserved}"
                yield Mistake(key, cause, "Correct it, or the driver's parameters.")
            elif vendor.driver.node_owner is None and node.present is not None:
                cause = f"containers do not get {node.path}, and the driver's settings leave its nodes to you"
                yield Mistake(key, cause, "Create it, with the major that /proc/devices has now.")

    def models(self) -> Iterator[Mistake]:
        """Reports `resourceByModel` patterns that match no card.

        A fleet's file may list models of other hosts, as long as some pattern matches a card here.
        """
        patterns, vendor = self.wanted.resource_by_model, self.vendor
        if not patterns or self.unanswered:
            return
        cards = [(self.cards.get(at), d) for at, d in self._by_address().items() if d.role == "accelerator"]
        unnamed = [device for card, device in cards if device.managed and not (card and card.product)]
        answered = self._never_asked or (self.readings is not None and self.readings.state == "ready")
        if not cards or any(self._awaits_driver(d) or (self._has_library and not answered) for d in unnamed):
            return
        models = {model_of(card, device) for card, device in cards}
        models |= {
            card.product for card in self.cards.values() if card.vendor == vendor.name and card.product
        }
        here, listed = tuple(sorted(models)), tuple(vendor.profile.models.values())
        unused = [pattern for pattern in patterns if not _any_model(here, pattern)]
        names_a_card = any(pattern.strip("*") for pattern in patterns.keys() - unused)
        for pattern in unused:
            known = _any_model(listed, pattern)
            elsewhere = known or (names_a_card and not _near_miss(here, pattern))
            if not elsewhere or len(unused) == len(patterns):
                cause = f"it matches no card of {vendor.name} on this host; {suggestion(pattern, here)}"
                remedy = "Correct it, or name the resource of this host's cards too." if known else _CORRECT
                yield Mistake(self._key(f"resourceByModel.{pattern}"), cause, remedy)

    def modules(self) -> Iterator[Mistake]:
        vendor, driver = self.vendor, self.vendor.profile.driver
        if not self.wanted.module_parameters or self.unanswered or not all(vendor.chain):
            return
        here = {module.name: module for module in vendor.all_modules}
        known = (*here, *map(module_name, driver.optional_modules))
        by_modalias = loads_by_modalias(vendor.profile)
        for given in self.wanted.module_parameters:
            key, name = self._key(f"moduleParameters.{given}"), module_name(given)
            module = here.get(name)
            if name not in known and name in modules_of(vendor.profile):
                cause = f"no card of {vendor.name} on this host uses it; {suggestion(name, known)}"
                yield Mistake(key, cause, "Correct it, or give its options in /etc/modprobe.d.")
            elif name not in known and by_modalias and known:
                yield not_its_module(key, vendor.name, name, known)
            elif module and module.loaded and module.installed is False and driver.loaded_by:
                cause = f"{driver.loaded_by} loads it on this host, and not the agent"
                yield Mistake(key, cause, "Give the parameters to that service.")


@lru_cache(maxsize=256)
def _any_model(models: tuple[str, ...], pattern: str) -> bool:
    return any(is_model(model, pattern) for model in models)


@lru_cache(maxsize=256)
def _near_miss(models: tuple[str, ...], pattern: str) -> bool:
    """Whether some model has every word of the pattern, allowing typos only in words without digits.

    A800 is a different model from A100, not a misspelling.
    """
    return any(
        all(word in words or (word.isalpha() and closest(word, words, 0.75)) for word in _words(pattern))
        for words in map(_words, models)
    )


def _words(text: str) -> list[str]:
    """Splits into lower-case words. In a word with a digit, the letter O is read as a zero."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    return [word if word.isalpha() else word.replace("o", "0") for word in words]


def _uuid(card: Card) -> str:
    return (card.uuid or card.traits.get("uuid", "")).lower()
