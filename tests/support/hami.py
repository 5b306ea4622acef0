"""A model of each version of HAMi's scheduler as a node sees it, bugs included; and an API server for it."""

import copy
import json
from datetime import datetime, timezone
from itertools import dropwhile

from agent.cluster.api import MERGE
from tests.support.failing_api import Answer, FailingApi, refusal

GPU = "nvidia.com/gpu"
# Spelt out, so that a wrong name in the agent shows.
REGISTER, HANDSHAKE, LOCK = "hami.io/node-nvidia-register", "hami.io/node-handshake", "hami.io/mutex.lock"
PHASE, TO_ALLOCATE = "hami.io/bind-phase", "hami.io/vgpu-devices-to-allocate"
VERSIONS = ("2.5", "2.6", "2.7", "2.8", "2.9", "2.10")
_TIME = "%Y-%m-%d %H:%M:%S"


def minor_of(version):
    return int(version.partition(".")[2])


def settings_for(version):
    """The keys below `allocation.hami` that the manual gives for this HAMi version."""
    minor = minor_of(version)
    return f"encoding: {'json' if minor >= 8 else 'comma'}, initContainerSlots: {minor >= 9}"


def container(name, gpus=0, mebibytes=1000, cores=10, **env):
    limits = {GPU: str(gpus), f"{GPU}mem": str(mebibytes), f"{GPU}cores": str(cores)} if gpus else {}
    variables = [{"name": key, "value": value} for key, value in env.items()]
    return {"name": name, "image": "none", "env": variables, "resources": {"limits": limits}}


def gpus_of(container):
    return int(container["resources"].get("limits", {}).get(GPU, 0))


class UnschedulableError(Exception):
    pass


class Scheduler:
    """HAMi's scheduler, for one Node. `now` is its clock, which only `tick` moves."""

    def __init__(self, version, api, node):
        self.minor, self.api, self.node = minor_of(version), api, node
        self.now = datetime(2026, 1, 1, tzinfo=timezone.utc).timestamp()
        self.cards = []  # the scheduler's cache of the node's cards
        self.questions = 0  # handshake requests; each is a read and a patch of the Node
        self._counted, self._read = 0, None

    def time(self, form="%Y-%m-%dT%H:%M:%SZ"):
        return datetime.fromtimestamp(self.now, timezone.utc).strftime(form)

    def annotations(self):
        return self._get()["metadata"].get("annotations", {})

    def annotate(self, annotations):
        body = {"metadata": {"annotations": annotations}}
        self.api.request("PATCH", f"/api/v1/nodes/{self.node}", {"fieldManager": "hami"}, body, MERGE)

    def tick(self, seconds=15):
        """One round of reading the Node. A missing or unreadable registration leaves the cache as it is."""
        self.now += seconds
        node = self._get()
        notes = node["metadata"].get("annotations", {})
        cards = self._decode(notes.get(REGISTER))
        if not cards and 7 <= self.minor <= 9:
            return
        allocatable = int(node.get("status", {}).get("allocatable", {}).get(GPU, 0))
        healthy, changed = self._check(notes, allocatable)
        if not healthy and (self.cards or self.minor < 9):
            # 2.6 and 2.7 remove cards by a vendor name that they never record, so the cards stay.
            if self.minor not in (6, 7):
                self.cards = []
            self.annotate({HANDSHAKE: f"Deleted_{self.time(_TIME)}" if self.minor < 10 else None})
        elif healthy and changed and cards:
            self.cards = cards

    def _decode(self, text):
        if not text or text.startswith("[") != (self.minor >= 8):
            return []
        if self.minor >= 8:
            return json.loads(text)
        rows = [record.split(",") for record in text.split(":") if record]
        assert {len(row) for row in rows} <= {7, 9}
        return [{"id": row[0], "count": int(row[1]), "health": row[6] == "true"} for row in rows]

    def _check(self, notes, allocatable):
        """Whether the node is healthy, and whether to read its cards again."""
        healthy, changed = (True, False) if self.minor == 8 else self._handshake(notes, allocatable)
        if self.minor < 8:
            return healthy, changed
        counted, read, self._counted, self._read = self._counted, self._read, allocatable, notes.get(REGISTER)
        if allocatable != counted:
            return allocatable > 0, True
        return healthy, changed or (self.minor >= 10 and allocatable > 0 and read != self._read)

    def _handshake(self, notes, allocatable):
        word, _, when = notes.get(HANDSHAKE, "").partition("_")
        if word in ("Requesting", "Deleted"):
            recent = self.now - datetime.strptime(when, _TIME).replace(tzinfo=timezone.utc).timestamp() < 60
            if word == "Requesting":
                return recent or (self.minor >= 9 and allocatable > 0), False
            if self.minor < 9 or (self.minor == 9 and recent):
                return True, False
        self.questions += 1
        self.annotate({HANDSHAKE: f"Requesting_{self.time(_TIME)}"})
        return True, True

    def usable(self):
        return [card["id"] for card in self.cards if card["count"] and (card["health"] or self.minor < 7)]

    def schedule(self, name, *containers, init=()):
        """Filters, locks and binds, choosing the last cards. Returns a reader of the pod's annotations."""
        seen = [*(init if self.minor >= 9 else ()), *containers]
        if max(map(gpus_of, seen)) > len(self.usable()):
            raise UnschedulableError("no card fits")
        if any(map(gpus_of, containers)):  # init containers alone take no lock
            if LOCK in self.annotations():
                raise UnschedulableError("the node is locked")
            self.annotate({LOCK: f"{self.time()},default,{name}"})
        slots = self._slots(seen)
        notes = {"hami.io/vgpu-node": self.node, "hami.io/bind-time": str(int(self.now)), PHASE: "allocating"}
        notes |= {TO_ALLOCATE: slots, "hami.io/vgpu-devices-allocated": slots}
        spec = {"nodeName": self.node, "containers": list(containers), "initContainers": list(init)}
        pods = "/api/v1/namespaces/default/pods"
        self.api.request("POST", pods, None, {"metadata": {"name": name, "annotations": notes}, "spec": spec})
        return lambda: self.api.request("GET", f"{pods}/{name}")["metadata"]["annotations"]

    def _slots(self, containers):
        def slot(container):
            limits, cards = container["resources"]["limits"], self.usable()[::-1][: gpus_of(container)]
            return "".join(f"{card},NVIDIA,{limits[GPU + 'mem']},{limits[GPU + 'cores']}:" for card in cards)

        slots = list(map(slot, containers))
        if self.minor >= 10:
            slots = list(filter(None, slots))
        elif self.minor <= 6:
            slots = self._padded_late(slots)
        return "".join(f"{each};" for each in slots)

    def _padded_late(self, slots):
        """2.5 and 2.6 pad for leading containers without a GPU only when a later one has no GPU too."""
        written = []
        for index, slot in dropwhile(lambda pair: not pair[1], enumerate(slots)):
            missing = [""] * (index - len(written))
            if slot:
                written.append(slot)
            elif self.minor == 5:
                written += [*missing, ",,0,0:"]
            else:
                written = [*missing, *written, ""]
        return written

    def _get(self):
        return self.api.request("GET", f"/api/v1/nodes/{self.node}")


