"""The driver's files, wherever its installer has put them."""

import os

import pytest

from probes.file_search import Unusable
from probes.observer import Observer
from probes.root import HostRoot
from tests.support.allocation import LIBRARIES, findings, install_debian, install_library, install_nvidia
from tests.support.host import PROFILES
from tests.support.waiting import eventually

VERSION = "550.54.15"


def files(host, config=""):
    return {file.container_path: file for file in host.observe(config).vendors[0].files}


def libraries(host, config=""):
    """The libraries, by the name that a container's loader sees."""
    return {
        path.removeprefix("/usr/lib64/"): (file.host_path, file.lasting)
        for path, file in files(host, config).items()
        if path.startswith("/usr/lib64/")
    }


def test_every_name_of_the_loaded_release_and_no_other_file(host):
    host.add_gpu()
    install_nvidia(host)
    install_library(host, f"{LIBRARIES}/vdpau", f"libvdpau_nvidia.so.{VERSION}", "libvdpau_nvidia.so.1")
    install_library(host, LIBRARIES, "libcudart.so.12.4.1", "libcudart.so.12")
    host.write(f"{LIBRARIES}/libcuda.so.535.104.05")
    install_library(host, "/usr/lib", f"libnvidia-32bit.so.{VERSION}")
    install_library(host, "/usr/lib", f"libcuda.so.{VERSION}", "libcuda.so.1")
    lasting = "libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-nvvm.so.4"
    versioned = "libcuda", "libnvidia-ml", "libnvidia-nvvm", "vdpau/libvdpau_nvidia"
    assert libraries(host) == {
        name: (f"{LIBRARIES}/{name}", VERSION not in name)
        for name in (*lasting, "vdpau/libvdpau_nvidia.so.1", *(f"{stem}.so.{VERSION}" for stem in versioned))
    }


def test_programs_firmware_and_sockets(host):
    host.add_gpu()
    install_nvidia(host)
    host.write("/run/nvidia-persistenced/socket")
    host.write("/lib/firmware/nvidia/535.104.05/gsp_ga10x.bin")
    assert {path: (f.lasting, f.socket) for path, f in files(host).items() if ".so" not in path} == {
        "/usr/bin/nvidia-smi": (True, False),
        f"/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin": (False, False),
        "/run/nvidia-persistenced/socket": (False, True),
    }


def test_a_link_from_the_loaders_directory_outlasts_a_versioned_directory(host):
    host.add_gpu()
    install_nvidia(host, libraries=f"/opt/nvidia/{VERSION}")
    host.link("/usr/lib64/libnvidia-ml.so.1", f"/opt/nvidia/{VERSION}/libnvidia-ml.so.1")
    found = libraries(host)
    assert found["libnvidia-ml.so.1"] == ("/usr/lib64/libnvidia-ml.so.1", True)
    assert found["libcuda.so.1"] == (f"/opt/nvidia/{VERSION}/libcuda.so.{VERSION}", False)


def test_a_driver_containers_absolute_link_is_resolved_inside_it(host):
    host.add_gpu()
    root = "/run/nvidia/driver"
    install_nvidia(host, root=root)
    host.write(f"{root}/dev/null")
    host.remove(f"{root}{LIBRARIES}/libcuda.so")
    (host.root / f"{root}{LIBRARIES}/libcuda.so".lstrip("/")).symlink_to(f"{LIBRARIES}/libcuda.so.1")
    found = libraries(host, f"vendors: {{nvidia: {{driverRoot: {root}}}}}")
    assert found["libcuda.so.1"] == (f"{root}{LIBRARIES}/libcuda.so.1", True)
    assert found["libcuda.so"] == (f"{root}{LIBRARIES}/libcuda.so.{VERSION}", False)


