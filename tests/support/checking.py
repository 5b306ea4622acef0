"""`accelnode check` on a made-up host, through real workers and the stand-in libraries."""

import asyncio
import time

from msgspec.structs import replace

from agent.check.plan import Planner
from agent.check.run import Run
from agent.decide.acceptance import results
from agent.decide.acceptance.idle import reasons_to_skip
from agent.persistence.memory import Check, Exercised
from probes.root import HostRoot
from tests.support.allocation import LIBRARIES
from tests.support.host import parse_config
from tests.support.sampling import build_library

SOURCES = {
    "libcuda.so.1": "cuda.c",
    "libcndrv.so": "cndrv.c",
    "libamdhip64.so": "hip.c",
    "libibverbs.so.1": "verbs.c",
}


def build_all(directory):
    """Builds the stand-in libraries. Each reads the file `trouble` in its own directory."""
    for soname, source in SOURCES.items():
        build_library(directory, source, soname)
    return directory


def install(host, directory, *sonames):
    """Links the libraries into the made-up host, by target paths that also exist on the real machine."""
    for soname in sonames or SOURCES:
        host.write(str(directory / soname))
        host.link(f"{LIBRARIES}/{soname}", str(directory / soname))


def server(host, count=2):
    """GPU n is 000n:03:00.0, and the NIC under the same switch is mlx5_n."""
    for n in range(count):
        above = [f"000{n}:00:01.0", f"000{n}:01:00.0"]
        for at, bridges in (("00:01.0", []), ("01:00.0", above[:1]), ("02:00.0", above), ("02:01.0", above)):
            host.function(f"000{n}:{at}", "1000:c030", "060400", above=bridges, config="\0" * 4095)
        link = {"current_link_speed": "16.0 GT/s PCIe", "current_link_width": 16, "numa_node": n % 2}
        host.add_gpu(f"000{n}:03:00.0", n, above=[*above, f"000{n}:02:00.0"], **link)
        nic = host.add_nic(f"000{n}:04:00.0", n, above=[*above, f"000{n}:02:01.0"], **link)
        host.write(f"{nic}/infiniband/mlx5_{n}/ports/1/rate", "400 Gb/sec (4X NDR)")
        host.link(f"/sys/class/infiniband/mlx5_{n}", f"{nic}/infiniband/mlx5_{n}")
    host.load("nvidia_peermem")
    host.write("/sys/kernel/mm/memory_peers/nv_mem/version")
    return host


def soft_roce(host, name="rxe0"):
    host.write(f"/sys/devices/virtual/infiniband/{name}/ports/1/state", "4: ACTIVE")
    host.link(f"/sys/class/infiniband/{name}", f"/sys/devices/virtual/infiniband/{name}")
    host.write("/sys/class/infiniband_verbs/uverbs9/ibdev", name)
    for node in ("uverbs9", "rdma_cm"):
        host.write(f"/dev/infiniband/{node}")


def plan_for(host, config="", *, rdma_device=None, kubelet=None, **situation):
    state, config = host.decide(config, kubelet=kubelet, **situation).state, parse_config(config)
    reasons = reasons_to_skip(state, config, host.memory, kubelet)
    planner = Planner(HostRoot.open(host.root), state, config, config.expect, reasons, rdma_device)
    return planner.plan([str(place.device.address) for place in state.diagnosis.topology.accelerators])


class WithoutRates(Run):
    """Skips the rate measurements, which take most of a run's time."""

    async def _measure(self, wanted):
        pass


def run(plan, deadline=60, rates=False):
    """Runs the plan. Returns its checks by (subject, name)."""
    checks = asyncio.run(
        (Run if rates else WithoutRates)(replace(plan, root="/"), deadline, lambda _: None).checks()
    )
    assert len({(each.subject, each.name) for each in checks}) == len(checks)
    return {(each.subject, each.name): each for each in checks}


def record(host, subject, *checks, config=""):
    """Stores results as `accelnode check` would. Each of `checks` is a `Check` or `NAME=RESULT`."""
    state = host.decide(config).state
    card = results.subjects_of(state.facts, state.diagnosis.topology, parse_config(config))[subject]
    rows = [
        each if isinstance(each, Check) else Check(each.partition("=")[0], subject, each.partition("=")[2])
        for each in checks
    ]
    about = (str(card.address), card.identity.uuid) if card else ()
    drivers = results.driver_versions(state.facts, card)
    fresh = {subject: Exercised(tuple(rows), round(time.time()), host.memory.boot.id, drivers, *about)}
    host.memory = results.store(host.memory, fresh)
    return fresh
