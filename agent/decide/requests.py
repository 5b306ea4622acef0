"""The spelling of the Node labels and annotations by which people make requests of the agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, get_args

from agent.fleet.keys import DOMAIN
from probes.document import closest, suggest
from probes.profile import Operand

Kind = Literal["label", "annotation"]

_KINDS: Mapping[str, Kind] = {"hold": "annotation", "reload": "annotation", "deploy": "label"}


def vendor_named(key: str) -> str:
    """The word after the verb, as in `accelnode.io/hold.<vendor>`."""
    return key.removeprefix(DOMAIN).lower().partition(".")[2].partition(".")[0]


def objection(key: str, value: str, kind: Kind, vendors: tuple[str, ...]) -> str | None:
    """Why a key that looks like a request is invalid. None if it is valid, or no request at all."""
    if not key.startswith(DOMAIN):
        return None
    name = key.removeprefix(DOMAIN)
    if cause := _misspelling(name, kind, vendors):
        return cause
    if name.lower().startswith("deploy.") and value.lower() not in ("true", "false"):
        return f"its value {value!r} is neither false nor true"
    if name.startswith("reload.") and not value.strip():
        return "its value is empty, and a reload needs a token"
    return None


@lru_cache(maxsize=256)  # a Node's keys are the same in every decision
def _misspelling(name: str, kind: Kind, vendors: tuple[str, ...]) -> str | None:
    first = name.lower().partition(".")[0]
    if first in (*vendors, "reload-status"):  # the agent writes these
        return None
    verb = next((each for each in _KINDS if first.startswith(each)), None)
    verb = verb or closest(first, _KINDS, cutoff=0.75)
    if verb is None:
        return None
    names = _names(verb, vendors)
    # A reload evicts pods, so only its exact spelling starts one.
    if (name if verb == "reload" else name.lower()) in names:
        return None if kind == _KINDS[verb] else f"it is read only among the Node's {_KINDS[verb]}s"
    return f"no request has this name; {suggest(name, names)}"


def _names(verb: str, vendors: Sequence[str]) -> list[str]:
    names = [f"{verb}.{vendor}" for vendor in vendors]
    if verb == "hold":
        return ["hold", "hold.all", *names]
    if verb == "deploy":
        return [
            "deploy.operands",
            *names,
            *(f"{name}.{part}" for name in names for part in get_args(Operand)),
        ]
    return names
