"""HAMi's node protocol: parses and formats the annotations that its scheduler and a device plugin share."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct, convert
from msgspec.structs import asdict, astuple, replace

from probes.vendors import files_named, module_of

# HAMi's annotation names differ by vendor, and only one vendor is supported.
(VENDOR,) = files_named("hami.py")
HANDSHAKE = "hami.io/node-handshake"
LOCK = "hami.io/mutex.lock"
NODE = "hami.io/vgpu-node"
BIND_TIME = "hami.io/bind-time"
PHASE = "hami.io/bind-phase"
TO_ALLOCATE = "hami.io/vgpu-devices-to-allocate"
ALLOCATED = "hami.io/vgpu-devices-allocated"  # the same list, but never consumed
PRELOAD = "/etc/ld.so.preload"

_SHARE = re.compile(r"(?a)([-\w]{1,64}),([^,:;]{0,64}),([0-9]{1,9}),([0-9]{1,4})")
_NO_SHARE = ",,0,0"  # some schedulers write this in the slot of a container without a GPU
# Age in seconds of a fresh handshake request. It can be negative, as the scheduler has its own clock.
_FRESH_REQUEST = range(-5, 10)


def _cards() -> Any:
    return module_of(VENDOR, "hami")


def __getattr__(name: str) -> Any:
    """Imports the vendor's module as `CARDS`, and its `REGISTER`, on first use: most hosts need neither."""
    if name not in ("CARDS", "REGISTER"):
        raise AttributeError(name)
    return _cards() if name == "CARDS" else _cards().REGISTER


class Registration(Struct, frozen=True):
    """One card in the register annotation. Names match the JSON form, and their order the comma form."""

    id: str
    count: int
    devmem: int  # MiB
    devcore: int
    type: str
    numa: int
    health: bool
    index: int
    mode: str = "hami-core"


class Share(Struct, frozen=True):
    uuid: str
    type: str
    mebibytes: int
    cores: int  # percent


def divides(vendor: str) -> bool:
    """Whether HAMi can share this vendor's cards."""
    return vendor == VENDOR


def is_register(key: str) -> bool:
    """Whether `key` is HAMi's register annotation. Only a hami.io/ key imports the vendor's module."""
    return key.startswith("hami.io/") and key == _cards().REGISTER


def is_share(device_id: str) -> bool:
    """Whether a kubelet device id names a share that HAMi's scheduler accounts for, under any split count."""
    return re.fullmatch(_cards().CARD_ID + r"-[0-9]{1,4}", device_id) is not None


def limiter_files(directory: str) -> tuple[str, str]:
    """The library that enforces the limits, and the file that makes every program load it."""
    return f"{directory.rstrip('/')}/libvgpu.so", f"{directory.rstrip('/')}/ld.so.preload"


def encode_register(cards: Sequence[Registration], encoding: str) -> str:
    if encoding == "json":
        return json.dumps([asdict(card) for card in cards], separators=(",", ":"))
    # HAMi 2.5 and 2.6 ignore a card's health, but every version skips a card that has no share left.
    cards = [card if card.health else replace(card, count=0) for card in cards]
    records = (
        (str(field).lower() if isinstance(field, bool) else str(field) for field in astuple(card))
        for card in cards
    )
    return "".join(",".join(record) + ":" for record in records)


def encoding_of(register: str) -> str:
    return "json" if register.startswith("[") else "comma"


def parse_register(text: str) -> list[Registration]:
    """Reads what `encode_register` wrote. Raises ValueError."""
    if encoding_of(text) == "json":
        cards = json.loads(text)
    else:
        records = (record.split(",") for record in text.removesuffix(":").split(":"))
        cards = [dict(zip(Registration.__struct_fields__, record, strict=True)) for record in records]
    return convert(cards, list[Registration], strict=False)


def out_of_service(register: str) -> str | None:
    """The same registration with every card unhealthy. None if it cannot be read."""
    try:
        cards = parse_register(register)
    except ValueError:
        return None
    return encode_register([replace(card, health=False) for card in cards], encoding_of(register))


def was_just_asked(handshake: str, now: str) -> bool:
    """Whether the scheduler wrote this handshake request within the last few seconds.

    Its timestamp has no zone. HAMi up to 2.8 reads it back as UTC, and so does this.
    """
    try:
        asked = datetime.strptime(handshake, "Requesting_%Y-%m-%d %H:%M:%S")
        age = datetime.strptime(now, "%Y-%m-%dT%H:%M:%SZ") - asked
    except ValueError:
        return False
    return int(age.total_seconds()) in _FRESH_REQUEST


def parse_slots(text: str) -> list[list[Share]]:
    """Parses a pod's device annotation into slots, each with one container's shares. Raises ValueError.

    Only the order of the filled slots can be trusted: each HAMi version writes the empty ones differently.
    """
    slots = []
    for slot in text.removesuffix(";").split(";"):
        records = [record for record in slot.split(":") if record not in ("", _NO_SHARE)]
        found = [share for record in records if (share := _SHARE.fullmatch(record))]
        if len(found) != len(records):
            raise ValueError(f"{slot[:200]!r} is not a list of uuid,type,MiB,cores")
        slots.append([Share(share[1], share[2], int(share[3]), int(share[4])) for share in found])
    return slots


def encode_slots(slots: Sequence[Sequence[Share]]) -> str:
    return "".join(
        "".join(",".join(map(str, astuple(share))) + ":" for share in slot) + ";" for slot in slots
    )


def lock_holder(lock: str) -> tuple[str, str] | None:
    """The namespace and name of the pod that holds the node lock. None for an old scheduler's bare time."""
    found = re.fullmatch(r"[^,]*,([a-z0-9][-a-z0-9]*),([a-z0-9][-a-z0-9.]*)", lock)
    return (found[1], found[2]) if found else None


def limits(shares: Sequence[Share], cache: str, *, oversubscribed: bool) -> dict[str, str]:
    sizes = [share.mebibytes for share in shares]
    return dict(_cards().limits(sizes, shares[0].cores, cache, oversubscribed=oversubscribed))
