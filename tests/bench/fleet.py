"""Many agents on snapshots, against one real API server."""

import time
from collections import Counter
from contextlib import ExitStack

from agent.cluster.watch import WATCH_SECONDS
from agent.snapshot.sample import write_sample
from tests.bench.cluster import Cluster
from tests.bench.node import Program
from tests.bench.report import print_table, progress
from tests.support.agent import ACCELNODE, fetch, samples
from tests.support.host import FakeHost
from tests.support.waiting import eventually

AGENTS = 50
PORTS = range(9500, 9500 + AGENTS)
NODES = 5000
REST_SECONDS = 100  # longer than the silence after which an agent doubts a watch
OUTAGE_SECONDS = 40  # long enough for the agents' back-off to reach its limit
AT_ONCE = 0.25  # the share of agents that may return within one second
_QUIET_SECONDS = 5


def _connected(cluster, names, since):
    """Waits until each agent has both its watches, and they have all fallen silent. Returns the requests."""

    def check():
        requests = cluster.requests(since)
        watches = [each for each in requests if each.verb == "watch"]
        assert {each.name for each in watches if each.resource == "nodes"} == set(names)
        assert sum(each.resource == "podusagemonitors" for each in watches) >= len(names)
        return time.time() - max(each.at for each in requests) > _QUIET_SECONDS and requests

    return eventually(check, 180, 1)


def _failed_attempts():
    pages = (samples(fetch(f"http://127.0.0.1:{port}/metrics")[1]) for port in PORTS)
    return sum(page.get("accelnode_api_requests_total{code=error,method=GET}", 0) for page in pages)


def _most_within(times, seconds):
    return max(sum(began <= at < began + seconds for at in times) for began in times)


def _kinds(requests):
    counts = Counter(f"{each.verb} {each.resource}" for each in requests)
    return ", ".join(f"{count / AGENTS:.3g} {kind}" for kind, count in sorted(counts.items()))


def measure(directory):
    """Returns whether the agents were quiet at rest, and did not return all at once."""
    names = [f"node-{index}" for index in range(AGENTS)]
    with ExitStack() as stack:
        cluster = Cluster(directory / "fleet-cluster")
        stack.callback(cluster.stop)
        cluster.start([*names, "other"])
        host = FakeHost(directory / "fleet-host")
        write_sample(host.root)

        progress(f"starting {AGENTS} agents")
        for name, port in zip(names, PORTS, strict=True):
            (own := directory / name).mkdir()
            # On a snapshot, monitors are off unless they have a directory.
            (own / "config.yaml").write_text(f"monitors: {{directory: {own / 'usage'}}}")
            agent = Program(
                own / "log",
                *(ACCELNODE, "run", "--host-root", host.root, "--config", own / "config.yaml"),
                *("--state-dir", own / "state", "--run-dir", own / "run", "--listen", f"127.0.0.1:{port}"),
                *("--kubeconfig", cluster.agents_kubeconfig, "--node-name", name),
            )
            stack.callback(agent.stop)
            agent.start()
            eventually((own / "state/state.json").exists, 120)
        at_start = _connected(cluster, names, 0)
        labelled = cluster.get("/api/v1/nodes?labelSelector=accelnode.io/wait=false")["items"]
        assert len(labelled) == AGENTS

        progress("at rest")
        since = time.time()
        for beat in range(5):  # in a real cluster, some kubelet is always reporting
            cluster.kubectl("annotate", "--overwrite", "node", "other", f"beat={beat}")
            time.sleep(REST_SECONDS / 5)
        at_rest = cluster.requests(since)

        progress("the outage")
        failed, since = _failed_attempts(), time.time()
        cluster.stop_api_server()
        time.sleep(OUTAGE_SECONDS)
        cluster.start_api_server()
        outage = time.time() - since
        afterwards = _connected(cluster, names, since)
        failed = _failed_attempts() - failed

    returns = [
        min(each.at for each in afterwards if each.verb == "watch" and each.name == name) for name in names
    ]
    spread, together = max(returns) - min(returns), _most_within(returns, 1)
    times = [each.at for each in afterwards]
    span = max(times) - min(times)
    scale, watches = NODES / AGENTS, sum(each.verb == "watch" for each in at_start) / AGENTS
    renewal = 1.5 * WATCH_SECONDS  # the mean life of a watch, which is longer than this run
    print_table(
        ("When", "Requests per node", "Which", f"At {NODES:,} nodes"),
        [
            (
                "First start",
                f"{len(at_start) / AGENTS:.1f}",
                _kinds(at_start),
                f"{len(at_start) * scale:,.0f} in all",
            ),
            (
                f"At rest, for {REST_SECONDS} s",
                f"{len(at_rest) / AGENTS:.1f}",
                _kinds(at_rest) or f"{watches:g} watches stay open, each for {renewal:g} s on average",
                f"{NODES * watches / renewal + len(at_rest) * scale / REST_SECONDS:.0f} a second",
            ),
            (
                f"In an outage of {outage:.0f} s",
                f"{failed / AGENTS:.1f}",
                "failed attempts, most of them early",
                f"{failed * scale / outage:,.0f} a second on average",
            ),
            (
                "After it",
                f"{len(afterwards) / AGENTS:.1f}",
                _kinds(afterwards),
                f"{len(times) * scale / (span):,.0f} a second for "
                f"{span:.0f} s; {_most_within(times, 5) * scale / 5:,.0f} in the busiest 5 s",
            ),
        ],
    )
    writes = sum(each.writes for each in (*at_rest, *afterwards))
    lists = sum(each.verb == "list" for each in at_rest)
    checks = [
        ("Lists at rest", lists, "none", not lists),
        ("Writes at rest and after the outage", writes, "none", not writes),
        (
            "Most agents that return in one second",
            f"{together} of {AGENTS}; all within {spread:.0f} s",
            f"at most {AT_ONCE:.0%}",
            together <= AT_ONCE * AGENTS,
        ),
    ]
    print_table(
        ("What", "Figure", "Target", "Result"), ((*row, "met" if met else "MISSED") for *row, met in checks)
    )
    return all(met for *_, met in checks)
