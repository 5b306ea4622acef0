"""One agent on a live root with a real API server, beside the floor and the node exporter."""

import gzip
import http.client
import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from statistics import median

from agent.kubelet.wire import device_plugin as wire
from tests.bench import flood
from tests.bench.cluster import Cluster
from tests.bench.host import CARDS, DRIVER_VERSION, FUNCTIONS, Server, announce
from tests.bench.kubelet import TimedKubelet
from tests.bench.processes import cpu_seconds, family, kernel_pss, pss
from tests.bench.registration import registration
from tests.bench.report import Result, against, ms, progress
from tests.lab.control_plane import end
from tests.lab.prepare import CURRENT
from tests.support.agent import ACCELNODE, fetch
from tests.support.allocation import LIBRARIES, install_debian
from tests.support.host import uuid_of
from tests.support.waiting import eventually

AGENT_PORT, EXPORTER_PORT = 9412, 9100
RESTARTS = 11
CALLS = 2000
SCRAPES = 200
EVENTS = 10_000
EVENTS_PER_CHANGE = 50
IDLE_SECONDS = 60  # twice the longest period of the agent's timers


class Program:
    def __init__(self, log, *command):
        self._log, self._command = log, list(map(str, command))
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        self.stop()
        with self._log.open("a") as log:
            began = time.perf_counter()
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        return began

    def stop(self):
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(30)
            end(self._process)


def interleaved(rounds, *timers):
    """The median of each, taken in turns so that a busy moment costs all alike."""
    return [
        median(each) for each in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)
    ]


