"""The metrics, the alert rules and the dashboard, against Debian's Prometheus."""

import json
import re
import subprocess
from urllib.parse import urlencode

import pytest

from tests.lab.prepare import LAB, REPOSITORY
from tests.lab.prometheus import BIN, scraping
from tests.support import measured
from tests.support.agent import fetch
from tests.support.host import uuid_of
from tests.support.waiting import eventually


def promtool(*arguments, stdin=None):
    done = subprocess.run([BIN / "promtool", *arguments], input=stdin, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def agent(loopback, host, kubelet, agent):
    measured.build(host)
    kubelet.pods = {"job": {"nvidia.com/gpu": [uuid_of(0)]}}
    return agent


def start(agent, kubelet, config=""):
    agent.start("--device-plugin-dir", kubelet.directory, config=config)
    eventually(lambda: agent.status()["ready"])
    return {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": [agent.url[7:]]}]}


def answer(query):
    """The values of the query's series, or None while Prometheus is not listening."""
    try:
        status, body = fetch("http://127.0.0.1:9090/api/v1/query?" + urlencode({"query": query}))
    except OSError:
        return None
    assert status == 200, (query, body)
    result = json.loads(body)["data"]["result"]
    assert result, query
    return [float(each["value"][1]) for each in result]


def test_the_metrics_are_clean_and_the_rules_use_only_them(agent, kubelet):
    start(agent, kubelet)
    page = agent.get("/metrics")[1]
    assert promtool("check", "metrics", stdin=page) == (0, "")
    used = set(re.findall(r"accelnode_\w+", (REPOSITORY / "packaging/alerts.yaml").read_text()))
    assert used <= set(re.findall(r"(?m)^accelnode_\w+", page))


def test_the_alert_rules(loopback):
    status, output = promtool("test", "rules", LAB / "alerts_test.yaml")
    assert status == 0, output


def test_every_query_of_the_dashboard_has_data(agent, kubelet, tmp_path):
    with scraping(start(agent, kubelet), tmp_path):
        panels = json.loads((REPOSITORY / "packaging/dashboard.json").read_text())["panels"]
        for target in (target for panel in panels for target in panel["targets"]):
            query = target["expr"].replace("$node", ".*").replace("$__rate_interval", "1m")
            eventually(lambda query=query: answer(query), 60, 0.5)


def test_a_dashboard_made_for_dcgm_exporter_has_data(agent, kubelet, tmp_path):
    """The panels of NVIDIA's stock dashboard select by the scrape's instance and the GPU's index."""
    job = start(agent, kubelet, "metrics: {counters: default}")
    chosen = f'{{gpu="3", instance="{agent.url[7:]}"}}'
    expected = {
        f"DCGM_FI_DEV_GPU_TEMP{chosen}": 61,
        f"avg by (instance) (DCGM_FI_DEV_GPU_TEMP{chosen})": 61,
        f"DCGM_FI_DEV_POWER_USAGE{chosen}": 312.5,
        f"sum by (instance) (DCGM_FI_DEV_POWER_USAGE{chosen})": 312.5,
        f"1e6 * DCGM_FI_DEV_SM_CLOCK{chosen}": 1980e6,
        f"DCGM_FI_DEV_GPU_UTIL{chosen}": 87,
        f"DCGM_FI_DEV_FB_USED{chosen}": 200,
        f"DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{chosen}": 0.62,
        f"DCGM_FI_DEV_XID_ERRORS{chosen} > 0": 31,
        'DCGM_FI_DEV_GPU_UTIL and ignoring (err_code, err_msg) DCGM_FI_DEV_XID_ERRORS{err_code="31"}': 87,
    }
    with scraping(job, tmp_path):
        found = {query: eventually(lambda query=query: answer(query), 60, 0.5) for query in expected}
    assert found == {query: [value] for query, value in expected.items()}
