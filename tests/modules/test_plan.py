import pytest

from agent.snapshot.sample import RELEASE
from modules.command import Completed
from modules.history import note_attempt
from modules.modprobe import Attempt, Load
from tests.support.host import NVIDIA, RDMA


def steps(decision):
    return {step.module: (step.state, step.verdict.reason) for step in decision.state.steps}


def loads(decision):
    return [
        actions[0].module for actions in decision.actions.values() if actions and isinstance(actions[0], Load)
    ]


@pytest.fixture
def warm(host):
    """Everything is loaded but peer memory."""
    host.add_nic()
    host.add_gpu()
    return host


def fail(host, decision, said, now):
    attempt = Attempt(decision.actions["nvidia"][0], Completed(1, said), loaded=False)
    host.memory = host.memory.with_boot(modules=note_attempt(host.memory.boot.modules, attempt, now))


def test_a_cold_host_plans_every_chain_in_order_and_starts_each_at_its_head(host):
    host.add_gpu(ready=False)
    host.add_mlu(ready=False)
    host.add_spu(ready=False)
    host.add_nic(ready=False)
    host.peer_api(False)  # as it is until the RDMA stack loads
    decision = host.decide()
    order = [*RDMA, "cambricon_drv", "cambricon_peermem", "some_name", *NVIDIA, "nvidia_peermem"]
    assert [(step.module, step.state) for step in decision.state.steps] == [
        (name, "would-load") for name in order
    ]
    assert loads(decision) == ["mlx5_core", "cambricon_drv", "some_name", "nvidia"]


def test_nothing_is_done_to_a_snapshot(warm):
    assert warm.decide(live=False).actions == {}


def test_peer_memory_is_wanted_only_beside_a_data_nic(host):
    host.add_gpu()
    host.add_nic(vpd="SW_MNG")
    assert steps(host.decide())["nvidia_peermem"] == ("skipped", "no-rdma-nic")
    assert loads(host.decide(force_peermem=True)) == ["nvidia_peermem"]


@pytest.mark.parametrize(
    ("version", "installed", "expected"),
    [
        ("550.54.15", ["nvidia_peermem", "nv_peer_mem"], {"nvidia_peermem": "would-load"}),
        ("460.91.03", ["nvidia_peermem", "nv_peer_mem"], {"nvidia_peermem": "would-load"}),
        ("460.91.03", ["nv_peer_mem"], {"nv_peer_mem": "would-load"}),
        ("460.91.03", [], {"nv_peer_mem": "failed"}),
        ("465.19.01", ["nv_peer_mem"], {"nvidia_peermem": "failed"}),
    ],
)
def test_the_choice_of_nvidia_peer_memory(warm, version, installed, expected):
    del warm.installed[""]["nvidia_peermem"]
    warm.install(*installed)
    warm.nvidia_version(version)
    assert {
        step.module: step.state for step in warm.decide().state.steps if step.part == "peermem"
    } == expected


def test_never_both_nvidia_peer_modules(warm):
    warm.load("nv_peer_mem")
    assert loads(warm.decide()) == []


def test_a_loaded_module_needs_no_module_tree(warm):
    warm.load("nvidia-peermem")
    warm.remove("/lib/modules")
    assert set(steps(warm.decide()).values()) == {("loaded", "loaded")}


def test_only_whole_names_and_built_ins_count(warm):
    warm.unload("ib_umad", "rdma_ucm")
    warm.load("rdma_ucm_extra", "xrdma_ucm")
    warm.write(f"/lib/modules/{RELEASE}/modules.builtin", "kernel/drivers/infiniband/core/ib-umad.ko")
    assert loads(warm.decide()) == ["rdma_ucm"]


def test_a_missing_part_of_the_rdma_stack_is_named(warm):
    warm.unload("rdma_ucm")
    del warm.installed[""]["rdma_ucm"]
    warm.install("not_rdma_ucm")
    state = warm.decide().state
    assert state.components["mellanox.driver"].message == f"rdma_ucm is not installed for kernel {RELEASE}"
    assert state.components["nvidia.driver"].state == "ready"
    assert state.components["nvidia.peermem"].reason == "after-driver"


