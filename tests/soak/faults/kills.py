"""Processes that hang, crash or get a signal."""

import os
import signal
from contextlib import suppress

from tests.soak import processes
from tests.soak.faults.base import Fault, among, kind
from tests.soak.faults.edits import SpoilConfig
from tests.soak.hardware import vendors_of


class LibraryFault(Fault):
    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice([vendor for vendor in vendors_of(cards) if vendor.library]))

    @property
    def subject(self):
        return self.vendor.library

    def begin(self, rig):
        rig.host.trouble_library(self.vendor, self.word)

    def end(self, rig):
        rig.host.trouble_library(self.vendor, "")


@kind(weight=3, lasts=0.4)
class HangWorker(LibraryFault):
    vendor: object
    word, reason = "hang", "library-hung"


@kind(weight=3, lasts=0.4)
class CrashWorker(LibraryFault):
    vendor: object
    word, reason = "crash", "library-crashed"


@kind(weight=4)
class KillChild(Fault):
    """Kills any one child of the agent, as the OOM killer might."""

    which: int

    @classmethod
    def draw(cls, random, cards):
        return cls(random.randrange(6))

    def begin(self, rig):
        if children := [each for each in processes.others() if each.parent == rig.daemon.pid]:
            with suppress(ProcessLookupError):
                os.kill(children[self.which % len(children)].pid, signal.SIGKILL)


@kind(weight=7)
class KillAgent(Fault):
    """Other faults can begin while the agent is down, and while the next agent starts."""

    def may_begin(self, active):
        return not among(active, SpoilConfig)  # a new agent may have no last good configuration

    def begin(self, rig):
        rig.kill_agent()

    def end(self, rig):
        rig.start_agent()


@kind(weight=2)
class Sighup(Fault):
    def may_begin(self, active):
        return not among(active, KillAgent)

    def begin(self, rig):
        rig.daemon.await_ready()
        os.kill(rig.daemon.pid, signal.SIGHUP)
