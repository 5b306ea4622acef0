"""etcd, the API server, the scheduler and the controller manager, on the lab's own loopback."""

import base64
import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import yaml

from agent.cluster.api import Api
from tests.lab.prepare import CURRENT, REPOSITORY
from tests.support.certificates import write_certificates
from tests.support.waiting import eventually

BIN = CURRENT / "kubernetes/env/bin"
OLD_BIN = CURRENT / "old_kubernetes/env/bin"
# The `kubernetes` Service gets the first address of its range. QEMU maps that address to our loopback.
SERVICE_ADDRESS = "10.0.2.1"
CHART = REPOSITORY / "packaging/chart"
USERS = {"admin": "system:masters", "system:node:lab": "system:nodes", "accelnode": "agents"}


def end(process):
    process.kill()
    process.wait()


def helm(*arguments, binaries=BIN, **options):
    done = subprocess.run([binaries / "helm", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


class ControlPlane:
    bin = BIN
    address = "127.0.0.1"
    gates = "ResourceHealthStatus=true,DRAExtendedResource=true"
    service_address = SERVICE_ADDRESS  # as the guest reaches it

    def __init__(self, directory):
        self.directory = directory
        self._processes = {}
        self.tokens = {user: secrets.token_hex() for user in USERS}
        self._write_tokens()
        write_certificates(directory, *{self.address, self.service_address})
        (directory / "admin.conf").write_text(self.kubeconfig("admin"))
        (directory / "admin.conf").chmod(0o600)
        rules = [{"level": "Metadata", "users": ["accelnode"], "verbs": ["patch", "create"]}]
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
        (directory / "audit.yaml").write_text(json.dumps(policy | {"rules": rules}))

    def _write_tokens(self):
        rows = (f"{self.tokens[user]},{user},{user},{group}\n" for user, group in USERS.items())
        (self.directory / "tokens.csv").write_text("".join(rows))

    def rotate_token(self, user):
        self.tokens[user] = secrets.token_hex()
        self._write_tokens()

    def kubeconfig(self, user, address=None):
        authority = base64.b64encode((self.directory / "ca.crt").read_bytes()).decode()
        cluster = {
            "server": f"https://{address or self.address}:443",
            "certificate-authority-data": authority,
        }
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "lab",
                "clusters": [{"name": "lab", "cluster": cluster}],
                "users": [{"name": "lab", "user": {"token": self.tokens[user]}}],
                "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            }
        )

    def start(self):
        self.launch()
        self.grant_agents()

    @classmethod
    @contextmanager
    def beside(cls, directory):
        """Runs a second control plane, at a subclass's address. The guest can reach any address of ours."""
        plane = cls(directory)
        subprocess.run(["ip", "address", "replace", f"{plane.address}/32", "dev", "lo"], check=True)
        try:
            plane.launch()
            yield plane
        finally:
            plane.stop()
            subprocess.run(["ip", "address", "delete", f"{plane.address}/32", "dev", "lo"], check=True)

    def launch(self):
        clients = f"http://{self.address}:2379"
        self._launch(
            "etcd",
            *("--data-dir=etcd", "--unsafe-no-fsync", f"--listen-peer-urls=http://{self.address}:2380"),
            *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        )
        self.start_api_server()
        client = ("--kubeconfig=admin.conf", "--leader-elect=false", "--secure-port=0")
        client += (f"--feature-gates={self.gates}",)
        self._launch("kube-scheduler", *client)
        self._launch(
            "kube-controller-manager",
            *client,
            *("--root-ca-file=ca.crt", "--service-account-private-key-file=server.key"),
            "--node-monitor-grace-period=1h",  # the Nodes that tests make up have no kubelet
        )

    def grant_agents(self):
        """Agents outside a pod get exactly the roles that ship, for every allocation mode."""
        self.kubectl("apply", "-f", REPOSITORY / "daemonset.yaml")
        self.kubectl("delete", "daemonset", "accelnode", "--namespace=accelnode")
        for mode in ("hami", "dra"):
            options = "--namespace=accelnode", f"--set=config.allocation.mode={mode}"
            rendered = helm("template", mode, CHART, *options, "--show-only=templates/rbac.yaml")
            for each in yaml.safe_load_all(rendered):
                if "subjects" in each:
                    each["subjects"] = [{"kind": "Group", "name": USERS["accelnode"]}]
                self.kubectl("apply", "-f", "-", stdin=each)

    def start_api_server(self):
        self._launch(
            "kube-apiserver",
            *(f"--etcd-servers=http://{self.address}:2379", f"--bind-address={self.address}"),
            *("--secure-port=443", f"--advertise-address={self.service_address}"),
            *("--endpoint-reconciler-type=none", "--allow-privileged", "--token-auth-file=tokens.csv"),
            f"--service-cluster-ip-range={self.service_address.removesuffix('.1')}.0/24",
            *("--tls-cert-file=server.crt", "--tls-private-key-file=server.key"),
            *("--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction"),
            *("--service-account-issuer=lab", "--service-account-key-file=server.key"),
            *("--service-account-signing-key-file=server.key", "--audit-policy-file=audit.yaml"),
            *("--audit-log-path=audit.log", f"--feature-gates={self.gates}"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        eventually(lambda: self.kubectl("get", "--raw=/readyz"), 120, 0.5)

    def stop_api_server(self):
        end(self._processes.pop("kube-apiserver"))

    def stop(self):
        while self._processes:
            end(self._processes.popitem()[1])

    def _launch(self, program, *arguments):
        with (self.directory / f"{program}.log").open("a") as log:
            command = ["setpriv", "--pdeathsig=KILL", self.bin / program, *arguments]
            self._processes[program] = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)

    def kubectl(self, *arguments, stdin=None):
        command = [self.bin / "kubectl", "--kubeconfig=admin.conf", "--cache-dir=cache", *arguments]
        body = None if stdin is None else json.dumps(stdin)
        done = subprocess.run(
            command, cwd=self.directory, input=body, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    @property
    def environment(self):
        """The environment of an administrator who has kubectl, helm and our wheel installed."""
        path = f"{self.bin}:{Path(sys.executable).parent}:{os.defpath}"
        return {"PATH": path, "HOME": str(self.directory), "KUBECONFIG": str(self.directory / "admin.conf")}

    def plugin(self, *arguments):
        command = [self.bin / "kubectl", "accelnode", *arguments]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=600)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def create(self, api_version, kind, name, annotations=None, **body):
        metadata = {"name": name, "annotations": annotations or {}}
        return self.kubectl(
            "create", "-f", "-", stdin={"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}
        )

    def annotate(self, node, *annotations):
        self.kubectl("annotate", "node", node, "--overwrite", *annotations)

    def helm(self, *arguments):
        home = {"HOME": str(self.directory), "KUBECONFIG": "admin.conf"}
        return helm(*arguments, binaries=self.bin, cwd=self.directory, env=home, timeout=600)

    def api(self, token):
        """The agent's own client, with a service account's token."""
        kubeconfig = self.directory / f"{secrets.token_hex(4)}.conf"
        kubeconfig.write_text(self.kubeconfig("admin").replace(self.tokens["admin"], token))
        return Api(kubeconfig)

    def get(self, path):
        return json.loads(self.kubectl("get", f"--raw={path}"))

    def node(self, name="lab"):
        return self.get(f"/api/v1/nodes/{name}")

    def history(self, name, version):
        """Every version of the Node after `version`, so that a change that was undone shows too."""
        query = f"watch=1&timeoutSeconds=1&fieldSelector=metadata.name={name}&resourceVersion={version}"
        lines = self.kubectl("get", f"--raw=/api/v1/nodes?{query}").splitlines()
        return [json.loads(line)["object"] for line in lines]

    def labels(self, name="lab"):
        return self.node(name)["metadata"].get("labels", {})

    def annotations(self, name="lab"):
        return self.node(name)["metadata"].get("annotations", {})

    def is_cordoned(self, name="lab"):
        return self.node(name)["spec"].get("unschedulable", False)

    def condition(self, name="lab", kind="AcceleratorsReady"):
        conditions = self.node(name)["status"].get("conditions", [])
        return next((each for each in conditions if each["type"] == kind), {})

    def events(self, name="lab"):
        items = self.get(f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={name}")[
            "items"
        ]
        return [event for event in items if event["source"].get("component") == "accelnode"]

    def agent_writes(self):
        """How many writes the server has had from agents, whether or not they changed anything."""
        return len((self.directory / "audit.log").read_text().splitlines())
