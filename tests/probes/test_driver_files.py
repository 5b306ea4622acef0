"""The driver's files, wherever its installer has put them."""

from tests.support.allocation import LIBRARIES, install_library, install_nvidia

VERSION = "550.54.15"


def files(host, config=""):
    return {file.container_path: file for file in host.observe(config).vendors[0].files}


def libraries(host, config=""):
    """By the name that a container's loader sees."""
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


def test_a_clouds_prefix(host):
    host.add_gpu()
    install_nvidia(host, root="/usr/local/nvidia", libraries="/lib64", programs="/bin")
    found = files(host)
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
