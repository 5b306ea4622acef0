"""A file that exists but cannot be read is taken neither for an absent file nor for a healthy value."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from agent.decide.actions import RepairNodes
from agent.persistence.memory import Memory
from agent.reporting.documents import labels_json
from agent.state import KubeletFacts
from modules.modprobe import Load
from probes.kernel_files import NoAnswerError
from probes.observer import Observer
from probes.recording import Recording
from probes.root import HostRoot
from probes.unknown import Unreadable, Unsupported
from tests.support.allocation import install_library
from tests.support.host import NVIDIA, PROFILES
from tests.support.instances import write_capability

GPU = "0000:0f:00.0"
KUBELET = KubeletFacts("kubelet.sock", present=True)


@contextmanager
def unreadable(host, path):
    """Puts a directory in the file's place, since root can read a file of any mode."""
    file = host.root / path.lstrip("/")
    content = file.read_bytes()
    file.unlink()
    file.mkdir()
    yield
    file.rmdir()
    file.write_bytes(content)


def files_read(host):
    recording = Recording(str(host.root))
    Observer(replace(HostRoot.open(host.root), recording=recording), PROFILES, {}).observe()
    files = (name for name, entry in recording.entries.items() if isinstance(entry, bytes))
    return sorted(name for name in files if not name.startswith("dev/"))


def promises(host):
    """All that a new agent would offer, publish as fine, or do to the host."""
    host.memory = Memory()
    decision = host.decide(kubelet=KUBELET)
    state, found = decision.state, set()
    for offer in state.offers.values():
        found |= {f"offers {each.card or offer.resource}" for each in offer.devices.values() if each.healthy}
    for key, value in labels_json(state).items():
        if key.endswith(("wait", "reload-pending")) and value == "false":
            found.add(f"{key}=false")
        elif key.endswith("gpudirect") and value != "none":
            found.add(key)
    for action in (action for actions in decision.actions.values() for action in actions):
        if isinstance(action, Load):
            found.add(f"loads {action.module}")
        elif isinstance(action, RepairNodes):
            found.add(f"makes nodes with mode {action.owner.mode:o}")
    if all(each.severity == "info" and each.code != "unknown" for each in state.findings):
        found.add("doctor finds nothing")
    return found


def is_excused(path, promise):
    if path.endswith(("/vendor", "/class")):  # a function that nobody can identify holds up no other card
        return promise.endswith("wait=false")
    # modprobe and the kernel enforce these files themselves, and the load's outcome is checked.
    return promise.startswith("loads") and path.startswith(
        ("etc/modprobe.d", "proc/cmdline", "proc/kallsyms")
    )


def upgraded_module(host):
    host.add_gpu()
    host.write("/sys/module/nvidia/version", "550.54.15")
    host.module_files(*NVIDIA)


def upgraded_library(host):
    host.add_gpu()
    install_library(host, "/usr/lib64", "libnvidia-ml.so.580.82.07", "libnvidia-ml.so.1")


def stale_node(host):
    host.add_gpu()
    host.write("/dev/nvidia-uvm", "511:0")


def private_nodes(host):
    host.add_gpu()
    host.remove("/dev/nvidiactl")
    host.write("/proc/driver/nvidia/params", f"DeviceFileMode: {0o660}")


def installer_at_work(host):
    host.add_gpu()
    host.installed.clear()
    host.install()
    host.install(*NVIDIA, root="/run/nvidia/driver")
    host.write("/run/nvidia/validations/.driver-ctr-ready")
    host.write("/run/nvidia/validations/.driver-daemons-status", "NotReady")


def reserved_for_a_guest(host):
    host.add_gpu(ready=False, driver_override="vfio-pci")


def blacklisted(host):
    host.add_gpu(ready=False)
    host.write("/etc/modprobe.d/no.conf", "blacklist nvidia")


def blacklisted_at_boot(host):
    host.add_gpu(ready=False)
    host.write("/proc/cmdline", "ro module_blacklist=nvidia")


def partitioned(host):
    host.add_gpu()
    write_capability(host, "gi1", 12, node=False)
    write_capability(host, "gi1/ci0", 13, node=False)


