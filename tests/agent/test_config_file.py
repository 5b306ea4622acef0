"""Reloading the configuration file after an edit, and the `rdma.sharedConfig` file that it names."""

import asyncio
import os
import time
from pathlib import Path

import pytest

from agent.configuration import text as config_text
from agent.configuration.schema import Config
from agent.configuration.settings import Settings, resolve
from agent.configuration.snapshot_paths import without_host_paths
from agent.daemon import config_file
from agent.daemon.config_file import ConfigFile
from probes.document import DocumentError
from probes.root import HostRoot


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text("vendors: {nvidia: {replicas: 2}}")
    return tmp_path / "config.yaml"


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(config_file, "_SETTLE", 0)


@pytest.fixture
def start(host, path):
    options = {"host_root": str(host.root), "config": str(path), "state_dir": str(path.with_name("state"))}
    return lambda **more: ConfigFile(resolve(options | more))


@pytest.fixture
def file(start):
    return start()


def refresh(file, **options):
    return asyncio.run(file.refresh(**options)), file.verdict.reason


def replicas(file):
    return file.settings.config.vendor("nvidia").replicas


def test_the_shared_plugins_file_is_followed_from_before_it_exists(file, path):
    shared = path.with_name("config.json")
    path.write_text(f"rdma: {{sharedConfig: {shared}}}")
    assert refresh(file) == (False, "bad-config")
    assert file.settings.config.vendor("nvidia").replicas == 2
    for slots in (5, 50):
        shared.write_text(
            f'{{"configList": [{{"resourceName": "a", "rdmaHcaMax": {slots}, "devices": ["ib0"]}}]}}'
        )
        assert refresh(file) == (True, "written")
        assert [pool.replicas for pool in file.settings.config.rdma.pools] == [slots]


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


@pytest.mark.parametrize("text", ["", " \n\n", "# generated\n", "---\n", None])
@pytest.mark.parametrize("named", [True, False])
def test_a_file_that_turns_empty_keeps_the_last_good_one(start, path, monkeypatch, caplog, text, named):
    monkeypatch.setattr("agent.configuration.settings.DEFAULT_CONFIG", path)
    file = start() if named else start(config=None)
    path.unlink() if text is None else path.write_text(text)
    assert [refresh(file), refresh(file, force=True)] == [(False, "bad-config")] * 2
    assert (replicas(file), caplog.text.count(f"stays in use: {path}")) == (2, 1)
    path.write_text("vendors: {nvidia: {replicas: 3}}")
    assert (refresh(file), replicas(file)) == ((True, "written"), 3)
    path.write_text("{}")
    assert (refresh(file), file.settings.config) == ((True, "written"), Config())


def test_a_file_that_was_empty_from_the_start_is_fine_until_it_has_had_text(start, path):
    path.write_text("")
    file = start()
    path.write_text("# nothing yet")
    assert refresh(file) == (False, "written")
    path.write_text("vendors: {nvidia: {replicas: 3}}")
    refresh(file)
    path.write_text("")
    assert (refresh(file), replicas(file)) == ((False, "bad-config"), 3)


@pytest.mark.parametrize("text", ["", "\n", "{}", None])
def test_a_shared_plugins_file_that_turns_empty_keeps_its_pools(start, path, text):
    shared = path.with_name("config.json")
    shared.write_text('{"configList": [{"resourceName": "a", "rdmaHcaMax": 5, "devices": ["ib0"]}]}')
    path.write_text(f"rdma: {{sharedConfig: {shared}}}")
    file = start()
    shared.unlink() if text is None else shared.write_text(text)
    assert refresh(file) == (False, "bad-config")
    assert (str(shared) in file.verdict.message, len(file.settings.config.rdma.pools)) == (True, 1)


def test_a_restart_on_the_emptied_file_keeps_the_last_good_one_too(start, file, path):
    path.write_text("")
    refresh(file)
    second = start()
    assert (second.verdict.reason, refresh(second), replicas(second)) == (
        "bad-config",
        (False, "bad-config"),
        2,
    )
    assert replicas(start(config=os.devnull)) is None

    path.write_text("{}")
    assert refresh(second) == (True, "written")
    path.write_text("")  # emptied while no agent runs
    assert (start().verdict.reason, replicas(start())) == ("written", None)


@pytest.mark.parametrize("spoilt", ["copy", "shared"])
def test_a_copy_that_cannot_be_used_keeps_the_agent_from_starting(start, path, spoilt):
    shared = path.with_name("config.json")
    shared.write_text('{"configList": [{"resourceName": "a", "rdmaHcaMax": 5, "devices": ["ib0"]}]}')
    path.write_text(f"rdma: {{sharedConfig: {shared}}}")
    file = start()
    path.write_text("")
    refresh(file)
    copy = file.settings.config_copy
    copy.write_text("vendors: {nvida: {}}") if spoilt == "copy" else shared.write_text("")
    with pytest.raises(DocumentError) as refusal:
        start()
    assert f"{copy} cannot be used" in str(refusal.value)
    assert "write {} to it" in str(refusal.value)
    path.write_text("{}")
    assert start().settings.config == Config()


