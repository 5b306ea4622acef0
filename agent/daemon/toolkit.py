"""Keeps the container runtime configured, if that was asked for and a card here justifies restarting it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from agent.configuration.schema import ToolkitConfig
from agent.maintenance.reload import Agent
from modules.verdict import Verdict, waiting

_RECHECK = 300.0
_RETRY = 15.0


class ToolkitService:
    def __init__(self, agent: Agent, state_dir: Path, on_change: Callable[[], None]) -> None:
        self._agent = agent
        self._state_dir = state_dir
        self._on_change = on_change
        self._verdict = waiting("starting", "asking the container runtime")

    @property
    def verdict(self) -> Verdict | None:
        return self._verdict if self._agent.settings.config.container_toolkit.enabled else None

    def _wanted(self) -> ToolkitConfig | None:
        """The configuration to apply. None until the Node is read: a runtime restart cannot be undone."""
        agent, config = self._agent, self._agent.settings.config.container_toolkit
        if agent.state is None or agent.settings.lacks_node(agent.memory):
            return None
        vendors = {
            vendor.name
            for vendor in agent.state.vendors
            if (verdict := vendor.components.get("container-toolkit"))
            and verdict.reason != "opted-out"
            and vendor.components["driver"].state != "skipped"
        }
        if config.add_runtime in {profile.name for profile in agent.settings.profiles} - vendors:
            config = replace(config, add_runtime=None, set_as_default=False)
        return replace(config, enabled=bool(vendors))

    async def run(self) -> None:
        agent = self._agent
        while True:
            config, pause = self._wanted(), None
            # Even when the toolkit is off, finish a change that was interrupted.
            if config and (config.enabled or any(self._state_dir.glob("runtime*"))):
                from agent.kubelet.cri import ask_runtime
                from agent.runtime.toolkit import ensure

                host = agent.settings.host
                ask = partial(ask_runtime, host, config.socket)
                verdict = await ensure(host, config, agent.settings.profiles, self._state_dir, ask)
                if config.enabled:
                    self._verdict, pause = verdict, _RETRY if verdict.state == "waiting" else _RECHECK
                    self._on_change()
            await agent.cycles.until(partial(self._differs_from, config), pause)

    def _differs_from(self, config: ToolkitConfig | None) -> bool:
        return self._wanted() != config
