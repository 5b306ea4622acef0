"""Derives a host's cards and steps from a seed alone, never from the agent, so runs can be replayed."""

from random import Random
from typing import NamedTuple

from tests.soak.faults import KINDS
from tests.soak.faults.kills import KillAgent
from tests.soak.hardware import draw_cards

ROUND = 20  # faults between two checks
_ROUNDS_BETWEEN_RESTS = 10
_PAUSES = (0, 0, 0, 0.002, 0.01, 0.03, 0.1)  # so that faults land in every part of a scan


class Step(NamedTuple):
    action: str  # begin, end, check, or rest: a check when no fault is left
    fault: object = None
    pause: float = 0.0  # seconds to sleep after the step

    def __str__(self):
        return f"{self.action} {self.fault or ''}".strip()


class Plan:
    """For the same seed, a shorter plan is a prefix of a longer plan, up to its last whole round."""

    def __init__(self, seed, host, without=()):
        self._random = Random(f"{seed}/{host}")
        self.cards = draw_cards(self._random)
        # A restart would hide a leak, so odd-numbered hosts never kill their agent.
        without = {*without, KillAgent.name} if host % 2 else without
        self._kinds = [kind for kind in KINDS if kind.name not in without]
        self._unused = list(self._kinds)
        self._begun = 0
        self._active = {}  # fault -> how many will have begun when it ends
        self._recent = []

    def steps(self, count):
        yield Step("rest")
        while self._begun < count:
            yield from self._round(min(self._begun + ROUND, count))
            if self._begun == count or self._begun % (ROUND * _ROUNDS_BETWEEN_RESTS) == 0:
                yield from self._rest()

    def _round(self, last):
        opens = any(kind.after_check for kind in self._unused) or self._random.random() < 0.3
        if opens and (fault := self._draw(after_check=True)):
            yield self._begin(fault, last)
            yield self._check()
        while self._begun < last:
            yield from self._end(self._begun)
            yield self._begin(self._draw(after_check=False), last)
        yield from self._end(last)
        yield self._check()

    def _rest(self):
        while self._active:
            yield from self._end(float("inf"))
            if self._active:
                yield self._check()
        self._recent = []
        yield Step("rest")

    def _draw(self, *, after_check):
        """Each kind comes once as early as it can, so that a short soak has them all."""
        kinds = [kind for kind in self._kinds if kind.after_check == after_check]
        unused = [kind for kind in kinds if kind in self._unused]
        self._random.shuffle(unused)
        taken = {fault.subject for fault in self._active}
        weighted = self._random.choices(kinds, [kind.weight for kind in kinds], k=100) if kinds else ()
        for kind in (*unused, *weighted):
            fault = kind.draw(self._random, self.cards)
            if fault.subject not in taken and fault.may_begin(self._active):
                return fault
        return None

    def _begin(self, fault, last):
        self._begun += 1
        first = type(fault) in self._unused
        if first:
            self._unused.remove(type(fault))
        if fault.end:
            # The first of a kind lasts if it can, so that a short soak checks its effect too.
            lasts = self._random.random() < fault.lasts or (first and fault.lasts)
            soon = min(self._begun + self._random.randrange(6), last)
            self._active[fault] = last + self._random.randint(1, ROUND + 5) if lasts else soon
        self._recent.append(fault)
        return Step("begin", fault, self._random.choice(_PAUSES))

    def _end(self, now):
        for fault, due in list(self._active.items()):
            if due <= now and fault.may_end(self._recent):
                del self._active[fault]
                yield Step("end", fault, self._random.choice(_PAUSES))

    def _check(self):
        self._recent = list(self._active)
        return Step("check")
