"""Lines in the kernel log."""

from tests.soak.faults.base import CardFault, Fault, among, kind
from tests.soak.faults.cards import GarbleIdentity, Unplug
from tests.soak.faults.disks import FullDisk
from tests.soak.faults.kills import KillAgent
from tests.soak.hardware import NVIDIA
from tests.soak.waiting import SoakError

_AER = {
    "aer-corrected": "Correctable",
    "aer-nonfatal": "Uncorrectable (Non-Fatal)",
    "aer-fatal": "Uncorrectable (Fatal)",
}


def _line(card, code):
    if code in _AER:
        return (
            f"{card.vendor.driver} {card.address}: PCIe Bus Error: severity={_AER[code]}, type=Physical Layer"
        )
    return f"NVRM: Xid (PCI:{card.address[:-2]}): {code.removeprefix('xid-')}, pid=4242, name=python3"


class Line(CardFault):
    @classmethod
    def draw(cls, random, cards):
        possible = [
            (card, code) for card in cards for code in cls.codes if card.vendor is NVIDIA or code in _AER
        ]
        return cls(*random.choice(possible))

    def begin(self, rig):
        rig.host.log.write(_line(self.card, self.code))


@kind(weight=5, lasts=1.0)
class FatalLine(Line):
    code: str
    codes = "xid-79", "xid-48", "aer-fatal"

    def may_end(self, recent):
        """`clear-fault` needs a running agent and disk space, and would forget a card that is missing."""
        return not among(recent, (FullDisk, KillAgent)) and not among(
            recent, (Unplug, GarbleIdentity), card=self.card
        )

    def end(self, rig):
        done = rig.daemon.command("clear-fault", self.card.address)
        if done.returncode:
            raise SoakError(f"`accelnode clear-fault {self.card.address}` failed: {done.stderr}")


@kind(weight=10)
class TransientLine(Line):
    code: str
    codes = "xid-61", "xid-999"


@kind(weight=18)
class HarmlessLine(Line):
    code: str
    codes = "xid-13", "xid-63", "aer-corrected", "aer-nonfatal"


@kind(weight=3)
class QuotedLine(CardFault):
    """A fatal message quoted inside a harmless line, as a process's name could cause."""

    def begin(self, rig):
        rig.host.log.write(f"audit: comm={_line(self.card, 'xid-79')}")


@kind(weight=2)
class LogFlood(Fault):
    def begin(self, rig):
        for number in range(5000):
            rig.host.log.write(f"IPv4: martian source 192.0.2.{number % 256}, on dev eth0", keep=False)
