"""AMD's GPUs, from the bus to what the kubelet is told."""

import gzip
import re
import subprocess
import sys
import tarfile
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.cluster.families import families_with_owners
from agent.cluster.node import Node
from agent.kubelet import answers
from agent.kubelet.wire import device_plugin as wire
from agent.persistence.memory import Memory
from agent.snapshot.sample import RELEASE
from probes.vendors.amd.kfd import parse_node
from tests.support.allocation import answer, env, nodes, offer_of, served, usable
from tests.support.amd import (
    GIB,
    NODES,
    add_instinct,
    drm_nodes,
    from_kfd_capture,
    from_rccl_capture,
    kernel_options,
    load_amdgpu,
    set_mode,
)
from tests.support.blocking import blocked
from tests.support.checking import plan_for
from tests.support.faults import alarms

GPU, FIRST, SECOND = "amd.com/gpu", "0000:05:00.0", "0000:27:00.0"
MIXED = "vendors: {amd: {partitionStrategy: mixed}}"
DMABUF = "DMABUF_MOVE_NOTIFY", "PCI_P2PDMA"


def amd(state):
    return state.vendor("amd")[1]


def labels(state):
    return {key: value for family in state.labels.values() for key, value in family.items()}


def labeller(state):
    return {key.removeprefix("amd.com/gpu."): value for key, value in state.labels["amdNodeLabeller"].items()}


def loads(decision):
    return [action.module for action in decision.actions.get("amd", ())]


def preferred(state, size, *, without=(), required=()):
    offer = offer_of(state, GPU)
    available = [each for each in usable(state)[GPU] if each not in without]
    request = wire.PreferenceRequest(
        containers=[{"available": available, "required": required, "size": size}]
    )
    return set(answers.prefer(offer, request).containers[0].ids)


def xcp(*numbers):
    return [f"amdgpu_xcp_{n}" for n in numbers]


def buses(*names):
    return {f"0000:{name}:00.0" for name in names}


@pytest.mark.parametrize(
    ("ids", "class_code"),
    [
        ("1002:164e", "030000"),  # a Ryzen's own graphics
        ("1002:150e", "038000"),  # and a newer one's
        ("1002:744c", "030000"),  # a Radeon RX 7900
        ("1002:66a1", "030000"),  # a Radeon Pro VII, with the MI50's id
        ("1002:1478", "060400"),
        ("1002:ab30", "040300"),
        ("1022:1502", "118000"),  # a Ryzen's NPU
    ],
)
def test_ordinary_parts_get_nothing(host, ids, class_code):
    host.install("amdgpu")
    before = host.decide().state
    host.function(FIRST, ids, class_code)
    after = host.decide()
    assert (after.state.vendors, after.state.labels, after.state.findings) == (
        (),
        before.labels,
        before.findings,
    )
    assert not any(after.actions.values())


@pytest.mark.parametrize(
    ("device", "class_code", "config"),
    [
        ("66a1", "038000", ""),
        ("740c", "038000", ""),
        ("74b5", "120000", ""),
        ("7fff", "120000", ""),  # a future model's id
        ("744c", "030000", "vendors: {amd: {include: ['744c']}}"),
    ],
)
def test_amdgpu_is_loaded_for_a_card_that_counts(host, device, class_code, config):
    host.install("amdgpu")
    host.function(FIRST, f"1002:{device}", class_code)
    decision = host.decide(config)
    assert loads(decision) == ["amdgpu"]
    assert labels(decision.state)["accelnode.io/amd.wait"] == "true"


def test_a_cpus_graphics_beside_an_instinct_is_not_offered(host):
    add_instinct(host)
    path = host.function("0000:7a:00.0", "1002:164e", "038000", driver="amdgpu")
    drm_nodes(host, path, 136)
    set_mode(host, path, 136, None, hive=0, simds=4)
    state = served(host)
    assert usable(state) == {GPU: [FIRST]}
    assert labeller(state)["simd-count"] == "1216"


