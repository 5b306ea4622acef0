"""Kills the agent once at each step of a reload: after the step's work, before the journal records it.

Python imports this file from PYTHONPATH. The hook runs inside the agent, before the new journal is renamed
into place. An outside watcher could be too late: inotify reports only a file's last close, and a modprobe
that the agent forks during the write keeps the file open.
"""

import json
import os
import signal
import sys
from pathlib import Path

STATE, KILLS = Path("/var/lib/accelnode/state.json"), Path("/run/lab-kills")


def step(path):
    return (json.loads(path.read_bytes())["reload"] or {}).get("step")


def kill_before_rename(event, arguments):
    if event == "os.rename" and Path(arguments[1]) == STATE:
        written, coming, killed = step(STATE), step(Path(arguments[0])), KILLS.read_text().split()
        if written and written != coming and written not in killed:
            with KILLS.open("a") as kills:
                print(written, file=kills)
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(kill_before_rename)
