"""The agent on NVIDIA's real driver and libraries. Each test builds on the one before."""

import json
import re
import shlex
from pathlib import PurePosixPath

import pytest

from tests.lab.machine import becomes, command_in, soon
from tests.lab.nvidia_guest import ADDRESS, GPU, NvidiaControlPlane, NvidiaGuest
from tests.lab.prepare_nvidia import COMPAT, CUDA_PATH, MESA_GLX, NEWER_COMPAT, VERSION

TREE = "/lib/modules/$(uname -r)"
INIT_FAILED = f"NVRM: GPU {ADDRESS}: RmInitAdapter failed!"
CUDA_OF = {VERSION: "12040", COMPAT: "12090", NEWER_COMPAT: "13020"}  # as cuDriverGetVersion gives it
DELIVERIES = "cdi", "mounts"


def python(code):
    return f"python3 -c {shlex.quote(f'import ctypes as c; {code}')}"


CUDA_VERSION = python("v = c.c_int(); c.CDLL('libcuda.so.1').cuDriverGetVersion(c.byref(v)); print(v.value)")
NVML = python(
    "n, v = c.CDLL('libnvidia-ml.so.1'), c.create_string_buffer(80); status = n.nvmlInit_v2();"
    "n.nvmlSystemGetDriverVersion(v, 80); print('nvml', status, v.value.decode())"
)
TRITON = python(
    "from triton.backends.nvidia.driver import libcuda_dirs; v = c.c_int();"
    "c.CDLL(libcuda_dirs()[0] + '/libcuda.so.1').cuDriverGetVersion(c.byref(v)); print(v.value)"
)


@pytest.fixture(scope="module")
def node(loopback, tmp_path_factory):
    with NvidiaControlPlane.beside(tmp_path_factory.mktemp("nvidia-cluster")) as cluster:
        cluster.grant_agents()
        guest = NvidiaGuest(tmp_path_factory.mktemp("nvidia-guest"), cluster)
        try:
            guest.join()
            yield guest
            print(guest.sh("journalctl -u accelnode -n 60 --no-pager; dmesg | tail -n 30"))
        finally:
            guest.stop()


def test_a_cold_boot_loads_debians_modules_and_registers_with_the_kubelet(node):
    assert not {name for name in (*node.cold["modules"], *node.cold["dev"]) if "nvidia" in name}
    becomes(lambda: node.reason("nvidia.driver"), "verified")
    assert node.modules() >= {"nvidia", "nvidia_uvm"}
    uvm = re.search(r"(\d+) nvidia-uvm", node.sh("cat /proc/devices"))[1]
    numbers = node.sh("stat -c %Hr:%Lr /dev/nvidia{0,ctl,-uvm,-uvm-tools}").split()
    assert numbers == ["195:0", "195:255", f"{uvm}:0", f"{uvm}:1"]
    assert "set up /dev/nvidiactl" in node.sh("journalctl -u accelnode")  # by us, not nvidia-modprobe
    expected = {
        "accelnode.io/nvidia.driver-version": VERSION,
        "accelnode.io/nvidia.wait": "false",
        "accelnode.io/nvidia.reload-pending": "false",
        "nvidia.com/cuda.driver-version.full": VERSION,
        "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB",
    }
    becomes(lambda: {key: node.cluster.labels().get(key) for key in expected}, expected)
    becomes(lambda: node.cluster.node()["status"]["capacity"].get(GPU), "1")


def test_the_peermem_that_dkms_built_without_ofed_is_a_stub(node):
    becomes(lambda: node.reason("nvidia.peermem"), "built-without-peer-api")
    verdict = node.component("nvidia.peermem")
    assert verdict["remedy"] == "Rebuild the accelerator's driver now that the RDMA stack has the API."
    assert "could not insert 'nvidia_current_peermem': Invalid argument" in verdict["evidence"][0]


def test_the_card_that_cannot_initialise_is_never_offered(node):
    becomes(lambda: node.reason("nvidia.health"), "device-fault")
    soon(lambda: INIT_FAILED in node.findings()["device-fault"]["evidence"])
    assert node.reason("nvidia.metrics") == "none-listed"
    assert node.allocatable()[GPU] == "0"
    assert "serving 1 of 1" not in node.sh("journalctl -u accelnode")


def test_check_fails_with_the_drivers_own_error(node):
    status, output, _ = node.attempt("accelnode check --timeout 4m -o json")
    (context,) = (each for each in json.loads(output)["checks"] if each["name"] == "context")
    assert (status, context["subject"], context["result"]) == (1, ADDRESS, "fail")
    assert context["measured"] == "cuInit: CUDA_ERROR_UNKNOWN, unknown error (999)"
    assert f"libcuda.so.{VERSION}" in context["evidence"]


