"""Cards and drivers that come and go, and files that block or hold garbage."""

from tests.soak.faults.base import CardFault, Fault, kind
from tests.soak.hardware import vendors_of

_GARBAGE = (b"", b"\xff\xfe\0\x80", b"\x1b[2J\x1b]0;title\a\n", b"-7 nan\n", b"9" * 5000, b"a: b: c\n" * 500)


@kind(weight=24, lasts=0.15)
class Unplug(CardFault):
    def begin(self, rig):
        rig.host.plug(self.card, False)

    def end(self, rig):
        rig.host.plug(self.card, True)


@kind(weight=24, lasts=0.15)
class Unbind(CardFault):
    def begin(self, rig):
        rig.host.bind(self.card, False)

    def end(self, rig):
        rig.host.bind(self.card, True)


@kind(weight=6, lasts=0.2)
class Unload(Fault):
    """The host has no modprobe, so the agent's loads fail until the fault ends."""

    vendor: object

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice(vendors_of(cards)))

    def begin(self, rig):
        rig.host.load(self.vendor, False)

    def end(self, rig):
        rig.host.load(self.vendor, True)


@kind(weight=4)
class EventStorm(CardFault):
    def begin(self, rig):
        for _ in range(300):
            rig.host.announce(self.card)


@kind(weight=6, lasts=0.4)
class Block(CardFault):
    """Blocks reads of a sysfs file that needs the device's lock, as a reset does."""

    file: str

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice(cards), random.choice(("driver_override", "sriov_numvfs")))

    def begin(self, rig):
        rig.host.block(self.card, self.file)

    def end(self, rig):
        rig.host.unblock(self.card, self.file)


@kind(weight=2, lasts=0.5)
class BlockCounter(CardFault):
    """Blocks reads of a file that only the metrics use."""

    def begin(self, rig):
        rig.host.block(self.card, "aer_dev_correctable")

    def end(self, rig):
        rig.host.unblock(self.card, "aer_dev_correctable")


class _Garble(CardFault):
    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice(cards), random.choice(cls.files), random.choice(_GARBAGE))

    def begin(self, rig):
        rig.host.garble(self.card, self.file, self.garbage)

    def end(self, rig):
        rig.host.garble(self.card, self.file, None)


@kind(weight=18, lasts=0.3)
class GarbleDetail(_Garble):
    """Garbles a file that the agent does not need in order to offer the card."""

    file: str
    garbage: bytes
    files = "numa_node", "current_link_speed", "max_link_width", "aer_dev_fatal", "sriov_totalvfs"


@kind(weight=8, lasts=0.1)
class GarbleIdentity(_Garble):
    file: str
    garbage: bytes
    files = "vendor", "class", "information"


@kind(weight=2)
class GarbleModules(Fault):
    garbage: bytes
    subject = "/proc/modules"

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice(_GARBAGE))

    def begin(self, rig):
        rig.host.garble_modules(self.garbage)

    def end(self, rig):
        rig.host.garble_modules(None)
