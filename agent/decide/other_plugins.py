"""Whether another plugin has a resource, and when it may be taken back."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from agent.configuration.schema import Config
from agent.decide.hami import displaced_by
from agent.decide.offers import OfferGroup
from agent.state import KubeletFacts
from modules.verdict import Verdict, skipped, waiting
from probes.globs import matches

_HAMI_PATIENCE = 15.0  # seconds; short, since in `hami` mode no other plugin should have the resource


class OtherPlugins(Struct):
    config: Config
    now: float
    known: dict[str, str]  # resource -> the plugin that it is left to
    gone_before: Mapping[str, float]
    gone: dict[str, float] = {}  # resource -> since when its other plugin has been gone
    deadlines: list[float] = []

    def verdict_on(self, vendor: str, group: OfferGroup, kubelet: KubeletFacts) -> Verdict | None:
        """Why the group is left to another plugin, or None if it is ours to serve.

        Without `takeOver`, a resource is taken back only after that plugin has been gone for a while with the
        kubelet running.
        """
        resource, seen = group.resource.name, _find_other_plugin(group, kubelet)
        hami, take_over = any(offer.assigned for offer in group.offers), self.config.vendor(vendor).take_over
        if seen and (hami or not take_over):
            self.known[resource] = seen
            return (
                displaced_by(resource, seen)
                if hami
                else skipped("other-plugin", f"{resource} is left to {seen}")
            )
        if take_over:
            self.known.pop(resource, None)
        if resource not in self.known:
            return None
        patience = self.config.allocation.take_over_after_seconds
        patience = min(patience, _HAMI_PATIENCE) if hami else patience
        if kubelet.present:
            since = self.gone_before.get(resource, self.now)
            if self.now >= since + patience:
                del self.known[resource]
                return None
            self.gone[resource] = since
            self.deadlines.append(since + patience)
        return waiting(
            "other-plugin-away",
            f"{resource} was left to {self.known[resource]}, which has {patience:g} s to return",
            f"To serve it now, set vendors.{vendor}.takeOver.",
        )


def _find_other_plugin(group: OfferGroup, kubelet: KubeletFacts) -> str | None:
    """Describes another live plugin of these cards.

    A plugin cannot be asked for its resource name, and a second ListAndWatch steals health events from
    some plugins. So the evidence is the socket's name, or the device ids that the kubelet counts.
    """

    def describe(path: str) -> str:
        return f"{kubelet.listeners.get(path, 'the plugin')} at {path}"

    resource = group.resource
    domain, _, short = resource.name.partition("/")
    patterns = (*resource.rival_sockets, f"{short}.sock", f"{domain}[-_]{short}*")
    for path in kubelet.other_sockets:
        if matches(path.rpartition("/")[2], patterns):
            return describe(path)
    if not kubelet.other_sockets:
        return None
    offered = {offer.resource: offer.devices for offer in group.offers}
    counted = kubelet.checkpointed if kubelet.allocatable is None else kubelet.allocatable
    for name, ids in sorted(counted.items()):
        # Without an open stream of ours, the kubelet counts none of our ids, but its checkpoint may.
        may_be_ours = name in kubelet.engaged or kubelet.allocatable is None
        ours = {*offered.get(name, ()), *kubelet.published.get(name, ())} if may_be_ours else set()
        if matches(name, resource.aliases) and ids - ours:
            suspects = " or ".join(
                describe(path) for path in kubelet.other_sockets[:3] if path in kubelet.listeners
            )
            return f"another plugin of {name}" + (f", {suspects}" if suspects else "")
    return None
