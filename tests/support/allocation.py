"""What a kubelet would be told of a made-up host, without a socket; and the parts that allocation needs."""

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
    """The node state. `traits` is what NVML says of each address."""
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
    """Each link leads to the name before it."""
    host.write(f"{directory}/{file}")
    for link, target in zip(links, (file, *links), strict=False):
        host.link(f"{directory}/{link}", f"{directory}/{target}")


def install_nvidia(host, version="550.54.15", root="", libraries=LIBRARIES, programs="/usr/bin"):
    for stem, links in {"libcuda": (".1", ""), "libnvidia-ml": (".1",), "libnvidia-nvvm": (".4",)}.items():
        install_library(host, root + libraries, f"{stem}.so.{version}", *(f"{stem}.so{end}" for end in links))
    host.write(f"{root}{programs}/nvidia-smi")
    host.write(f"{root}/lib/firmware/nvidia/{version}/gsp_ga10x.bin")
