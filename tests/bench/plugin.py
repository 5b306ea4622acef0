"""The fleet views of `kubectl accelnode`, on 5,000 Nodes of a real API server."""

import json
import secrets
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.bench.cluster import Cluster
from tests.bench.report import Result, progress
from tests.support.fleet import node_of, server
from tests.support.host import FakeHost

NODES = 5000
ODD_EVERY = 100
SECONDS, MEBIBYTES = 5, 300
_RUNS = 3
_IMAGES = 50  # as many as a kubelet reports
_VIEWS = ("nodes",), ("nodes", "-o", "json"), ("nodes", "-o", "yaml"), ("outliers",), ("rollout", "status")


def _fill(cluster, directory):
    """Returns the mean size of a Node."""
    hosts = server(FakeHost(directory / "usual")), server(FakeHost(directory / "odd"), rates=(400, 100))
    usual, odd = (host.decide(samples={"mellanox": host.nic_sample}).state for host in hosts)
    names = (f"registry.example.com/team/image-{n}" for n in range(_IMAGES))
    images = [
        {"names": [f"{name}@sha256:{secrets.token_hex()}", f"{name}:v1"], "sizeBytes": 10**9}
        for name in names
    ]
    rollout = {
        "accelnode.io/reload.nvidia": "a",
        "accelnode.io/reload-status.nvidia": "a: done: it is verified",
    }
    api = cluster.api(cluster.tokens["admin"])

    def create(number):
        state = usual if number % ODD_EVERY else odd
        node = node_of(f"gpu-{number:04}", state, annotations=rollout, images=images)
        return len(json.dumps(api.request("POST", "/api/v1/nodes", body=node), separators=(",", ":")))

    with ThreadPoolExecutor(4) as pool:
        return statistics.mean(pool.map(create, range(NODES)))


def _seconds(cluster, *command):
    began = time.perf_counter()
    done = subprocess.run(["kubectl", *command], env=cluster.environment, capture_output=True, check=True)
    return time.perf_counter() - began, done.stdout.decode()


def _mebibytes(cluster, *command):
    """Of the plugin and the kubectl that it runs, together, at their most."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, most = psutil.Popen(["kubectl", *command], env=cluster.environment, **quiet), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            most = max(most, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(0.005)
    return most / 2**20


def measure(directory):
    cluster, results = Cluster(directory / "plugin-cluster"), []
    try:
        cluster.start(["other"])
        progress(f"creating {NODES:,} Nodes")
        progress(f"each has {_fill(cluster, directory) / 1024:.1f} KiB")
        for view in _VIEWS:
            command, name = ("accelnode", *view), f"`{' '.join(view)}`, {NODES:,} Nodes"
            runs = [(_seconds(cluster, *command), _seconds(cluster, "get", "nodes")) for _ in range(_RUNS)]
            listed = runs[0][0][1].count("gpu-0")
            assert listed >= (1000 // ODD_EVERY if view == ("outliers",) else 1000), listed
            ours, plain = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
            memory = _mebibytes(cluster, *command)
            results.append(
                Result(
                    *(
                        name,
                        f"{ours:.1f} s, {memory:.0f} MiB",
                        f"`kubectl get nodes`: {plain:.1f} s",
                        ours / plain,
                    ),
                    f"under {SECONDS} s and {MEBIBYTES} MiB",
                    ours < SECONDS and memory < MEBIBYTES,
                )
            )
    finally:
        cluster.stop()
    return results
