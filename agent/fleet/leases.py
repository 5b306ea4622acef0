"""Reads the Leases of a rollout. agent/cluster/reload_leases.py writes them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

from agent.fleet.keys import LEASE_FAILED

TIME = "%Y-%m-%dT%H:%M:%S.%fZ"

Lease = Mapping[str, Any]


def holder(lease: Lease) -> str:
    return str(lease.get("spec", {}).get("holderIdentity"))


def failure_of(lease: Lease) -> str | None:
    text: str | None = lease["metadata"].get("annotations", {}).get(LEASE_FAILED)
    return text


def has_expired(lease: Lease, now: datetime) -> bool:
    """Whether the Lease has expired or is malformed. Clock skew can only make a node wait."""
    with suppress(KeyError, ValueError):
        renewed = datetime.strptime(lease["spec"]["renewTime"], TIME).replace(tzinfo=timezone.utc)
        return now >= renewed + timedelta(seconds=lease["spec"]["leaseDurationSeconds"])
    return True


def trouble(lease: Lease, now: datetime) -> str | None:
    """Why the Lease stops the rollout, as a phrase to follow its holder's name. None if it does not."""
    if why := failure_of(lease):
        return f"failed ({why})"
    return "has let its Lease expire" if has_expired(lease, now) else None
