import gc
import logging
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from agent.reporting import logs
from tests.support.agent import Agent
from tests.support.host import FakeHost
from tests.support.kubelet import FakeKubelet
from tests.support.nvml_traits import StandIn

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection walks every module and test again


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in os.environ:
        if name.startswith(("ACCELNODE_", "KUBERNETES_")) and name != "ACCELNODE_CAPTURES":
            monkeypatch.delenv(name)
    monkeypatch.setenv("ACCELNODE_CONFIG", os.devnull)


@pytest.fixture(autouse=True)
def default_logging():
    """Resets logging, since a command that a test runs in this process configures it globally."""
    yield
    logging.basicConfig(handlers=[logging.NullHandler()], level=logging.WARNING, force=True)
    for package in logs.PACKAGES:
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path / "host")


@pytest.fixture
def short_path():
    """A temporary directory with a short path, since a Unix socket's path has room for 107 bytes."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@pytest.fixture
def agent(host, short_path):
    agent = Agent(host, short_path)
    yield agent
    agent.stop()


@pytest.fixture
def kubelet(short_path):
    kubelet = FakeKubelet(short_path / "kubelet")
    kubelet.start()
    yield kubelet
    kubelet.stop()


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    with StandIn(tmp_path_factory.mktemp("nvml")) as library:
        yield library
