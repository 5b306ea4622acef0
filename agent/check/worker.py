"""Talks to a worker process that tests one card, one port, or the copies between a vendor's cards."""

from __future__ import annotations

import json
import os
from typing import Literal

from msgspec import Struct

from modules.channel import DYING_SECONDS, describe_end, start_worker
from probes.text import safe_name

_ENDING_SECONDS = 5.0  # time for the driver to destroy a context


class Answer(Struct, frozen=True):
    result: Literal["pass", "fail", "skipped", "unknown"]
    message: str = ""
    rates: dict[str, float] = {}
    output: tuple[str, ...] = ()  # what the library has printed

    @property
    def passed(self) -> bool:
        return self.result == "pass"


class Worker:
    """A worker process, which dies with the command even after `kill -9`.

    After a hang or a crash, every later request is answered as skipped.
    """

    def __init__(self, api: str | None, deadline: float) -> None:
        self.has_failed = False
        self._owes_answer = False
        self._deadline = deadline
        # A Slurm job sets CUDA_VISIBLE_DEVICES and the like, which would hide cards.
        env = {key: value for key, value in os.environ.items() if "VISIBLE_DEVICES" not in key}
        self._child, self._channel = start_worker("probes.exercise.worker", *filter(None, [api]), env=env)

    async def ask(self, *requests: tuple[object, ...]) -> Answer:
        """Sends the requests in order, and returns the first answer that does not pass, or else the last.

        A request is the name of a `Bench` method, followed by its arguments.
        """
        answer = Answer("skipped", "an earlier test has hung or crashed")
        for request in () if self.has_failed else requests:
            if not (answer := await self._ask(request)).passed:
                break
        return answer

    async def close(self) -> None:
        """Returns once the card's memory is free, unless the process is stuck in the driver."""
        self._channel.close()
        await self._child.wait(0 if self._owes_answer else _ENDING_SECONDS)
        await self._child.stop()

    async def _ask(self, request: tuple[object, ...]) -> Answer:
        self._owes_answer = True
        try:
            answer = await self._channel.ask(json.dumps(request), Answer, self._deadline)
        except TimeoutError:
            return await self._give_up(f"it hung: there was no answer in {self._deadline:g} s")
        if answer is None:
            status = await self._child.wait(DYING_SECONDS)
            return await self._give_up(f"the library crashed its worker ({describe_end(status or 0)})")
        self._owes_answer = False
        return Answer(answer.result, safe_name(answer.message), answer.rates, (*self._channel.printed(),))

    async def _give_up(self, why: str) -> Answer:
        answer = Answer("fail", why, output=(*self._channel.printed(),))
        self.has_failed = True
        await self.close()
        return answer
