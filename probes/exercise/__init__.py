"""Code that acts on a card or a NIC, only in workers: the tests of `accelnode check`, and MIG changes."""

from __future__ import annotations

CARD_BYTES = 32 << 20  # all that a test allocates on a card
RDMA_BYTES = 8 << 20  # one transfer


class CheckError(Exception):
    """The hardware or its driver has failed the test."""

    result = "fail"


class UnsupportedError(CheckError):
    """The hardware or its driver does not support what the test needs."""

    result = "skipped"


class InconclusiveError(CheckError):
    """Something else stood in the way, such as a library that does not load or a lack of memory."""

    result = "unknown"
