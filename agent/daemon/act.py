"""Carries out actions, one at a time for each vendor, and folds their results into memory."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence

from agent.concurrency.threads import in_thread
from agent.decide.actions import Action, CheckFirmware, RepairNodes, Unload
from agent.persistence.memory import Memory, uptime
from modules.firmware import check_firmware
from modules.history import note_attempt
from modules.modprobe import Attempt, Load, attempt_load
from modules.nodes import repair_node
from modules.unload import remove_module
from modules.verify import Firmware
from probes.root import HostRoot

log = logging.getLogger(__name__)

_REPAIR_RETRY = 30.0
_FIRMWARE_STARTING = 3.0
_FIRMWARE_RUNNING = 60.0

Result = Attempt | Mapping[str, Firmware] | None
LoadMeter = Callable[[str, str, str], None]  # vendor, module, result


class Actor:
    def __init__(
        self, host: HostRoot, deadline: float, on_done: Callable[[], None], meter: LoadMeter
    ) -> None:
        self._host = host
        self.deadline = deadline
        self._on_done = on_done
        self._meter = meter
        self._running: dict[str, asyncio.Task[Result]] = {}
        self._not_before: dict[object, float] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def works_on(self, vendor: str) -> bool:
        return vendor in self._running

    def absorb(self, memory: Memory) -> Memory:
        """Folds the results of finished actions into `memory`.

        Call it before observing, so that no result is newer than the facts that it is judged with.
        """
        for vendor, task in list(self._running.items()):
            if not task.done():
                continue
            result = self._running.pop(vendor).result()
            if isinstance(result, Attempt):
                history = note_attempt(memory.boot.modules, result, uptime())
                failure = history[result.load.module].failure
                self._meter(vendor, result.load.module, failure.verdict.reason if failure else "loaded")
                memory = memory.with_boot(modules=history)
            elif result:
                memory = memory.with_boot(firmware={**memory.boot.firmware, **result})
        return memory

    def due(self, actions: Mapping[str, Sequence[Action]]) -> dict[str, Action]:
        """The action that `start` would start for each vendor."""
        now = uptime()
        self._not_before = {key: time for key, time in self._not_before.items() if time > now}
        first = {
            vendor: next((action for action in possible if _key(action) not in self._not_before), None)
            for vendor, possible in actions.items()
        }
        return {vendor: action for vendor, action in first.items() if action and vendor not in self._running}

    def start(self, actions: Mapping[str, Sequence[Action]]) -> None:
        for vendor, action in self.due(actions).items():
            self._running[vendor] = asyncio.create_task(self._perform(action))
            self._running[vendor].add_done_callback(lambda _: self._on_done())

    async def finish(self, seconds: float | None = None) -> None:
        """Waits for running actions: interrupting a driver's initialisation leaves it in an unknown state."""
        if self._running:
            await asyncio.wait(self._running.values(), timeout=seconds)

    async def _perform(self, action: Action) -> Result:
        if isinstance(action, Load):
            log.info(
                "loading %s", " ".join((action.module, *action.parameters)), extra={"vendor": action.vendor}
            )
            return await attempt_load(self._host, action, self.deadline)
        if isinstance(action, Unload):
            log.info("unloading %s for the driver container", action.module, extra={"vendor": action.vendor})
            if (done := await remove_module(self._host, action.module, self.deadline)).status != 0:
                log.error("cannot unload %s: %s", action.module, done.output, extra={"vendor": action.vendor})
            self._not_before[action] = uptime() + _REPAIR_RETRY
            return None
        if isinstance(action, CheckFirmware):
            answers = await check_firmware(self._host, action.facts)
            starting = any(answer.running is False for answer in answers.values())
            self._not_before[_key(action)] = uptime() + (
                _FIRMWARE_STARTING if starting else _FIRMWARE_RUNNING
            )
            return answers
        # Pause even after a success, so that a repair which the next scan does not see is not repeated at
        # once.
        repaired = await in_thread(lambda: self._repair(action))
        self._not_before[action] = uptime() + (1.0 if repaired else _REPAIR_RETRY)
        return None

    def _repair(self, action: RepairNodes) -> bool:
        for node in action.nodes:
            try:
                repair_node(self._host, node, action.owner)
            except OSError as error:
                log.error("cannot create %s: %s", node.path, error.strerror, extra={"vendor": action.vendor})
                return False
        if made := [node.path for node in action.nodes if not node.usable]:
            log.info("set up %s", ", ".join(made), extra={"vendor": action.vendor})
        if linked := [node.path for node in action.nodes if node.usable]:
            log.info("linked %s from /dev/char", ", ".join(linked), extra={"vendor": action.vendor})
        return True


def _key(action: Action) -> object:
    # The key includes the bindings, so a rebound card is checked at once.
    if isinstance(action, CheckFirmware):
        return action.vendor, tuple(device.function.binding for device in action.facts.devices)
    return action