def test_the_real_nvidia_smi_takes_the_remedy_and_a_failed_reset_clears_nothing(node):
    command = command_in(node.findings()["device-fault"])
    said = node.sh(command).splitlines()
    assert (said[1:], node.status()["holds"]) == (["No devices were found", "nvidia is released."], [])
    becomes(lambda: node.reason("nvidia.metrics"), "none-listed")


def test_doctor_reports_the_kernel_line_that_its_own_scan_caused(node):
    node.sh("systemctl stop accelnode; dmesg --clear")
    try:
        # Give doctor a fresh state, whose log cursor is past every kernel line so far.
        last = node.sh("dd if=/dev/kmsg iflag=nonblock 2>/dev/null | grep -o '^[0-9]*,[0-9]*' | tail -n 1")
        boot = {
            "id": node.boot_id(),
            "log": {"next": int(last.split(",")[1]) + 1},
        }
        node.write("/tmp/fresh/state.json", json.dumps({"formatVersion": 1, "boot": boot}))
        findings = node.json("doctor --state-dir /tmp/fresh")["findings"]
    finally:
        node.sh("systemctl start accelnode")
    (fault,) = (each for each in findings if each["subject"] == ADDRESS and each["severity"] == "error")
    assert INIT_FAILED in fault["evidence"]
    assert "NVML does not list it" in fault["evidence"]


def test_a_reload_names_both_versions(node):
    status, output, _ = node.attempt("accelnode reload nvidia --dry-run")
    assert (status, output.splitlines()[0]) == (0, f"nvidia: {VERSION} -> {VERSION}")
    node.offer_the_gpu("cdi")
    node.sh("modprobe nvidia-drm")  # the reload must unload it, then load it by its install rule
    before = node.sh("stat -c %i /sys/module/nvidia")
    assert node.sh("accelnode reload nvidia").endswith(f"done: {VERSION} is loaded and verified")
    assert node.sh("stat -c %i /sys/module/nvidia") != before
    assert node.modules() >= {"nvidia", "nvidia_uvm", "nvidia_modeset", "nvidia_drm"}


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_nvidia_smi_runs_and_nvml_initialises_in_a_pod(node, delivery):
    node.offer_the_gpu(delivery)
    output = node.run_pod("slim:lab", f"ls /dev/nvidia0; nvidia-smi -L || :; {NVML}")
    assert output.splitlines() == ["/dev/nvidia0", "No devices found.", f"nvml 0 {VERSION}"]


@pytest.mark.parametrize("image", ["slim:lab", "cuda:lab"])
@pytest.mark.parametrize("delivery", DELIVERIES)
def test_triton_finds_the_hosts_libcuda(node, delivery, image):
    node.offer_the_gpu(delivery)
    assert node.run_pod(image, TRITON) == CUDA_OF[VERSION]


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_a_compat_libcuda_is_used_only_when_the_pod_asks_for_it(node, delivery):
    node.offer_the_gpu(delivery)
    script = f"ldconfig -p | grep -o '/.*/libcuda.so.1'; {CUDA_VERSION}"
    assert node.run_pod("cached:lab", script).split() == [
        "/usr/local/cuda/compat/libcuda.so.1",
        CUDA_OF[VERSION],
    ]
    asking = [{"name": "LD_LIBRARY_PATH", "value": "/usr/local/cuda/compat:/usr/local/nvidia/lib64"}]
    assert node.run_pod("cuda:lab", CUDA_VERSION, env=asking) == CUDA_OF[COMPAT]


def test_doctor_says_what_mounts_leave_out(node):
    node.offer_the_gpu("mounts")
    finding = node.findings()["libraries-left-out"]
    assert f"libnvidia-gpucomp.so.{VERSION}" in finding["evidence"]
    assert {"OptiX", "Vulkan"} <= set(re.findall(r"\w+", finding["evidence"]))
    assert "accelnode runtime configure --restart" in finding["remedy"]
    node.offer_the_gpu("cdi")
    assert not [code for code in node.findings() if re.search("librar|file|rule", code)]


