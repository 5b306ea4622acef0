"""Every kind of fault. A fault only acts on the rig. model.py says what must hold afterwards."""

from tests.soak.faults import cards, cluster, disks, edits, kills, log_lines
from tests.soak.faults.base import KINDS

__all__ = ["KINDS", "cards", "cluster", "disks", "edits", "kills", "log_lines"]
