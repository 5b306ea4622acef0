"""GPU Feature Discovery's labels for MIG, vGPU and the NVLink fabric. The profile has the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from probes.vendors.labeller import MAX_LENGTH, LabelledCard, LabelledHost

Labels = dict[str, str | None]

FAMILY = "gpuFeatureDiscovery"
TRAITS = ("migCapable", "clique", "vgpu", "vgpuHostVersion", "vgpuHostBranch")

_DOMAIN = "nvidia.com/"
_GPU = f"{_DOMAIN}gpu."
_MIG = "-MIG-"  # in a product, between the model and the MIG profile
# Of a MIG device. Each is the card's trait `partition.<shape>.<attribute>`.
_ATTRIBUTES = (
    *("memory", "multiprocessors", "slices.gi", "slices.ci"),
    *("engines.copy", "engines.decoder", "engines.encoder", "engines.jpeg", "engines.ofa"),
)
_OF_MIG = (
    f"{_DOMAIN}mig-",
    f"{_DOMAIN}mig.config.state",
    f"{_GPU}multiprocessors",
    f"{_GPU}slices.",
    f"{_GPU}engines.",
)
_OF_THE_HOST = (f"{_DOMAIN}mig.capable", f"{_GPU}clique", f"{_DOMAIN}vgpu.")
_OF_A_MODEL = {
    "memory": "memory",
    "family": "family",
    "compute.major": "computeMajor",
    "compute.minor": "computeMinor",
}


def labels(host: LabelledHost) -> Labels:
    found = {
        f"{_DOMAIN}mig.capable": _any_card(host.cards, "migCapable"),
        f"{_DOMAIN}vgpu.present": _any_card(host.cards, "vgpu"),
        f"{_DOMAIN}vgpu.host-driver-version": _agreed(host.cards, "vgpuHostVersion"),
        f"{_DOMAIN}vgpu.host-driver-branch": _agreed(host.cards, "vgpuHostBranch"),
        f"{_GPU}clique": _agreed(host.cards, "clique"),
    }
    if all(card.shapes is None for card in host.cards):
        return found
    found |= _under(_GPU, _whole_gpus(host))
    if host.strategy == "single":
        found |= _under(_GPU, _single(host))
    elif host.strategy == "mixed":
        found |= _mixed(host)
    return found


def gives(key: str) -> bool:
    return key.startswith(_OF_MIG + _OF_THE_HOST)


def names_partitions(key: str, value: str = "") -> bool:
    return key.startswith(_OF_MIG) or (key == f"{_GPU}product" and _MIG in value)


def as_whole_cards(labels: Mapping[str, str], own: Mapping[str, str]) -> Mapping[str, str]:
    model, divided, _ = labels.get(f"{_GPU}product", "").partition(_MIG)
    if not divided:
        return labels
    whole = {"product": own.get("model", model), "count": own.get("count"), "memory": own.get("memory")}
    return {**labels, **{_GPU + name: value for name, value in whole.items() if value}}


def _any_card(cards: Sequence[LabelledCard], trait: str) -> str | None:
    """Gives "true" if any card has the trait true, "false" only if all have it false, and otherwise None."""
    answers = {card.traits.get(trait) for card in cards}
    return "true" if "true" in answers else "false" if answers == {"false"} else None


def _agreed(cards: Sequence[LabelledCard], trait: str) -> str | None:
    """The trait's value, if all cards that have one agree."""
    values = {value for card in cards if (value := card.traits.get(trait))}
    return values.pop() if len(values) == 1 else None


def _whole_gpus(host: LabelledHost) -> Labels:
    """The `gpu.*` values on a host with MIG: the model still offered whole. Its MIG cards count too."""
    whole = [card for card in host.cards if card.shapes is None]
    models = {card.product for card in whole or host.cards}
    product = models.pop() if len(models) == 1 else None if None in models else "mixed"
    if not whole:
        return {"product": product, "replicas": "0", "sharing-strategy": "none"}
    if not (alike := [card for card in host.cards if product and card.product == product]):
        return {}
    traits = {name: _agreed(alike, trait) for name, trait in _OF_A_MODEL.items()}
    return _resource(host, product, "", len(alike), host.replicas(None)) | traits


def _single(host: LabelledHost) -> Labels:
    """The `single` strategy's values. Invalid unless every card has MIG devices, all of one profile."""
    first = next(card for card in host.cards if card.shapes is not None)
    counts = Counter(shape for card in host.cards for shape in card.shapes or ())
    if len(counts) == 1 and all(card.shapes for card in host.cards):
        ((shape, count),) = counts.items()
        return _mig_resource(host, first, shape, count, host.replicas(None))
    invalid: Labels = {
        "product": _product(first.product, f"{_MIG}INVALID"),
        **dict.fromkeys(("count", "replicas", "memory"), "0"),
        "sharing-strategy": "",
    }
    # Omit the labels while the partitions are still being read.
    return invalid if host.settled else dict.fromkeys(invalid)


def _mixed(host: LabelledHost) -> Labels:
    found: Labels = {}
    for shape, count in Counter(shape for card in host.cards for shape in card.shapes or ()).items():
        first = next(card for card in host.cards if shape in (card.shapes or ()))
        values = _mig_resource(host, first, shape, count, host.replicas(shape))
        found |= _under(f"{_DOMAIN}mig-{shape.replace('+', '.')}.", values)
    return found


def _mig_resource(host: LabelledHost, card: LabelledCard, shape: str, count: int, replicas: int) -> Labels:
    attributes = {name: card.traits.get(f"partition.{shape}.{name}") for name in _ATTRIBUTES}
    return _resource(host, card.product, _MIG + shape.replace("+", "."), count, replicas) | attributes


def _resource(host: LabelledHost, model: str | None, ending: str, count: int, replicas: int) -> Labels:
    shared = replicas > 1
    return {
        "product": _product(model, ending + "-SHARED" * (shared and not host.rename_shared)),
        "count": str(count),
        "replicas": str(replicas),
        "sharing-strategy": "time-slicing" if shared else "none",
    }


def _product(model: str | None, ending: str) -> str | None:
    """The model plus `ending`. The model is truncated if the label would be too long."""
    return model and model[: MAX_LENGTH - len(ending)].rstrip("-_.") + ending


def _under(prefix: str, values: Labels) -> Labels:
    return {prefix + name: value for name, value in values.items()}
