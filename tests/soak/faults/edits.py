"""Edits of the configuration, good and bad."""

from tests.soak.faults.base import CardFault, Fault, kind
from tests.soak.hardware import MELLANOX, vendors_of


class Edit(Fault):
    """A subclass's `change` applies the edit to its vendor's section of the configuration."""

    def begin(self, rig):
        rig.config.add(self)

    def end(self, rig):
        rig.config.remove(self)


@kind(weight=8, lasts=0.8)
class Exclude(Edit, CardFault):
    by: str

    @classmethod
    def draw(cls, random, cards):
        card = random.choice(cards)
        return cls(card, random.choice((card.address, card.id)))

    def change(self, section):
        section.setdefault("exclude", []).append(self.by)


class _ResourceEdit(Edit):
    @classmethod
    def draw(cls, random, cards):
        vendor = random.choice([vendor for vendor in vendors_of(cards) if vendor is not MELLANOX])
        return cls(vendor, cls.draw_value(random))

    @property
    def subject(self):
        return self.vendor, self.key

    def change(self, section):
        section[self.key] = self.value


@kind(weight=4, lasts=0.8)
class Rename(_ResourceEdit):
    vendor: object
    value: str
    key = "resourceName"

    @staticmethod
    def draw_value(random):
        return f"example.com/card-{random.getrandbits(32):08x}"


@kind(weight=3, lasts=0.8)
class Replicate(_ResourceEdit):
    vendor: object
    value: int
    key = "replicas"

    @staticmethod
    def draw_value(random):
        return random.randint(2, 5)


class SpoilConfig(Fault):
    subject = "config.yaml"

    def begin(self, rig):
        rig.config.spoil(self.content)

    def end(self, rig):
        rig.config.restore()


@kind(weight=2, lasts=0.2, after_check=True)
class EmptyConfig(SpoilConfig):
    content = b""


@kind(weight=2, lasts=0.2, after_check=True)
class BreakConfig(SpoilConfig):
    content: bytes

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice((b"vendors: [", b"vendros: {}", b"\0\xff\xfe", b"vendors: {nvidia: 7}")))
