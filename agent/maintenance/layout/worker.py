"""Talks to the worker process that reads and changes MIG layouts."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from modules.channel import DYING_SECONDS, Channel, describe_end, start_worker
from modules.child import Child
from probes.facts import VendorFacts
from probes.layouts import Answer, Layout
from probes.root import HostRoot

_stuck: dict[str, Child] = {}  # by card address, the workers that survived SIGKILL


async def ask_cards(
    host: HostRoot, vendor: VendorFacts, cards: Mapping[str, Layout | None], deadline: float
) -> dict[str, Answer]:
    """Reads each card's layout, after taking one step towards the layout given for it, if any.

    A hang fails only that card: the rest get a new worker.
    """
    if (library := vendor.library) is None:
        return dict.fromkeys(cards, _error(f"{vendor.profile.telemetry.library} is not installed"))
    arguments = vendor.name, host.nested(library.root).directory, library.path
    answers: dict[str, Answer] = {}
    for address in [each for each in cards if each in _stuck]:
        if await _stuck[address].stop() is None:
            answers[address] = _error(f"process {_stuck[address].pid} is still stuck in its driver")
        else:
            _stuck.pop(address, None)
    while left := [address for address in cards if address not in answers]:
        try:
            child, channel = start_worker("probes.exercise.layout_worker", *arguments)
        except OSError as error:
            return dict.fromkeys(left, _error(f"no worker could be started: {error}")) | answers
        try:
            for address in left:
                if (answer := await _ask(channel, address, cards[address], deadline)) is None:
                    status = await child.wait(DYING_SECONDS)
                    how = f"did not answer in {deadline:g} s" if status is None else describe_end(status)
                    answers[address] = _error(f"{library.path}: {how}")
                    break
                answers[address] = answer
        finally:
            channel.close()
            if await child.stop() is None:
                _stuck[address] = child
    return {address: answers[address] for address in cards}


async def _ask(channel: Channel, address: str, wanted: Layout | None, deadline: float) -> Answer | None:
    with suppress(TimeoutError):
        return await channel.ask(msgspec.json.encode((address, wanted)).decode(), Answer, deadline)
    return None


def _error(message: str) -> Answer:
    return Answer(None, "error", message)
