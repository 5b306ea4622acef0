"""RDMA ports whose error counters rise too fast."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from agent.persistence.memory import Tally


class _Limit(NamedTuple):
    code: str
    errors: int = 0  # this many errors are tolerated
    seconds: float = 1.0  # within this time


# The limits of NVIDIA's NVSentinel.
_LIMITS = {
    "link_downed": _Limit("port-flapping"),
    "link_error_recovery": _Limit("port-flapping", 5, 60),
    "symbol_error": _Limit("port-errors", 120, 3600),
    "port_rcv_errors": _Limit("port-errors", 150, 15),
    "excessive_buffer_overrun_errors": _Limit("port-errors"),
    "local_link_integrity_errors": _Limit("port-errors"),
    "rnr_nak_retry_err": _Limit("port-errors"),
}


def tally(
    port: str,
    counts: Mapping[str, float],
    before: Mapping[str, Tally] | None,
    now: float,
    uptime: float | None,
) -> tuple[dict[str, Tally], list[tuple[str, str]]]:
    """The new tallies, and the code and evidence of each counter that has passed its limit.

    `before` is None for a port that is seen for the first time. Its errors may be old, so only their rate
    over the whole `uptime` counts.
    """
    tallies, excesses = dict(before or {}), []
    for name, limit in _LIMITS.items():
        last = tallies.get(name, Tally(0, now))
        if (count := int(counts.get(name, last.count))) == last.count:
            continue
        rate, rise = limit.errors / limit.seconds, max(count - last.count, 0)  # counters can be reset
        if before is None:
            level = max(rise - rate * uptime, 0) if rate and uptime else 0
        else:
            level = max(last.level - rate * (now - last.at), 0) + rise
        if too_many := level > limit.errors:
            how = "is" if before is None else f"has risen by {rise}, to"
            excesses.append((limit.code, f"{name} of {port} {how} {count}"))
        tallies[name] = Tally(count, now, 0.0 if too_many else level)
    return tallies, excesses
