"""Kubernetes label selectors: as kubectl takes them, as a nodeSelector, or with matchExpressions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from probes.document import Document, Section, shaped, shortened
from probes.shapes import LabelKey

_KEY = r"(?:[-a-z0-9.]{1,253}/)?[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_VALUE = r"(?:[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?)?"
_TERM = (  # compiled on first use, which most starts never reach
    rf"(?a)! ?(?P<absent>{_KEY})|(?P<key>{_KEY})"
    rf"(?: ?(?P<sign>[=!]?=|[<>]) ?(?P<value>{_VALUE})| (?P<word>(?i:in|notin)) ?\((?P<values>[^()]*)\))?"
)
_MAX_LENGTH = 4096

Operator = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
Value = Annotated[str, shaped(f"(?a){_VALUE}", "a label's value")]

_OPERATORS: Mapping[str, Operator] = {
    "=": "In",
    "==": "In",
    "!=": "NotIn",
    ">": "Gt",
    "<": "Lt",
    "in": "In",
    "notin": "NotIn",
}


class Requirement(Section, frozen=True):
    key: LabelKey
    operator: Operator
    values: tuple[Value, ...] = ()

    def __post_init__(self) -> None:
        if self.operator in ("Gt", "Lt") and not (len(self.values) == 1 and self.values[0].isdecimal()):
            raise ValueError(f"{self.key} can be compared with one whole number only")
        if bool(self.values) == (self.operator in ("Exists", "DoesNotExist")):
            raise ValueError(f"{self.operator} {'takes no' if self.values else 'needs'} values")

    def is_met(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if value is None or not value.isdecimal():
            return False
        return int(value) > int(self.values[0]) if self.operator == "Gt" else int(value) < int(self.values[0])


Selector = tuple[Requirement, ...]  # all must be met, so an empty one matches every Node


class _LabelSelector(Section, frozen=True):
    match_labels: dict[LabelKey, Value] = {}
    match_expressions: Selector = ()


def read_selector(document: Document) -> Selector:
    """Reads a selector in any of the three forms. Raises DocumentError."""
    if document.is_single_value:
        try:
            return parse_selector(document.decode(str))
        except ValueError as error:
            raise document.error("", str(error)) from None
    if document.has_empty_value:  # leaving that key out would match more Nodes
        raise document.error("", 'a key has no value; write "" for a label whose value is empty')
    if document.has_key("matchLabels") or document.has_key("matchExpressions"):
        given = document.decode(_LabelSelector)
    else:
        given = _LabelSelector(document.decode(dict[str, str]))
    try:
        equal = (parse_selector(f"{key}={value}") for key, value in given.match_labels.items())
        return (*(only for (only,) in equal), *given.match_expressions)
    except ValueError:
        raise document.error("", "it has a key or a value that no label can have") from None


def parse_selector(text: str) -> Selector:
    """Parses kubectl's syntax, such as `pool=a,zone in (x,y)`. Raises ValueError."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"longer than the limit of {_MAX_LENGTH} characters")
    terms = re.split(r",(?![^()]*\))", " ".join(text.split()))
    return tuple(_requirement(term.strip()) for term in terms) if text.strip() else ()


def _requirement(term: str) -> Requirement:
    found = re.fullmatch(_TERM, term)
    values = [each.strip() for each in (found["values"] or found["value"] or "").split(",")] if found else []
    if not found or not all(re.fullmatch(f"(?a){_VALUE}", each) for each in values):
        examples = "pool=a, pool!=a, pool in (a,b), pool or !pool"
        raise ValueError(f"{shortened(term)!r} is not a term of a label selector, such as {examples}")
    if operator := found["sign"] or found["word"]:
        return Requirement(found["key"], _OPERATORS[operator.lower()], tuple(values))
    return Requirement(found["key"] or found["absent"], "Exists" if found["key"] else "DoesNotExist")
