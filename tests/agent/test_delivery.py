"""The three ways in which the driver's files reach a container: CDI, mounts, and the vendor's runtime."""

import pytest
from msgspec.structs import replace

from probes.runtime import Runtime
from tests.support.allocation import (
    GPU,
    answer,
    env,
    findings,
    install_debian,
    install_library,
    install_nvidia,
    nodes,
    served,
)
from tests.support.host import uuid_of

PLAIN = Runtime("containerd", "1.7.24", "/run/containerd/containerd.sock", cdi=False, handlers=("runc",))
CDI = replace(PLAIN, cdi=True)
WRAPPED = replace(CDI, handlers=("runc", "nvidia"), default_handler="nvidia")
OWN_NODES = {"nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}


@pytest.fixture
def gpu(host):
    host.add_gpu()
    install_nvidia(host)
    return host


def given(host, delivery="auto", **situation):
    return answer(served(host, f"allocation: {{delivery: {delivery}}}", **situation), GPU, uuid_of(0))


def way(answer):
    assert not (answer.cdi_devices and answer.mounts)
    return "cdi" if answer.cdi_devices else "mounts" if answer.mounts else "runtime"


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({"runtime": CDI}, "cdi"),
        ({"runtime": replace(CDI, cdi_directories=("/etc/cdi", "/var/run/cdi/"))}, "cdi"),
        ({"runtime": PLAIN}, "mounts"),
        ({"runtime": None}, "mounts"),
        ({"runtime": replace(CDI, cdi=None)}, "mounts"),
        ({"runtime": replace(CDI, cdi_directories=("/etc/cdi",))}, "mounts"),
        ({"runtime": CDI, "cdi_directory": "/opt/cdi"}, "mounts"),
        ({"runtime": CDI, "cdi_directory": None}, "mounts"),
        ({"runtime": replace(WRAPPED, default_handler="runc")}, "cdi"),
        ({"runtime": WRAPPED}, "runtime"),
        ({"runtime": replace(CDI, default_program="/opt/bin/nvidia-container-runtime")}, "runtime"),
    ],
)
def test_auto_uses_cdi_only_where_it_is_known_to_work(gpu, situation, expected):
    assert way(given(gpu, **situation)) == expected


@pytest.mark.parametrize("delivery", ["cdi", "mounts", "runtime"])
def test_each_way_names_the_gpus_nodes_to_runc_and_no_nics(gpu, delivery):
    gpu.add_nic()
    found = given(gpu, delivery, runtime=CDI)
    assert (way(found), nodes(found)) == (delivery, OWN_NODES)
    assert "infiniband" not in repr(served(gpu).specs["nvidia"])


@pytest.mark.parametrize("delivery", ["cdi", "mounts", "runtime"])
def test_an_answer_can_be_replayed_under_another_driver(gpu, delivery):
    before = given(gpu, delivery, runtime=CDI)
    gpu.boot("second")
    install_nvidia(gpu, "570.133.20")
    gpu.nvidia_version("570.133.20")
    assert given(gpu, delivery, runtime=CDI) == before


def test_cdi_names_the_card_once_in_the_field_and_in_the_annotation(gpu):
    state = served(gpu, "vendors: {nvidia: {replicas: 2}}", runtime=CDI)
    found, name = (
        answer(state, GPU, f"{uuid_of(0)}::0", f"{uuid_of(0)}::1"),
        f"accelnode.io/nvidia={uuid_of(0)}",
    )
    assert [device.name for device in found.cdi_devices] == [name]
    assert [(pair.key, pair.value) for pair in found.annotations] == [("cdi.k8s.io/accelnode_nvidia", name)]
    assert uuid_of(0) in state.specs["nvidia"].devices[0].names


def test_mounts_are_read_only_and_hold_the_sonames(gpu):
    mounts = {mount.container_path: mount.read_only for mount in given(gpu, "mounts").mounts}
    assert mounts.keys() >= {"/usr/lib64/libcuda.so.1", "/usr/lib64/libnvidia-ml.so.1", "/usr/bin/nvidia-smi"}
    assert all(mounts.values())


