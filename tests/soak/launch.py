"""Runs hosts side by side, each in namespaces of its own, and reports."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.soak.daemon import REPOSITORY
from tests.soak.faults import KINDS
from tests.soak.plan import ROUND
from tests.soak.waiting import PATIENCE

# Only loopback, mounts that nobody else sees, and no process that outlives the first.
_UNSHARE = "unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"
_PROGRESS_SECONDS = 60


class HostProcess:
    def __init__(self, options, number, faults, scratch):
        self._options, self._number, self._faults = options, number, faults
        # A replay must not overwrite the logs of the failure that it is to explain.
        self._output = options.output.resolve() / f"{'host' if options.replay is None else 'replay'}-{number}"
        shutil.rmtree(self._output, ignore_errors=True)
        for directory in (self._output, scratch / str(number)):
            directory.mkdir(parents=True)
        environment = {"PATH": os.environ["PATH"], "SOAK_PATIENCE": str(PATIENCE), "GRPC_VERBOSITY": "error"}
        arguments = options.seed, number, faults, scratch / str(number), self._output, *options.without
        command = *_UNSHARE, sys.executable, "-m", "tests.soak.run", *map(str, arguments)
        self.process = subprocess.Popen(command, cwd=REPOSITORY, env=environment)

    def end(self):
        self.process.kill()
        self.process.wait()

    @property
    def progress(self):
        path = self._output / "progress.json"
        return json.loads(path.read_text()) if path.exists() else {"faults": {}, "checks": 0, "failure": []}

    def describe_failure(self):
        begun, objections = sum(self.progress["faults"].values()), self.progress["failure"]
        whole_rounds = max(begun + -begun % ROUND, ROUND)
        faults = min(whole_rounds, self._faults) if objections else self._faults
        replay = f"--seed {self._options.seed} --replay {self._number} --faults {faults}"
        if self._options.without:
            replay += f" --without {' '.join(self._options.without)}"
        print(f"\nHost {self._number} failed after {begun} faults:")
        for objection in objections or ["the soak itself broke; see above"]:
            print(f"  {objection}")
        print(f"Its steps, the agent's log and its last status are in {self._output}. To replay it:")
        print(f'  make soak ARGS="{replay}"\n')


def soak(options, shares):
    """True if all hosts passed. `shares` is host -> fault count. A host stops at its first failure."""
    print(f"seed {options.seed}")
    began = reported = time.monotonic()
    with ExitStack() as stack:
        scratch, hosts = Path(stack.enter_context(TemporaryDirectory(prefix="soak-"))), []
        for number, faults in shares.items():
            hosts.append(HostProcess(options, number, faults, scratch))
            stack.callback(hosts[-1].end)
        running = list(hosts)
        while running:
            time.sleep(0.5)
            for host in [host for host in running if host.process.poll() is not None]:
                running.remove(host)
                if host.process.returncode:
                    host.describe_failure()
            if time.monotonic() > reported + _PROGRESS_SECONDS:
                reported = time.monotonic()
                print(f"so far: {_totals(hosts, began)}")
    failed = sum(host.process.returncode != 0 for host in hosts)
    print(
        f"{'FAILED' if failed else 'passed'}: seed {options.seed}, {_totals(hosts, began)}, failures {failed}"
    )
    return not failed


def _totals(hosts, began):
    faults = sum((Counter(host.progress["faults"]) for host in hosts), Counter())
    checks = sum(host.progress["checks"] for host in hosts)
    minutes, seconds = divmod(round(time.monotonic() - began), 60)
    return (
        f"faults {faults.total()}, kinds {len(faults)} of {len(KINDS)}, hosts {len(hosts)}, "
        f"checks {checks}, {minutes} min {seconds} s"
    )