def test_an_unreadable_module_list_is_unknown_and_loads_nothing(warm):
    warm.remove("/proc/modules")
    decision = warm.decide()
    assert (steps(decision)["nvidia"], loads(decision)) == (("waiting", "unknown"), [])


def test_hygon_loads_what_is_installed_or_waits_for_its_service(host):
    host.function("0000:37:00.0", "1d94:6210", "0b4000")
    host.load("hycu_pci_fixup_header")
    assert steps(host.decide()) == {"hycu": ("waiting", "loaded-by-others")}
    host.install("hydcu")
    assert loads(host.decide()) == ["hydcu"]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/etc/modprobe.d/a.conf", "# why\r\nblacklist nvidia-peermem\r\n"),
        ("/usr/lib/modprobe.d/a.conf", "install nvidia_peermem \\\n  /bin/false"),
        ("/run/modprobe.d/a.conf", "blacklist a-dependency"),
        ("/proc/cmdline", "ro modprobe.blacklist=nouveau,nvidia_peermem"),
    ],
)
def test_blacklists_cover_the_dependency_closure(warm, path, text):
    warm.install("nvidia_peermem", needs=("nvidia", "a_dependency"))
    warm.write(path, text)
    decision = warm.decide()
    assert (steps(decision)["nvidia_peermem"], loads(decision)) == (("failed", "blacklisted"), [])


def test_a_blacklist_that_is_hidden_or_already_moot_does_not_count(warm):
    warm.install("nvidia_peermem", needs=("nvidia",))
    warm.write("/lib/modprobe.d/a.conf", "blacklist nvidia_peermem")
    warm.write("/etc/modprobe.d/a.conf", "blacklist nvidia")
    warm.write("/etc/modprobe.d/b.conf.disabled", "blacklist nvidia_peermem")
    assert loads(warm.decide()) == ["nvidia_peermem"]


@pytest.mark.parametrize(
    ("driver", "verdict"),
    [("nouveau", ("failed", "held-by-nouveau")), ("vfio-pci", ("skipped", "passthrough"))],
)
def test_cards_that_another_driver_holds_are_left_alone(host, driver, verdict):
    host.install(*NVIDIA)
    host.function("0000:0f:00.0", "10de:20b0", "030200", driver=driver)
    host.function("0000:c4:00.0", "10de:1af1", "068000")
    decision = host.decide()
    assert (steps(decision)["nvidia"], loads(decision)) == (verdict, [])


def test_without_the_peer_api_dmabuf_decides(warm):
    warm.peer_api(False)
    assert steps(warm.decide())["nvidia_peermem"] == ("failed", "peer-api-missing")
    warm.nvidia_version("565.77", open_module=True)
    decision = warm.decide()
    assert steps(decision)["nvidia_peermem"] == ("skipped", "dmabuf")
    assert decision.state.labels["own"]["accelnode.io/gpudirect"] == "dmabuf"
    warm.write("/proc/sys/kernel/osrelease", "5.4.0")
    assert steps(warm.decide())["nvidia_peermem"][0] == "failed"


def test_a_failure_backs_off(warm):
    now, delays = 1000.0, []
    for _ in range(8):
        fail(warm, warm.decide(now=now), "Cannot allocate memory", now)
        decision = warm.decide(now=now)
        assert loads(decision) == []
        delays.append(decision.wake_at - now)
        now = decision.wake_at
    assert delays == [5, 10, 20, 40, 80, 160, 300, 300]


