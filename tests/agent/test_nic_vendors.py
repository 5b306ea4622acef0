"""Hosts with the NICs of several vendors."""

import pytest
from msgspec.structs import replace

from agent.configuration.schema import ReloadOptions
from agent.maintenance.assess import Subject
from agent.persistence.memory import Hold
from agent.slurm.nccl import ib_hca
from agent.state import Holding
from probes.root import HostRoot
from tests.support.allocation import KUBELET, answer, env, findings, nodes, served, usable
from tests.support.host import RDMA, parse_config
from tests.support.nics import PENSANDO, add_broadcom, add_efa, add_pensando
from tests.support.profiles import OwnProfiles

POOL = "rdma: {pools: [{resourceName: rdma/all, replicas: 2}]}\n"
USUAL = "rdma/rdma_shared_device_a"
BROADCOM = "vendors: {broadcom: {enabled: true}}\n"


def verbs(state, resource):
    return {name for name in nodes(answer(state, resource, "0")) if "uverbs" in name}


def steps(decision):
    return {(step.vendor, step.module): step.state for step in decision.state.steps}


def under_switch(host, bus):
    """Adds a PCIe switch. Returns the chain of bridges for each of its two downstream ports."""
    port, switch = f"0000:{bus}0:01.0", f"0000:{bus}1:00.0"
    ports = [[port, switch, f"0000:{bus}2:0{number}.0"] for number in range(2)]
    for *above, bridge in ([port], [port, switch], *ports):
        host.function(bridge, "1000:c030", "060400", above=above, config="\0" * 4095)
    return ports


@pytest.fixture
def both(host):
    host.add_nic()
    add_pensando(host, number=1)
    return host


def test_a_pool_has_both_vendors_and_one_socket(both):
    state = served(both, POOL, registered=frozenset({"rdma/all", "amd.com/nic"}))
    assert verbs(state, "rdma/all") == {"infiniband/uverbs0", "infiniband/uverbs1"}
    assert [offer.resource for offer in state.offers.values()] == ["rdma/all"]  # and no NIC is offered whole
    assert [each.name for each in state.diagnosis.resources] == ["rdma/all"]
    assert {state.components[f"{name}.device-plugin"].state for name in ("mellanox", "pensando")} == {"ready"}


def test_a_pod_of_the_pool_is_named_on_every_nic(both):
    holding = Holding("rdma/all", ("0",), owner=("team", "job", "main"))
    state = served(both, POOL, containers=(holding,))
    assert [each.owners for vendor in state.vendors for each in vendor.devices] == [(holding.owner,)] * 2


def test_vendors_with_one_default_name_share_that_pool(host):
    host.add_nic()
    add_broadcom(host, number=1)
    assert verbs(served(host), USUAL) == {"infiniband/uverbs0"}
    assert verbs(served(host, BROADCOM), USUAL) == {"infiniband/uverbs0", "infiniband/uverbs1"}
    state = served(host)
    assert ([vendor.name for vendor in state.vendors], state.missing) == (["mellanox"], {})


@pytest.mark.parametrize(("gone", "left"), [("mellanox", 1), ("pensando", 0)])
@pytest.mark.parametrize("how", ["disabled", "blacklisted", "no plugin"])
def test_a_pool_goes_on_with_the_other_vendor(both, gone, left, how):
    key = {"disabled": "enabled", "no plugin": "devicePlugin"}.get(how)
    if key is None:
        both.unload(module := {"mellanox": "mlx5_ib", "pensando": "ionic_rdma"}[gone])
        assert usable(served(both, POOL))["rdma/all"] == []  # the unloaded module is about to be loaded again
        both.write("/etc/modprobe.d/a.conf", f"blacklist {module}")
    config = POOL + (f"vendors: {{{gone}: {{{key}: false}}}}" if key else "")
    state = served(both, config, registered=frozenset({"rdma/all"}))
    assert verbs(state, "rdma/all") == {f"infiniband/uverbs{left}"}
    assert [each.allocatable for each in state.diagnosis.resources if each.name == "rdma/all"] == [True]


@pytest.mark.parametrize("nic", ["0000:0c:00.0", "0000:09:00.0"])
def test_a_check_of_either_vendors_nic_keeps_the_whole_pool_from_pods(both, nic):
    state = both.decide(POOL, kubelet=KUBELET, under_test=frozenset({nic})).state
    assert usable(state)["rdma/all"] == []


