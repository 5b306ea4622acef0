"""How many devices a resource can have: ListAndWatch sends all of them in one message."""

from __future__ import annotations

from collections.abc import Iterable

from agent.allocation.offer import OfferedDevice
from modules.verdict import Verdict, failed

MAX_LIST_BYTES = 4 << 20  # gRPC's default for a received message, which the kubelet does not raise


def list_bytes(units: Iterable[OfferedDevice], copies: int, separator: str) -> int:
    """The encoded size of a list with `<id><separator><n>` for each copy of each unit, without building it.

    Devices count as unhealthy, the longer word, so that no fault can push the list over the limit.
    """
    digits = {
        width: min(copies, 10**width) - (10 ** (width - 1) if width > 1 else 0) for width in range(1, 8)
    }
    digits = {width: count for width, count in digits.items() if count > 0}
    total = 0
    for unit in units:
        rest = _field(len("Unhealthy"))
        if unit.numa_node is not None:
            rest += _field(_field(1 + _varint(unit.numa_node) if unit.numa_node else 0))
        stem = len(unit.id.encode()) + len(separator)
        total += sum(count * _field(_field(stem + width) + rest) for width, count in digits.items())
    return total


def _varint(number: int) -> int:
    return max(1, (number.bit_length() + 6) // 7)


def _field(length: int) -> int:
    """The size of a protobuf field with `length` bytes of content: tag, length and content."""
    return 1 + _varint(length) + length


def too_many(
    resource: str, units: list[OfferedDevice], copies: int, separator: str, key: str
) -> Verdict | None:
    """A failed verdict if the kubelet would refuse the list. `key` names the setting behind `copies`."""
    size = list_bytes(units, copies, separator)
    if size <= MAX_LIST_BYTES:
        return None
    return failed(
        "too-many-devices",
        f"{resource} would list {len(units) * copies} devices, past the kubelet's limit of 4 MiB for a list",
        f"Lower {key} to {copies * MAX_LIST_BYTES // size} or less.",
    )