def test_a_hypervisors_cards_are_left_alone(host):
    host.install("amdgpu")
    host.function(FIRST, "1002:74a1", "120000", driver="gim")
    decision = host.decide()
    assert (loads(decision), alarms(decision.state)) == ([], [])
    assert labels(decision.state)["accelnode.io/amd.wait"] == "false"


@pytest.mark.parametrize("file", ["blacklist-amdgpu", "blacklist-amdgpu-by-operator", "amdgpu-blacklist"])
def test_the_operators_blacklist_is_waited_out(host, file):
    host.install("amdgpu")
    host.function(FIRST, "1002:74a1", "120000")
    host.write(f"/etc/modprobe.d/{file}.conf", "# added by gpu operator \nblacklist amdgpu")
    decision = host.decide()
    driver = amd(decision.state).components["driver"]
    assert (loads(decision), driver.state) == ([], "waiting")
    assert "AMD's GPU Operator" in driver.message
    add_instinct(host)
    assert usable(served(host)) == {GPU: [FIRST]}


@pytest.mark.parametrize(
    ("socket", "yields"),
    [
        ("amd.com_gpu", True),
        ("amd.com_cpx_nps4", True),
        ("amd.com_nic.sock", False),
        ("amd.com_vnic.sock", False),
    ],
)
def test_the_agent_yields_to_amds_gpu_plugin_and_not_to_its_nic_plugin(host, socket, yields):
    add_instinct(host)
    counted = {"amd.com/nic": frozenset({"0000:09:00.0"})}
    state = served(host, other_sockets=(f"/var/lib/kubelet/device-plugins/{socket}",), allocatable=counted)
    assert offer_of(state, GPU).yielded is yields


def test_a_driver_that_the_operator_manages_is_used_and_never_loaded(host):
    host.install("amdgpu")
    host.function(FIRST, "1002:74a1", "120000")
    managed = {"kmm.node.kubernetes.io/version-module.kube-amd-gpu.default": "6.4.1"}
    host.memory = replace(host.memory, node_labels=managed)
    decision = host.decide()
    assert (loads(decision), amd(decision.state).components["driver"].reason) == ([], "installer-at-work")
    add_instinct(host)
    assert usable(served(host)) == {GPU: [FIRST]}


@pytest.mark.parametrize(("purpose", "loaded"), [("vf-passthrough", []), ("container", ["amdgpu"])])
def test_nothing_is_loaded_for_cards_that_the_operator_gives_to_guests(host, purpose, loaded):
    host.install("amdgpu")
    host.function(FIRST, "1002:74a1", "120000")
    host.memory = replace(
        host.memory, node_labels={"gpu.operator.amd.com/kube-amd-gpu.default.driver": purpose}
    )
    assert loads(host.decide()) == loaded


def test_the_agent_yields_its_labels_to_amds_labeller():
    def owners(key):
        metadata = {"name": "n", "uid": "u", "resourceVersion": "1", "labels": {key: "AI"}}
        return families_with_owners(Node.from_json({"metadata": metadata}))

    assert owners("beta.amd.com/gpu.family") == {"amdNodeLabeller"}
    assert owners("amd.com/gpu.family") == owners("amd.com/nic.count") == set()