@pytest.mark.parametrize("mount_points", [(), ("dev", "proc", "sys", "tmp")])
def test_a_clouds_prefix(host, mount_points):
    host.add_gpu()
    install_nvidia(host, root="/usr/local/nvidia", libraries="/lib64", programs="/bin")
    host.write(icd := "/usr/local/nvidia/share/vulkan/icd.d/nvidia_icd.json")
    for name in mount_points:
        (host.root / "usr/local/nvidia" / name).mkdir()
    assert host.observe().vendors[0].library.root == "/"  # where NVML finds /dev and /proc
    found = files(host)
    assert found["/etc/vulkan/icd.d/nvidia_icd.json"].host_path == icd
    assert found["/usr/lib64/libcuda.so.1"].host_path == "/usr/local/nvidia/lib64/libcuda.so.1"
    assert found["/usr/bin/nvidia-smi"].host_path == "/usr/local/nvidia/bin/nvidia-smi"


def test_a_link_keeps_its_name_when_its_target_is_elsewhere(host):
    host.add_mlu()
    install_library(host, "/opt/driver", "libcndev.so.6.5.52")
    host.link("/usr/lib64/libcndev.so", "/opt/driver/libcndev.so.6.5.52")
    assert libraries(host) == {
        "libcndev.so": ("/usr/lib64/libcndev.so", True),
        "libcndev.so.6.5.52": ("/opt/driver/libcndev.so.6.5.52", False),
    }


def test_debians_two_directories_and_all_that_is_not_a_library(host):
    host.add_gpu()
    install_debian(host)
    install_library(host, "/usr/lib/i386-linux-gnu", f"libnvidia-32bit.so.{VERSION}")
    host.write("/etc/ld.so.conf.d/i386.conf", "/usr/lib/i386-linux-gnu")
    host.write("/usr/share/vulkan/icd.d/radeon_icd.json")
    found = libraries(host)
    on_disk = {path.name for path in (host.root / LIBRARIES[1:]).rglob("lib*")}
    added = {"libcuda.so", "libGLX_indirect.so.0", "gbm/nvidia-drm_gbm.so", "vdpau/libvdpau_nvidia.so.1"}
    assert found.keys() == on_disk | added
    assert found["libcuda.so"] == found["libcuda.so.1"] == (f"{LIBRARIES}/libcuda.so.1", True)
    assert found["gbm/nvidia-drm_gbm.so"] == (f"{LIBRARIES}/libnvidia-allocator.so.1", True)
    assert found["libnvidia-egl-wayland.so.1.1.18"][1] is False
    assert {path: file.host_path for path, file in files(host).items() if not file.library} == {
        "/usr/bin/nvidia-smi": "/usr/bin/nvidia-smi",
        "/usr/bin/nvidia-cuda-mps-server": "/usr/sbin/nvidia-cuda-mps-server",
        "/usr/sbin/nvidia-cuda-mps-server": "/usr/sbin/nvidia-cuda-mps-server",
        "/etc/OpenCL/vendors/nvidia.icd": "/etc/OpenCL/vendors/nvidia.icd",
        **{
            f"/etc/vulkan/{name}": f"/usr/share/vulkan/{name}"
            for name in ("icd.d/nvidia_icd.json", "implicit_layer.d/nvidia_layers.json")
        },
        **{
            f"/usr/share/{name}": f"/usr/share/{name}"
            for name in (
                "nvidia/nvoptix.bin",
                "glvnd/egl_vendor.d/10_nvidia.json",
                "egl/egl_external_platform.d/10_nvidia_wayland.json",
            )
        },
        f"/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin": f"/usr/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin",
    }


def test_an_images_link_to_mesa_is_not_mounted_over(host):
    host.add_gpu()
    install_debian(host)
    targets = {path.rpartition("/")[0] for path in files(host) if path.endswith("/libGLX_indirect.so.0")}
    assert targets == {"/usr/lib64", "/usr/lib", "/usr/local/nvidia/lib64"}


