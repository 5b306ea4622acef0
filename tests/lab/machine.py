"""The QEMU guest, which is the lab's Kubernetes node."""

import json
import re
import secrets
import shlex
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import yaml

from tests.lab.control_plane import SERVICE_ADDRESS, end
from tests.lab.prepare import CURRENT, LAB
from tests.support import waiting
from tests.support.agent import component, samples
from tests.support.waiting import eventually

PATIENCE = 240  # emulation is slow, and slower on a busy machine
ADDRESS = "10.0.2.15"
FORWARDED_PORT = 9500  # QEMU forwards it from our loopback to the guest's address
CONFIG = "/etc/accelnode/config.yaml"
ALLOCATABLE = {
    "nvidia.com/gpu": "2",
    "cambricon.com/mlu": "2",
    "hygon.com/dcu": "2",
    "moffett.ai/spu": "3",
    "rdma/rdma_shared_device_a": "63",
}
# In an order that rmmod accepts.
MODULES = (
    *("nvidia_peermem", "cambricon_peermem", "nvidia_uvm", "nvidia", "cambricon_drv", "hycu", "unnamed"),
    *("rdma_ucm", "ib_umad", "mlx5_ib", "ib_uverbs", "mlx5_core"),
)
# Opens and prints every device node except the terminals. Fails if the container may not open one.
OPEN_NODES = """for node in /dev/* /dev/*/*; do
    case $node in /dev/fd/* | /dev/pts/* | /dev/std* | /dev/tty | /dev/ptmx | /dev/core) continue; esac
    if [ -c $node ]; then : <>$node; echo $node; fi
done; env"""
USUAL_NODES = {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom")}


def soon(check):
    return eventually(check, PATIENCE, 1)


def becomes(read, expected):
    waiting.becomes(read, expected, PATIENCE, 1)


def command_in(finding):
    return re.search("`(.*?)`", finding["remedy"])[1]


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def life(pod):
    """The container's id and start time, which change if the pod is replaced or the container restarts."""
    (container,) = pod["status"].get("containerStatuses", [{"state": {}}])
    assert "running" in container["state"], pod["status"]
    return container["containerID"], container["state"]["running"]


class Guest:
    agent_address = "127.0.0.1:9412"
    layer = "guest"
    forwarded = {2222: 2222, FORWARDED_PORT: FORWARDED_PORT}  # the guest's port -> that on our loopback
    direct = (10250,)  # ports that we reach at the guest's own address, as the API server does the kubelet
    # norandmaps fixes the addresses, so a new process reuses the code that QEMU translated for the last.
    kernel_options = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off norandmaps"

    def __init__(self, directory, cluster):
        self.cluster = cluster
        self.directory = directory
        self.share = directory / "share"
        self.share.mkdir()
        files, console = CURRENT / self.layer, directory / "console.log"
        memory = [f"memory-backend-ram,id=ram{node},size=1536M" for node in (0, 1)]
        forwards = [f"hostfwd=tcp:127.0.0.1:{ours}-:{port}" for port, ours in self.forwarded.items()]
        forwards += [f"hostfwd=tcp:{ADDRESS}:{port}-:{port}" for port in self.direct]
        # Add a route, not an address: QEMU keeps a client's source address, and the guest drops
        # packets that come from its own.
        subprocess.run(f"ip route replace local {ADDRESS} dev lo src 127.0.0.1".split(), check=True)
        self._qemu = subprocess.Popen(
            [
                *("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", "-nodefaults", "-display", "none"),
                *("-accel", "tcg", "-cpu", "Nehalem", "-m", "3G"),
                *("-object", memory[0], "-numa", "node,memdev=ram0,cpus=0"),
                *("-object", memory[1], "-numa", "node,memdev=ram1"),
                *("-kernel", files / "vmlinuz", "-initrd", files / "initrd", "-serial", f"file:{console}"),
                *("-append", self.kernel_options),
                *("-drive", f"file={files}/disk,format=raw,if=virtio,snapshot=on"),
                *("-virtfs", f"local,path={self.share},mount_tag=share,security_model=none"),
                *("-nic", f"user,model=virtio-net-pci,host={SERVICE_ADDRESS},{','.join(forwards)}"),
            ],
            stdin=subprocess.DEVNULL,
        )

    def stop(self):
        end(self._qemu)

    def attempt(self, command):
        """Returns the exit status, stdout and stderr."""
        assert self._qemu.poll() is None, "QEMU has exited"
        try:
            with socket.create_connection(
                ("127.0.0.1", self.forwarded[2222]), timeout=2 * PATIENCE
            ) as connection:
                connection.sendall(json.dumps(command).encode() + b"\n")
                with connection.makefile() as answer:
                    return json.load(answer)
        except (ConnectionError, ValueError) as error:
            raise AssertionError(f"the guest does not answer: {error}") from None

    def sh(self, command):
        status, output, errors = self.attempt(command)
        assert status == 0, f"{command}: {output}{errors}"
        return output.strip()

    def write(self, path, text):
        self.sh(f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} > {path}")

    def exists(self, path):
        return self.attempt(f"test -e {path}")[0] == 0

    def join(self):
        """Joins the cluster, records the node's state in `cold`, and only then starts the agent."""
        soon(lambda: self.sh("echo up"))
        for name, user in (("kubelet", "system:node:lab"), ("accelnode", "accelnode")):
            self.write(
                f"/etc/kubernetes/{name}.conf", self.cluster.kubeconfig(user, self.cluster.service_address)
            )
        self.sh("mount -t 9p -o trans=virtio share /mnt; systemctl enable --now kubelet")
        ready = {"type": "Ready", "status": "True"}.items()
        soon(lambda: any(ready <= each.items() for each in self.cluster.node()["status"]["conditions"]))
        self.cold = {
            "modules": self.modules(),
            "node": self.cluster.node(),
            "dev": self.sh("ls /dev").split(),
        }
        self.sh("systemctl enable --now accelnode")

    def configure(self, **changes):
        """Writes the guest's base configuration plus `changes`. A running agent notices the edit."""
        self.write(
            f"{CONFIG}~", json.dumps(merged(yaml.safe_load((LAB / f"guest{CONFIG}").read_text()), changes))
        )
        self.sh(f"mv {CONFIG}~ {CONFIG}")

    def tell(self, route, run_dir="/run/accelnode", **query):
        self.sh(f"python3 -IS /opt/lab/control.py {run_dir} '{route}?{urlencode(query, doseq=True)}'")

    def forgive(self):
        """Resets the agent's count of removals, so that a test's rmmod calls keep no module out."""
        self.tell("/forgive", module=MODULES)

    def agent_pid(self):
        return self.sh("systemctl show --value -p MainPID accelnode")

    def restart_kubelet(self):
        """Waits until the new kubelet has every device list. It permanently rejects any earlier pod."""

        def streams():
            page = samples(self.get("/metrics"))
            key = "accelnode_rpcs_total{{code=OK,method=ListAndWatch,resource={}}}"
            return {name: page[key.format(name)] for name in ALLOCATABLE}

        before = streams()
        self.sh("systemctl restart kubelet")
        soon(lambda: all(count > before[name] for name, count in streams().items()) and self.is_healthy())

    def start_other_plugin(self, resource, *nodes):
        command = f"/opt/accelnode/bin/python /opt/lab/other_plugin.py {resource} {' '.join(nodes)}"
        self.sh(f"systemd-run --unit other-plugin {command}")

    def modules(self):
        return {line.split()[0] for line in self.sh("lsmod").splitlines()[1:]}

    def get(self, path):
        return self.sh(f"busybox wget -qO- http://{self.agent_address}{path}")

    def status(self):
        return json.loads(self.get("/status"))

    def devices(self):
        return [device for vendor in self.status()["vendors"] for device in vendor["devices"]]

    def component(self, name):
        return component(self.status(), name)

    def reason(self, name):
        return self.component(name).get("reason")

    def allocatable(self):
        """The kubelet goes on listing a resource that has gone, as 0."""
        listed = self.cluster.node()["status"].get("allocatable", {}).items()
        return {
            name: count for name, count in listed if name in ALLOCATABLE or ("/" in name and count != "0")
        }

    def registered_ids(self, resource):
        """The device ids in the kubelet's checkpoint."""
        checkpoint = json.loads(self.sh("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))
        return set(checkpoint["Data"]["RegisteredDevices"].get(resource) or ())

    def boot_id(self):
        return self.sh("cat /proc/sys/kernel/random/boot_id")

    def is_healthy(self):
        status = self.status()
        assert status["ready"], status["condition"]
        # Without a kubelet the agent is still ready and the Node keeps its allocatable, so check these too.
        plugins = {each["name"]: each["components"]["device-plugin"] for each in status["vendors"]}
        assert {each["reason"] for each in plugins.values()} == {"serving"}, plugins
        assert self.modules() >= set(MODULES)
        assert self.allocatable() == ALLOCATABLE
        return True

    @contextmanager
    def nic_in_reset(self, nic="0001:04:00.0"):
        """Meanwhile, any read of the NIC's port state blocks in uninterruptible sleep."""
        self.sh(f"systemd-run --unit reset sh -c 'echo {nic} > /sys/module/mlx5_ib/parameters/reset'")
        try:
            yield nic
        finally:
            self.sh("systemctl stop reset")

    @contextmanager
    def held(self, vendor):
        self.sh(f"accelnode hold {vendor}")
        try:
            yield
        finally:
            self.sh(f"accelnode release {vendor}")

    def stuck_threads(self):
        return int(self.sh("grep -l query_port /proc/[0-9]*/task/*/stack 2>/dev/null | wc -l"))

    def use_variant(self, name):
        self.sh(f"cp /opt/variants/{name}/*.ko /lib/modules/$(uname -r)/updates/; depmod")

    def unload(self, *modules):
        self.sh(f"for each in {' '.join(modules)}; do [ ! -d /sys/module/$each ] || rmmod $each; done")

    def start_pod(self, name, resources, script="ls -R /dev; env", then="exec sleep 9999"):
        """Returns the words that the script printed, and leaves the pod running."""
        self.create_pod(name, resources, script, then)
        return self.pod_output(name)

    def try_nodes(self, *requests):
        """Starts a pod for each request. Returns the nodes that each could open, and its variables."""
        names = [f"pod-{secrets.token_hex(4)}" for _ in requests]
        for name, resources in zip(names, requests, strict=True):
            self.create_pod(name, resources, OPEN_NODES)
        return [
            (
                {line for line in lines if line.startswith("/dev/")} - USUAL_NODES,
                dict(line.split("=", 1) for line in lines if "=" in line),
            )
            for lines in (self.pod_log(name).splitlines() for name in names)
        ]

    def uverbs(self, address):
        return "/dev/infiniband/" + self.sh(f"ls /sys/bus/pci/devices/{address}/infiniband_verbs")

    def create_pod(
        self, name, resources, script, then="exec sleep 9999", annotations=None, main=None, **more
    ):
        """`main` has more keys for the container, and `more` for the pod."""
        container = {
            "name": "main",
            "image": "busybox:lab",
            "command": ["sh", "-ec", f"{script}; echo FINISHED; {then}"],
            "resources": {"limits": resources},
            **(main or {}),
        }
        spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [container]}
        spec |= {"restartPolicy": "OnFailure", "automountServiceAccountToken": False}
        if claims := more.get("resourceClaims"):
            container["resources"]["claims"] = [{"name": each["name"]} for each in claims]
        metadata = {"name": name, "labels": {"name": name}, "annotations": annotations or {}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec | more}
        self.cluster.kubectl("create", "-f", "-", stdin=pod)

    def pod_output(self, name):
        return set(self.pod_log(name).split())

    def pod_log(self, name):
        log = f"/var/log/pods/default_{name}_{self.pod(name)['metadata']['uid']}/main/0.log"

        def finished():
            assert self.exists(log), self.pod(name)["status"]
            text = self.sh(f"cut -d ' ' -f 4- {log}")
            assert "FINISHED" in text.split(), text
            return text

        return soon(finished)

    def life(self, name):
        return soon(lambda: life(self.pod(name)))

    def pods(self):
        return [
            pod["metadata"]["name"] for pod in self.cluster.get("/api/v1/namespaces/default/pods")["items"]
        ]

    def pod(self, name):
        return self.cluster.get(f"/api/v1/namespaces/default/pods/{name}")
