"""gres.conf, the health check and NCCL's settings. The lab has the real slurmd."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.reporting.documents import status_json
from agent.slurm import drain, gres, nccl
from agent.slurm.drain import SlurmNode, Verdict
from agent.slurm.scontrol import read_node
from agent.state import Sample
from modules.verdict import failed
from probes.cpus import cpus_near, parse_cpu_list, read_sockets
from probes.nccl_topology import parse_topology
from probes.readings import Readings
from probes.root import HostRoot
from probes.topology import work_out
from tests.support.agent import ACCELNODE, accelnode
from tests.support.captures import snapshot_of
from tests.support.checking import server
from tests.support.faults import FIRST, SECOND, cycle, log, sampled, xid


def add_cpus(host, packages, threads=2, nodes=2):
    """`packages` has the package of each core. A core's second thread comes after all the first ones."""
    count = len(packages)
    for cpu in range(count * threads):
        siblings = ",".join(str(cpu % count + n * count) for n in range(threads))
        host.write(
            f"/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id", str(packages[cpu % count])
        )
        host.write(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
    by_package = sorted(range(count), key=lambda core: packages.index(packages[core]))
    for node in range(nodes):
        own = by_package[node * count // nodes : (node + 1) * count // nodes]
        host.write(f"/sys/devices/system/node/node{node}/cpulist", ",".join(map(str, sorted(own))))


def lines(host, **situation):
    state, root = host.decide(**situation).state, HostRoot.open(host.root)
    places = state.diagnosis.topology.accelerators
    near = {str(p.device.address): cpus_near(root, p.device.function, p.numa_node) for p in places}
    return list(gres.resources(state, read_sockets(root), near))


def test_a_line_for_each_card_in_bus_order_also_from_a_snapshot(host, tmp_path):
    host.add_gpu(FIRST, 1, numa_node=1)
    host.add_gpu(SECOND, 0, numa_node=0)
    add_cpus(host, [0] * 4 + [1] * 4)
    accelnode("snapshot", tmp_path / "host.tar", "--host-root", host.root)
    done = accelnode("slurm", "gres", "--node", "n1", "--host-root", tmp_path / "host.tar")
    start = "NodeName=n1 Name=gpu Type=nvidia_a100-sxm4-40gb File=/dev/nvidia"
    assert (done.returncode, done.stdout.splitlines()) == (
        0,
        [
            "# slurm.conf needs GresTypes=gpu, and for this node Gres=gpu:nvidia_a100-sxm4-40gb:2",
            f"{start}1 Cores=4-7 Links=-1,0 Flags=nvidia_gpu_env",
            f"{start}0 Cores=0-3 Links=0,-1 Flags=nvidia_gpu_env",
        ],
    )


@pytest.mark.parametrize(
    ("packages", "nodes", "cores"),
    [
        ([0, 1] * 4, 2, ["0-3", "4-7"]),  # CPU numbers alternate between the sockets
        ([1] * 4 + [0] * 4, 2, ["0-3", "4-7"]),
        ([0] * 4 + [1] * 4, 4, ["0-3", "0-3"]),  # two NUMA nodes are halves of one socket
        ([0] * 4, 1, ["0-3", "0-3"]),
        ([0] * 4 + [1] * 2, 2, [None, None]),
        ([], 0, [None, None]),
    ],
)
def test_cores_are_slurms_indices_of_whole_sockets(host, packages, nodes, cores):
    add_cpus(server(host), packages, nodes=nodes)
    assert [each.cores for each in lines(host)] == cores


def test_links_counts_only_direct_links_between_cards(gpus):
    gpus.add_gpu(third := "0000:87:00.0", 2)
    peers = {FIRST: f"{SECOND} " * 4 + "0000:c4:00.0", SECOND: f"{FIRST} " * 4, third: "0000:c4:00.0"}
    samples = sampled({card: Readings(traits={"peers": each}) for card, each in peers.items()})
    assert [each.links for each in lines(gpus, samples=samples)] == [(-1, 4, 0), (4, -1, 0), (0, 0, -1)]


@pytest.mark.parametrize(
    ("add", "line"),
    [
        ("add_mlu", "Name=gpu Type=mlu590-m9 File=/dev/cambricon_dev0 Links=-1 Flags=no_gpu_env"),
        ("add_dcu", "Name=gpu Type=k100_ai File=/dev/dri/renderD128 Links=-1 Flags=amd_gpu_env"),
    ],
)
def test_any_vendor(host, add, line):
    getattr(host, add)()
    assert [each.line(None) for each in lines(host)] == [line]


def test_two_vendors_have_names_of_their_own_and_a_hostile_model_stays_a_word(host):
    host.add_gpu(model="4090 Flags=x,#\n")
    spu = host.add_spu(node="spu0")
    host.write(f"{spu}/some_class/ctl0/uevent", "DEVNAME=ctl0")
    host.write("/dev/ctl0")
    assert [each.line(None) for each in lines(host)] == [
        "Name=gpu Type=nvidia_4090_flags_x File=/dev/nvidia0 Links=-1 Flags=nvidia_gpu_env",
        "Name=spu Type=s30 MultipleFiles=/dev/ctl0,/dev/spu0 Links=-1",
    ]


def test_a_card_without_its_node_is_left_out_with_a_warning(gpus):
    gpus.remove("/dev/nvidia0")
    done = accelnode("slurm", "gres", "--host-root", gpus.root)
    assert (done.returncode, done.stdout.count("File="), f"{FIRST} is left out" in done.stderr) == (
        1,
        1,
        True,
    )


@given(st.sets(st.integers(0, 300)), st.text("0123456789,- x", max_size=12))
def test_cpu_lists(cpus, noise):
    assert parse_cpu_list(",".join(map(str, sorted(cpus)))) == cpus
    assert all(0 <= cpu <= 9999 for cpu in parse_cpu_list(noise))


FAULTED, SOUND, UNKNOWN = Verdict(True, "xid-79"), Verdict(False, "ok"), Verdict(None, "starting")
OURS = "accelnode: xid-79"


@pytest.mark.parametrize(
    ("state", "reason", "actions"),  # actions: for a faulted node, then for a healthy one
    [
        ("IDLE", "", "drain none"),
        ("ALLOCATED", "left from an earlier drain", "drain none"),
        ("MIXED+DRAIN", OURS, "none resume"),
        ("IDLE+DRAIN", "accelnode: an earlier fault", "drain resume"),
        ("IDLE+DRAIN", "NHC: accelnode: disk", "none none"),
        ("IDLE+DRAIN", "", "none none"),
        ("DOWN", "Node unexpectedly rebooted", "none none"),
        ("IDLE+REBOOT_REQUESTED", "new kernel", "none none"),
        ("DOWN+DRAIN+NOT_RESPONDING", f"{OURS} : Not responding", "none undrain"),
        ("DOWN+DRAIN+REBOOT_ISSUED", f"{OURS} : reboot issued", "none none"),
    ],
)
def test_the_health_check_changes_only_a_drain_with_its_own_reason(state, reason, actions):
    shown = f"NodeName=n1 Arch=x86_64\n   State={state} ThreadsPerCore=2\n"
    node = SlurmNode.parse(shown + f"   Reason={reason} [root@2026-01-01T10:00:00]\n" * bool(reason))
    assert node.reason == reason
    steps = [drain.next_step(node, verdict).action for verdict in (FAULTED, SOUND, UNKNOWN)]
    assert steps == [*actions.split(), "none"]


@given(st.text())
def test_a_reason_is_one_short_line_that_is_known_again(why):
    verdict = Verdict(True, why)
    reason = drain.next_step(SlurmNode(frozenset(["IDLE"]), ""), verdict).reason
    assert (len(reason.encode()) <= 200, set(reason) & set('\n\0"')) == (True, set())
    node = SlurmNode.parse(f"   State=IDLE+DRAIN\n   Reason={reason} [root@2026-01-01T10:00:00]\n")
    if why.strip():
        assert [drain.next_step(node, each).action for each in (verdict, SOUND)] == ["none", "resume"]
    assert SlurmNode.parse(why) is None or "State=" in why


def judged(state, drain_on="failed", has_agent=True):
    return drain.judge(status_json(state, {}, {}), drain_on, has_agent=has_agent).faulted


def test_only_a_fully_checked_node_is_judged_healthy(gpus):
    assert judged(cycle(gpus).state) is False
    hung = Sample(
        failed("library-hung", "no answer", ""), dict.fromkeys((FIRST, SECOND), Readings(checked=False))
    )
    state = cycle(gpus, samples={"nvidia": hung}).state
    assert (judged(state), judged(state, "degraded")) == (None, True)
    cycle(gpus)
    gpus.unload("nvidia_uvm")
    state = cycle(gpus, now=9000.0).state
    assert (judged(state), judged(state, has_agent=False)) == (None, True)


SCONTROL = """#!/bin/sh
cd "${0%/*}"
case $1 in
update) echo "$@" >> updates; printf '   State=IDLE+%s\\n' "${3#*=}" > node
    [ -z "$4" ] || echo "   $4 [root@2026-01-01T10:00:00]" >> node ;;
*) cat node ;;
esac
"""


def test_the_health_check_runs_as_under_slurmd_with_no_arguments_and_no_path(gpus, tmp_path):
    (tmp_path / "scontrol").write_text(SCONTROL)
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "node").write_text("   State=IDLE\n")
    (tmp_path / "config.yaml").write_text(f"slurm: {{scontrol: {tmp_path}/scontrol}}")

    def health(node="n1"):
        variables = {"ACCELNODE_HOST_ROOT": str(gpus.root), "ACCELNODE_CONFIG": str(tmp_path / "config.yaml")}
        variables |= {"SLURMD_NODENAME": node} if node else {}
        return subprocess.run([f"{ACCELNODE}-slurm-health"], env=variables, capture_output=True).returncode

    log(gpus, xid(79))
    assert [health(), health(None), health("n[1-9]")] == [1, 2, 2]
    gpus.remove("/dev/kmsg")
    assert health() == 0
    drained, resumed = (tmp_path / "updates").read_text().splitlines()
    assert drained.startswith(
        f"update NodeName=n1 State=DRAIN Reason=accelnode: device-fault: {FIRST} has a fatal"
    )
    assert resumed == "update NodeName=n1 State=RESUME"


def test_a_controller_that_is_away_is_not_waited_for(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text("#!/bin/sh\nexec sleep 999\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setattr("agent.slurm.scontrol.DEADLINE", 0.2)
    with pytest.raises(OSError, match="did not answer"):
        read_node(tmp_path / "scontrol", "n1")


def test_nccl_gets_the_ports_that_serve_an_accelerator_and_a_file_with_the_same_pairs(host):
    storage = server(host).add_nic("0002:04:00.0", 10)
    host.write(f"{storage}/infiniband/mlx5_10/ports/1/rate", "200 Gb/sec")
    host.write("/sys/class/infiniband/mlx5_1/ports/2/state", "1: DOWN")
    assert accelnode("nccl", "--host-root", host.root).stdout == "NCCL_IB_HCA==mlx5_0:1,mlx5_1:1\n"
    facts = host.observe()
    text = nccl.topology_file(own := work_out(facts, {}))
    assert '"0001:01:00.0" class="0x060400">\n      <pci busid="0001:03:00.0" class="0x030200"/>' in text
    stated = work_out(facts, parse_topology("ours", text.encode()))
    assert [(p.cards, p.distance) for p in stated.pairs] == [(p.cards, p.distance) for p in own.pairs]


def test_nccl_keeps_a_second_function_and_warns_of_one_that_is_down(host):
    second = server(host, 1).add_nic(
        "0000:04:00.1", 1, above=["0000:00:01.0", "0000:01:00.0", "0000:02:01.0"]
    )
    host.write(f"{second}/infiniband/mlx5_1/ports/1/rate", "400 Gb/sec")
    assert nccl.ib_hca(work_out(host.observe(), {})) == "=mlx5_0:1,mlx5_1:1"
    host.write(f"{second}/infiniband/mlx5_1/ports/1/state", "1: DOWN")
    topology = work_out(host.observe(), {})
    assert (nccl.ib_hca(topology), len([*nccl.passed_over(topology)])) == ("=mlx5_0:1", 1)


def test_nccl_on_a_dgx_a100_leaves_the_storage_nics_out(tmp_path):
    done = accelnode("nccl", "--host-root", snapshot_of("udev-dgx-a100.txt", tmp_path), "-o", "json")
    assert json.loads(done.stdout)["variables"]["NCCL_IB_HCA"].count("mlx5_") == 8


def test_nccl_is_told_of_a_clouds_file(host, tmp_path):
    (file := tmp_path / "topo.xml").write_text(nccl.topology_file(work_out(server(host).observe(), {})))
    assert (
        f"NCCL_TOPO_FILE={file}\n"
        in accelnode("nccl", "--host-root", host.root, "--topology-file", file).stdout
    )
