import contextlib
import gzip
import io
import json
import tarfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent.snapshot import archive
from probes.document import DocumentError
from tests.support import paired
from tests.support.agent import accelnode, report
from tests.support.captures import capture

REPORTS = ["probe"], ["topo"], ["doctor"], ["labels"], ["load", "--dry-run"], ["status"]


def contents(path):
    with tarfile.open(path) as opened:
        return {member.name: opened.extractfile(member).read() for member in opened if member.isreg()}


def test_every_report_is_the_same_on_the_archive(host, tmp_path, monkeypatch):
    paired.build(host)
    paired.acs(host, paired.TO_NIC, 0x1D)
    paired.put(host, f"{paired.UPDATES}/nvidia.ko.zst", b"x" * 99999 + b"\0version=580.82.07\0")
    host.add_mlu()
    host.add_dcu()
    host.add_spu(node="a/b")
    host.add_nic("0000:05:00.0", 5, vpd="SW_MNG")
    host.function("0000:06:00.0", "1bcf:001c", "0b4000")
    host.write("/etc/modprobe.d/a.conf", "# why\n\nblacklist cambricon_peermem")
    host.write("/usr/lib64/libnvidia-ml.so.550.54.15")
    (host.root / "usr/lib64/libnvidia-ml.so.1").symlink_to("/usr/lib64/libnvidia-ml.so.550.54.15")
    (tmp_path / "vendors.d").mkdir()
    (tmp_path / "vendors.d/n.yml").write_text(
        "{name: nec, pci: {vendor: 1bcf, match: {role: accelerator, classes: 0b}}}"
    )
    (tmp_path / "config.yaml").write_text(
        "vendors: {hygon: {resourceName: hygon.com/hcu}}\nkubeconfig: /private"
    )
    original = "--host-root", host.root, "--config", tmp_path / "config.yaml"
    assert accelnode("snapshot", tmp_path / "host.tar.gz", *original).returncode == 0
    monkeypatch.delenv("ACCELNODE_CONFIG")
    for command in REPORTS:
        assert report(*command, "--host-root", tmp_path / "host.tar.gz") == report(*command, *original), (
            command
        )
    assert b"/private" not in b"".join(contents(tmp_path / "host.tar.gz").values())


def test_identifiers_are_replaced_and_unread_files_left_out(host, tmp_path):
    paired.build(host)
    host.add_mlu()
    host.write("/proc/sys/kernel/hostname", "gpu-17.corp.example")
    holds = {"all": {"reason": "GPU-17 has b8:e9:24:ba:a4:c8, or 01-b8-e9-24-ba-a4-c8"}}
    host.write("/accelnode/snapshot.json", json.dumps({"formatVersion": 1, "memory": {"holds": holds}}))
    host.write("/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX  550.54.15  (root@builder7)")
    host.write("/proc/driver/cambricon/mlus/0000:4f:00.0/information", "Board Serial Number: SN/5ecret")
    host.write("/etc/shadow", "never read")
    secrets = [b"gpu-17", b"b8:e9", b"b8-e9", b"builder7", b"5ecret", b"\x88\x77\x66\x55"]
    for options, kept in (([], []), (["--keep-identifiers"], secrets)):
        accelnode("snapshot", tmp_path / "host.tar", "--host-root", host.root, *options)
        saved = (tmp_path / "host.tar").read_bytes().lower().replace(b"\x88wfu", b"\x88\x77\x66\x55")
        assert [secret for secret in secrets if secret in saved] == kept
        assert b"shadow" not in saved


def test_a_snapshot_of_format_1_gives_the_answers_that_it_gave(monkeypatch):
    monkeypatch.delenv("ACCELNODE_CONFIG")
    found = report("doctor", "--host-root", Path(__file__).with_name("snapshot-1.tar.gz"))
    assert {"acs-redirect", "rdma-stack-mismatch", "reload-pending", "all-in-use"} == {
        f["code"] for f in found["findings"]
    }


