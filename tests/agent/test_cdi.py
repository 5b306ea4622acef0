"""CDI specs: what they hold, and who writes them when."""

import json
import platform
import re

import pytest

from agent.local.cdi import spec_json
from tests.support.agent import accelnode
from tests.support.allocation import LIBRARIES, findings, install_library, install_nvidia
from tests.support.host import uuid_of
from tests.support.waiting import becomes, eventually


@pytest.fixture
def gpus(host):
    host.add_gpu("0000:0f:00.0", 1)
    host.add_gpu("0000:47:00.0", 0)
    install_nvidia(host)
    return host


def specs(host, config=""):
    return {name: spec and spec_json(spec) for name, spec in host.decide(config).state.specs.items()}


def nodes(part):
    return [node["path"].removeprefix("/dev/") for node in part["containerEdits"].get("deviceNodes", ())]


def devices(spec):
    return {device["name"]: nodes(device) for device in spec["devices"]}


def mounts(spec):
    return {mount["containerPath"]: mount["hostPath"] for mount in spec["containerEdits"].get("mounts", ())}


def test_a_gpu_goes_by_index_address_and_uuid(gpus):
    spec = specs(gpus)["nvidia"]
    assert devices(spec) == {
        **{name: ["nvidia1"] for name in ("0", "0000:0f:00.0", uuid_of(1))},
        **{name: ["nvidia0"] for name in ("1", "0000:47:00.0", uuid_of(0))},
        "all": ["nvidia1", "nvidia0"],
    }
    assert nodes(spec) == ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]


def test_libraries_are_loadable_by_soname_in_debian_and_rhel_images_without_a_hook(gpus):
    spec = specs(gpus)["nvidia"]
    for directory in ("/usr/lib64", f"/usr/lib/{platform.machine()}-linux-gnu"):
        assert mounts(spec)[f"{directory}/libcuda.so.1"] == f"{LIBRARIES}/libcuda.so.1"
    assert set(spec["containerEdits"]) == {"deviceNodes", "mounts", "env"}
    assert spec["containerEdits"]["env"] == ["TRITON_LIBCUDA_PATH=/usr/lib64"]
    assert mounts(spec)["/usr/local/nvidia/lib64/libcuda.so.1"] == f"{LIBRARIES}/libcuda.so.1"
    assert {mount["options"][0] for mount in spec["containerEdits"]["mounts"]} == {"ro"}


def test_every_vendor_has_a_spec_that_a_strict_reader_takes(gpus):
    gpus.add_nic()
    gpus.add_mlu()
    gpus.add_dcu()
    gpus.add_spu(node="spu0")
    install_library(gpus, "/usr/local/neuware/lib64", "libcndev.so.6.5.52", "libcndev.so")
    install_library(gpus, "/usr/lib", "libmfml.so")
    gpus.write("/usr/bin/cnmon")
    gpus.write("/usr/bin/mx-smi")
    found = {name: spec for name, spec in specs(gpus).items() if spec}
    assert {name: (devices(spec)["0"], nodes(spec)) for name, spec in found.items() if name != "nvidia"} == {
        "mellanox": (["infiniband/uverbs0", "infiniband/umad0"], ["infiniband/rdma_cm"]),
        "cambricon": (["cambricon_dev0", "cambricon_ipcm0"], ["cambricon_ctl"]),
        "hygon": (["dri/card1", "dri/renderD128"], ["kfd"]),
        "moffett": (["spu0"], []),
    }
    assert "mlx5_0" in devices(found["mellanox"])
    assert mounts(found["cambricon"]).keys() >= {"/usr/lib64/libcndev.so", "/usr/bin/cnmon"}
    assert mounts(found["moffett"]).keys() >= {"/usr/lib64/libmfml.so", "/usr/bin/mx-smi"}
    assert mounts(found["hygon"]) == {"/opt/hyhal": "/opt/hyhal"}
    for name, spec in found.items():
        assert (spec["cdiVersion"], spec["kind"]) == ("0.5.0", f"accelnode.io/{name}")
        assert len(devices(spec)) == len(spec["devices"])
        assert all(re.fullmatch(r"[^\W_]([-\w.:]*[^\W_])?", each) for each in devices(spec))


def test_a_spec_holds_no_device_number_that_could_go_stale(gpus):
    gpus.write("/dev/nvidia-uvm", "509:0")
    before = specs(gpus)["nvidia"]
    gpus.write("/proc/devices", "Character devices:\n195 nvidia\n510 nvidia-uvm")
    assert specs(gpus)["nvidia"] is None
    gpus.write("/dev/nvidia-uvm", "510:0")
    assert specs(gpus)["nvidia"] == before


def test_a_container_is_never_described_without_a_node_that_it_needs(gpus):
    gpus.add_dcu()
    gpus.remove("/dev/dri/renderD128")
    gpus.remove("/dev/nvidia-uvm")
    assert not any(specs(gpus).values())


def test_excluding_a_card_does_not_renumber_the_others(gpus):
    found = devices(specs(gpus, "vendors: {nvidia: {exclude: 0f:00.0}}")["nvidia"])
    assert found == {name: ["nvidia0"] for name in ("1", "0000:47:00.0", uuid_of(0), "all")}


