"""What must hold, given the faults so far. Written from the manual, with no code of the agent's."""

from collections import Counter

from tests.soak.faults.base import among
from tests.soak.faults.cards import Block, BlockCounter, GarbleIdentity, GarbleModules, Unbind, Unload, Unplug
from tests.soak.faults.disks import FullDisk
from tests.soak.faults.edits import Edit, Exclude, Rename, Replicate, SpoilConfig
from tests.soak.faults.kills import LibraryFault
from tests.soak.faults.log_lines import FatalLine, Line, TransientLine
from tests.soak.hardware import vendors_of

# These faults withdraw a card for as long as they last, even across restarts.
_FIRM = Unplug, Unbind, Unload, FatalLine, Exclude


class Model:
    def __init__(self, cards):
        self.cards = cards
        self.vendors = vendors_of(cards)
        self.lines = Counter()  # by card and code
        self._active = []
        self._in_force = []  # as `_active`, but with the edits of the last good configuration
        self._ended = []  # since the last check
        self._confirmed = []  # faults that a check has shown the agent to know of
        self._recovering = set()  # cards that are recovering from a transient fault
        self._disturbed = set()  # vendors whose wait flag may be up

    def begin(self, fault):
        if fault.end:
            self._active.append(fault)
        if isinstance(fault, Line):
            self.lines[fault.card, fault.code] += 1
        if isinstance(fault, TransientLine):
            self._recovering.add(fault.card)
        self._disturbed |= self._disturbs(fault)
        self._follow_config()

    def end(self, fault):
        self._active.remove(fault)
        self._ended.append(fault)
        self._follow_config()

    def checked(self):
        # If a fault ended and began again, the check may have seen only its first occurrence.
        went = {fault.subject for fault in self._ended}
        self._confirmed = [
            fault
            for fault in among(self._in_force, _FIRM)
            if fault.subject not in went and not self._hides(fault)
        ]
        # A recovery that could not be stored has to be made again after a restart.
        if not among((*self._active, *self._ended), FullDisk, disk="state"):
            self._recovering -= set(filter(self.is_sound, self.cards))
        self._disturbed &= {fault.vendor for fault in self.has(Block)}
        self._disturbed.update(*map(self._disturbs, self._active))
        self._ended = []

    def has(self, kinds, **attributes):
        return among(self._in_force, kinds, **attributes)

    def against(self, card):
        """The faults for which the card must not be on offer."""
        return _of_card(self.has((*_FIRM, Block)), card)

    def barred(self, card):
        """The faults for which the card must not be on offer even for a moment."""
        return _of_card(self._confirmed, card)

    def is_sound(self, card):
        """Whether the card must be on offer. If False and `against` is empty, either is allowed."""
        if self.against(card) or self.has((GarbleIdentity, BlockCounter), card=card):
            return False
        # After a transient fault a card returns only once a health check passes.
        return not (card in self._recovering and self.has((LibraryFault, BlockCounter), vendor=card.vendor))

    def resource(self, vendor):
        return next((edit.value for edit in self.has(Rename, vendor=vendor)), vendor.resource)

    def ids(self, card):
        for edit in self.has(Replicate, vendor=card.vendor):
            return [f"{card.id}::{number}" for number in range(edit.value)]
        return [card.id]

    def labels(self):
        """The accelnode.io labels that the faults determine. None means that a label must be absent."""
        return {
            f"accelnode.io/{vendor}.{key}": value
            for vendor in self.vendors
            for key, value in self._labels_of(vendor).items()
        }

    def _labels_of(self, vendor):
        if self.has(GarbleIdentity, vendor=vendor):  # labels freeze while a card is unidentified
            return {}
        present = [card for card in self.cards if card.vendor is vendor and not self.has(Unplug, card=card)]
        counted = [card for card in present if not self.has(Exclude, card=card)]
        if not present:
            return dict.fromkeys(("present", "count", "wait"))
        labels = {"present": "true"}
        if not counted or any(self._hides(edit) for edit in self.has(Exclude) if edit.card in present):
            return labels
        labels["count"] = str(len(counted))
        if self.has(Unload, vendor=vendor) or any(self.has(Unbind, card=card) for card in counted):
            labels["wait"] = "true"
        # A card that does not answer never raises the wait flag, but keeps a raised flag up.
        elif not (vendor in self._disturbed and self.has(Block, vendor=vendor)):
            labels["wait"] = "false"
        return labels

    def _disturbs(self, fault):
        # On a full disk the agent may fail to store that a wait flag came down.
        if isinstance(fault, (GarbleModules, FullDisk)):
            return set(self.vendors)
        return {fault.vendor} if isinstance(fault, (Unplug, Unbind, Unload, GarbleIdentity)) else set()

    def _hides(self, fault):
        """Whether another fault keeps this one from showing in the agent's status."""
        if isinstance(fault, Unload):
            return bool(self.has((GarbleIdentity, Unplug), vendor=fault.vendor))
        if isinstance(fault, Exclude):  # only a driver knows the UUID
            return fault.by != fault.card.address and len(self.against(fault.card)) > 1
        others = self.has((GarbleIdentity, Unplug), card=fault.card)
        return any(other != fault for other in others)

    def _follow_config(self):
        edits = among(self._in_force if among(self._active, SpoilConfig) else self._active, Edit)
        self._in_force = [fault for fault in self._active if not isinstance(fault, Edit)] + edits
        self._confirmed = [fault for fault in self._confirmed if fault in self._in_force]


def _of_card(faults, card):
    return [
        fault
        for fault in faults
        if (fault.vendor is card.vendor if isinstance(fault, Unload) else fault.card == card)
    ]