def test_an_installed_vendor_runtime_is_told_to_add_nothing_unless_it_delivers(gpu):
    gpu.write("/usr/bin/nvidia-container-runtime")
    values = [env(given(gpu, runtime=each))["NVIDIA_VISIBLE_DEVICES"] for each in (CDI, PLAIN, WRAPPED)]
    assert values == ["void", "void", uuid_of(0)]


def test_cambricons_runtime_is_asked_by_number(host):
    host.add_mlu("0000:4f:00.0", 3)
    host.add_mlu("0000:50:00.0", 5)
    install_library(host, "/usr/lib64", "libcndev.so")
    found = answer(
        served(host, "allocation: {delivery: runtime}"), "cambricon.com/mlu", "0000:50:00.0", "0000:4f:00.0"
    )
    assert (env(found), way(found)) == ({"CAMBRICON_VISIBLE_DEVICES": "3,5"}, "runtime")


@pytest.mark.parametrize(
    ("delivery", "runtime", "expected"),
    [
        ("auto", PLAIN, {}),
        ("cdi", CDI, {}),
        ("cdi", PLAIN, {"cdi-disabled": "error"}),
        ("runtime", WRAPPED, {}),
        ("runtime", PLAIN, {"runtime-missing": "error"}),
        ("runtime", replace(WRAPPED, default_handler="runc"), {"runtime-not-default": "warning"}),
    ],
)
def test_doctor_reports_a_runtime_that_cannot_deliver(gpu, delivery, runtime, expected):
    state = served(gpu, f"allocation: {{delivery: {delivery}}}", runtime=runtime)
    assert {each.code: each.severity for each in state.findings if each.subject == "nvidia"} == expected


def test_a_node_that_opts_out_of_the_toolkit_is_left_to_the_vendors_runtime(gpu):
    label = "accelnode.io/deploy.nvidia.container-toolkit"
    gpu.memory = replace(gpu.memory, node_labels={label: "false"})
    assert way(given(gpu, runtime=CDI)) == "runtime"
    assert label in findings(served(gpu, runtime=CDI))["runtime-missing"].remedy


def test_a_vendor_without_libraries_needs_no_runtime(host):
    host.add_dcu()
    assert "runtime-missing" not in findings(served(host, "allocation: {delivery: runtime}", runtime=PLAIN))


def test_doctor_says_when_containers_get_no_library(host):
    host.add_gpu()
    host.write("/usr/bin/nvidia-smi")
    assert "were not found" in findings(served(host, runtime=CDI))["libraries-missing"].evidence
    install_nvidia(host, root="/opt/550.54.15", libraries="/lib64")
    config = "vendors: {nvidia: {driverRoot: /opt/550.54.15}}"
    assert "Enable CDI" in findings(served(host, config, runtime=PLAIN))["libraries-missing"].remedy
    assert "libraries-missing" not in findings(served(host, config, runtime=CDI))


def test_mounts_point_triton_at_libcuda(gpu):
    found = given(gpu, "mounts")
    assert f"{env(found)['TRITON_LIBCUDA_PATH']}/libcuda.so.1" in {
        each.container_path for each in found.mounts
    }


@pytest.mark.parametrize("runtime", [PLAIN, None])
def test_doctor_says_what_mounts_leave_out_and_what_that_breaks(host, runtime):
    host.add_gpu()
    install_debian(host)
    finding = findings(served(host, runtime=runtime))["libraries-left-out"]
    assert "libnvidia-rtcore.so.550.54.15" in finding.evidence
    assert ("OptiX" in finding.evidence, "CUDA Tile" in finding.evidence) == (True, False)
    assert "libcuda" not in finding.evidence
    assert "`accelnode runtime configure --restart`" in finding.remedy
    assert findings(served(host, runtime=CDI)) == findings(host.decide().state) == {}