@pytest.mark.parametrize(
    ("directory", "listed"),
    [
        ("/usr/lib", False),  # Arch
        ("/usr/local/glibc/usr/lib", False),  # Talos
        ("/run/opengl-driver/lib", False),  # NixOS
        ("/usr/lib64/nvidia/tesla", True),
        ("/opt/nvidia/current/usr/lib64", True),
    ],
)
def test_libraries_are_found_where_the_hosts_loader_would_look(host, directory, listed):
    host.add_gpu()
    install_nvidia(host, libraries=directory)
    install_library(host, "/usr/lib64", "libnvidia-egl-gbm.so.1.1.2")
    host.write("/etc/ld.so.conf.d/nvidia.conf", f"# the driver\r\n  {directory}/  \r\n" * listed)
    assert libraries(host)["libcuda.so.1"] == (f"{directory}/libcuda.so.1", True)
    assert host.observe().vendors[0].library_version == VERSION


def test_a_listed_directory_counts_beside_the_systems(host):
    host.add_gpu()
    install_nvidia(host)
    host.write(f"/usr/lib/nvidia-550/libnvidia-glcore.so.{VERSION}")
    host.write("/etc/ld.so.conf.d/nvidia.conf", "/usr/lib/nvidia-550\n/usr/local/cuda/lib64")
    host.link("/usr/local/cuda", "/gone")  # no part of the driver
    assert f"libnvidia-glcore.so.{VERSION}" in libraries(host)
    assert host.decide().state.findings == ()


def test_a_broken_link_to_the_drivers_directory_is_named(host):
    host.add_gpu()
    host.write("/etc/ld.so.conf.d/nvidia.conf", "/opt/nvidia/current/usr/lib64")
    host.link("/opt/nvidia/current", "/opt/nvidia/gone")
    assert findings(host.decide().state)["driver-file-unusable"].subject == "/opt/nvidia/current"


def test_32_bit_libraries_alone_are_no_driver(host):
    host.add_gpu()
    install_nvidia(host, libraries="/usr/lib")
    host.write("/usr/lib/ld-linux.so.2")
    host.write("/usr/lib64/ld-linux-x86-64.so.2")
    assert libraries(host) == {}


def test_an_unversioned_library_in_a_plain_lib_is_taken_on_a_multilib_host(host):
    host.add_mlu()
    for path in ("/usr/lib/libcndev.so", "/usr/lib/ld-linux.so.2", "/usr/lib64/ld-linux-x86-64.so.2"):
        host.write(path)
    assert libraries(host) == {"libcndev.so": ("/usr/lib/libcndev.so", True)}


def test_one_link_is_enough_to_find_a_directory(host):
    host.add_gpu()
    install_nvidia(host)
    install_library(host, "/opt/video", f"libnvidia-encode.so.{VERSION}")
    install_library(host, "/opt/video", f"libnvidia-opticalflow.so.{VERSION}")
    host.link(f"{LIBRARIES}/libnvidia-encode.so.1", f"/opt/video/libnvidia-encode.so.{VERSION}")
    assert libraries(host).keys() >= {"libnvidia-encode.so.1", "libnvidia-opticalflow.so"}


def test_a_prefix_has_its_firmware_and_vulkan_files_at_its_top(host):
    host.add_gpu()
    prefix, firmware = "/home/kubernetes/bin/nvidia", f"firmware/nvidia/{VERSION}/gsp_ga10x.bin"
    host.write(f"{prefix}/{firmware}")
    host.write(f"{prefix}/vulkan/icd.d/nvidia_icd.json")
    found = files(host, f"vendors: {{nvidia: {{driverRoot: {prefix}}}}}")
    assert found[f"/lib/{firmware}"].host_path == f"{prefix}/{firmware}"
    assert found["/etc/vulkan/icd.d/nvidia_icd.json"].host_path == f"{prefix}/vulkan/icd.d/nvidia_icd.json"