class Bench:
    def __init__(self, directory, stack):
        self.cluster = Cluster(directory / "cluster")
        stack.callback(self.cluster.stop)
        self.cluster.start(["bench"])
        self.host = Server(directory / "host")
        self.host.bring_to_life()
        self.kubelet, self.floor_kubelet = (TimedKubelet(directory / name) for name in ("kubelet", "floor"))
        (directory / "config.yaml").touch()
        on_any_host = (
            *(ACCELNODE, "run", "--require-live", "--host-root", self.host.root),
            *("--config", directory / "config.yaml", "--listen", f"127.0.0.1:{AGENT_PORT}"),
            *("--state-dir", directory / "state", "--run-dir", directory / "run"),
        )
        in_cluster = (
            *("--kubelet-dir", self.kubelet.root, "--device-plugin-dir", self.kubelet.directory),
            *("--kubeconfig", self.cluster.agents_kubeconfig, "--node-name", "bench"),
        )
        self.agent = Program(directory / "agent.log", *on_any_host, *in_cluster)
        self._lone_agent = Program(directory / "lone-agent.log", *on_any_host)
        self.floor = Program(
            directory / "floor.log", sys.executable, "-m", "tests.bench.floor", self.floor_kubelet.directory
        )
        self.exporter = Program(
            directory / "exporter.log",
            CURRENT / "node_exporter/usr/bin/prometheus-node-exporter",
            # That collector would talk to this machine's systemd.
            *(f"--web.listen-address=127.0.0.1:{EXPORTER_PORT}", "--no-collector.systemd"),
        )
        for each in (
            self.kubelet,
            self.floor_kubelet,
            self.agent,
            self._lone_agent,
            self.floor,
            self.exporter,
        ):
            stack.callback(each.stop)
        self.exporter.start()
        for _ in range(2):  # the first start compiles the bytecode
            self._restart_floor()
            self._restart_agent()

    def _restart_floor(self):
        began = self.floor.start()
        return self.floor_kubelet.told(CARDS) - began

    def _restart_agent(self):
        began = self.agent.start()
        seconds = self.kubelet.told(CARDS) - began
        self._settle()
        return seconds

    def _settle(self):
        """Until the agent does all that it does on a real node."""

        def check():
            code, text = fetch(f"http://127.0.0.1:{AGENT_PORT}/status")
            assert code == 200, text
            status = json.loads(text)
            components = [each for vendor in status["vendors"] for each in vendor["components"].values()]
            for each in (*components, *status["outputs"].values()):
                assert each["state"] in ("ready", "skipped"), each
            assert status["outputs"].get("monitors", {}).get("state") == "ready", status["outputs"]
            assert "accelnode_device_power_watts" in fetch(f"http://127.0.0.1:{AGENT_PORT}/metrics")[1]
            return len(family(self.agent.pid)) == 3  # the agent, its reader of kernel files, the worker

        eventually(check, 60, 0.2)

    def restart(self):
        ours, floor = interleaved(RESTARTS, self._restart_agent, self._restart_floor)
        yield against("Restart to first device list", ours, "floor", floor, 2)

    def _compare(self, what, limit, *call):
        timers = (kubelet.timer(*call) for kubelet in (self.kubelet, self.floor_kubelet))
        ours, floor = interleaved(CALLS, *timers)
        return against(what, ours, "floor", floor, limit)

    def calls(self):
        ids = [uuid_of(minor) for minor in range(CARDS)]
        request = wire.AllocateRequest(containers=[{"ids": ids[:1]}])
        yield self._compare("Allocate", 1.2, "Allocate", request, wire.AllocateResponse)
        for size in (2, 4):
            request = wire.PreferenceRequest(containers=[{"available": ids, "size": size}])
            what = f"GetPreferredAllocation, {size} of {CARDS}"
            yield self._compare(what, 1.5, "GetPreferredAllocation", request, wire.PreferenceResponse)

    def scrape(self):
        series = {}

        def timer(port):
            def scrape():
                with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
                    began = time.perf_counter()
                    connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
                    body = connection.getresponse().read()
                    seconds = time.perf_counter() - began
                series[port] = sum(not line.startswith(b"#") for line in gzip.decompress(body).splitlines())
                return seconds

            return scrape

        ours, theirs = interleaved(SCRAPES, timer(AGENT_PORT), timer(EXPORTER_PORT))
        name = f"node exporter, {series[EXPORTER_PORT]} series"
        yield against(f"Scrape, {series[AGENT_PORT]} series", ours, name, theirs, 0.5)

    def _change(self, bound, events):
        """Seconds from the first event about a GPU's driver until the kubelet knows."""
        gpu = self.host.gpus[-1]
        self.host.bind(gpu, bound)
        began = time.perf_counter()
        for _ in range(events):
            announce("bind" if bound else "unbind", gpu)
        return self.kubelet.told(CARDS if bound else CARDS - 1) - began

    def event(self):
        yield self._event("Kernel event to kubelet told")

    def large(self):
        """The same event among ten times as many PCI functions."""
        self.agent.stop()
        self.host.fill(10 * FUNCTIONS)
        self._restart_agent()
        yield self._event(f"Kernel event to kubelet told, among {10 * FUNCTIONS:,} PCI functions")

    def _event(self, what):
        times = []
        for _ in range(15):
            time.sleep(0.5)
            times.append(self._change(False, 1))
            self._change(True, 1)
            self._settle()
        figure = f"{ms(median(times))}, slowest {ms(max(times))}"
        return Result(what, figure, "", None, "at most 10 ms", median(times) <= 0.01)

    def registration(self):
        yield from registration(self, f"http://127.0.0.1:{AGENT_PORT}")
        self._settle()

    def memory(self):
        def keeps_its_worker():
            """One that has just been started would count for too little."""
            processes = family(self.agent.pid)
            time.sleep(3)
            return family(self.agent.pid) == processes

        def after(events):
            for index in range(events // EVENTS_PER_CHANGE):
                self._change(index % 2 == 1, EVENTS_PER_CHANGE)
            eventually(keeps_its_worker)
            self._settle()
            return pss(self.agent.pid)

        # The first events bring the heap to its working size.
        before, later, floor = after(EVENTS // 5), after(EVENTS), pss(self.floor.pid)
        figure, comparison = f"{later:.1f} MiB", f"floor: {floor:.1f} MiB"
        yield Result(
            "Memory, all three processes", figure, comparison, later / floor, "at most 75 MiB", later <= 75
        )
        yield Result(
            f"Memory over {EVENTS:,} events",
            f"{later - before:+.1f} MiB",
            f"before: {before:.1f} MiB",
            later / before,
            "within 1 MiB",
            later - before <= 1,
        )

    def bare_metal(self):
        """No cluster, no kubelet and no vendor's library. It is scraped, as it would be."""
        self.agent.stop()
        self.floor.stop()  # or it would take a share of the libraries' pages
        libraries = self.host.root / "usr/lib64"
        hidden = libraries.rename(libraries.with_name("hidden"))
        self._lone_agent.start()
        time.sleep(5)
        assert "accelnode_rdma_port_receive" in fetch(f"http://127.0.0.1:{AGENT_PORT}/metrics")[1]
        assert len(family(self._lone_agent.pid)) == 2
        used, alone = kernel_pss(self._lone_agent.pid), pss(self._lone_agent.pid)
        self._lone_agent.stop()
        hidden.rename(libraries)
        self._restart_floor()
        self._restart_agent()
        figure, comparison = f"{used:.1f} MiB", f"as if nothing else ran: {alone:.1f} MiB"
        yield Result("Memory on bare metal", figure, comparison, None, "at most 40 MiB", used <= 40)

    def flood(self):
        return flood.measure(self)

    def files(self):
        """With Debian's whole driver, by mounts: the longest answer that Allocate gives."""
        self.agent.stop()
        install_debian(self.host, DRIVER_VERSION)
        nvml = f"libnvidia-ml.so.{DRIVER_VERSION}"
        shutil.copy(self.host.root / "usr/lib64" / nvml, f"{self.host.root}{LIBRARIES}/nvidia/current")
        self._restart_agent()
        request = wire.AllocateRequest(containers=[{"ids": [uuid_of(0)]}])
        yield self._compare(
            "Allocate, with a driver's files", 1.2, "Allocate", request, wire.AllocateResponse
        )

    def idle(self):
        time.sleep(5)  # for the last writes of a start
        since, pids = time.time(), (self.agent.pid, self.floor.pid)
        workers, before = family(self.agent.pid), list(map(cpu_seconds, pids))
        time.sleep(IDLE_SECONDS)
        ours, floor = (
            (cpu_seconds(pid) - used) / IDLE_SECONDS for pid, used in zip(pids, before, strict=True)
        )
        assert family(self.agent.pid) == workers
        figure, comparison = f"{ours:.3%} of a core", f"floor: {floor:.3%}"
        yield Result("Idle", figure, comparison, ours / floor, "at most 3 x", ours <= 3 * floor)
        total, writes = (sum(each.writes for each in self.cluster.requests(at)) for at in (0, since))
        assert total, "the audit log missed the agent's first writes"
        yield Result(f"API writes in {IDLE_SECONDS} idle seconds", str(writes), "", None, "none", not writes)


# Memory comes when the parts before it have left their mark. The last two change the host.
PARTS = (
    *("restart", "idle", "calls", "scrape", "event", "registration"),
    *("memory", "bare-metal", "flood", "files", "large"),
)


def measure(directory, parts):
    results = []
    with ExitStack() as stack:
        progress("starting the API server and the agent")
        try:
            bench = Bench(directory, stack)
            for part in (each for each in PARTS if each in parts):
                progress(part)
                results += getattr(bench, part.replace("-", "_"))()
        except Exception:
            for log in directory.glob("*.log"):
                progress(f"{log.name} ends with:\n{log.read_text()[-3000:]}")
            raise
    return results
