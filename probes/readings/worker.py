"""A process that holds one vendor library, so that a hang or a crash there is not the agent's.

Usage: worker SOURCE ROOT LIBRARY. A request is a line: its number, the seconds for which one card may keep
the next waiting, and the addresses. Each answer is a line of JSON with the request's number: one for the
request itself, then for each card one when it is asked and one with its readings, or that it is still stuck.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from itertools import chain
from queue import SimpleQueue
from typing import TextIO

from probes.chroot import change_root
from probes.readings import Readings, unchecked
from probes.text import real_name, safe_name
from probes.vendors import sources
from probes.worker_output import take_stdout


def main(source: str, root: str, path: str) -> None:
    with take_stdout() as answers:
        reader = sources()[source].load()
        # Loading can hang. The agent sends its first request only after arranging that we exit with it.
        if not (first := sys.stdin.readline()):
            return
        try:
            change_root(root)
            library = reader.Library(real_name(path))
        except Exception as error:
            print(json.dumps({"error": f"{path}: {safe_name(str(error))}"}), file=answers)
            return
        server = _Server(library.read, answers)
        threading.Thread(target=server.dispatch, args=[chain([first], sys.stdin)], daemon=True).start()
        server.serve()


class _Server:
    """Reads one card at a time on the main thread, and starts another thread when a call blocks.

    So one card that hangs holds up no other, even if the process cannot be killed, and the library is not
    initialised again, which would open that card too.
    """

    def __init__(self, read: Callable[[str], Readings], answers: TextIO) -> None:
        self._read = read
        self._answers = answers
        self._writing = threading.Lock()
        self._queue: SimpleQueue[tuple[int, str, threading.Event]] = SimpleQueue()
        self._busy: set[str] = set()  # the cards that are being read
        self._threads = 1

    def dispatch(self, requests: Iterable[str]) -> None:
        try:
            for line in requests:
                number, patience, *addresses = line.split()
                self._say(request=int(number))
                for address in addresses:
                    self._hand_over(int(number), address, float(patience))
        except Exception as error:
            print(repr(error), file=sys.stderr)
            os._exit(1)
        os._exit(0)  # the main thread may be stuck

    def _hand_over(self, request: int, address: str, patience: float) -> None:
        if address in self._busy:
            self._say(request=request, card=address, stuck=True)
            return
        if len(self._busy) == self._threads:
            self._threads += 1
            threading.Thread(target=self.serve, daemon=True).start()
        self._busy.add(address)
        self._say(request=request, card=address)
        self._queue.put((request, address, done := threading.Event()))
        done.wait(patience)

    def serve(self) -> None:
        while True:
            request, address, done = self._queue.get()
            try:
                readings = self._read(address)
            except Exception as error:
                readings = unchecked("reading it", f"{type(error).__name__}: {error}")
            if readings.failures and not readings.values:
                readings.checked = False
            self._busy.discard(address)
            self._say(request=request, card=address, readings=_made_safe(readings))
            done.set()

    def _say(self, **answer: object) -> None:
        with self._writing:
            self._answers.write(json.dumps(answer, default=vars) + "\n")


def _made_safe(readings: Readings) -> Readings:
    for texts in (readings.traits, readings.faults, readings.failures):
        texts.update({key: safe_name(text) for key, text in texts.items()})
    for instance in readings.instances:
        instance.shape, instance.ids = safe_name(instance.shape), list(map(safe_name, instance.ids))
    return readings


if __name__ == "__main__":
    main(*sys.argv[1:])
