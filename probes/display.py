"""Tells a card that only drives a screen from the accelerators beside it. Does no I/O."""

from __future__ import annotations

from collections.abc import Sequence

from probes.facts import Device
from probes.globs import matches
from probes.pci import PciAddress
from probes.profile import DisplayRule, Profile

_VGA = "0300"
_MOST_ALIKE = 2  # more cards of one model than this are taken to be for compute


def display_cards(profile: Profile, devices: Sequence[Device]) -> set[PciAddress]:
    """The display-only cards. Later rules ignore cards that earlier ones matched, so some card remains."""
    cards = [d for d in devices if d.role == "accelerator" and not d.function.physical_function]
    found: set[PciAddress] = set()
    for rule in profile.display:
        rest = [card for card in cards if card.address not in found]
        found |= {
            card.address
            for card in rest
            if card.fits(rule) and not card.reserved and _applies(rule, profile, card, rest)
        }
    return found


def is_taken(profile: Profile, card: Device) -> bool:
    """Whether the vendor's own driver is bound to the card."""
    driver, wanted = card.function.driver, profile.driver
    return driver is not None and matches(driver, wanted.binds) and not matches(driver, wanted.conflicts)


def _applies(rule: DisplayRule, profile: Profile, card: Device, cards: Sequence[Device]) -> bool:
    if rule.beside is None:
        return not (rule.declined and is_taken(profile, card))
    # A card that was excluded or given to a VM may be the one with the screen, if it has outputs.
    others = (each for each in cards if each.managed or not each.function.class_code.startswith(_VGA))
    if not any(other.fits(rule.beside) and not other.fits(rule) for other in others):
        return False
    alike = sum(other.function.device_id == card.function.device_id for other in cards)
    # If the driver declines one of several identical cards, that is a fault and not a display card.
    return alike == 1 and not is_taken(profile, card) if rule.declined else alike <= _MOST_ALIKE