def test_every_file_of_the_packages_arrives_and_the_loaders_find_the_driver(node):
    node.offer_the_gpu("cdi")
    # Take the expected files from dpkg's database, which the agent does not read.
    packaged = node.sh(
        "dpkg-query --search '*libnv*' '*libcuda*' '*_nvidia*' '*nvidia_*.json' '*nvidia.icd' '*gsp_*'"
    )
    drivers = (line for line in packaged.splitlines() if not line.startswith("slurm"))  # it has gpu_nvidia.so
    names = {PurePosixPath(line.split()[-1]).name for line in drivers}
    names = {name for name in names if re.search(r"\.so\b|\.(json|icd|bin)$", name)}
    assert len(names) > 45
    names |= {
        "nvoptix.bin",
        "nvidia-smi",
        "nvidia-cuda-mps-server",
        "libGLX_indirect.so.0",
        "nvidia-drm_gbm.so",
    }
    vulkan = python(
        "c.CDLL('libvulkan.so.1').vkEnumerateInstanceExtensionProperties(None, c.byref(c.c_int()), None)"
    )
    opencl = python("c.CDLL('libOpenCL.so.1').clGetPlatformIDs(0, None, c.byref(c.c_int()))")
    script = f"""
        cut -d ' ' -f 5 /proc/mounts /proc/self/mountinfo; cat /{MESA_GLX}; ls /dev/nvidia-modeset
        (export LD_DEBUG=libs; {vulkan}; {opencl}) 2>&1 | grep -o 'calling init: .*nvidia.*'
        true"""
    output = node.run_pod("slim:lab", script)
    lines = output.splitlines()
    assert names - {PurePosixPath(line).name for line in lines} == set()
    assert {
        "/etc/vulkan/icd.d/nvidia_icd.json",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        "Mesa's",
    } <= {*lines}
    started = {PurePosixPath(line).name for line in lines if line.startswith("calling init")}
    assert started >= {"libGLX_nvidia.so.0", f"libnvidia-glcore.so.{VERSION}", "libnvidia-opencl.so.1"}


def test_podman_and_docker_as_the_manual_says(node):
    smi = "--rm --network=none --device accelnode.io/nvidia=0 busybox:lab nvidia-smi -L"
    node.sh("systemctl stop accelnode kubelet; rm /run/cdi/*; accelnode cdi generate")
    node.sh("podman load --input /opt/busybox.tar")
    assert node.attempt(f"podman run {smi}")[1].strip() == "No devices found."

    node.write("/etc/docker/daemon.json", json.dumps({"bridge": "none", "iptables": False}))
    node.sh("systemctl start docker; docker load --input /opt/busybox.tar")
    assert "could not select device driver" in node.attempt(f"docker run {smi}")[2]
    assert node.sh("accelnode runtime configure --runtime docker --restart").endswith("runs with CDI on.")
    assert node.attempt(f"docker run {smi}")[1].strip() == "No devices found."


def test_an_older_compat_libcuda_in_the_images_cache_loses_to_the_hosts(node):
    """conda-forge has no compat libcuda older than Debian's driver, so a newer one poses as the host's."""
    run = f"podman run --rm --network=none --env {CUDA_PATH}"
    node.write("/tmp/newer.yaml", "{vendors: {nvidia: {driverRoot: /opt/newer}}, metrics: {enabled: false}}")
    node.sh(
        f"""
        mkdir /opt/newer /tmp/cached; cd /opt/newer; mv ../{NEWER_COMPAT} lib64; echo {NEWER_COMPAT} >version
        nvml=lib64/libnvidia-ml.so; touch $nvml.{NEWER_COMPAT}; ln -sr $nvml.{NEWER_COMPAT} $nvml.1
        unshare --mount sh -ec 'mount --bind version /sys/module/nvidia/version
            accelnode cdi generate nvidia --config /tmp/newer.yaml'
        ctr -n k8s.io images mount --rw docker.io/library/cached:lab /tmp/cached
        """
    )
    assert node.sh(f"{run} --rootfs /tmp/cached {CUDA_VERSION}") == CUDA_OF[COMPAT]
    assert (
        node.sh(f"{run} --device accelnode.io/nvidia=0 --rootfs /tmp/cached {CUDA_VERSION}")
        == CUDA_OF[NEWER_COMPAT]
    )


def test_a_missing_build_is_not_planned_and_a_missing_dependency_is_no_mismatch(node):
    def first_step(command):
        return next(step for step in node.json(command)["modules"] if step["name"] == "nvidia")

    node.unload(
        "nvidia_drm",
        "nvidia_modeset",
        "nvidia_uvm",
        "nvidia",
        "drm_ttm_helper",
        "ttm",
        "drm_kms_helper",
        "drm",
    )
    node.sh(f"mv {TREE}/updates/dkms /opt; rm $(modinfo -n drm); depmod")
    step = first_step("load nvidia --dry-run")
    assert (step["reason"], "nvidia_current" in step["message"]) == ("not-installed", True)

    node.sh(f"mv /opt/dkms {TREE}/updates; depmod")
    step = first_step("load nvidia")
    assert (step["reason"], "linux-modules-extra" in step["remedy"]) == ("missing-dependency", True)
    assert any(re.search(r"Unknown symbol drm_\w+ \(err -2\)", line) for line in step["evidence"])

    node.sh("insmod /opt/other_drm/drm.ko")
    step = first_step("load nvidia")
    assert step["reason"] == "symbol-mismatch"
    assert "nvidia: Unknown symbol drm_gem_object_free (err -22)" in step["evidence"]