def test_the_daemon_on_a_snapshot_starts_from_its_memory(agent):
    agent.start("--host-root", Path(__file__).with_name("snapshot-1.tar.gz"))
    assert agent.reason("nvidia.peermem") == "rdma-stack-mismatch"


@pytest.mark.parametrize("taken", [60, 100_000_000])
def test_the_daemon_goes_on_from_a_snapshots_uptime_and_not_from_this_machines(host, agent, taken):
    host.add_nic()
    host.add_gpu()
    host.write("/proc/uptime", f"{taken}.00 1.00")
    boot = {
        "id": host.observe().kernel.boot_id,
        "modules": {"nvidia_peermem": {"goneAt": taken - 40, "removals": [taken - 40]}},
        "faults": {
            "0000:0f:00.0": {"xid-13": {"count": 1, "at": taken - 30, "line": "Xid 13", "active": True}}
        },
    }
    host.write("/accelnode/snapshot.json", json.dumps({"formatVersion": 1, "memory": {"boot": boot}}))
    before = time.time()
    agent.start()
    assert agent.reason("nvidia.peermem") == "snapshot"
    (when,) = (value for name, value in agent.metrics().items() if "last_fault_timestamp" in name)
    assert before - 31 <= when <= time.time() - 29


def test_a_newer_format_is_refused(host):
    host.write("/accelnode/snapshot.json", json.dumps({"formatVersion": 99}))
    done = accelnode("doctor", "--host-root", host.root)
    assert (done.returncode, "needs a newer accelnode" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "count"), [("sysfs-nec-8ve-connectx4.tar.bz2", 2), ("sysfs-vm-p100.tar.gz", 1)]
)
def test_other_projects_archives_open_directly(name, count):
    assert len(report("probe", "--host-root", capture(name))["devices"]) == count


def tar_of(path, members):
    with tarfile.open(path, "w") as opened:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, target, int(kind == tarfile.REGTYPE)
            opened.addfile(member, io.BytesIO(b"x"))
    return path


FILE, SOFT, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.mark.parametrize(
    "members",
    [
        [("../outside", FILE, "")],
        [("a/../../outside", FILE, "")],
        [("a", SOFT, "..")],
        [("a/b", SOFT, "/etc")],
        [("a", HARD, "../outside")],
        [("a", SOFT, "b"), ("a/c", FILE, "")],
        [("a", SOFT, "."), ("a/b", SOFT, "..")],
    ],
)
def test_an_archive_that_escapes_is_refused(tmp_path, members):
    done = accelnode("probe", "--host-root", tar_of(tmp_path / "bad.tar", members))
    assert (done.returncode, done.stderr.startswith(f"error: {tmp_path}/bad.tar: ")) == (2, True)


PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), min_size=1, max_size=3).map("/".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(PATHS, st.sampled_from([FILE, SOFT, HARD, tarfile.DIRTYPE, tarfile.FIFOTYPE]), PATHS),
        max_size=5,
    )
)
def test_no_archive_writes_outside_its_folder(tmp_path_factory, members):
    base = tmp_path_factory.mktemp("unpack")
    folder = base / "x/y/z"
    folder.mkdir(parents=True)
    relative = [(name.lstrip("/") or "a", kind, target) for name, kind, target in members]
    with contextlib.suppress(DocumentError):
        archive.unpack(tar_of(base / "t.tar", relative), folder)
    assert [sorted(path.name for path in each.iterdir()) for each in folder.parents[:3]] == [
        ["z"],
        ["y"],
        ["t.tar", "x"],
    ]


def test_an_archive_past_the_limit_or_damaged_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 1 << 20)
    (tmp_path / "big.tar.gz").write_bytes(gzip.compress(bytes(2 << 20)))
    with pytest.raises(DocumentError, match="more than the limit of 1 MiB"):
        archive.unpack(tmp_path / "big.tar.gz", tmp_path)
    (tmp_path / "cut.tar.gz").write_bytes(gzip.compress(bytes(999))[:20])
    with pytest.raises(DocumentError, match="cannot be read as a tar archive"):
        archive.unpack(tmp_path / "cut.tar.gz", tmp_path)
