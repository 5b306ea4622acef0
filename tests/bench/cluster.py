"""The lab's etcd and API server, with a record of every request that an agent makes."""

import json
from dataclasses import dataclass
from datetime import datetime

from tests.lab.control_plane import ControlPlane, end

_WRITES = {"create", "update", "patch", "delete"}


@dataclass(frozen=True)
class Request:
    at: float  # Unix time
    verb: str
    resource: str
    name: str | None

    @property
    def writes(self):
        return self.verb in _WRITES


class Cluster(ControlPlane):
    def __init__(self, directory):
        directory.mkdir()
        super().__init__(directory)
        policy = json.loads((directory / "audit.yaml").read_text())
        policy["omitStages"] = ["ResponseStarted", "ResponseComplete"]
        policy["rules"] = [{"level": "Metadata", "users": ["accelnode"]}]
        (directory / "audit.yaml").write_text(json.dumps(policy))
        self.agents_kubeconfig = directory / "agent.conf"
        self.agents_kubeconfig.write_text(self.kubeconfig("accelnode"))

    def start(self, nodes):
        super().start()
        # No pod runs here, and these would only add noise.
        for program in ("kube-scheduler", "kube-controller-manager"):
            end(self._processes.pop(program))
        items = [{"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}} for name in nodes]
        self.kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": items})

    def requests(self, since=0.0):
        found = []
        for line in (self.directory / "audit.log").read_text().split("\n")[:-1]:
            entry = json.loads(line)
            at = datetime.strptime(entry["requestReceivedTimestamp"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
            about = entry["objectRef"]
            resource = "/".join(about[key] for key in ("resource", "subresource") if key in about)
            found.append(Request(at, entry["verb"], resource, about.get("name")))
        return [request for request in found if request.at >= since]