def test_pools_bring_each_vendors_variables_and_mounts(both):
    both.write("/etc/ionic/tuning")
    both.function("0000:09:00.1", "1dd8:1003", "020000", driver="ionic")
    both.link("/sys/devices/pci0000:09/0000:09:00.1/physfn", "/sys/devices/pci0000:09/0000:09:00.0")
    own = OwnProfiles(
        both,
        "name: pensando\nresource: {env: {NICS: '{address}', TUNED: '1'}, mounts: [/etc/ionic]}",
        "name: mellanox\nresource: {env: {NICS: '{address}'}}",
    )
    state = own.state(POOL)
    shared, owned = answer(state, "rdma/all", "0", "1"), answer(state, "amd.com/vnic", "0000:09:00.1")
    assert env(shared) == {"NICS": "0000:0c:00.0,0000:09:00.0", "TUNED": "1"}
    assert env(owned) == {"NICS": "0000:09:00.1", "TUNED": "1", "PCIDEVICE_AMD_COM_VNIC": "0000:09:00.1"}
    assert [mount.host_path for each in (shared, owned) for mount in each.mounts] == ["/etc/ionic"] * 2


def test_a_hold_on_one_vendor_keeps_the_other_off_the_shared_core(host):
    host.add_nic(ready=False)
    add_pensando(host, ready=False)
    host.install("mlx5_ib", "ionic_rdma", needs=("ib_core",))
    host.unload("ionic")
    host.memory = replace(host.memory, holds={"mellanox": Hold("new OFED")})
    decision = host.decide()
    assert [module for (_, module), state in steps(decision).items() if state == "would-load"] == ["ionic"]
    host.load("ionic")
    driver = host.decide().state.components["pensando.driver"]
    assert (driver.reason, driver.message) == (
        "held",
        "mellanox uses ib_core too: mellanox is on hold: new OFED",
    )
    host.memory = replace(host.memory, holds={})
    assert steps(host.decide())["pensando", "ionic_rdma"] == "would-load"


def test_removals_under_one_vendors_hold_do_not_count_against_the_other(both):
    both.memory = replace(both.memory, holds={"mellanox": Hold("new OFED")})
    for round_ in range(4):
        both.load("ib_uverbs", "ionic_rdma")
        both.decide(now=1000.0 + round_)
        both.unload("ib_uverbs", "ionic_rdma")
        both.decide(now=1000.5 + round_)
    both.memory = replace(both.memory, holds={})
    assert {steps(both.decide(now=1100.0))["pensando", name] for name in ("ib_uverbs", "ionic_rdma")} == {
        "would-load"
    }


def test_one_vendors_blacklist_costs_the_other_no_peer_memory(host):
    to_gpu, to_nic = under_switch(host, 1)
    host.add_gpu("0000:13:00.0", above=to_gpu)
    host.add_nic("0000:14:00.0", above=to_nic)
    add_pensando(host, ready=False)
    host.write("/etc/modprobe.d/a.conf", "blacklist ionic_rdma")
    assert steps(host.decide())["nvidia", "nvidia_peermem"] == "would-load"
    host.load("nvidia_peermem")
    state = host.decide().state
    assert ([path.verdict for path in state.diagnosis.paths], state.components["pensando.driver"].reason) == (
        ["peermem"],
        "blacklisted",
    )


@pytest.mark.parametrize(
    ("p2p", "open_module", "verdict"),
    [("NVIDIA", False, "builtin"), ("", True, "dmabuf"), ("", False, "none")],
)
def test_each_pair_has_the_route_of_its_own_nic(host, p2p, open_module, verdict):
    for bus, add in ((1, host.add_nic), (2, lambda at, **more: add_efa(host, at, 1, p2p=p2p, **more))):
        to_gpu, to_nic = under_switch(host, bus)
        host.add_gpu(f"0000:{bus}3:00.0", bus, above=to_gpu)
        add(f"0000:{bus}4:00.0", above=to_nic)
    host.nvidia_version("550.54.15", open_module=open_module)
    host.load("nvidia_peermem")
    state = host.decide().state
    assert [path.verdict for path in state.diagnosis.paths] == ["peermem", verdict]
    assert ("no-gpudirect" in findings(state)) == (verdict == "none")


