"""Secrets planted all over a host reach no snapshot, and the reports stay as they were."""

import json
import re
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.snapshot.free_text import without_secrets
from agent.snapshot.settings_files import stored_topology
from probes.install_rules import outline, parse_install
from probes.modprobe_config import outline_file
from probes.nccl_topology import parse_topology
from tests.support.cli import in_process

REPORTS = ["probe"], ["topo"], ["doctor"], ["labels"], ["load", "--dry-run"], ["status"]
SECRET = re.compile(rb"\w*hush\w*")

MODPROBE = """\
# the vault's word is hush1
options cifs password=hush2
options nvidia NVreg_RegistryDwords="a=hush3;b=1" \\
    hush4
install iscsi_tcp curl -u me:hush5 https://hush6.example/x; modprobe -i iscsi_tcp key=hush7
install nvidia-peermem /opt/hush8/fetch hush9
blacklist cambricon_drv # hush10
softdep mlx5_core post: mlx5_ib # hush11
alias eth9 e1000 hush12
remove nvidia logger hush13
install nvidia_uvm echo hush14; KEY=hush15 modprobe -i nvidia-current-uvm word=hush16 $CMDLINE_OPTS
hush17 hush18
"""
CONFIG = """
vendors:  # hush
  nvidia: {moduleParameters: {nvidia: {NVreg_Licence: hush19}}}
  hygon: {driverImage: "me:hush20@registry.example/driver:1"}
"""
PROFILE = """
name: nec  # hush
pci: {vendor: 1bcf, match: {role: accelerator, classes: 0b}}
driver: {firmware: {program: /bin/tool, arguments: [--pin, hush21, "{index}"], ready: "key=(ok)", service: x}}
resource: {name: nec.com/ve, env: {LICENCE: hush22, CARDS: "{minor}"}}
"""
SPEC = """
devices:  # hush
- containerEdits:
    env: [TOKEN=hush23]
    deviceNodes: [{path: /dev/nvidia-uvm, major: 200, hush24: x}]
"""
TOPOLOGY = '<system><!-- hush --><cpu numaid="1" host_hash="hush"><pci busid="0000:0f:00.0"/></cpu></system>'


def saved(host, *options):
    file = host.root.with_name("host.tar")
    in_process("snapshot", file, "--host-root", host.root, *options)
    return file


def text_in(file, name):
    with tarfile.open(file) as archive:
        return archive.extractfile(name).read().decode()


def remember(host, **context):
    host.write("/accelnode/snapshot.json", json.dumps({"formatVersion": 1, **context}))


@pytest.fixture
def planted(host, tmp_path, monkeypatch):
    """Plants secrets on the host and in its configuration. Returns the options that name those files."""
    monkeypatch.delenv("ACCELNODE_CONFIG")
    host.add_nic()
    host.add_gpu()
    host.add_mlu(ready=False)
    host.add_spu(ready=False)
    host.function("0000:06:00.0", "1bcf:001c", "0b4000")
    host.write("/proc/uptime", "500.00 1.00")
    host.write("/proc/cmdline", 'ro hush rd.iscsi.password=hush25 modprobe.blacklist=some-name ds="a hush26"')
    host.write("/proc/driver/nvidia/params", 'DeviceFileMode: 432\nRegistryDwords: "a=hush3;b=1"')
    host.write("/usr/lib/os-release", 'ID=talos\nBUG_REPORT_URL="https://hush27"')
    host.write("/etc/ld.so.conf", "/opt/lib # hush28")
    host.write("/etc/ld.so.conf.d/a.conf", "# hush29")
    host.write("/etc/vendor/rules", MODPROBE)
    host.write("/usr/lib/modprobe.d/b.conf", "options zfs hush30")
    host.write("/run/cdi/other.yaml", SPEC)
    host.write("/etc/cdi/other.json", '{"containerEdits": {"env": ["KEY=hush31"]}}')
    for link, target in {
        "etc/os-release": "../usr/lib/os-release",
        "etc/modprobe.d/a.conf": "/etc/alternatives/rules",
        "etc/alternatives": "vendor",
        "var/run": "/run",
    }.items():
        (host.root / link).parent.mkdir(exist_ok=True)
        (host.root / link).symlink_to(target)
    (tmp_path / "vendors.d").mkdir()
    (tmp_path / "vendors.d/nec.yaml").write_text(PROFILE)
    (tmp_path / "vendors.d/nvidia.yaml").write_text("{name: nvidia, resource: {name: nvidia.com/card}}")
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "topology.xml").write_text(TOPOLOGY)
    return "--config", tmp_path / "config.yaml", "--topology-file", tmp_path / "topology.xml"


