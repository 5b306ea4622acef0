"""Following edits of the configuration, and of the file that it names."""

import asyncio

import pytest

from agent.daemon.config_file import ConfigFile
from agent.settings import Settings, resolve


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text("vendors: {nvidia: {replicas: 2}}")
    return tmp_path / "config.yaml"


@pytest.fixture
def file(host, path):
    return ConfigFile(resolve({"host_root": str(host.root), "config": str(path)}))


def refresh(file):
    return asyncio.run(file.refresh()), file.verdict.reason


def test_the_shared_plugins_file_is_followed_from_before_it_exists(file, path):
    shared = path.with_name("config.json")
    path.write_text(f"rdma: {{sharedConfig: {shared}}}")
    assert refresh(file) == (False, "bad-config")
    assert file.settings.config.vendor("nvidia").replicas == 2
    for seats in (5, 50):
        shared.write_text(
            f'{{"configList": [{{"resourceName": "a", "rdmaHcaMax": {seats}, "devices": ["ib0"]}}]}}'
        )
        assert refresh(file) == (True, "written")
        assert [pool.replicas for pool in file.settings.config.rdma.pools] == [seats]


def test_a_key_that_is_read_once_asks_for_a_restart(file, path):
    path.write_text("listen: 127.0.0.1:1\nvendors: {nvidia: {replicas: 3}}")
    assert refresh(file) == (True, "restart-needed")
    assert (file.verdict.message, file.settings.config.vendor("nvidia").replicas) == (
        "a restart applies listen",
        3,
    )


def test_a_file_caught_empty_while_it_is_saved_does_not_bring_the_defaults(file, path, monkeypatch):
    text, reread = path.read_text(), Settings.reread

    def then_the_editor_finishes(settings):
        fresh = reread(settings)
        path.write_text(text)
        return fresh

    path.write_text("")
    monkeypatch.setattr(Settings, "reread", then_the_editor_finishes)
    assert refresh(file) == (False, "written")
    assert file.settings.config.vendor("nvidia").replicas == 2
