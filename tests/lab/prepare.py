"""Builds what the lab needs. This is the only part that uses the network."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab import prepare_nvidia
from tests.lab.layers import (
    CURRENT,
    LAB,
    REPOSITORY,
    bootstrap,
    buildah_in,
    copy_system,
    download_wheels,
    import_images,
    layer,
    make_disk,
    run,
)

__all__ = ["CURRENT", "LAB", "REPOSITORY", "layer"]

HOST_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "buildah": "buildah",
    "mkfs.ext4": "e2fsprogs",
    "ip": "iproute2",
}
IMAGE_PACKAGES = "python3,python3-venv,libudev1"
GUEST_PACKAGES = (
    f"{IMAGE_PACKAGES},systemd,systemd-sysv,dbus,udev,kmod,linux-image-amd64,linux-headers-amd64,make,binutils,"
    "libc6-dev,initramfs-tools,containerd,runc,iproute2,pciutils,busybox-static,"
    "libibverbs-dev,ibverbs-utils,slurmd,slurmctld,slurm-client,munge"
)
# Every other module is deleted: depmod under emulation takes minutes on a whole tree.
KEPT_MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_net", "ext4", "crc32c_generic", "overlay", "9p", "9pnet_virtio"),
    *("ib_uverbs", "ib_umad", "rdma_ucm", "vfio_pci", "vfio_iommu_type1", "autofs4", "bonding"),
    *("rdma_rxe", "dummy", "crc32_generic"),  # for Soft-RoCE
    *("drm", "drm_kms_helper", "drm_ttm_helper", "video"),  # for NVIDIA's driver
)
KUBERNETES = (
    *("kubernetes-server=1.34.3", "kubernetes-node=1.34.3", "kubernetes-client=1.34.3"),
    *("kubernetes-helm=4.2.0", "etcd"),
)
OLD_KUBERNETES = (
    *("kubernetes-server=1.25.3", "kubernetes-node=1.25.3", "kubernetes-client=1.25.3"),
    *("kubernetes-helm=3.9.0", "etcd"),
)
HEADERS = "cuda-cudart-dev_linux-64=13.2.75", "hip-runtime-amd=6.3.3", "rocr-runtime=6.3.3"
GLIBC = "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"
DRIVER_VERSIONS = {"570.133.20": "good", "580.82.07": "upgraded"}


def install_host_packages():
    if missing := [package for program, package in HOST_PACKAGES.items() if not shutil.which(program)]:
        print(f"lab: installing {', '.join(missing)}", flush=True)
        run("apt-get", "update")
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run(
            "apt-get",
            "install",
            "-y",
            "--no-install-recommends",
            "debian-archive-keyring",
            *missing,
            env=quiet,
        )


def kubernetes(directory, packages):
    run("micromamba", "create", "--yes", "--prefix", directory / "env", "--channel", "conda-forge", *packages)


def old_kubernetes(directory, packages):
    kubernetes(directory, packages)


def headers(directory, packages, from_debian):
    """NVIDIA's and AMD's own, to check our calls against."""
    run("micromamba", "create", "--yes", "--no-deps", "-p", directory / "env", "-c", "conda-forge", *packages)
    prometheus(directory, from_debian)


def prometheus(directory, packages):
    """Unpacked and not installed, which would start a server on this machine."""
    run("apt-get", "update")
    known = [name for name in packages if run("apt-cache", "search", "--names-only", f"^{name}$")]
    run("apt-get", "download", *known, cwd=directory)
    for package in directory.glob("*.deb"):
        run("dpkg-deb", "--extract", package, directory)


def libraries(directory, system, sources):
    root = system / "root"
    shutil.copytree(sources, root / "tmp/libraries", dirs_exist_ok=True)
    compiler = next((root / "usr/bin").glob("gcc-[0-9]*")).name
    (directory / "usr/lib64").mkdir(parents=True)
    for source, soname, file in (
        ("nvml", "libnvidia-ml.so.1", "libnvidia-ml.so.570.133.20"),
        ("cuda", "libcuda.so.1", "libcuda.so.570.133.20"),
        ("cndev", "libcndev.so", "libcndev.so.2"),
        ("cndrv", "libcndrv.so", "libcndrv.so.2"),
        ("hip", "libamdhip64.so", "libamdhip64.so.5"),
        ("vgpu", "libvgpu.so", "libvgpu.so.2"),
    ):
        options = "-shared", "-fPIC", "-w", f"-Wl,-soname,{soname}", f'-DTROUBLE="/run/{source}-trouble"'
        run("chroot", root, compiler, *options, "-o", f"/tmp/{file}", f"/tmp/libraries/{source}.c")
        shutil.copy(root / "tmp" / file, directory / "usr/lib64")
        (directory / "usr/lib64" / soname).symlink_to(file)
    # Where nothing looks for it: a test installs it along with the cards.
    files = '-DTROUBLE="/run/dcmi-trouble"', '-DCHIPS="/usr/local/Ascend/chips"'
    options = "-shared", "-fPIC", "-w", "-Wl,-soname,libdcmi.so", *files
    run("chroot", root, compiler, *options, "-o", "/tmp/libdcmi.so", "/tmp/libraries/dcmi.c")
    (directory / "usr/share/lab").mkdir(parents=True)
    shutil.move(root / "tmp/libdcmi.so", directory / "usr/share/lab")
    (directory / "usr/bin").mkdir()
    shutil.copy(sources / "mx-smi", directory / "usr/bin")
    tool = "/tmp/libraries/nvidia-smi.c", "/tmp/libnvidia-ml.so.570.133.20"
    run("chroot", root, compiler, "-o", "/tmp/nvidia-smi", *tool)
    shutil.move(root / "tmp/nvidia-smi", directory / "usr/bin")


def wheels(directory, lock):
    download_wheels(directory, "--no-deps", "--requirement", lock)
    download_wheels(directory, "hatchling")


def debian(directory, packages, kept):
    root = directory / "root"
    bootstrap(root, packages)
    (tree,) = (root / "usr/lib/modules").iterdir()
    closure = run("chroot", root, "modprobe", "--all", "--show-depends", "--set-version", tree.name, *kept)
    for module in tree.rglob("*.ko*"):
        if f"/{module.name}" not in closure:
            module.unlink()


def base(directory, packages):
    bootstrap(directory / "base.tar", packages)


def drivers(directory, system, sources):
    root = system / "root"
    for stale in ("opt/variants", "tmp/build", "tmp/drivers"):
        shutil.rmtree(root / stale, ignore_errors=True)
    shutil.copytree(sources, root / "tmp/drivers")
    run("chroot", root, "sh", "/tmp/drivers/build.sh")
    shutil.move(root / "opt/variants", directory / "variants")


def images(directory, system, bootstrapped, wheelhouse, *_sources):
    """A busybox image for pods, and the agent's own from the shipped Containerfile."""
    buildah = buildah_in(directory)
    busybox = directory / "busybox/bin"
    busybox.mkdir(parents=True)
    shutil.copy(system / "root/usr/bin/busybox", busybox)
    for applet in ("sh", "ls", "env", "sleep", "cat", "echo"):
        (busybox / applet).symlink_to("busybox")
    glibc = (f"lib/x86_64-linux-gnu/{name}" for name in GLIBC)  # for injected programs
    for file in ("lib64/ld-linux-x86-64.so.2", *glibc):
        (busybox.parent / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(system / "root/usr/lib/x86_64-linux-gnu" / Path(file).name, busybox.parent / file)
    for name, content in (("busybox", busybox.parent), ("base", bootstrapped / "base.tar")):
        container = run(*buildah, "from", "scratch").strip()
        run(*buildah, "add", container, content, "/")
        run(*buildah, "config", "--env", "PATH=/usr/bin:/bin", "--cmd", "sleep 99999999", container)
        run(*buildah, "commit", "--rm", container, f"{name}:lab")
    run(
        *(*buildah, "build", "--isolation", "chroot", "--volume", f"{wheelhouse}:/wheels:ro"),
        *("--build-arg=BASE=base:lab", "--build-arg=PIP_NO_INDEX=1", "--build-arg=PIP_FIND_LINKS=/wheels"),
        *("--file", REPOSITORY / "packaging/Containerfile", "--tag", "accelnode:0.1.0", REPOSITORY),
    )
    for name in ("busybox:lab", "accelnode:0.1.0"):
        run(*buildah, "push", name, f"docker-archive:{directory}/{name.partition(':')[0]}.tar:{name}")
    # The guest has the image's Python, so the same installation serves the systemd unit.
    installed = Path(run(*buildah, "mount", run(*buildah, "from", "accelnode:0.1.0").strip()).strip())
    run("cp", "-a", installed / "opt/accelnode", directory / "accelnode")
    run("rm", "-rf", directory / "store", directory / "run")


def driver_images(directory, system, modules, standins, script):
    """Stand-ins for NVIDIA's driver image, one for each version."""
    buildah, debian = buildah_in(directory), system / "root"
    (kernel,) = (tree.name for tree in (debian / "usr/lib/modules").iterdir())
    for version, variant in DRIVER_VERSIONS.items():
        root = directory / version
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        run("cp", debian / "usr/bin/busybox", standins / "usr/bin/nvidia-smi", script, root / "bin")
        for applet in ("sh", "rm", "mkdir", "mount", "umount", "sleep", "rmmod", "cp"):
            (root / "bin" / applet).symlink_to("busybox")
        shutil.copy(debian / "usr/bin/kmod", root / "sbin/modprobe")
        for library in re.findall(r"(/\S+) \(0x", run("chroot", debian, "ldd", "/usr/bin/kmod")):
            run("chroot", debian, "cp", "-L", library, "/tmp/library")
            shutil.move(debian / "tmp/library", root / "lib64" / Path(library).name)
        (root / "lib/x86_64-linux-gnu").symlink_to("../lib64")
        shutil.copy(standins / "usr/lib64/libnvidia-ml.so.1", root / f"lib64/libnvidia-ml.so.{version}")
        (root / "lib64/libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{version}")
        shutil.copy(standins / "usr/lib64/libcuda.so.1", root / f"lib64/libcuda.so.{version}")
        (root / "lib64/libcuda.so.1").symlink_to(f"libcuda.so.{version}")
        tree = root / "lib/modules" / kernel / "updates"
        tree.mkdir(parents=True)
        for each in ("good", variant):
            run("cp", *(modules / "variants" / each).glob("nvidia*.ko"), tree)
        shutil.copytree(modules / "variants/stub", root / "stub")
        shutil.copytree(root / "lib/modules", debian / "tmp/tree/lib/modules")
        run("chroot", debian, "depmod", "--basedir", "/tmp/tree", kernel)
        shutil.copytree(debian / "tmp/tree/lib/modules", root / "lib/modules", dirs_exist_ok=True)
        shutil.rmtree(debian / "tmp/tree")
        container, name = run(*buildah, "from", "scratch").strip(), f"driver:{version}"
        run(*buildah, "add", container, root, "/")
        run(*buildah, "config", "--env", "PATH=/usr/bin:/usr/sbin", container)
        run(*buildah, "commit", "--rm", container, f"docker-archive:{directory}/driver-{version}.tar:{name}")
        shutil.rmtree(root)
    run("rm", "-rf", directory / "store", directory / "run")


def guest(directory, system, modules, standins, containers, built, *parts):
    root, tree = copy_system(directory, system)
    shutil.rmtree(tree / "kernel/drivers/gpu")  # Hygon's stand-in makes a drm class of its own
    run("cp", "-r", standins / "usr", LAB / "guest/etc", root)
    run("cp", "-a", modules / "variants", root / "opt")
    import_images(root, [*built.glob("*.tar"), *containers.glob("*.tar")])
    run("cp", "-a", modules / "variants/good", tree / "updates")
    shutil.copy(root / "usr/bin/sleep", root / "usr/bin/nv-fabricmanager")
    run("chroot", root, "systemctl", "enable", "nvidia-fabricmanager")
    make_disk(root, tree, built, *parts)


def main():
    if os.geteuid() != 0 or not shutil.which("apt-get") or not shutil.which("micromamba"):
        sys.exit("The lab needs root, Debian's apt and micromamba. See CONTRIBUTING.md.")
    install_host_packages()
    system = layer(debian, GUEST_PACKAGES, KEPT_MODULES)
    with ThreadPoolExecutor() as beside:
        # DKMS takes longer than all the rest together.
        installed = beside.submit(layer, prepare_nvidia.nvidia_debian, system, prepare_nvidia.PACKAGES)
        binaries = layer(kubernetes, KUBERNETES)
        modules = layer(drivers, system, LAB / "drivers")
        wheelhouse = layer(wheels, REPOSITORY / "packaging/runtime.lock")
        names = "probes", "modules", "agent", "pyproject.toml", "packaging/Containerfile"
        sources = [REPOSITORY / name for name in names]
        built = layer(images, system, layer(base, IMAGE_PACKAGES), wheelhouse, *sources)
        standins = layer(libraries, system, LAB.parent / "support/libraries")
        containers = layer(driver_images, system, modules, standins, LAB / "driver_image/nvidia-driver")
        layer(old_kubernetes, OLD_KUBERNETES)
        layer(headers, HEADERS, ("libamdhip64-dev",))
        layer(prometheus, ("prometheus", "promtool"))
        parts = built, binaries, LAB / "guest", REPOSITORY / "systemd/accelnode.service"
        layer(guest, system, modules, standins, containers, *parts)
        workloads = prepare_nvidia.prepare_workloads()
        layer(prepare_nvidia.nvidia_guest, installed.result(), modules, workloads, *parts)


if __name__ == "__main__":
    main()
