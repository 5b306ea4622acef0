"""Takes one host through its plan, as the first process of namespaces of its own.

Usage: run SEED HOST FAULTS SCRATCH OUTPUT [KIND TO LEAVE OUT]... It keeps OUTPUT/progress.json current.
"""

import json
import os
import resource
import sys
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

from tests.soak import checks, processes
from tests.soak.growth import Growth, usage
from tests.soak.host import write
from tests.soak.model import Model
from tests.soak.plan import Plan
from tests.soak.rig import Rig
from tests.soak.view import take_view
from tests.soak.waiting import SoakError, wait_until

_COMMANDS = "status", "labels", "doctor"


class Run:
    def __init__(self, cards, scratch, output):
        self._output = output
        self._rig = Rig(scratch, cards, output / "agent.log")
        self._model = Model(cards)
        self._growth = Growth()
        self._commands = cycle(_COMMANDS)  # one at each check, since each costs a process
        self._faults = Counter()
        self._checks = 0
        self._status = None  # the last that was seen
        self._steps = (output / "steps.log").open("w", buffering=1)

    def follow(self, steps):
        self._rig.kubelet.start()
        self._rig.start_agent()
        for step in steps:
            self._note(step)
            self._watch()
            if step.action == "begin":
                self._faults[step.fault.name] += 1
                self._model.begin(step.fault)
                step.fault.begin(self._rig)
            elif step.action == "end":
                self._model.end(step.fault)
                step.fault.end(self._rig)
            else:
                self._check(at_rest=step.action == "rest")
            time.sleep(step.pause)
        self._rig.daemon.stop()
        wait_until(self._orphans)

    def report(self, failure=()):
        progress = {"faults": self._faults, "checks": self._checks, "failure": failure}
        write(self._output / "progress.json", json.dumps(progress))
        write(self._output / "status.json", json.dumps(self._status, indent=2))
        if failure:
            write(self._output / "processes.txt", processes.dump())

    def _note(self, text):
        print(time.strftime("%T"), text, file=self._steps)

    def _watch(self):
        """Checks what must hold at all times. Runs between any two steps, and at each poll."""
        self._rig.daemon.check_alive()
        self._rig.host.wake_readers()
        while self._rig.kubelet.lists:
            if objections := list(checks.of_every_list(self._model, *self._rig.kubelet.lists.popleft())):
                raise SoakError(*objections)

    def _check(self, *, at_rest):
        command, began = next(self._commands), time.monotonic()
        if last := wait_until(lambda: list(self._scan(at_rest)) or self._ask(command)):
            self._note(f"  for {time.monotonic() - began:.0f} s, {last[0]}")
        if at_rest:
            wait_until(self._growth.objections)
        self._note(f"  usage: {usage()}")
        self._watch()
        self._model.checked()
        self._checks += 1
        self.report()

    def _scan(self, at_rest):
        self._watch()
        view = take_view(self._rig)
        if view is None:
            yield "the agent does not answer"
            return
        self._status = view.status
        yield from checks.of_view(self._model, view)
        yield from checks.of_rest(view) if at_rest else ()
        yield from self._orphans()

    def _ask(self, command):
        done = self._rig.daemon.command(command, "--output", "json")
        if not done.stdout:
            return [f"`accelnode {command}` gives no report: {done.stderr}"]
        # The status can move on while the command starts, as when a label's grace period ends.
        statuses = self._status, json.loads(self._rig.daemon.get("/status") or "null") or self._status
        return min(
            (list(checks.of_command(command, json.loads(done.stdout), each)) for each in statuses), key=len
        )

    def _orphans(self):
        return [f"`{each.command}` outlives its agent" for each in processes.orphans(self._rig.daemon.pid)]


def main(seed, host, faults, scratch, output, *without):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # workers crash on purpose
    plan = Plan(int(seed), int(host), without)
    run = Run(plan.cards, Path(scratch), Path(output))
    try:
        run.follow(plan.steps(int(faults)))
    except SoakError as error:
        run.report(error.args)
        os._exit(1)
    os._exit(0)  # the kernel ends the rest of the namespace


if __name__ == "__main__":
    main(*sys.argv[1:])