def left_out_by_the_driver(host):
    host.add_gpu()
    information = f"proc/driver/nvidia/gpus/{GPU}/information"
    host.write(information, (host.root / information).read_text() + "GPU Excluded: Yes")


def port_down(host):
    host.add_gpu()
    host.load("nvidia_peermem")
    host.write("/sys/kernel/mm/memory_peers/nv_mem/version", "1.0")
    host.write(f"{host.add_nic()}/infiniband/mlx5_0/ports/1/state", "1: DOWN")


def peer_memory_missing(host):
    host.add_gpu()
    host.add_mlu()
    host.add_nic()
    host.peer_api(False)


def every_vendor_unloaded(host):
    for add in (host.add_gpu, host.add_mlu, host.add_nic, host.add_spu):
        add(ready=False)


@pytest.mark.parametrize(
    "trouble",
    [
        *(upgraded_module, upgraded_library, stale_node, private_nodes, installer_at_work),
        *(reserved_for_a_guest, blacklisted, blacklisted_at_boot, partitioned, left_out_by_the_driver),
        *(port_down, peer_memory_missing, every_vendor_unloaded),
    ],
)
def test_no_file_hides_a_trouble_by_being_unreadable(host, trouble):
    trouble(host)
    deserved, undeserved = promises(host), {}
    for path in files_read(host):
        with unreadable(host, path):
            undeserved[path] = {each for each in promises(host) - deserved if not is_excused(path, each)}
    assert "proc/modules" in undeserved
    assert {path: found for path, found in undeserved.items() if found} == {}


def test_a_file_that_turns_unreadable_keeps_its_last_answer_and_is_named(host):
    upgraded_module(host)
    observer, path = Observer(HostRoot.open(host.root), PROFILES, {}), "/sys/module/nvidia/version"

    def decide():
        state = host.decide(facts=observer.observe(), kubelet=KUBELET).state
        silent = [each.evidence for each in state.findings if each.code == "scan-not-answering"]
        return (
            labels_json(state)["accelnode.io/nvidia.reload-pending"],
            state.offers["nvidia"].healthy,
            silent,
        )

    assert decide() == ("true", 1, [])
    with unreadable(host, path):
        evidence = (
            f"nvidia does not answer: reading {path} fails (Not a regular file); its last answer is in use"
        )
        assert decide() == ("true", 1, [evidence])
    assert decide() == ("true", 1, [])


def test_an_unreadable_rule_is_reported_and_a_masked_one_is_not(host):
    blacklisted(host)
    host.link("/etc/modprobe.d/masked.conf", "/dev/null")
    with unreadable(host, "/etc/modprobe.d/no.conf"):
        findings = host.decide().state.findings
    assert [each.subject for each in findings if each.code == "unknown"] == ["/etc/modprobe.d/no.conf"]


@pytest.mark.parametrize(
    "path", ["/sys/kernel/security/lockdown", "/sys/module/module/parameters/sig_enforce"]
)
def test_a_kernel_that_may_demand_signatures_does_not_pass_for_one_that_does_not(host, path):
    def findings():
        return [(each.code, each.subject) for each in host.decide().state.findings]

    host.add_gpu()
    host.write(path, "[none] integrity confidentiality" if path.endswith("lockdown") else "N")
    assert findings() == []
    with unreadable(host, path):
        assert findings() == [("unknown", "kernel")]


def test_the_kernel_tells_a_failing_file_from_an_absent_one():
    # Reading fails, since nothing is mapped at address 0.
    host, failing = replace(HostRoot.open("/"), strict=True), "/proc/self/mem"
    kinds = map(type, host.contents(["/proc/uptime", failing, "/proc/absent"]))
    assert list(kinds) == [bytes, Unreadable, Unsupported]
    assert (host.text(failing), host.text("/proc/absent", needed=True)) == (None, None)
    with pytest.raises(NoAnswerError, match=failing):
        host.text(failing, needed=True)
    assert host.contents(["/dev/null"]) == [Unsupported()]
