"""`accelnode run` as a process, and the other commands beside it."""

import os
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests.soak.waiting import PATIENCE, SoakError, wait_until

REPOSITORY = Path(__file__).parents[2]
_ACCELNODE = sys.executable, "-m", "agent"
_PLACE = {"cwd": REPOSITORY, "env": {"PATH": os.environ.get("PATH", os.defpath)}}
_PORT = 9412  # in a network namespace of our own


class Daemon:
    def __init__(self, log, common_options, run_options):
        self._log = log
        self._log_read = 0
        self._common_options, self._run_options = common_options, run_options
        self._process = None

    @property
    def pid(self):
        return self._process and self._process.pid

    def start(self):
        command = (
            *_ACCELNODE,
            "run",
            "--listen",
            f"127.0.0.1:{_PORT}",
            *self._common_options,
            *self._run_options,
        )
        with self._log.open("a") as log:
            self._process = subprocess.Popen(command, **_PLACE, stdout=log, stderr=log)

    def kill(self):
        self.check_alive()
        self._process.kill()
        self._process.wait()
        self._process = None

    def stop(self):
        self._process.terminate()
        wait_until(lambda: ["SIGTERM has not ended the agent"] * (self._process.poll() is None))
        if status := self._process.returncode:
            raise SoakError(f"after SIGTERM the agent exited with status {status}")
        self._process = None
        self.check_alive()

    def check_alive(self):
        with self._log.open("rb") as log:
            output = os.pread(log.fileno(), 1 << 24, self._log_read)
        self._log_read += len(output)
        if b"Traceback" in output:
            raise SoakError(
                f"the agent printed {output[output.index(b'Traceback') :].decode(errors='replace')}"
            )
        if self._process and self._process.poll() is not None:
            raise SoakError(f"the agent exited by itself, with status {self._process.returncode}")

    def await_ready(self):
        wait_until(lambda: ["the agent has not started"] * (self.get("/readyz") is None))

    def get(self, path):
        """The response's body, or None unless the agent answers 200."""
        self.check_alive()
        connection = HTTPConnection("127.0.0.1", _PORT, timeout=10)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else None
        return None

    def command(self, *arguments):
        name, command = f"`accelnode {arguments[0]}`", (*_ACCELNODE, *arguments, *self._common_options)
        try:
            done = subprocess.run(command, **_PLACE, capture_output=True, text=True, timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            raise SoakError(f"after {PATIENCE:g} s, {name} has not ended") from None
        if "Traceback" in done.stderr:
            raise SoakError(f"{name} printed {done.stderr}")
        return done
