"""The installed command, run as users run it."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

ACCELNODE = str(Path(sys.executable).with_name("accelnode"))


def accelnode(*arguments, **options):
    done = subprocess.run(
        [ACCELNODE, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def report(*arguments):
    return json.loads(accelnode(*arguments, "-o", "json").stdout)


def fetch(url, method="GET"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, method=method), timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def samples(page):
    """`name{label=value,...}` -> value, with the labels in the order of their names."""
    found = {}
    for sample in (sample for family in text_string_to_metric_families(page) for sample in family.samples):
        labels = ",".join(f"{key}={value}" for key, value in sorted(sample.labels.items()))
        assert found.setdefault(f"{sample.name}{{{labels}}}", sample) is sample, f"{sample} is repeated"
    return {name: sample.value for name, sample in found.items()}


class Agent:
    """`accelnode run` on a snapshot."""

    def __init__(self, host, directory):
        self.directory = directory
        self.config = directory / "config.yaml"
        self.run_dir = directory / "run"
        self.state_dir = directory / "state"
        self.common = ["--host-root", host.root, "--run-dir", self.run_dir, "--state-dir", self.state_dir]
        self.common += ["--config", self.config]
        self.process = None

    def command(self, *options):
        return list(map(str, (ACCELNODE, "run", "--listen", "127.0.0.1:0", *self.common, *options)))

    def start(self, *options, config="", **popen):
        self.config.write_text(config)
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(self.command(*options), stderr=log, stdout=log, **popen)
        eventually(lambda: "serving http" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"serving (http://[\d.:]+)", self.log)[1]
        eventually(lambda: self.get("/readyz")[0] == 200)
        return self

    def stop(self):
        if self.process:
            process, self.process = self.process, None
            process.terminate()
            try:
                assert process.wait(30) == 0, self.log
            finally:
                process.kill()
            assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def get(self, path, method="GET"):
        return fetch(self.url + path, method)

    def status(self):
        return json.loads(self.get("/status")[1])

    def metrics(self):
        return samples(self.get("/metrics")[1])

    def component(self, name):
        return component(self.status(), name)

    def reason(self, name):
        return self.component(name).get("reason")


def component(status, name):
    vendor, part = name.split(".")
    return next(
        (each["components"].get(part, {}) for each in status["vendors"] if each["name"] == vendor), {}
    )
