"""What a made-up host would offer a kubelet, without a socket; and the driver files that containers need."""

from msgspec.structs import replace

from agent.kubelet import answers
from agent.kubelet.wire import device_plugin as wire
from agent.state import KubeletFacts, Sample
from modules.verdict import ready
from probes.readings import Readings

GPU = "nvidia.com/gpu"
KUBELET = KubeletFacts("kubelet.sock", present=True, allocatable={})
LIBRARIES = "/usr/lib/x86_64-linux-gnu"


def served(host, config="", *, traits=None, now=1000.0, cdi_directory="/run/cdi", facts=None, **kubelet):
    """Decides with a kubelet present and returns the node state. `traits` maps addresses to NVML's traits."""
    samples = traits and {
        "nvidia": Sample(ready("sampling", ""), {at: Readings(traits=each) for at, each in traits.items()})
    }
    situation = {"kubelet": replace(KUBELET, **kubelet), "samples": samples, "cdi_directory": cdi_directory}
    return host.decide(config, now, facts=facts, **situation).state


def offer_of(state, resource):
    (offer,) = (offer for offer in state.offers.values() if offer.resource == resource)
    return offer


def usable(state):
    """Resource -> its healthy ids."""
    return {o.resource: [d.id for d in o.devices.values() if d.healthy] for o in state.offers.values()}


def answer(state, resource, *ids):
    request = wire.AllocateRequest(containers=[{"ids": ids}])
    return answers.allocate(offer_of(state, resource), request).containers[0]


def nodes(answer):
    return {spec.host_path.removeprefix("/dev/") for spec in answer.devices}


def env(answer):
    return {pair.key: pair.value for pair in answer.env}


def findings(state):
    return {finding.code: finding for finding in state.findings}


def install_library(host, directory, file, *links):
    """Writes `file` and a chain of symlinks, each pointing to the name before it."""
    host.write(f"{directory}/{file}")
    for link, target in zip(links, (file, *links), strict=False):
        host.link(f"{directory}/{link}", f"{directory}/{target}")


def install_nvidia(host, version="550.54.15", root="", libraries=LIBRARIES, programs="/usr/bin"):
    for stem, links in {"libcuda": (".1", ""), "libnvidia-ml": (".1",), "libnvidia-nvvm": (".4",)}.items():
        install_library(host, root + libraries, f"{stem}.so.{version}", *(f"{stem}.so{end}" for end in links))
    host.write(f"{root}{programs}/nvidia-smi")
    host.write(f"{root}/lib/firmware/nvidia/{version}/gsp_ga10x.bin")


def install_debian(host, version="550.54.15"):
    """As Debian's packages lay the driver out: in two directories, joined by its alternatives."""
    top, current = LIBRARIES, f"{LIBRARIES}/nvidia/current"

    def alternative(path, target):
        host.link(chosen := f"/etc/alternatives/nvidia--{path.rpartition('/')[2]}", target)
        host.link(path, chosen)

    sonames = {"libGLX_nvidia": 0, "libEGL_nvidia": 0, "libnvidia-nvvm": 4, "libvdpau_nvidia": 1}
    sonames |= dict.fromkeys(("libcuda", "libnvcuvid", "libnvoptix"), 1)
    sonames |= {f"libnvidia-{name}": 1 for name in ("ml", "allocator", "encode", "opencl", "ptxjitcompiler")}
    for stem, number in sonames.items():
        install_library(host, current, f"{stem}.so.{version}", soname := f"{stem}.so.{number}")
        alternative(f"{top}/{'vdpau/' * ('vdpau' in stem)}{soname}", f"{current}/{soname}")
    for name in ("eglcore", "glcore", "glsi", "glvkspirv", "gpucomp", "pkcs11-openssl3", "rtcore", "tls"):
        host.write(f"{top}/libnvidia-{name}.so.{version}")
    install_library(host, top, "libnvidia-egl-wayland.so.1.1.18", "libnvidia-egl-wayland.so.1")
    for path, target in (
        ("/usr/bin/nvidia-smi", "/usr/lib/nvidia/current/nvidia-smi"),
        ("/usr/share/nvidia/nvoptix.bin", f"{current}/nvoptix.bin"),
    ):
        host.write(target)
        alternative(path, target)
    for path in (
        "/usr/sbin/nvidia-cuda-mps-server",
        "/etc/OpenCL/vendors/nvidia.icd",
        "/usr/share/vulkan/icd.d/nvidia_icd.json",
        "/usr/share/vulkan/implicit_layer.d/nvidia_layers.json",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        "/usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json",
        f"/usr/lib/firmware/nvidia/{version}/gsp_ga10x.bin",
    ):
        host.write(path)