def test_a_card_that_kfd_does_not_list_is_not_ready(host):
    add_instinct(host)
    add_instinct(host, SECOND, 1)
    host.remove(f"{NODES}/10")
    state = served(host)
    assert usable(state) == {GPU: [FIRST]}
    assert "KFD does not list it" in amd(state).devices[1].verdict.message
    assert labels(state)["accelnode.io/amd.wait"] == "true"


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda host, _: host.remove("/sys/devices/platform/amdgpu_xcp_0"), "renderD129"),
        (lambda host, path: host.write(f"{path}/current_compute_partition", "UNKNOWN"), "being changed"),
        (
            lambda host, _: (host.remove(f"{NODES}/3"), host.write(f"{NODES}/3/properties/x")),
            "cannot be read",
        ),
    ],
)
def test_half_a_list_of_partitions_is_not_offered(host, damage, said):
    damage(host, add_instinct(host, mode="DPX/NPS1"))
    state = served(host)
    assert not any(usable(state).values())
    assert said in amd(state).devices[0].verdict.message


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["simd_count", "drm_render_minor", "location_id", "hive_id", ""]),
            st.text("0123456789-x² ", max_size=22) | st.integers(0, 1 << 64),
        )
    )
)
def test_any_properties_are_a_gpu_or_nothing(lines):
    node = parse_node(1, "\n".join(f"{key} {value}" for key, value in lines))
    assert node is None or (node.simds > 0 and node.is_in_slot(node.address))


def test_mi300x_in_cpx_mode(host):
    paths = from_kfd_capture(host, "kfd-mi300x-cpx.tar.gz", "120000", ("CPX", "NPS4"))
    facts = host.observe()
    state = served(host, facts=facts)
    ids = usable(state)[GPU]
    assert sorted(ids) == sorted([*buses(*paths), *xcp(*range(55))])  # the last card has seven
    assert alarms(state) == []
    assert nodes(answer(state, GPU, SECOND)) == {"kfd", "dri/card9", "dri/renderD136"}
    given_out = answer(state, GPU, "amdgpu_xcp_54")
    assert nodes(given_out) == {"kfd", "dri/card63", "dri/renderD190"}
    assert (env(given_out), list(given_out.mounts)) == ({}, [])
    assert preferred(state, 8, required=[SECOND]) == {SECOND, *xcp(*range(7, 14))}
    assert labeller(state) == {
        "device-id": "74a1",
        "product-name": "AMD_Instinct_MI300X",
        "family": "AI",
        "cu-count": "38",
        "simd-count": "152",
        "driver-version": "6.12.12",
        "compute-memory-partition": "cpx_nps4",
        "compute-partitioning-supported": "false",  # the capture has no `available_` files
        "memory-partitioning-supported": "false",
    }
    spec = {name: device.nodes for device in state.specs["amd"].devices for name in device.names}
    assert spec["amdgpu_xcp_7"] == ("/dev/dri/card10", "/dev/dri/renderD137")
    host.memory, before = Memory(), host.memory
    claimable = served(host, "allocation: {mode: dra}", facts=facts).claimable.values()
    assert Counter(each.address for each in claimable) == {at: 7 if "e5" in at else 8 for at in buses(*paths)}
    assert {each.cdi_name for each in claimable} == {f"accelnode.io/amd={each}" for each in ids}
    assert {each.attributes["shape"] for each in claimable} == {"cpx_nps4"}

    host.memory = before
    host.remove(f"{paths['27']}/driver")
    host.remove(f"{paths['27']}/drm")
    state = served(host)
    assert set(ids) - set(usable(state)[GPU]) == {SECOND, *xcp(*range(7, 14))}
    assert set(offer_of(state, GPU).devices) == set(ids)


def test_mi210s_in_two_hives(host):
    from_kfd_capture(host, "kfd-mi210-two-hives.tar.gz", "038000")
    one, two = buses("63", "43", "03", "26"), buses("e3", "c3", "83", "a3")
    for path in host.root.glob("sys/devices/*/*/numa_node"):
        path.write_text("0\n")  # so that only the hive tells them apart
    state = served(host, MIXED)
    assert set(usable(state)[GPU]) == one | two  # no partition mode, so still amd.com/gpu
    assert nodes(answer(state, GPU, "0000:03:00.0")) == {"kfd", "dri/card3", "dri/renderD130"}
    assert preferred(state, 4, without=buses("43")) == two
    assert preferred(state, 4, required=["0000:63:00.0"]) == one
    assert labeller(state)["cu-count"] == "104"
    assert "compute-memory-partition" not in labeller(state)


