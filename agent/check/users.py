"""Finds the processes that are using a card, which keeps it from being tested."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from agent.local.locks import LOCK
from probes.facts import HostFacts, VendorFacts
from probes.processes import NAME_LENGTH, Process, find_users_by_node
from probes.root import HostRoot


def cards_in_use(host: HostRoot, facts: HostFacts, run_dir: Path) -> dict[str, str]:
    """Names a user of each busy card, by address. Ignores vendor daemons, the agent and this command."""
    cards = [(vendor, card) for vendor in facts.vendors for card in vendor.cards]
    users = find_users_by_node(host, [node for _, card in cards for node in card.nodes])
    ours = {os.getpid()}
    with suppress(OSError, ValueError):
        ours.add(_running_agent(host, int((run_dir / LOCK).read_bytes())))
    found = {}
    for vendor, card in cards:
        for process in (each for node in card.nodes for each in users.get(node.path, ())):
            if ours.isdisjoint((process.pid, process.parent)) and not _is_daemon(vendor, process):
                found[str(card.address)] = f"{process} has it open"
    return found


def _running_agent(host: HostRoot, pid: int) -> int:
    """Returns `pid` if it has the agent's lock file open, and otherwise our own PID.

    The lock file outlives the agent, so the PID in it may belong to another process by now.
    """
    links = (host.link(f"/proc/{pid}/fd/{name}") or "" for name in host.names(f"/proc/{pid}/fd") or ())
    return pid if any(link.endswith(f"/{LOCK}") for link in links) else os.getpid()


def _is_daemon(vendor: VendorFacts, process: Process) -> bool:
    profile = vendor.profile
    names = {name[:NAME_LENGTH] for name in profile.check.daemons}
    return process.name in names or (process.unit or "").removesuffix(".service") in profile.driver.services
