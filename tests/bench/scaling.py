"""What ten times as much costs. Each step is the daemon's own code, timed in this process."""

import asyncio
import time
from contextlib import ExitStack

from msgspec.structs import replace

from agent.cluster.monitors import MAX_MONITORS
from agent.configuration.schema import MetricsConfig
from agent.configuration.settings import KubeletPaths
from agent.kubelet import answers
from agent.kubelet.scan import scan_kubelet
from agent.kubelet.wire import device_plugin as wire
from agent.local.cdi import publish_specs
from agent.metrics.page import node_page
from agent.state import Holding, KubeletFacts
from probes.observer import Observer
from probes.root import HostRoot
from tests.bench.host import CARDS, DRIVER_VERSION, FUNCTIONS, Server
from tests.bench.kubelet import GPUS
from tests.bench.node import interleaved
from tests.bench.report import against, progress
from tests.support.allocation import install_debian
from tests.support.host import PROFILES, uuid_of
from tests.support.kubelet import FakeKubelet
from tests.support.monitors import monitor_service, monitored_pods

ROUNDS = 9
KUBELET = KubeletFacts("kubelet.sock", present=True)


def _replicas(count):
    return f"vendors: {{nvidia: {{replicas: {count}}}}}"


def _cpu_timer(work):
    def timer():
        began = time.process_time()
        work()
        return time.process_time() - began

    return timer


def _rescan(host):
    """Look at the host, and decide."""
    observer = Observer(HostRoot.open(host.root), PROFILES, {})
    return lambda: host.decide(facts=observer.observe(), kubelet=KUBELET)


def _idle_scan(host):
    """As the daemon's loop does on a live host, where most facts are kept from the scan before."""
    observer, specs = Observer(HostRoot(str(host.root), live=True), PROFILES, {}), host.root / "run/cdi"

    def work():
        publish_specs(specs, host.decide(facts=observer.observe(), kubelet=KUBELET).state.specs)

    return work


def _cost_of_files(bare, installed):
    for host in (bare, installed):
        host.make_nodes()
    install_debian(installed, DRIVER_VERSION)
    without, with_files = interleaved(
        10 * ROUNDS, *(_cpu_timer(_idle_scan(each)) for each in (bare, installed))
    )
    assert "libcuda.so.1" in (installed.root / "run/cdi/accelnode.io-nvidia.json").read_text()
    return against("Idle scan, with a driver's files", with_files, "without", without, 1.05)


def _offer(host, replicas):
    """Decide, list the devices, and choose four."""
    facts = host.observe()

    def work():
        offer = host.decide(_replicas(replicas), facts=facts, kubelet=KUBELET).state.offers["nvidia"]
        assert len(answers.device_list(offer).devices) == CARDS * replicas
        answers.prefer(offer, wire.PreferenceRequest(containers=[{"available": offer.devices, "size": 4}]))

    return work


def _attribute(host, kubelet, pods):
    """Ask the kubelet for its pods, decide, and draw the metrics page."""
    facts, paths = host.observe(), KubeletPaths(kubelet.directory, kubelet.root)
    ids = [f"{uuid_of(index % CARDS)}::{index // CARDS}" for index in range(pods)]
    kubelet.pods = {f"pod-{index}": {GPUS: [name]} for index, name in enumerate(ids)}

    def work():
        seen = asyncio.run(scan_kubelet(paths, HostRoot.open(host.root)))
        state = host.decide(_replicas(32), facts=facts, kubelet=seen).state
        page = node_page(
            state, outputs={}, samples={}, read_errors={}, counters=(), config=MetricsConfig(), node="bench"
        )
        assert page.count(b"\naccelnode_device_allocated{") == pods

    return work


def _attribute_foreign(host, pods):
    """Decide, while pods hold the cards under ids that another plugin made up."""
    facts = host.observe()
    holdings = tuple(
        Holding(GPUS, (f"{uuid_of(index % CARDS)}-{index}",), owner=("team", f"pod-{index}", "main"))
        for index in range(pods)
    )
    kubelet = replace(KUBELET, holdings=holdings, containers=holdings)

    def work():
        state = host.decide(facts=facts, kubelet=kubelet).state
        assert sum(len(each.owners) for vendor in state.vendors for each in vendor.devices) == pods

    return work


def _record(host, count):
    """Match monitors with their pods, and write a line for each."""
    monitors, pods = monitored_pods(host, count)
    service = monitor_service(None, host, host.root / "usage")
    service._monitors.listed(monitors)
    service._pods.listed(pods)

    def work():
        service._jobs = {}
        service._match_jobs()
        asyncio.run(service._record_due())
        assert [job.status["reason"] for job in service._jobs.values()] == ["Recording"] * count

    return work


def measure(directory):
    progress("scaling")
    with ExitStack() as stack:

        def server(name, *sizes):
            return Server(directory / f"host-{name}", *sizes)

        def kubelet(name):
            fake = FakeKubelet(directory / f"kubelet-{name}")
            fake.start()
            stack.callback(fake.stop)
            return fake

        host = server("plain")
        cases = {
            "PCI functions": (FUNCTIONS, lambda count: _rescan(server(f"functions-{count}", count))),
            "virtual functions": (48, lambda count: _rescan(server(f"virtual-{count}", FUNCTIONS, count))),
            "replicas of each GPU": (50, lambda count: _offer(host, count)),
            "pods": (25, lambda count: _attribute(host, kubelet(count), count)),
            "pods under another plugin's ids": (100, lambda count: _attribute_foreign(host, count)),
            "PodUsageMonitors": (
                MAX_MONITORS // 10,
                lambda count: _record(server(f"monitors-{count}"), count),
            ),
        }
        results = [_cost_of_files(server("bare"), server("installed"))]
        for what, (few, work) in cases.items():
            small, large = interleaved(ROUNDS, _cpu_timer(work(few)), _cpu_timer(work(10 * few)))
            results.append(against(f"{10 * few:,} {what}", large, str(few), small, 12))
        return results