def test_no_report_depends_on_what_is_left_out(host, planted):
    file = saved(host, *planted)
    assert SECRET.findall(file.read_bytes()) == []
    reports = [in_process(*command, "-o", "json", "--host-root", file).stdout for command in REPORTS]
    assert reports == [
        in_process(*command, "-o", "json", "--host-root", host.root, *planted).stdout for command in REPORTS
    ]
    for sign in ("a.conf:6", "a.conf:7", "kernel command line", "the major 200", "nvidia.com/card", "Talos"):
        assert sign in "".join(reports)


@pytest.mark.parametrize("options", [[], ["--keep-identifiers"]])
def test_no_secret_is_in_what_the_agent_remembers(host, planted, options):
    evidence = [
        "sh: 1: /opt/hush8/fetch: not found",
        "modprobe: ERROR: Error running install command 'since changed hush40' for module nvidia: retcode 1",
        "nvidia: unknown parameter 'hush4' ignored",
        "nvidia: `hush41' invalid for parameter `NVreg_Old'",
        "NVRM: no use for hush19 or hush25",
    ]
    verdict = {"state": "failed", "reason": "load-failed", "message": "GET https://hush42 failed"}
    fault = {"count": 1, "at": 1, "active": True, "line": "Xid 13, name=job --token hush43"}
    boot = {
        "id": "first",
        "reported": {"nvidia.driver": verdict | {"evidence": evidence}},
        "faults": {"0000:0f:00.0": {"xid-13": fault}},
    }
    memory = {
        "holds": {"nvidia": {"reason": "RMA, the BMC's password is hush44"}},
        "nodeAnnotations": {"accelnode.io/hold": "ask for hush45AAAABBBBCCCCDDDD"},
        "driverImages": {"hygon": "me:hush20@registry.example/driver:1"},
        "boot": boot,
    }
    remember(host, memory=memory, kubelet={"socket": "/k.sock", "errors": {"a/b": "Bearer hush46 expired"}})
    file = saved(host, *planted, *options)
    assert SECRET.findall(file.read_bytes()) == []
    stored = text_in(file, "accelnode/snapshot.json")
    for rest in ("RMA, the BMC's password is redacted", "for parameter `NVreg_Old'", "for module nvidia"):
        assert rest in stored


def test_a_driver_root_is_cut_down_too(host):
    host.function("0000:0f:00.0", "10de:20b0", "030200")
    host.install("nvidia", "nvidia_uvm", root="/run/nvidia/driver")
    host.write("/run/nvidia/validations/.driver-daemons-status", "hush")
    host.write("/run/nvidia/validations/.driver-ctr-ready")
    host.write("/run/nvidia/driver/etc/modprobe.d/a.conf", "options nvidia a=hush\nblacklist nouveau")
    host.write("/run/nvidia/driver/proc/cmdline", "hush iommu=pt")
    file = saved(host)
    assert SECRET.findall(file.read_bytes()) == []
    assert text_in(file, "run/nvidia/driver/etc/modprobe.d/a.conf") == "\nblacklist nouveau\n"
    assert text_in(file, "run/nvidia/driver/proc/cmdline") == "iommu=pt\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rack7.corp.example", "host (host) has an A100 by nvidia"),
        ("nvidia", "Rack7 (rack7.corp.example) has an A100 by nvidia"),
        ("a100", "Rack7 (rack7.corp.example) has an A100 by nvidia"),
    ],
)
def test_the_hosts_name_is_replaced_in_free_text_unless_it_is_a_common_word(host, name, expected):
    host.add_gpu()
    host.write("/proc/sys/kernel/hostname", name)
    remember(host, memory={"holds": {"all": {"reason": "Rack7 (rack7.corp.example) has an A100 by nvidia"}}})
    stored = json.loads(text_in(saved(host), "accelnode/snapshot.json"))
    assert stored["memory"]["holds"]["all"]["reason"] == expected


