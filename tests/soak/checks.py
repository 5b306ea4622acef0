"""Compares the agent's outputs with the model and with each other. Each check yields its violations."""

from tests.soak.faults.cards import Block, BlockCounter, GarbleIdentity, Unbind, Unload, Unplug
from tests.soak.faults.cluster import ApiOutage, RestartKubelet
from tests.soak.faults.disks import FullDisk
from tests.soak.faults.edits import Exclude, SpoilConfig
from tests.soak.faults.kills import LibraryFault
from tests.soak.hardware import MELLANOX


def of_every_list(model, resource, devices):
    """What must hold at all times, and not only once the agent has caught up."""
    cards = {card.id: card for card in model.cards}
    for name, healthy in devices.items() if resource != MELLANOX.resource else ():
        card = cards.get(name.partition("::")[0])
        if card is None:
            yield f"an id has changed: {resource} lists {name}"
        elif healthy and (faults := model.barred(card)):
            yield f"{card} came back on offer during {_names(faults)}"


def of_view(model, view):
    """What must hold once the agent has caught up."""
    if not model.has(RestartKubelet):
        yield from of_offers(model, view.offers, view.rdma_nodes)
        yield from _offers_agree(view)
    for card in model.cards:
        yield from _card_status(model, view, card)
    yield from _libraries(model, view)
    yield from _labels(model, view)
    yield from _metrics_agree(view)
    yield from _files(model, view)


def of_rest(view):
    """With no fault left, nothing may still be waiting or failed."""
    verdicts = dict(view.status["outputs"])
    for vendor in view.status["vendors"]:
        verdicts |= {f"{vendor['name']}.{name}": each for name, each in vendor["components"].items()}
    for name, verdict in verdicts.items():
        if verdict["state"] not in ("ready", "skipped"):
            yield f"all faults are over, but {name} is {verdict['state']}: {verdict['message']}"
    if view.status["health"] != "ok":
        yield f"all faults are over, but the node's health is {view.status['health']}"


def of_command(name, answer, status):
    """`answer` is the JSON of `accelnode status`, `labels` or `doctor`."""
    if name == "labels":
        yield from _differences("`accelnode labels`", answer, "the status", status["labels"])
        return
    if answer.get("source") != "agent":
        yield f"`accelnode {name}` did not ask the agent"
    findings = (
        {f"{each['code']} of {each['subject']}": each["severity"] for each in report["findings"]}
        for report in (answer, status)
    )
    yield from _differences(f"`accelnode {name}`", next(findings), "the status", next(findings))


def of_offers(model, offers, rdma_nodes):
    wanted = {model.resource(vendor) for vendor in model.vendors}
    for resource in offers.keys() - wanted:
        yield f"{resource} is no longer configured, and still lists devices"
    for card in model.cards:
        listed = offers.get(model.resource(card.vendor), {})
        own = {name: healthy for name, healthy in listed.items() if name.partition("::")[0] == card.id}
        if card.vendor is MELLANOX:
            offered = whole = card.node in rdma_nodes
        else:
            offered, whole = any(own.values()), own == dict.fromkeys(model.ids(card), True)
        if offered and (faults := model.against(card)):
            yield f"{card} stays on offer during {_names(faults)}"
        if not whole and model.is_sound(card):
            yield f"{card} is sound and not on offer"


def _offers_agree(view):
    told = {name: (sum(devices.values()), len(devices)) for name, devices in view.offers.items()}
    yield from _differences("the kubelet", told, "the status", _resources(view))