def test_the_agent_follows_a_driver_upgrade_in_its_spec_and_in_the_vendors_kind(gpus, agent, short_path):
    directory = short_path / "cdi"
    accelnode("cdi", "generate", *agent.common[:2], "--cdi-dir", directory, "--vendor-kinds")
    own, copy = directory / "accelnode.io-nvidia.json", directory / "accelnode.io-nvidia.compat.json"
    agent.start("--cdi-dir", directory)
    install_nvidia(gpus, "570.133.20")
    becomes(own.exists, False)  # the libraries are newer than the loaded driver
    gpus.nvidia_version("570.133.20")
    eventually(lambda: "570.133.20" in copy.read_text())
    assert "550.54.15" not in own.read_text()
    assert json.loads(copy.read_text()) == json.loads(own.read_text()) | {"kind": "nvidia.com/gpu"}


def test_generate_writes_what_it_reports_and_says_what_it_could_not(gpus, tmp_path):
    gpus.add_mlu(ready=False)
    gpus.add_dcu()
    (tmp_path / "config.yaml").write_text("vendors: {hygon: {resourceName: hygon.com/hcu}}")
    options = "--host-root", gpus.root, "--cdi-dir", tmp_path / "cdi", "--config", tmp_path / "config.yaml"
    done = accelnode("cdi", "generate", *options, "--vendor-kinds", "-o", "json")
    written = {str(path): json.loads(path.read_text()) for path in (tmp_path / "cdi").iterdir()}
    assert {each["path"]: each["spec"] for each in json.loads(done.stdout)["specs"]} == written
    kinds = {"accelnode.io/nvidia", "nvidia.com/gpu", "accelnode.io/hygon", "hygon.com/hcu"}
    assert {spec["kind"] for spec in written.values()} == kinds
    assert (done.returncode, "no spec for cambricon" in done.stderr) == (1, True)


def test_a_dry_run_and_a_snapshot_write_nothing(gpus, tmp_path):
    command = "cdi", "generate", "nvidia", "--host-root", gpus.root
    dry = accelnode(*command, "--dry-run", "--cdi-dir", tmp_path / "cdi")
    assert (dry.returncode, f"accelnode.io/nvidia={uuid_of(0)}" in dry.stdout) == (0, True)
    plain = accelnode(*command)
    assert (plain.returncode, "give --cdi-dir" in plain.stderr) == (1, True)
    assert not list(tmp_path.rglob("cdi"))


def test_a_gpu_has_its_own_dri_nodes(gpus):
    for name in ("card1", "renderD128"):
        gpus.write(f"/sys/devices/pci0000:0f/0000:0f:00.0/drm/{name}/uevent")
        gpus.write(f"/dev/dri/{name}")
    gpus.write("/dev/dri/card0")
    found = devices(specs(gpus)["nvidia"])
    assert (found["0"], found["1"]) == (["nvidia1", "dri/card1", "dri/renderD128"], ["nvidia0"])


def test_nothing_is_mounted_inside_a_directory_that_is_mounted_whole(host):
    host.add_gpu()
    install_nvidia(host, root="/usr/local/nvidia", libraries="/lib64")
    targets = mounts(specs(host)["nvidia"])
    assert [target for target in targets if target.startswith("/usr/local/nvidia")] == ["/usr/local/nvidia"]


def test_generate_says_that_a_spec_lacks_libcuda(gpus, tmp_path):
    gpus.remove(f"{LIBRARIES}/libcuda.so.550.54.15")
    errors = accelnode("cdi", "generate", "--host-root", gpus.root, "--cdi-dir", tmp_path / "cdi").stderr
    assert f"warning: {LIBRARIES}/libcuda.so.1 is a link to" in errors
    assert "which were not found: libcuda.so.1" in errors
    assert "TRITON" not in (tmp_path / "cdi/accelnode.io-nvidia.json").read_text()


HOOK, HOOKS = "/usr/bin/nvidia-cdi-hook", "vendors: {nvidia: {cdiHooks: true}}"


def install_hook(host, version):
    host.write(HOOK, f'\0build\t-ldflags="-X example/internal/info.version={version}"\0')


def test_the_vendors_hooks_run_only_by_opt_in_and_with_variables_of_their_own(gpus):
    install_hook(gpus, "1.20.0")
    assert "hooks" not in specs(gpus)["nvidia"]["containerEdits"]
    spec = specs(gpus, HOOKS)["nvidia"]
    assert [(hook["path"], hook["args"], hook["env"]) for hook in spec["containerEdits"]["hooks"]] == [
        (HOOK, ["nvidia-cdi-hook", *arguments], ["NVIDIA_CTK_DEBUG=false"])
        for arguments in (
            ("enable-cuda-compat", "--host-driver-version=550.54.15"),
            ("update-ldcache", "--folder", "/usr/lib64"),
        )
    ]
    assert not [target for target in mounts(spec) if target.startswith("/usr/local/nvidia")]


@pytest.mark.parametrize(
    ("version", "said"),
    [
        (None, "not installed"),
        ("1.17.8", "is 1.17.8"),
        ("1.19.1-rc.1", "escape"),
        ("unknown", "unknown release"),
    ],
)
def test_hooks_that_may_let_a_container_escape_are_not_used(gpus, version, said):
    if version:
        install_hook(gpus, version)
    assert specs(gpus, HOOKS) == specs(gpus)
    assert said in findings(gpus.decide(HOOKS).state)["cdi-hooks-unused"].evidence