def test_the_copy_is_found_though_the_file_named_the_state_directory(start, path, monkeypatch):
    default = path.with_name("default")
    monkeypatch.setattr("agent.configuration.settings.DEFAULT_STATE_DIR", default)
    path.write_text(f"stateDir: {path.parent}/own\n{path.read_text()}")
    # On a snapshot, the default state directory is not used.
    assert start(state_dir=None).settings.config_copy is None

    monkeypatch.setattr(HostRoot, "live", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    file = start(state_dir=None)
    path.write_text("")
    refresh(file)
    second = start(state_dir=None)
    assert (replicas(second), second.settings.state_dir.name) == (2, "own")
    path.write_text("{}")
    refresh(second)
    assert list(default.iterdir()) == []


def test_the_copy_is_private_and_another_user_does_without(start, file, path, monkeypatch, caplog):
    path.write_text("")
    refresh(file)
    copy = file.settings.config_copy
    assert copy.stat().st_mode & 0o777 == 0o600
    # Faked, since root can read a file of any mode.
    monkeypatch.setattr(os, "access", lambda name, _: name != copy)
    assert (replicas(start()), f"only root can read {copy}" in caplog.text) == (None, True)


def test_a_start_waits_for_the_generator_that_has_the_empty_file_open(start, path, monkeypatch):
    with path.open("w") as generator:

        def finish(_):
            generator.write("vendors: {nvidia: {replicas: 4}}")
            generator.close()

        monkeypatch.setattr(time, "sleep", finish)
        assert replicas(start()) == 4
    monkeypatch.setattr(config_text, "WRITER_PATIENCE", 0)
    with path.open("w"):
        assert replicas(start()) is None


def test_force_reads_a_file_whose_stamp_has_not_changed(file, path):
    refresh(file)
    before = path.stat()
    path.write_text("vendors: {nvidia: {replicas: 3}}")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (refresh(file), refresh(file, force=True)) == ((False, "written"), (True, "written"))


def places(top):
    options = ("stateDir", "runDir", "cdiDir", "kubeletDir", "devicePluginDir", "kubeconfig")
    text = "".join(f"{key}: {top}/{key}\n" for key in options)
    return (
        text + f"nodeName: a\nlabels: {{featureFile: {top}/features}}\nmonitors: {{directory: {top}/usage}}\n"
    )


def written(settings):
    found = settings.state_dir, settings.run_dir, settings.cdi_dir, settings.kubelet, settings.cluster
    return [bool(each) for each in (*found, settings.usage_dir, settings.config.labels.feature_file)]


def test_a_fleets_file_gives_a_snapshot_no_place_to_write_to(start, path, caplog):
    path.write_text(places("/srv/fleet"))
    file = start(state_dir=None)
    assert written(file.settings) == written(file.settings.reread()) == [False] * 7
    assert refresh(file) == (False, "host-paths-unused")
    assert caplog.text.count("labels.featureFile, monitors.directory") == 1
    assert start(run_dir="/srv/flag").settings.run_dir.name == "flag"


def test_a_file_that_was_written_for_a_snapshot_gives_it_places_to_write_to(start, host, path):
    path.write_text(places(path.parent))
    beside = start(state_dir=None).settings
    assert (written(beside).count(True), beside.cluster, beside.dropped_paths) == (6, None, ("kubeconfig",))
    path.write_text(f"hostRoot: {host.root}\n" + places("/srv/trial"))
    assert written(start(state_dir=None, host_root=None).settings) == [True] * 7
    assert written(start(state_dir=None, host_root=str(path.parent)).settings) == [False] * 7


def test_a_snapshots_own_settings_give_no_place_to_write_to(start, host, path, monkeypatch):
    monkeypatch.setattr("agent.configuration.settings.DEFAULT_CONFIG", path.with_name("none.yaml"))
    host.write("/accelnode/config.yaml", places(path.parent) + "vendors: {nvidia: {replicas: 5}}")
    file = start(config=None, state_dir=None)
    assert (written(file.settings), replicas(file)) == ([False] * 7, 5)


@pytest.mark.parametrize("directory", ["/etc", "/etc/accelnode", "/srv/../etc/accelnode"])
def test_etc_is_no_scratch_directory(directory):
    config = Config(cdi_dir=f"{directory}/cdi", kubeconfig=f"{directory}/kubeconfig")
    assert without_host_paths(config, Path(directory, "config.yaml")) == (Config(), ("cdiDir", "kubeconfig"))
