"""The steps of a MIG layout change. As in a reload, each is idempotent and returns what it waits for."""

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

_CARD_DEADLINE = 180.0  # long, because changing the MIG mode may reset the card
_PASSES = 3  # one for the mode, one for the instances, and a spare for a card that was still resetting


class Steps(Struct, frozen=True):
    subject: Subject
    change: LayoutChange
    hands_off: bool  # the agent has closed the vendor's library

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
        """Applies the layouts. Returns, by address, the cards that still lack theirs."""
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
        """Says what each card in `left` has now, why, and who has it open. Does blocking I/O."""
        cards, parts = {str(card.address): card for card in self.subject.vendor.cards}, []
        for address, answer in left.items():
            nodes = cards[address].nodes if answer.trouble == "in-use" and address in cards else ()
            users = "".join(f", and {each} has it open" for each in find_users(self.subject.host, nodes))
            has = f"now has {answer.survey}" if answer.survey else "cannot be read"
            parts.append(f"{address} {has} ({answer.message or 'the change did not last'}{users})")
        return "; ".join(parts)

    async def _cordon(self) -> None:
        """Cordons the node, or the scheduler would send pods back before it learns of the withdrawal."""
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
        """Waits until the agent's own readings list the new MIG devices, since offers are built from them."""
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
        # A reload lifts the cordon itself, once it has verified the driver.
        if self.change.disturbs and not self.subject.memory.reload:
            await write_node(self.subject, cordon.uncordon)
        return None
