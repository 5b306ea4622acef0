"""The base classes and the registry of faults."""

import re
from dataclasses import dataclass, fields
from typing import ClassVar

KINDS = []


def kind(*, weight, lasts=0.0, after_check=False):
    """Registers a kind of fault.

    `weight` is its relative frequency, and `lasts` the chance that it is still active at the next check.
    An `after_check` fault needs an agent that has caught up, so it runs alone between two checks.
    """

    def register(cls):
        cls.weight, cls.lasts, cls.after_check = weight, lasts, after_check
        cls.name = re.sub("(?<=.)(?=[A-Z])", "-", cls.__name__).lower()
        KINDS.append(dataclass(frozen=True)(cls))
        return cls

    return register


class Fault:
    """A kind with no `end` is over as soon as it has begun."""

    end: ClassVar = None

    @classmethod
    def draw(cls, random, cards):
        return cls()

    def __str__(self):
        values = (getattr(self, field.name) for field in fields(self))
        return " ".join([self.name, *(str(value)[:48] for value in values)])

    @property
    def subject(self):
        """Two faults with the same subject are never active together."""
        return self

    def may_begin(self, active):
        return True

    def may_end(self, recent):
        """`recent` has the faults that have been active at any time since the last check."""
        return True

    def begin(self, rig):
        raise NotImplementedError


@dataclass(frozen=True)
class CardFault(Fault):
    card: object

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice(cards))

    @property
    def vendor(self):
        return self.card.vendor

    @property
    def subject(self):
        return type(self), self.card


def among(faults, kinds, **attributes):
    """The faults that are instances of `kinds` and have these attribute values."""
    return [
        fault
        for fault in faults
        if isinstance(fault, kinds) and all(getattr(fault, key) == value for key, value in attributes.items())
    ]