@pytest.fixture
def reload_of(both):
    both.module_files(*RDMA, *PENSANDO, version="1")
    both.install("mlx5_ib", "ionic_rdma", needs=("ib_uverbs", "ib_core"))
    users = dict.fromkeys((*RDMA, *PENSANDO), "-") | {"mlx5_core": "mlx5_ib,", "ionic": "ionic_rdma,"}
    users |= {"ib_uverbs": "mlx5_ib,ionic_rdma,", "ib_core": "ib_uverbs,ib_umad,rdma_ucm,mlx5_ib,ionic_rdma,"}
    both.write("/proc/modules", "\n".join(f"{name} 1 0 {by} Live 0x0" for name, by in users.items()))

    def assess(vendor, config=""):
        state = both.decide(config).state
        subject = HostRoot.open(both.root), parse_config(config), state, both.memory, *state.vendor(vendor)
        return Subject(*subject, None, "node").assess(ReloadOptions())

    return assess


def test_a_reload_leaves_the_core_to_the_other_vendor(reload_of):
    for vendor, modules in (("mellanox", ("mlx5_ib", "mlx5_core")), ("pensando", ("ionic_rdma", "ionic"))):
        plan = reload_of(vendor)
        assert (plan.modules, plan.objections) == (modules, ())


def test_a_reload_that_needs_a_new_core_is_refused(both, reload_of):
    (objection,) = reload_of("mellanox", "vendors: {mellanox: {installCommand: [install-ofed]}}").objections
    assert "would have to be replaced too, and pensando uses it" in objection
    both.write("/sys/module/ib_uverbs/version", "0.9")
    assert reload_of("pensando").objections == (
        "ib_uverbs would have to be replaced too, and mellanox uses it; upgrade this driver by a reboot",
    )


def test_one_makers_rdma_stack_is_not_advised_for_anothers_nics(host):
    host.add_gpu()
    add_pensando(host)
    host.peer_api(False)
    assert host.decide().state.components["nvidia.peermem"].remedy.startswith("Install pensando's own")
    host.add_nic(number=1)
    assert "MLNX_OFED" in host.decide().state.components["nvidia.peermem"].remedy


def test_a_nic_is_in_a_pool_or_offered_whole(both):
    add_pensando(both, "0000:0a:00.0", 2)
    add_efa(both, number=3)
    state = served(both, "rdma: {pools: [{resourceName: rdma/one, selectors: {pciAddresses: ['09:00.0']}}]}")
    assert (verbs(state, "rdma/one"), usable(state)["amd.com/nic"]) == (
        {"infiniband/uverbs1"},
        ["0000:0a:00.0"],
    )
    state = served(both, POOL)
    assert (len(verbs(state, "rdma/all")), usable(state)["vpc.amazonaws.com/efa"]) == (3, ["rdmap16s27"])


def test_a_pod_with_a_virtual_function_withholds_no_whole_nic(both):
    both.function("0000:09:00.1", "1dd8:1003", "020000", driver="ionic")
    both.link("/sys/devices/pci0000:09/0000:09:00.1/physfn", "/sys/devices/pci0000:09/0000:09:00.0")
    state = served(both, holdings=(Holding("amd.com/vnic", ("0000:09:00.1",)),))
    assert usable(state)["amd.com/nic"] == ["0000:09:00.0"]


def test_a_vendor_that_is_opted_out_holds_up_no_other(both):
    both.memory = replace(both.memory, node_labels={"accelnode.io/deploy.pensando": "false"})
    both.unload("ib_uverbs")
    assert steps(both.decide())["mellanox", "ib_uverbs"] == "would-load"
    for round_ in range(3):
        both.load("ib_uverbs")
        both.decide(now=1000.0 + round_)
        both.unload("ib_uverbs")
        state = both.decide(now=1000.5 + round_).state
    assert state.components["mellanox.driver"].reason == "kept-out"


@pytest.mark.parametrize(("own", "expected"), [("", 10), ("replicas: 5", 10), ("replicas: 20", 20)])
def test_configured_replicas_beat_the_other_vendors_default(host, own, expected):
    host.add_nic()
    add_broadcom(host, number=1)
    state = served(host, f"vendors: {{mellanox: {{replicas: 10}}, broadcom: {{{own}}}}}")
    assert len(usable(state)[USUAL]) == expected


def test_peer_memory_behind_an_unloaded_api_module_has_a_finding(host):
    host.add_gpu()
    add_pensando(host)
    host.install("ib_peer_mem")
    host.peer_api(False)
    assert findings(host.decide(live=False).state)["module-not-loaded"].subject == "nvidia_peermem"


def test_nccl_is_not_told_of_an_efa(host):
    host.add_gpu()
    add_efa(host)
    topology = host.decide().state.diagnosis.topology
    assert (len(topology.pairs), ib_hca(topology)) == (1, None)
