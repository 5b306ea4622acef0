"""What a reload would do, and why it would refuse."""

import pytest
from msgspec.structs import replace

from agent.cluster.pods import Pod
from agent.configuration.schema import ReloadOptions
from agent.maintenance.assess import Subject, cut_off, irremovable, sort_users
from agent.snapshot.sample import RELEASE
from probes.network import essential_interfaces, with_members
from probes.processes import Process
from probes.root import HostRoot
from tests.support.host import parse_config

POD = Pod("team", "train", "uid", "uid", {}, {}, frozenset({"nvidia.com/gpu"}), "Job", False, False)
IDLE = replace(POD, resources=frozenset())


@pytest.fixture
def gpu_host(host):
    host.add_gpu()
    host.module_files("nvidia", "nvidia_uvm", "nvidia_peermem")
    users = {"nvidia": "nvidia_uvm,gdrdrv,", "nvidia_uvm": "-", "gdrdrv": "-", "ext4": "-"}
    host.write("/proc/modules", "\n".join(f"{name} 1 0 {by} Live 0x0" for name, by in users.items()))
    return host


def subject(host, vendor="nvidia", config=""):
    state = host.decide(config).state
    return Subject(
        HostRoot.open(host.root),
        parse_config(config),
        state,
        host.memory,
        *state.vendor(vendor),
        None,
        "node",
    )


def test_users_of_a_module_are_unloaded_before_it(gpu_host):
    plan = subject(gpu_host).assess(ReloadOptions())
    assert (plan.objections, plan.loaded_version, plan.new_version) == ((), "550.54.15", "580.82.07")
    assert (set(plan.modules[:2]), plan.modules[2:]) == ({"nvidia_uvm", "gdrdrv"}, ("nvidia",))


@pytest.mark.parametrize(
    ("damage", "objection"),
    [
        (
            lambda host: host.remove(f"/lib/modules/{RELEASE}/updates/nvidia.ko.zst"),
            "is missing or cannot be read",
        ),
        (lambda host: host.module_files("nvidia_uvm", kernel="5.15.0"), "was built for kernel 5.15.0"),
        (lambda host: host.write(f"/lib/modules/{RELEASE}/modules.dep"), "is not installed for kernel"),
        (
            lambda host: host.write("/etc/modprobe.d/a.conf", "blacklist nvidia"),
            "blacklisted by /etc/modprobe.d/a.conf:1",
        ),
        (
            lambda host: host.write("/sys/kernel/security/lockdown", "none [integrity] confidentiality"),
            "has no signature, and the kernel demands one (lockdown=integrity)",
        ),
        (
            lambda host: (host.root / "sys/kernel/security/lockdown").mkdir(parents=True),
            "has no signature, and the kernel may demand one: /sys/kernel/security/lockdown cannot be read",
        ),
    ],
)
def test_a_reload_refuses_to_unload_what_could_not_be_loaded_again(gpu_host, damage, objection):
    damage(gpu_host)
    assert objection in subject(gpu_host).assess(ReloadOptions()).objections[0]


def test_a_pod_uses_the_devices_if_it_was_given_one_or_has_one_open(gpu_host):
    pods = [
        POD,
        replace(IDLE, name="privileged", cgroup_uid="open"),
        replace(IDLE, name="web", cgroup_uid="web"),
    ]
    processes = [
        Process(70, "python", pod_uid="open"),
        Process(71, "nvidia-persiste", unit="nvidia-persistenced.service"),
        Process(72, "nvtop"),
    ]
    users = sort_users(subject(gpu_host), pods, processes)
    assert [pod.name for pod in users.pods] == ["train", "privileged"]
    assert list(irremovable(subject(gpu_host), users, ReloadOptions())) == [
        "nvtop (process 72) has a device open"
    ]


@pytest.mark.parametrize(
    ("pod", "objection", "overrule"),
    [
        ({"controller": None}, "no controller would recreate", {"force": True}),
        ({"has_empty_dir": True}, "would lose its emptyDir", {"delete_empty_dir_data": True}),
        ({"controller": "DaemonSet"}, "the DaemonSet's pod team/train", None),
        ({"controller": "Node"}, "the static pod team/train", None),
    ],
)
def test_pods_that_stand_in_the_way(gpu_host, pod, objection, overrule):
    def objections(**options):
        return list(irremovable(it, sort_users(it, [replace(POD, **pod)], []), ReloadOptions(**options)))

    it = subject(gpu_host)
    assert objection in objections()[0]
    assert bool(objections(**overrule or {"force": True})) == (overrule is None)


def test_a_daemonset_that_selects_on_the_wait_flag_leaves_by_itself(gpu_host):
    it = subject(gpu_host)
    pod = replace(POD, controller="DaemonSet", node_selector={"accelnode.io/nvidia.wait": "false"})
    assert list(irremovable(it, sort_users(it, [pod], []), ReloadOptions())) == []


def test_a_nic_beneath_a_vlan_on_a_bond_is_an_essential_interface(host):
    host.write(f"{host.add_nic()}/net/ens1/type", "1")
    for upper, lower in ("vlan7", "bond0"), ("bond0", "ens1"):
        host.write(f"/sys/class/net/{upper}/lower_{lower}")
    carrying = with_members(HostRoot.open(host.root), {"vlan7": "the default route"})
    assert cut_off(subject(host, "mellanox").vendor, carrying) == [
        "ens1 (0000:0c:00.0) carries the default route, as part of vlan7; upgrade this driver by a reboot"
    ]


def test_the_interface_with_the_nodes_address_is_essential(host):
    assert essential_interfaces(HostRoot.open(host.root), None, ["127.0.0.1"])["lo"] == "the Node's address"
