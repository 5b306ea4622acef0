"""Assembles the inputs of a decision, in the same way for the daemon and the commands."""

from __future__ import annotations

import time
from collections.abc import Mapping

from msgspec import Struct

from agent.allocation.offer import DRA_DRIVER
from agent.configuration.settings import Settings
from agent.decide.node import Situation
from agent.persistence.memory import Memory, uptime
from agent.state import KubeletFacts, LogBatch, Sample
from modules.reasons import Reason
from modules.verdict import Verdict, failed, skipped, waiting
from probes.cdi import DIRECTORIES
from probes.facts import HostFacts
from probes.vendors.failure import exporter_failures


class AgentFacts(Struct, frozen=True):
    """The state of the agent's own work. The daemon knows it; a command reconstructs it with `recall`."""

    cdi_directory: str | None
    toolkit: Verdict | None
    dra: Verdict | None
    # By resource, the uptime at which the other plugin was first found gone.
    rivals_gone: Mapping[str, float] = {}
    shutting_down: bool = False
    under_test: frozenset[str] = frozenset()


def situation_of(
    settings: Settings,
    facts: HostFacts,
    agent: AgentFacts,
    *,
    kubelet: KubeletFacts | None = None,
    samples: Mapping[str, Sample] | None = None,
    log: LogBatch | None = None,
    as_recorded: bool = False,
) -> Situation:
    """With `as_recorded`, a snapshot's memory is judged at the time when the snapshot was taken."""
    return Situation(
        facts=facts,
        config=settings.config,
        now=(facts.kernel.uptime if as_recorded else None) or uptime(),
        wall=0.0 if as_recorded else time.time(),
        kubelet=kubelet,
        samples=samples,
        log=log,
        stated_places=settings.stated_places,
        profiles=settings.profiles,
        cdi_directory=agent.cdi_directory,
        toolkit=agent.toolkit,
        dra=agent.dra,
        rivals_gone=agent.rivals_gone,
        shutting_down=agent.shutting_down,
        choice=settings.choice,
        under_test=agent.under_test,
        vendor_notes=settings.vendor_notes,
        exporter_failures=dict(exporter_failures),
    )


def recall(settings: Settings, memory: Memory, kubelet: KubeletFacts | None) -> AgentFacts:
    """Reconstructs the agent's facts from its last reported verdicts and from its sockets."""
    dra = _reported(memory, "device-plugin", "dra-unsupported", "api-error", "no-cluster")
    if kubelet and "dra" not in kubelet.own_sockets:
        dra = dra or failed(
            "not-registered", f"no agent listens for {DRA_DRIVER}", "Check that the agent runs."
        )
    directory = settings.host_cdi_dir or DIRECTORIES[-1]
    return AgentFacts(directory, _toolkit(settings, memory), dra if settings.kubelet else None)


def _toolkit(settings: Settings, memory: Memory) -> Verdict | None:
    last = _reported(memory, "container-toolkit")
    if not settings.config.container_toolkit.enabled:
        return None if settings.config_path else last  # a snapshot does not keep that setting
    if not settings.host.live:
        return last or skipped("snapshot", "a snapshot's runtime is left alone")
    return last or waiting("starting", "no agent has asked the container runtime yet")


def _reported(memory: Memory, component: str, *reasons: Reason) -> Verdict | None:
    """The component's last reported verdict, from any vendor, preferring one that is not skipped."""
    verdicts = (each for name, each in memory.boot.reported.items() if name.endswith(f".{component}"))
    wanted = [each for each in verdicts if not reasons or each.because(*reasons)]
    return min(wanted, key=lambda verdict: verdict.state == "skipped", default=None)
