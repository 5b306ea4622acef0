"""The steps of a change of layout. As a reload's, each can be repeated, and says what it is waiting for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from msgspec import Struct

from agent.cluster import cordon
from agent.concurrency.threads import in_thread
from agent.decide.partitions import partitions_of
from agent.maintenance.assess import Subject
from agent.maintenance.layout.assess import users_of
from agent.maintenance.layout.worker import ask_cards
from agent.maintenance.steps import evict_pods, start_services, stop_services, write_node
from agent.persistence.memory import LayoutChange, LayoutStep
from probes.layouts import Answer
from probes.processes import find_users

_CARD_DEADLINE = 180.0  # a new mode may reset the card
_PASSES = 3  # the mode, the instances, and one more for a card that was not back from its reset


class Steps(Struct, frozen=True):
    subject: Subject
    change: LayoutChange
    hands_off: bool  # our library is closed

    def named(self, step: LayoutStep) -> Callable[[], Awaitable[str | None]]:
        steps: Mapping[LayoutStep, Callable[[], Awaitable[str | None]]] = {
            "cordon": self._cordon,
            "evict": partial(in_thread, self._evict),
            "stop": self._stop,
            "start": partial(start_services, self.subject.host, self.change.services),
            "verify": self._verify,
            "uncordon": self._uncordon,
        }
        return steps[step]

    async def apply(self) -> dict[str, Answer]:
        """By address, the cards that do not have their layout afterwards."""
        subject, wanted = self.subject, self.change.cards
        answers = dict.fromkeys(wanted, Answer())
        for _ in range(_PASSES):
            due = {address: wanted[address] for address, each in answers.items() if not each.trouble}
            answers |= await ask_cards(subject.host, subject.vendor, due, _CARD_DEADLINE) if due else {}
            answers = {
                at: each
                for at, each in answers.items()
                if not (each.survey and each.survey.holds(wanted[at]))
            }
        return answers

    def describe(self, left: Mapping[str, Answer]) -> str:
        """Blocks."""
        cards, parts = {str(card.address): card for card in self.subject.vendor.cards}, []
        for address, answer in left.items():
            nodes = cards[address].nodes if answer.trouble == "in-use" and address in cards else ()
            users = "".join(f", and {each} has it open" for each in find_users(self.subject.host, nodes))
            has = f"now has {answer.survey}" if answer.survey else "cannot be read"
            parts.append(f"{address} {has} ({answer.message or 'the change did not last'}{users})")
        return "; ".join(parts)

    async def _cordon(self) -> None:
        """The scheduler hears seconds later that the devices are withdrawn, and would send the pods back."""
        if self.change.disturbs:
            why = f"for the MIG layout {self.change.name}"
            await write_node(self.subject, partial(cordon.cordon, why=why))

    def _evict(self) -> str | None:
        if not self.change.disturbs:
            return None
        using = users_of(self.subject, self.change.cards).pods
        return evict_pods(self.subject, using, self.change.options, draining=False)

    async def _stop(self) -> str | None:
        await stop_services(self.subject.host, self.change.services)
        return None if self.hands_off else "closing the driver's library"

    async def _verify(self) -> str | None:
        """Until the agent's own readings have the new devices, as it is from those that they are offered."""
        readings = self.subject.verdicts.components.get("metrics")
        if readings is None or readings.state == "skipped" or not self.change.applied:
            return None
        devices = {str(each.device.address): each.device for each in self.subject.verdicts.devices}
        for address in self.change.releases:
            card = self.subject.memory.cards.get(address)
            if card is None or "partitions" not in card.traits:
                return f"the library has not listed {address} yet"
            parts = partitions_of(devices.get(address), card) or []
            if Counter(part.shape for part in parts if part.nodes) != self.change.cards[address].devices:
                return f"the MIG devices of {address} or their nodes are not all there yet"
        return None

    async def _uncordon(self) -> str | None:
        if self.change.disturbs and not self.subject.memory.reload:  # which has yet to verify the driver
            await write_node(self.subject, cordon.uncordon)
        return None
