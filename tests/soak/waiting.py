"""How the soak waits, and how it fails."""

import os
import time

# A timeout for a busy machine, not a performance target. The agent's longest back-off fits in it twice.
PATIENCE = float(os.environ.get("SOAK_PATIENCE", 120))


class SoakError(Exception):
    """Each argument is something that must hold and does not."""


def wait_until(objections):
    """Polls until `objections()` is empty. Returns its last non-empty result, if there was one."""
    began, last = time.monotonic(), []
    while found := list(objections()):
        last, waited = found, time.monotonic() - began
        if waited > PATIENCE:
            raise SoakError(*(f"after {PATIENCE:g} s, {each}" for each in found))
        time.sleep(min(0.1 + waited / 20, 1))
    return last
