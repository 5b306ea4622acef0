"""Full disks and lost files."""

from tests.soak.faults.base import Fault, among, kind
from tests.soak.faults.kills import KillAgent
from tests.soak.waiting import SoakError

_ABSENT_VENDOR = "moffett"


@kind(weight=4, lasts=0.4)
class FullDisk(Fault):
    disk: str

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice(("state", "run")))

    def begin(self, rig):
        rig.disks[self.disk].fill()

    def end(self, rig):
        rig.disks[self.disk].free()


@kind(weight=4)
class HoldOnFullDisk(Fault):
    """`accelnode hold` may report success only if the hold was stored."""

    reason: str

    @classmethod
    def draw(cls, random, cards):
        return cls(f"{random.getrandbits(64):016x}")

    def may_begin(self, active):
        return among(active, FullDisk, disk="state") and not among(active, KillAgent)

    def begin(self, rig):
        rig.daemon.await_ready()
        done = rig.daemon.command("hold", _ABSENT_VENDOR, "--reason", self.reason)
        # A write that was under way as the disk filled can have left room.
        stored = done.returncode == 0 and self.reason in rig.state_file.read_text()
        if not stored and not (done.returncode == 1 and done.stderr):
            raise SoakError(
                f"`accelnode hold` stored nothing, exited {done.returncode} and said {done.stdout!r}"
            )


@kind(weight=2, after_check=True)
class DeleteState(Fault):
    """Deletes state.json on a quiet host, where no other change would make the agent rewrite it."""

    card: object

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice(cards))

    def may_begin(self, active):
        return not among(active, FullDisk, disk="state")

    def begin(self, rig):
        rig.state_file.unlink()
        rig.host.announce(self.card)  # spares the wait for the next full scan