def test_eight_mi300x_beside_their_nics(host):
    from_rccl_capture(host, "rccl-8xmi300x.xml")
    state = served(host)
    pairs = {
        str(gpu.address)[5:7]: str(nic.address)[5:7]
        for gpu, nic in (p.cards for p in state.diagnosis.topology.pairs)
    }
    gpus, nics = (
        ["0c", "15", "1e", "69", "9f", "af", "bf", "df"],
        ["07", "10", "19", "64", "9a", "aa", "ba", "da"],
    )
    assert pairs == dict(zip(gpus, nics, strict=True))
    assert set(usable(state)[GPU]) == buses(*gpus)  # and no spare device
    assert alarms(state) == []
    assert labels(state)["accelnode.io/amd.gpudirect"] == "builtin"


def test_a_vm_with_one_bus_in_eight_domains(host):
    from_rccl_capture(host, "rccl-8xmi300x-vm.xml", "DPX/NPS1")
    state = served(host)
    assert len(usable(state)[GPU]) == 16
    assert preferred(state, 2, required=["0011:00:00.0"]) == {"0011:00:00.0", "amdgpu_xcp_7"}
    assert labeller(state)["product-name"] == "AMD_Instinct_MI300X_VF"


def test_two_functions_of_a_slot_are_not_each_others_partitions(host):
    add_instinct(host, "0000:00:05.0", 0, "DPX/NPS1")
    add_instinct(host, "0000:00:05.1", 1, "DPX/NPS1")
    state = served(host)
    assert sorted(usable(state)[GPU]) == ["0000:00:05.0", "0000:00:05.1", *xcp(0, 7)]
    assert preferred(state, 2, required=["amdgpu_xcp_7"]) == {"0000:00:05.1", "amdgpu_xcp_7"}


def test_an_mi300a_has_three_partitions_and_no_memory_of_its_own(host):
    kfd = {"size": 126 * GIB, "simds": 912}
    path = add_instinct(host, "0001:02:00.0", mode="TPX/NPS1", device="74a0", kfd=kfd)
    host.remove(f"{path}/mem_info_vram_total")
    state = served(host, MIXED)
    assert usable(state) == {"amd.com/tpx_nps1": ["0001:02:00.0", *xcp(0, 1)]}
    assert (labeller(state)["vram"], labeller(state)["cu-count"]) == ("42G", "76")


def test_a_change_of_mode(host):
    first, second = (
        add_instinct(host, product_name="AMD Instinct MI300X (OAM)"),
        add_instinct(host, SECOND, 1),
    )
    state = served(host)
    assert usable(state) == {GPU: [FIRST, SECOND]}
    assert labeller(state).items() >= {
        ("vram", "192G"),
        ("cu-count", "304"),
        ("product-name.AMD_Instinct_MI300X_OAM", "1"),
        ("compute-memory-partition", "spx_nps1"),
        ("compute-partitioning-supported", "true"),
    }

    set_mode(host, first, 128, "CPX/NPS4")
    state = served(host)
    assert not any(usable(state).values())  # `single` refuses, as AMD's plugin does
    assert any("partitionStrategy" in finding.remedy for finding in state.findings)
    state = served(host, MIXED)
    assert {name: ids for name, ids in usable(state).items() if ids} == {
        "amd.com/cpx_nps4": [FIRST, *xcp(*range(7))],
        "amd.com/spx_nps1": [SECOND],
    }

    set_mode(host, first, 128, "SPX/NPS1")
    set_mode(host, second, 136, "SPX/NPS1")
    assert {name: ids for name, ids in usable(served(host)).items() if ids} == {GPU: [FIRST, SECOND]}