@pytest.mark.parametrize(
    "text",
    [
        "see https://me:hush@example.com/a?b=hush",
        "PASSWORD=hush",
        'db_password: "hush hush"',
        "ssh root:hush@bmc",
        "--api-key=hush",
        "Authorization: Basic hush",
        "token hush",
        "curl -u admin:hush x",
        "curl -sSu 'admin:a hush' x",
        "curl --proxy-user=admin:hush x",
        "AWS_SECRET_ACCESS_KEY hush",
        "aws configure set aws_session_token hush",
        "PGPASSWORD hush",
        "--db-password hush",
        "eyJhbGciOiJ9.hush.hush",
    ],
)
def test_secrets_by_their_shape(text):
    assert "hush" not in without_secrets(text)


@pytest.mark.parametrize(
    "text",
    [
        "modprobe: ERROR: could not insert 'nvidia': Key was rejected by service",
        "module verification failed: signature and/or required key missing",
        "registry.example:5000/driver:580@sha256:0123456789abcdef0123456789abcdef",
        "see journalctl -u kubelet",
        "the pod team/my-secret holds a device at unix:///run/kubelet.sock",
        "NVRM: Xid (PCI:0000:0f:00): 79, pid=1, name=python, GPU has fallen off the bus.",
    ],
)
def test_ordinary_messages_stay(text):
    assert without_secrets(text) == text


PROGRAMS = "modprobe", "/sbin/modprobe -i", "modprobe -a", "modprobe -r", "insmod", "echo", "A=hush /hush"
ARGUMENTS = (
    *("nvidia", "nvidia-current", "nvidia_uvm", "drm", "$MODPROBE_MODULE", "${MODPROBE_MODULE}-current"),
    *("/lib/nvidia.ko", "$CMDLINE_OPTS", "a=hush", "-C /hush", "`/hush`", "'", "# hush/"),
)
STEPS = st.tuples(
    st.sampled_from(PROGRAMS),
    st.lists(st.sampled_from(ARGUMENTS), max_size=3).map(" ".join),
    st.sampled_from([";", "||", "&&", "|"]),
).map(" ".join)


@given(st.lists(STEPS, min_size=1, max_size=3).map(" ".join))
def test_an_install_rules_outline_loads_the_same(command):
    short = outline(command)
    assert ("hush" in short, outline(short)) == (False, short)
    for name in ("nvidia", "nvidia_uvm", "nvidia*"):
        assert parse_install(name, short) == parse_install(name, command)


def test_rules_keep_their_line_numbers():
    text = b"\xef\xbb\xbf# \xff\r\nblacklist \\\n  a-b\r\noptions a x=1\nalias pci:v*d[0-9]* off\n# end\n"
    assert outline_file(text) == b"\n\nblacklist a-b\n\nalias pci:v*d[0-9]* off\n"


def test_a_stored_topology_states_the_same_places():
    switch = '<pci busid="ffff:ff:01.0"><pci busid="0001:00:00.0"/><pci busid="0101:00:00.0"/></pci>'
    text = f'<system><cpu numaid="0">{switch}</cpu><cpu numaid="1"><pci busid="0002:00:00.0"/></cpu></system>'
    places = parse_topology("original", text.encode())
    assert (len(places), parse_topology("stored", stored_topology(places))) == (4, places)
