"""How the soak waits, and how it fails."""

import os
import time

# A limit for a busy machine, and no measurement. The longest back-off of the agent fits in twice.
PATIENCE = float(os.environ.get("SOAK_PATIENCE", 120))


class SoakError(Exception):
    """Each argument is something that must hold and does not."""


def wait_until(objections):
    """Polls until `objections()` gives none, and returns the last that it gave."""
    began, last = time.monotonic(), []
    while found := list(objections()):
        last, waited = found, time.monotonic() - began
        if waited > PATIENCE:
            raise SoakError(*(f"after {PATIENCE:g} s, {each}" for each in found))
        time.sleep(min(0.1 + waited / 20, 1))
    return last