@pytest.mark.parametrize(
    "change",
    [
        lambda host: host.write(f"/lib/modules/{RELEASE}/updates/nvidia-peermem.ko.zst", "rebuilt"),
        lambda host: host.load("ib_core"),
        lambda host: host.write("/etc/modprobe.d/a.conf", "options nvidia-peermem peerdirect_support=1"),
        lambda host: host.boot("second"),
    ],
)
def test_a_hopeless_failure_waits_for_a_change(warm, change):
    fail(warm, warm.decide(), "Invalid argument", 1000.0)
    assert loads(warm.decide(now=1e6)) == []
    change(warm)
    assert loads(warm.decide(now=1e6)) == ["nvidia_peermem"]


def remove_peermem(host, now):
    host.load("nvidia_peermem")
    host.decide(now=now - 1)
    host.unload("nvidia_peermem")
    return host.decide(now=now)


def test_a_removed_module_is_reloaded_once_things_settle(warm):
    decision = remove_peermem(warm, 1000.0)
    assert (steps(decision)["nvidia_peermem"], decision.wake_at) == (("waiting", "settling"), 1005.0)
    assert loads(warm.decide(now=1005.0)) == ["nvidia_peermem"]


@pytest.mark.parametrize(
    ("times", "reason"), [((1000, 1200, 1599), "kept-out"), ((1000, 1200, 1601), "loading")]
)
def test_three_removals_in_ten_minutes_keep_a_module_out(warm, times, reason):
    for now in times:
        remove_peermem(warm, now)
    assert steps(warm.decide(now=9000.0))["nvidia_peermem"][1] == reason


def test_peer_memory_stays_out_while_ofed_is_being_replaced(warm):
    warm.write(sign := "/etc/modprobe.d/blacklist-ofed-modules.conf")
    for now in (1000, 1010, 1020):
        remove_peermem(warm, now)
    decision = warm.decide(now=2000.0)
    assert (loads(decision), decision.state.components["mellanox.driver"].reason) == ([], "installer-at-work")
    warm.remove(sign)
    assert loads(warm.decide(now=2000.0)) == ["nvidia_peermem"]


def test_a_driver_container_is_waited_for_and_its_modprobe_is_used(warm):
    warm.installed[""] = dict.fromkeys(RDMA, ())
    warm.install()
    warm.install(*NVIDIA, "nvidia_peermem", root="/run/nvidia/driver")
    assert warm.decide().state.components["nvidia.driver"].reason == "installer-at-work"
    warm.write("/run/nvidia/validations/.driver-ctr-ready")
    assert warm.decide().actions["nvidia"][0].root == "/run/nvidia/driver"
    warm.install(*NVIDIA, "nvidia_peermem")
    assert warm.decide().actions["nvidia"][0].root == "/"  # the host's own driver wins


def test_what_operators_leave_behind_is_no_driver_root(warm):
    for leftover in (
        "/run/mellanox/drivers/usr/src",
        "/run/nvidia/driver/lib/firmware",
        "/usr/local/nvidia/toolkit",
    ):
        (warm.root / leftover.lstrip("/")).mkdir(parents=True)
    assert [vendor.root for vendor in warm.observe().vendors] == [None, None]


def test_a_module_that_a_rule_renames_is_left_to_modprobe(host):
    host.function("0000:0f:00.0", "10de:20b0", "030200")
    host.install("nvidia_current")
    host.write("/etc/modprobe.d/nvidia.conf", "install nvidia modprobe -i nvidia-current $CMDLINE_OPTS")
    assert loads(host.decide()) == ["nvidia"]


def test_a_cloud_installer_is_waited_for(host):
    host.function("0000:0f:00.0", "10de:20b0", "030200")
    host.write("/usr/local/nvidia/bin/nvidia-smi")
    assert steps(host.decide())["nvidia"] == ("waiting", "loaded-by-others")
    assert steps(host.decide("vendors: {nvidia: {driverRoot: /}}"))["nvidia"] == ("failed", "not-installed")


def test_parameters_reach_the_load(warm):
    config = "vendors: {nvidia: {moduleParameters: {nvidia-peermem: {peerdirect_support: 1}}}}"
    assert warm.decide(config).actions["nvidia"][0].parameters == ("peerdirect_support=1",)
