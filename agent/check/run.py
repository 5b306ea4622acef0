"""Runs the tests of a plan.

Data integrity is tested on all cards at once. Rates are measured one at a time, because cards share links.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from agent.check import rates
from agent.check.plan import CardPlan, Plan, PortPlan
from agent.check.rates import Measurement
from agent.check.worker import Answer, Worker
from agent.decide.acceptance import results
from agent.persistence.memory import Check
from probes.evidence import Evidence
from probes.exercise import CARD_BYTES, RDMA_BYTES

_TRIES = 3  # a low rate is measured again, in case other load disturbed it
_AGAIN = "Then run `accelnode check` again."
_RESET = f"Read dmesg. Reset the card or reboot, and replace it if that does not help. {_AGAIN}"
_ACS = "ACS or an IOMMU that translates is the usual cause"


class _Test(NamedTuple):
    expected: str
    remedy: str


_BOTH_WAYS = f"{RDMA_BYTES >> 20} MiB intact each way"
_TESTS = {
    results.CONTEXT: _Test(
        "a context and memory",
        f"`accelnode doctor` says whether the driver or the fabric is at fault. Otherwise: {_RESET}",
    ),
    results.MEMORY: _Test(f"{CARD_BYTES >> 20} MiB intact", _RESET),
    results.PEER_COPY: _Test(f"{CARD_BYTES >> 20} MiB intact", f"Read `accelnode doctor`: {_ACS}. {_AGAIN}"),
    results.CONTROL: _Test(
        _BOTH_WAYS, f"Read dmesg, and check the port's address and its firmware. {_AGAIN}"
    ),
    results.TRANSFERS["peermem"]: _Test(
        _BOTH_WAYS,
        "Read `accelnode doctor` and dmesg. If the memory was refused, rebuild the peer-memory module for "
        f"the loaded RDMA stack. Otherwise {_ACS}. {_AGAIN}",
    ),
    results.TRANSFERS["dmabuf"]: _Test(_BOTH_WAYS, f"Read `accelnode doctor` and dmesg: {_ACS}. {_AGAIN}"),
}


class _Rate(NamedTuple):
    """A rate that has yet to be measured, and the worker request that measures it."""

    worker: Worker
    request: tuple[object, ...]
    test: str  # the integrity test that passed first; its remedy applies if the measurement fails
    measurement: Measurement


class Run:
    def __init__(self, plan: Plan, deadline: float, progress: Callable[[str], None]) -> None:
        self._plan = plan
        self._deadline = deadline
        self._progress = progress
        self._checks = list(plan.untried)
        self._workers: list[Worker] = []

    async def checks(self) -> list[Check]:
        cards, ports = self._plan.cards, self._plan.ports
        async with self._stage():
            controls = await asyncio.gather(*map(self._control, ports.values()))
            await self._measure([rate for rate in controls if rate])
        live = {device for device, rate in zip(ports, controls, strict=True) if rate}
        async with self._stage():
            opened = await asyncio.gather(*(self._card(card, live) for card in cards))
            sound = [(card, *found) for card, found in zip(cards, opened, strict=True) if found]
            await self._measure([_copy_rate(card, worker) for card, worker, _ in sound])
            moved = await asyncio.gather(*(self._transfers(*each) for each in sound))
            await self._measure([rate for some in moved for rate in some])
        usable = (card for card, worker, _ in sound if not worker.has_failed)
        for _, peers in groupby(usable, key=lambda card: card.vendor):
            async with self._stage():
                await self._measure(await self._peers(list(peers)))
        return self._checks

    @asynccontextmanager
    async def _stage(self) -> AsyncIterator[None]:
        """Closes a stage's workers in parallel at its end, as a driver takes seconds to free each context."""
        try:
            yield
        finally:
            workers, self._workers = self._workers, []
            await asyncio.gather(*(worker.close() for worker in workers))

    def _start(self, api: str | None) -> Worker:
        self._workers.append(worker := Worker(api, self._deadline))
        return worker

    def _note(self, name: str, subject: str, answer: Answer, test: str = "", about: str = "") -> bool:
        """Records `answer` as a check, and returns whether it passed.

        The expectation and the remedy are those of `test`, which defaults to `name`.
        """
        expected, remedy = _TESTS[test or name]
        if answer.passed:
            check = Check(name, subject, "pass", expected, expected, about)
        else:
            evidence = str(Evidence("; ".join(filter(None, (about, answer.message))), answer.output))
            failed = answer.result == "fail"
            measured = answer.message if failed else None
            check = Check(name, subject, answer.result, measured, expected, evidence, remedy * failed)
        self._add(check)
        return answer.passed

    def _add(self, check: Check) -> None:
        self._checks.append(check)
        self._progress(f"{check.subject}: {check.name}: {check.result}")

    async def _control(self, port: PortPlan) -> _Rate | None:
        """Tests the port with host memory only, so that a dead port is not blamed on GPUDirect."""
        worker = self._start(None)
        answer = await worker.ask(("settle", self._plan.root, port.cpus), _open(port), ("control",))
        if not self._note(results.CONTROL, port.device, answer, about=f"port {port.number}, to itself"):
            return None
        measurement = Measurement(results.rate_of(results.CONTROL), port.device, port.kind, {})
        return _Rate(worker, ("control_rates",), results.CONTROL, measurement)

    async def _card(self, card: CardPlan, live: set[str]) -> tuple[Worker, Answer] | None:
        """Tests a card's context and memory. Returns None if either test does not pass.

        Otherwise returns the card's worker, and the result of opening the RDMA port in that worker.
        """
        path, worker, settle = card.path, self._start(card.api), ("settle", self._plan.root, card.cpus)
        answer, port = await worker.ask(settle), Answer("skipped", "rdma-control has not passed on its port")
        if answer.passed and path and path.port.device in live:
            if not (port := await worker.ask(_open(path.port))).passed:
                port = Answer("unknown", f"its port could not be opened again: {port.message}")
            if worker.has_failed:  # the port hung or crashed the worker, so give the card a new one
                answer = await (worker := self._start(card.api)).ask(settle)
        if answer.passed:
            answer = await worker.ask(_load([card]), ("open_card", card.address))
        else:
            answer = replace(answer, result="unknown")  # the worker failed before it opened the card
        if self._note(results.CONTEXT, card.address, answer, about=card.library.path) and self._note(
            results.MEMORY, card.address, await worker.ask(("memory",))
        ):
            return worker, port
        await self._transfers(card, worker, Answer("skipped", "the card's own tests have not passed"))
        return None

    async def _transfers(self, card: CardPlan, worker: Worker, port: Answer) -> list[_Rate]:
        if (path := card.path) is None:
            return []
        found = []
        for route in path.routes:
            name = results.TRANSFERS[route]
            answer = await worker.ask(("transfer", route)) if port.passed else port
            # An unsupported route is only skipped, unless the node's labels advertise it.
            if (
                answer.result == "skipped"
                and port.passed
                and not worker.has_failed
                and path.promised == route
            ):
                answer = replace(answer, result="fail")
            if self._note(name, path.subject, answer):
                measurement = Measurement(results.rate_of(name), path.subject, path.kind, {}, card.expected)
                found.append(_Rate(worker, ("transfer_rates", route), name, measurement))
        return found

    async def _peers(self, cards: Sequence[CardPlan]) -> list[_Rate]:
        """Tests copies between cards in a ring, so that each card sends once and receives once."""
        if len(cards) < 2:
            return []
        worker, found = self._start(cards[0].api), list[_Rate]()
        contexts = (("open_card", card.address) for card in cards)
        opened = await worker.ask(("settle", self._plan.root, ()), _load(cards), *contexts)
        # Each card has just opened alone, so a failure to open them together cannot be blamed on one card.
        obstacle = None if opened.passed else Answer("unknown", opened.message)
        for card, peer in zip(cards, (*cards[1:], cards[0]), strict=True):
            ends, about = (card.address, peer.address), f"to {peer.address}"
            answer = obstacle or await worker.ask(("peer", *ends))
            if answer.result == "fail":  # the error is sticky: the library returns it for every later call
                obstacle, found = Answer("unknown", "an earlier copy between cards has failed"), []
            if self._note(results.PEER_COPY, card.address, answer, about=about):
                kind = (*card.kind, *peer.kind, card.nearness.get(peer.address))
                measurement = Measurement(results.PEER_RATE, card.address, kind, {}, card.expected, about)
                found.append(_Rate(worker, ("peer_rates", *ends), results.PEER_COPY, measurement))
        return found

    async def _measure(self, wanted: Sequence[_Rate]) -> None:
        taken: list[_Rate] = []
        for rate in wanted:
            if await self._take(rate):
                taken.append(rate)
        for _ in range(_TRIES - 1):
            for rate in list(taken):
                if _judge(rate, taken).result == "fail" and not await self._take(rate):
                    taken.remove(rate)
        for rate in taken:
            self._add(_judge(rate, taken))

    async def _take(self, rate: _Rate) -> bool:
        answer, own = await rate.worker.ask(rate.request), rate.measurement
        own.rates = {way: max(value, own.rates.get(way, 0)) for way, value in answer.rates.items()}
        return answer.passed or self._note(own.name, own.subject, answer, rate.test, own.about)


def _judge(rate: _Rate, every: Sequence[_Rate]) -> Check:
    return rates.judge(rate.measurement, [each.measurement for each in every])


def _open(port: PortPlan) -> tuple[object, ...]:
    return "open_port", port.library, port.device, port.number


def _load(cards: Sequence[CardPlan]) -> tuple[object, ...]:
    return "start", cards[0].library.root, cards[0].library.path, {card.address: card.uuid for card in cards}


def _copy_rate(card: CardPlan, worker: Worker) -> _Rate:
    measurement = Measurement(results.COPY_RATE, card.address, card.kind, {}, card.expected)
    return _Rate(worker, ("copy_rates",), results.MEMORY, measurement)