def test_cards_that_differ_are_counted_in_the_labels(host):
    add_instinct(host, mode="DPX/NPS1")
    add_instinct(host, SECOND, 1)
    found = labeller(served(host, MIXED))
    assert found.keys() >= {"vram.96G", "vram.192G", "cu-count.152", "cu-count.304", "device-id"}
    assert found.keys().isdisjoint({"vram", "cu-count", "compute-memory-partition"})


@pytest.mark.parametrize(
    ("version", "api", "client", "options", "route"),
    [
        ("6.12.12", True, None, (), "builtin"),  # the client registers at the first job
        ("6.12.12", False, None, DMABUF, "dmabuf"),
        ("6.12.12", False, None, DMABUF[:1], "none"),
        (None, True, None, DMABUF, "dmabuf"),  # the kernel's own driver has no client
        (None, True, None, None, "none"),
        *((None, True, parent, None, "builtin") for parent in ("/sys/kernel/mm", "/sys/kernel", "/sys")),
    ],
)
def test_gpudirect(host, version, api, client, options, route):
    load_amdgpu(host, version)
    add_instinct(host)
    host.add_nic()
    host.peer_api(api)
    if client:
        host.write(f"{client}/memory_peers/amdkfd/version", "1.0")
    if options is not None:
        kernel_options(host, *options)
    assert labels(host.decide().state)["accelnode.io/amd.gpudirect"] == route


@pytest.mark.parametrize(
    ("release", "content", "dmabuf"),
    [
        (RELEASE, gzip.compress(b"CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n"), True),
        (RELEASE, gzip.compress(b"CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set\n"), False),
        (RELEASE, b"\x1f\x8bbroken", False),
        ("5.4.0", gzip.compress(b"CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n"), False),
        ("7.1.0", gzip.compress(b"CONFIG_PCI_P2PDMA=y\n"), True),
    ],
    ids=["both", "one", "broken", "old", "new"],
)
def test_the_kernels_options_in_proc(host, release, content, dmabuf):
    add_instinct(host)
    host.write("/proc/sys/kernel/osrelease", release)
    (host.root / "proc/config.gz").write_bytes(content)
    assert host.observe().vendors[0].driver.dmabuf is dmabuf


def test_check_finds_rocms_runtime(host):
    add_instinct(host)
    host.write("/opt/rocm-6.4.1/lib/libamdhip64.so.6")
    host.link("/opt/rocm", "/opt/rocm-6.4.1")
    assert "/opt/rocm-6.4.1/lib/libamdhip64.so.6" in repr(plan_for(host))


def test_a_snapshot_has_the_partitions_and_no_serial_number(host, tmp_path):
    add_instinct(host, mode="DPX/NPS1", serial_number="692251001124")
    kernel_options(host, *DMABUF)
    with (host.root / NODES[1:] / "2/properties").open("a") as file:
        file.write("unique_id 16404946649897475633\n")
    archive = tmp_path / "saved.tar"
    subprocess.run([sys.executable, "-m", "agent", "snapshot", archive, "--host-root", host.root], check=True)
    assert not re.search(rb"692251001124|16404946649897475633", archive.read_bytes())
    with tarfile.open(archive) as saved:
        saved.extractall(tmp_path / "saved", filter="data")
    host.root = next(path.parent for path in (tmp_path / "saved").rglob("sys") if (path / "bus").exists())
    state = served(host)
    assert usable(state) == {GPU: [FIRST, *xcp(0)]}
    assert (labeller(state)["vram"], state.facts.vendors[0].driver.dmabuf) == ("96G", True)


def test_a_kfd_node_that_blocks_costs_only_its_own_card(host):
    add_instinct(host)
    add_instinct(host, "0000:15:00.0", 1)
    last = max((host.root / NODES.lstrip("/")).iterdir(), key=lambda node: int(node.name)).name
    with blocked(host, f"{NODES}/{last}/properties"):
        assert usable(served(host)) == {"amd.com/gpu": ["0000:05:00.0"]}