def _card_status(model, view, card):
    device, against = view.devices.get(card.address), model.against(card)
    if model.has(Unplug, card=card):
        yield from [f"{card} has left the bus and is in the status"] * bool(device)
    elif model.has(GarbleIdentity, card=card):
        return
    elif device is None:
        yield f"{card} is on the bus and not in the status"
    else:
        unbound = model.has(Unbind, card=card) or model.has(Unload, vendor=card.vendor)
        wanted = {"driver": None if unbound else card.vendor.driver}
        if model.is_sound(card):
            unchecked = model.has(LibraryFault, vendor=card.vendor)
            wanted |= {"state": "ready", "healthy": None if unchecked else True}
        elif against == model.has(Block, card=card) != []:
            wanted |= {"state": "waiting", "reason": "not-answering"}
        elif against == model.has(Exclude, card=card) != []:
            wanted |= {"state": "skipped", "reason": "excluded"}
        yield from _differences(f"the status of {card}", {k: device[k] for k in wanted}, "the model", wanted)
        counted = {fault["code"]: fault["count"] for fault in device["faults"]}
        logged = {code: count for (each, code), count in model.lines.items() if each == card}
        yield from _differences(f"the status of {card}", counted, "the kernel log", logged)


def _libraries(model, view):
    for fault in model.has(LibraryFault):
        asked = any(model.is_sound(card) for card in model.cards if card.vendor is fault.vendor)
        reason = view.component(fault.vendor, "metrics").get("reason")
        if asked and reason != fault.reason and not model.has((Block, BlockCounter), vendor=fault.vendor):
            yield f"during {fault} the status says {reason}"


def _labels(model, view):
    labels, wanted = view.status["labels"], model.labels()
    yield from _differences("the status", {key: labels.get(key) for key in wanted}, "the model", wanted)
    to_repair = view.status["faultCondition"]["state"] == "failed"
    if to_repair and all(map(model.is_sound, model.cards)):
        yield f"every card is sound, and a repairer is told: {view.status['faultCondition']['message']}"
    if model.has(Unplug) and view.status["health"] == "ok" and view.status["missing"]:
        yield "a card is missing, and the node's health is ok"
    if not model.has(ApiOutage):
        yield from _differences("the Node", view.node["metadata"]["labels"], "the status", labels)
        conditions = {each["type"]: each["status"] == "True" for each in view.node["status"]["conditions"]}
        ready = view.status["condition"]["state"] in ("ready", "skipped")
        said = {"AcceleratorsReady": ready, "AcceleratorFault": to_repair}
        yield from _differences("the Node", conditions, "the status", said)
    if view.features is not None:
        own = {key: value for key, value in labels.items() if key.startswith("accelnode.io/")}
        yield from _differences("the feature file", view.features, "the status", own)


def _metrics_agree(view):
    wanted = {
        ("accelnode_device_ready", address, device["vendor"]): device["state"] == "ready"
        for address, device in view.devices.items()
        if device["state"] != "skipped"
    }
    for name, (healthy, capacity) in _resources(view).items():
        wanted["accelnode_resource_devices", "healthy", name] = healthy
        wanted["accelnode_resource_devices", "unhealthy", name] = capacity - healthy
    served, wanted = ({key: int(v) for key, v in each.items() if v} for each in (view.metrics, wanted))
    yield from _differences("/metrics", served, "the status", wanted)


def _files(model, view):
    if view.features is None:
        yield "the last good configuration is not in force"
    spoilt, verdict = model.has(SpoilConfig), view.status["outputs"]["config"]
    if bool(spoilt) != (verdict["state"] == "failed"):
        yield f"during {_names(spoilt) or 'no fault of the file'} the status says: {verdict['message']}"
    if not model.has(FullDisk, disk="state"):
        lacking = [card for card in model.cards if model.is_sound(card) and card.id not in view.stored]
        if lacking:
            yield f"state.json lacks the id of {lacking[0]}" if view.stored else "state.json is missing"


def _resources(view):
    listed = (each for vendor in view.status["vendors"] for each in vendor["resources"])
    return {each["name"]: (each["healthy"], each["capacity"]) for each in listed if each["capacity"]}


def _differences(one, ones, other, others):
    for key in sorted(ones.keys() | others.keys()):
        if ones.get(key) != others.get(key):
            yield f"{key} is {ones.get(key)} in {one}, and {others.get(key)} in {other}"


def _names(faults):
    return " and ".join(map(str, faults))
