"""The installed command on a real pseudo-terminal."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import termios
from contextlib import suppress

from tests.support.agent import ACCELNODE

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


def on_terminal(*arguments, columns=80, until=None):
    """What standard output and standard error show, without colours.

    The command gets Ctrl-C at the second frame that has the text `until`. An interrupted frame may be written
    twice, and the first frame does not start by returning the cursor.
    """
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, columns, 0, 0))
    variables = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    process = subprocess.Popen(
        # A shell's background job ignores SIGINT, and so would its children.
        ["env", "--default-signal=INT", ACCELNODE, *map(str, arguments)],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=variables | {"TERM": "xterm"},
    )
    os.close(theirs)
    shown = b""
    try:
        with suppress(OSError):  # Linux gives EIO once the terminal's other end has closed
            while select.select([ours], [], [], 60)[0] and (data := os.read(ours, 65536)):
                shown += data
                if until and shown.count(until.encode()) > 1:
                    process.send_signal(signal.SIGINT)
                    until = None
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    text = _ESCAPE.sub("", shown.decode()).replace("\r\n", "\n").replace("\r", "\n")
    assert "Traceback" not in text, text
    return text
