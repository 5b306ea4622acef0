import os
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.configuration.schema import MonitorsConfig
from agent.usage import recorder
from agent.usage.logs import LogError, UsageLogs, log_name
from probes.root import HostRoot

UID, ID = "0a1b2c3d-0000-4000-8000-000000000001", "c" * 64
SLICE = f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}.slice"
BASE = "/var/log/accelnode"
POD = {
    "metadata": {"namespace": "team", "name": "job", "uid": UID},
    "status": {
        "containerStatuses": [{"name": "main", "containerID": f"any://{ID}", "state": {"running": {}}}]
    },
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "cgroup", [f"kubepods/pod{UID}/{ID}", f"{SLICE}/cri-containerd-{ID}.scope", f"{SLICE}/crio-{ID}.scope"]
)
def test_cpu_and_memory_as_kubectl_top_has_them(host, monkeypatch, version, cgroup):
    def record(now, cpu_seconds):
        if version == 2:
            host.write("/sys/fs/cgroup/cgroup.controllers")
            host.write(f"/sys/fs/cgroup/{os.path.dirname(cgroup)}/crio-conmon-{ID}.scope/memory.current", "1")
            files = {"cpu.stat": f"usage_usec {cpu_seconds * 10**6}", "memory.current": "1000"}
            for name, text in (files | {"memory.stat": "anon 5\ninactive_file 300"}).items():
                host.write(f"/sys/fs/cgroup/{cgroup}/{name}", text)
        else:
            host.write(f"/sys/fs/cgroup/cpu,cpuacct/{cgroup}/cpuacct.usage", str(cpu_seconds * 10**9))
            host.write(f"/sys/fs/cgroup/memory/{cgroup}/memory.usage_in_bytes", "1000")
            host.write(
                f"/sys/fs/cgroup/memory/{cgroup}/memory.stat", "inactive_file 1\ntotal_inactive_file 300"
            )
        monkeypatch.setattr(recorder, "time", SimpleNamespace(monotonic=lambda: now))
        (container,) = recording.record(POD, "Running", None, {})["containers"]
        return container.get("cpuCores"), container["memoryBytes"]

    recording = recorder.Recorder(HostRoot.open(host.root))
    assert [record(0, 10), record(30, 55), record(60, 1)] == [(None, 700), (1.5, 700), (None, 700)]


@pytest.mark.parametrize(
    ("logdir", "folder"),
    [
        ("", "team"),
        (" runs/7/ ", "team/runs/7"),
        (f"{BASE}/team/a", "team/a"),
        (f"{BASE}/other", "team/other"),
    ],
)
def test_where_a_logdir_leads(logdir, folder):
    assert str(log_name(BASE, "team", logdir, "job")) == f"{folder}/job.jsonl"


@given(st.lists(st.sampled_from(["/", "..", ".", "a", BASE, "team", "\0", "\n", "x.jsonl"])).map("".join))
def test_no_logdir_leaves_its_namespace(logdir):
    try:
        name = log_name(BASE, "team", logdir, "job")
    except LogError as error:
        name = error.reason
    assert name == "InvalidLogDir" or os.path.normpath(name).startswith("team/")


@pytest.fixture
def logs(tmp_path):
    quotas = {"file_mebibytes": 0.1, "namespace_quota_mebibytes": 1, "total_quota_mebibytes": 2}
    return UsageLogs(tmp_path / "base", MonitorsConfig(**quotas, min_free_percent=0.001))


@pytest.mark.parametrize("link", ["team/sub", "team/sub/job.jsonl"])
def test_a_symlink_is_not_followed(logs, tmp_path, link):
    (tmp_path / "base/other").mkdir(parents=True)
    (tmp_path / "base" / link).parent.mkdir(parents=True)
    (tmp_path / "base" / link).symlink_to(tmp_path / "base/other" / ("theirs" if "job" in link else ""))
    with pytest.raises(LogError, match="cannot write"):
        logs.append(PurePosixPath("team/sub/job.jsonl"), b"{}\n")
    assert not list((tmp_path / "base/other").iterdir())


def test_files_rotate_and_a_namespace_evicts_only_its_own(logs, tmp_path):
    line = b"x" * 9999 + b"\n"
    logs.append(PurePosixPath("other/old.jsonl"), line)
    for number in range(400):
        logs.append(PurePosixPath(f"team/run-{number // 40}/job.jsonl"), line)
    team = tmp_path / "base/team"
    assert sorted(path.name for path in (team / "run-9").iterdir()) == [
        "job.jsonl",
        "job.jsonl.1",
        "job.jsonl.2",
    ]
    assert sum(path.stat().st_size for path in team.rglob("*.jsonl*")) <= 1 << 20
    assert (tmp_path / "base/other/old.jsonl").exists()
    assert not (team / "run-0").exists()


def test_many_namespaces_stay_within_the_total_at_the_cost_of_the_largest(logs, tmp_path):
    logs.append(PurePosixPath("small/old.jsonl"), b"{}\n")
    for number in range(60):
        logs.append(PurePosixPath(f"team-{number // 10}/job-{number}.jsonl"), b"x" * 20_000 + b"\n")
    assert 10 < len(list((tmp_path / "base").rglob("*.jsonl"))) <= (2 << 20) // 85_000 + 1
    assert (tmp_path / "base/small/old.jsonl").exists()


def test_a_full_namespace_is_not_walked_again_for_each_new_log(tmp_path, monkeypatch):
    walks, walk = [], os.fwalk
    monkeypatch.setattr(os, "fwalk", lambda top: walks.append(top) or walk(top))
    logs = UsageLogs(tmp_path, MonitorsConfig(namespace_quota_mebibytes=8, min_free_percent=0))
    for number in range(256):
        logs.append(PurePosixPath(f"team/job-{number}.jsonl"), b"{}\n")
    assert 115 <= len(list(tmp_path.rglob("*.jsonl"))) < 128
    assert len(walks) <= 12


def test_a_torn_line_does_not_spoil_the_next(logs, tmp_path):
    for line in (b'{"half', b"{}\n"):
        logs.append(PurePosixPath("team/job.jsonl"), line)
    assert (tmp_path / "base/team/job.jsonl").read_text().splitlines() == ['{"half', "{}"]


def test_a_nearly_full_disk_is_left_alone(logs, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=0, f_blocks=100))
    with pytest.raises(LogError, match="nearly full"):
        logs.append(PurePosixPath("team/job.jsonl"), b"{}\n")
