"""Kills the agent once at each step of a reload: when its work is done and the journal does not say so.

Prints the steps at which it did. It runs at real-time priority, to come between a write and its rename.
"""

import ctypes
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

STATE, LOCK = Path("/var/lib/accelnode/state.json"), Path("/run/accelnode/agent.lock")
IN_CLOSE_WRITE = 8


def step(path):
    return (json.loads(path.read_bytes())["reload"] or {}).get("step")


libc = ctypes.CDLL(None)
events = libc.inotify_init()
libc.inotify_add_watch(events, bytes(STATE.parent), IN_CLOSE_WRITE)
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
print("watching", flush=True)
killed = set()
while "finish" not in killed and os.read(events, 4096):
    with suppress(FileNotFoundError):
        written, coming = step(STATE), step(STATE.with_name(".state.json.tmp"))
        if written and written != coming and written not in killed:
            os.kill(int(LOCK.read_text()), signal.SIGKILL)
            killed.add(written)
            print(written, flush=True)