class AnnotatingApi(FailingApi):
    """One Node and its pods. Supports merge patches, and server-side apply of annotations with owners."""

    def __init__(self, directory):
        super().__init__(directory, lambda: 0)
        metadata = {"name": "node", "uid": "uid", "resourceVersion": "1", "annotations": {}}
        self.node, self.pods, self._owners = {"metadata": metadata, "status": {"allocatable": {}}}, {}, {}

    def allocatable(self, count):
        self.node["status"]["allocatable"][GPU] = str(count)
        self._bump(self.node)

    def sound_answer(self, request):
        if request.resource == "pods":
            return self._create(request.body) if request.body else self._pending()
        item = self.node if "/nodes/" in request.path else self.pods.get(request.resource)
        if item is None:
            return refusal(404)
        if request.body:
            given, metadata = request.body["metadata"], item["metadata"]
            if any(given.get(key, metadata[key]) != metadata[key] for key in ("resourceVersion", "uid")):
                return refusal(409)
            self._patch(item, given["annotations"], applied="kind" in request.body)
        return Answer(200, copy.deepcopy(item))

    def _create(self, pod):
        pod["metadata"] |= {"namespace": "default", "uid": f"{len(self.pods):08}", "resourceVersion": "1"}
        self.pods[pod["metadata"]["name"]] = pod = pod | {"status": {"phase": "Pending"}}
        return Answer(201, pod)

    def _pending(self):
        items = [pod for pod in self.pods.values() if pod["status"]["phase"] == "Pending"]
        return Answer(200, {"items": items, "metadata": {"resourceVersion": "1"}})

    def _patch(self, item, given, applied):
        """Only the agent applies here. A merge patch takes the keys that it changes from the agent."""
        notes, owned = item["metadata"]["annotations"], self._owners.setdefault(id(item), set())
        if applied:
            given = dict.fromkeys(owned) | given
            owned.clear()
            owned.update(key for key, value in given.items() if value is not None)
        else:
            owned.difference_update(key for key, value in given.items() if notes.get(key) != value)
        fields = {"f:metadata": {"f:annotations": {f"f:{key}": {} for key in owned}}}
        item["metadata"]["managedFields"] = [{"manager": "accelnode-notes", "fieldsV1": fields}]
        item["metadata"]["annotations"] = {k: v for k, v in (notes | given).items() if v is not None}
        self._bump(item)

    def _bump(self, item):
        item["metadata"]["resourceVersion"] = str(int(item["metadata"]["resourceVersion"]) + 1)
