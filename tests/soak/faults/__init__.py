"""Every kind of fault. Each does something to the rig; what must then hold is the model's to say."""

from tests.soak.faults import cards, cluster, disks, edits, kills, log_lines
from tests.soak.faults.base import KINDS

__all__ = ["KINDS", "cards", "cluster", "disks", "edits", "kills", "log_lines"]
