"""Works out which pod the kubelet is admitting, and what HAMi's scheduler chose for its next container."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec import Struct

from agent.allocation import hami
from agent.allocation.offer import AssignmentError
from agent.cluster.api import Json
from agent.cluster.errors import printable
from agent.cluster.pods import key_of

_TRUE = frozenset(("1", "t", "T", "true", "True", "TRUE"))  # as Go reads a boolean


class Slot(Struct, frozen=True):
    container: str
    shares: Sequence[hami.Share]
    opts_out: bool  # the container has opted out of the limiter
    rest: Sequence[Sequence[hami.Share]]  # the pod's list without this slot

    @property
    def is_last(self) -> bool:
        return not any(self.rest)


def name_of(pod: Json) -> str:
    return printable("/".join(key_of(pod)))


def annotations_of(item: Json) -> dict[str, str]:
    annotations: dict[str, str] = item["metadata"].get("annotations", {})
    return annotations


def awaits_cards(pod: Json, node: str) -> bool:
    notes, status = annotations_of(pod), pod.get("status", {})
    return (
        pod["spec"].get("nodeName") == notes.get(hami.NODE) == node
        # A pod that got its cards from another plugin keeps its list, and is Pending while it pulls an image.
        and status.get("phase") == "Pending"
        and "startTime" not in status
        and notes.get(hami.PHASE) in ("allocating", "success")
        and hami.BIND_TIME in notes
        and bool(notes.get(hami.TO_ALLOCATE, "").replace(",,0,0:", "").strip(";"))
    )


def first_in_line(pods: Sequence[Json], slot_of: Callable[[Json], Slot]) -> Json:
    """The pod that was bound first, for when the node lock names none of those that wait.

    The scheduler takes no lock for a pod in which only init containers ask for a card. The kubelet may admit
    such pods in any order, so this raises AssignmentError unless their limits are the same.
    """
    if not pods:
        raise AssignmentError("no pod on this node awaits GPUs from HAMi; did HAMi's scheduler place it?")
    pods = sorted(pods, key=lambda pod: (annotations_of(pod)[hami.BIND_TIME], key_of(pod)))
    if len(pods) > 1:
        slots = map(slot_of, pods)
        if len({(slot.opts_out, *((s.mebibytes, s.cores) for s in slot.shares)) for slot in slots}) > 1:
            names = ", ".join(map(name_of, pods[:5]))
            raise AssignmentError(f"{names} await different limits, and HAMi's lock names none of them")
    return pods[0]


def next_slot(pod: Json, resource: str, *, init_containers: bool) -> Slot:
    """The slot of the pod's next container to be allocated. Raises AssignmentError.

    Filled slots go, in order, to the containers that ask for the resource, init containers first.
    """
    early, main = (
        [each for each in pod["spec"].get(kind, ()) if _asks(each, resource)]
        for kind in ("initContainers", "containers")
    )
    if early and not init_containers:
        raise AssignmentError(
            f"the init container {printable(early[0]['name'])} asks for {resource}, and HAMi before 2.9 "
            "gives it no share (allocation.hami.initContainerSlots is false)"
        )
    asking, slots = [*early, *main], _slots(pod, hami.TO_ALLOCATE)
    filled = [index for index, slot in enumerate(slots) if slot]
    chosen = max(len(filled), sum(map(bool, _slots(pod, hami.ALLOCATED))))
    if not filled or chosen > len(asking) or (chosen < len(asking) and hami.ALLOCATED in annotations_of(pod)):
        raise AssignmentError(
            f"{len(asking)} of the pod's containers ask for {resource}, and HAMi chose cards for {chosen}"
        )
    container, index = asking[-len(filled)], filled[0]
    if any(share.mebibytes == 0 for share in slots[index]):
        raise AssignmentError(
            f"HAMi gives {printable(container['name'])} 0 MiB of a card, which its limiter takes for no limit"
        )
    opts_out = any(
        each["name"] == hami.CARDS.OPT_OUT and each.get("value") in _TRUE for each in container.get("env", ())
    )
    return Slot(container["name"], slots[index], opts_out, [*slots[:index], [], *slots[index + 1 :]])


def _asks(container: Json, resource: str) -> bool:
    return str(container.get("resources", {}).get("limits", {}).get(resource, "0")) != "0"


def _slots(pod: Json, annotation: str) -> list[list[hami.Share]]:
    try:
        return hami.parse_slots(annotations_of(pod).get(annotation, ""))
    except ValueError as error:
        raise AssignmentError(f"{annotation}: {error}") from None
