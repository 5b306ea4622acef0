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
    agent.start("--device-plugin-dir", kubelet.directory)
    eventually(lambda: agent.status()["ready"])
    return agent


def test_the_metrics_are_clean_and_the_rules_use_only_them(agent):
    page = agent.get("/metrics")[1]
    assert promtool("check", "metrics", stdin=page) == (0, "")
    used = set(re.findall(r"accelnode_\w+", (REPOSITORY / "packaging/alerts.yaml").read_text()))
    assert used <= set(re.findall(r"(?m)^accelnode_\w+", page))


def test_the_alert_rules(loopback):
    status, output = promtool("test", "rules", LAB / "alerts_test.yaml")
    assert status == 0, output


def test_every_query_of_the_dashboard_has_data(agent, tmp_path):
    def answer(query):
        try:
            status, body = fetch("http://127.0.0.1:9090/api/v1/query?" + urlencode({"query": query}))
        except OSError:
            return None
        assert status == 200, (query, body)
        assert json.loads(body)["data"]["result"], query
        return True

    job = {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": [agent.url[7:]]}]}
    with scraping(job, tmp_path):
        panels = json.loads((REPOSITORY / "packaging/dashboard.json").read_text())["panels"]
        for target in (target for panel in panels for target in panel["targets"]):
            query = target["expr"].replace("$node", ".*").replace("$__rate_interval", "1m")
            eventually(lambda query=query: answer(query), 60, 0.5)
