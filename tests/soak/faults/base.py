"""What every kind of fault has."""

import re
from dataclasses import dataclass, fields
from typing import ClassVar

KINDS = []


def kind(*, weight, lasts=0.0, after_check=False):
    """Registers a kind of fault.

    `weight` is how often it comes, and `lasts` the chance that it is still there at the next check.
    One that comes `after_check` needs an agent that has caught up, and gets a check of its own.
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
        """No two faults with one subject are there at a time."""
        return self

    def may_begin(self, active):
        return True

    def may_end(self, recent):
        """`recent` faults are there now, or have been since the last check."""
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
    """Those of some kinds that have these attributes."""
    return [
        fault
        for fault in faults
        if isinstance(fault, kinds) and all(getattr(fault, key) == value for key, value in attributes.items())
    ]