def test_firmware_comes_from_where_the_kernel_looks_first(host):
    host.add_gpu()
    install_nvidia(host)
    name = f"nvidia/{VERSION}/gsp_ga10x.bin"
    host.write(f"/nix/firmware/{name}")
    host.write("/sys/module/firmware_class/parameters/path", "/nix/firmware")
    assert files(host)[f"/lib/firmware/{name}"].host_path == f"/nix/firmware/{name}"


def directory_in_its_place(host, path):
    (host.root / path[1:]).mkdir(parents=True)


@pytest.mark.parametrize(
    ("path", "damage", "cause"),
    [
        (f"{LIBRARIES}/libnvidia-encode.so.1", lambda h, p: h.link(p, "/gone"), "/gone, which is missing"),
        (f"{LIBRARIES}/libnvidia-encode.so.1", lambda h, p: h.link(p, p), "in a circle"),
        (f"{LIBRARIES}/libnvidia-tls.so.{VERSION}", directory_in_its_place, "not a regular file"),
        (f"{LIBRARIES}/vdpau", lambda h, p: h.link(p, p), "leads nowhere"),
        ("/usr/share/vulkan", lambda h, p: h.link(p, p), "leads nowhere"),
        ("/usr/share/nvidia/nvoptix.bin", lambda h, p: h.link(p, "/gone"), "which is missing"),
        ("/tmp/nvidia-mps", lambda h, p: h.link(p, "/usr"), "is a link"),
    ],
)
def test_a_bad_file_costs_only_itself_and_is_named(host, path, damage, cause):
    host.add_gpu()
    install_nvidia(host)
    before = files(host)
    damage(host, path)
    (finding,) = host.decide().state.findings
    assert (finding.code, finding.subject, files(host)) == ("driver-file-unusable", path, before)
    assert cause in finding.evidence


def test_a_directory_that_cannot_be_listed_is_named(host, monkeypatch):
    def listdir(path, real=os.listdir):
        if path.endswith("icd.d"):  # faked, because chmod would not stop root
            raise PermissionError
        return real(path)

    host.add_gpu()
    install_debian(host)
    monkeypatch.setattr(os, "listdir", listdir)
    assert host.observe().vendors[0].unusable_files == (
        Unusable("/usr/share/vulkan/icd.d", "cannot be listed"),
    )


def test_a_name_that_is_not_text_is_left_out(host):
    host.add_gpu()
    install_nvidia(host)
    host.write(f"{LIBRARIES}/libnvidia-\udcff\x1b.so.{VERSION}")
    (vendor,) = host.observe().vendors
    assert [each.cause for each in vendor.unusable_files] == ["has an unprintable name"]
    assert all(each.path.isprintable() for each in vendor.unusable_files)
    assert all(each.host_path.isprintable() for each in vendor.files)


def test_a_broken_link_to_libcuda_is_replaced_and_a_missing_libcuda_is_said(host):
    host.add_gpu()
    install_nvidia(host)
    host.link(f"{LIBRARIES}/libcuda.so.1", "/gone")
    assert libraries(host)["libcuda.so.1"] == (f"{LIBRARIES}/libcuda.so.{VERSION}", False)
    host.remove(f"{LIBRARIES}/libcuda.so.{VERSION}")
    assert findings(host.decide().state)["libraries-missing"].evidence.endswith(": libcuda.so.1")


def test_an_idle_scan_does_not_search_again_and_a_change_is_seen_at_once(host):
    def names():
        return {file.container_path for file in observer.observe().vendors[0].files}

    host.add_gpu()
    install_debian(host)
    observer = Observer(HostRoot.open(host.root), PROFILES, {})
    eventually(lambda: observer.observe().vendors[0].files is observer.observe().vendors[0].files)
    host.write("/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json")
    assert "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json" in names()
    host.link("/etc/alternatives/nvidia--nvidia-smi", "/gone")
    assert "/usr/bin/nvidia-smi" not in names()
    host.write("/run/nvidia-persistenced/socket")
    assert "/run/nvidia-persistenced/socket" in names()
