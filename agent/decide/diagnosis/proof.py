"""Corrects an inferred verdict on GPUDirect RDMA with the stored results of `accelnode check`."""

from __future__ import annotations

from typing import Literal

from msgspec.structs import replace

from agent.decide.acceptance import results
from agent.decide.diagnosis.context import Context
from agent.persistence.memory import Exercised
from agent.state import PathVerdict
from probes.facts import VendorFacts
from probes.gpudirect import peer_route
from probes.text import timestamp
from probes.topology import Pair

Route = Literal["peermem", "builtin", "dmabuf"]

_BY = {"peermem": "by peer memory", "builtin": "by the driver's own peer memory", "dmabuf": "by DMA-BUF"}


def with_proof(context: Context, vendor: VendorFacts, path: PathVerdict, pair: Pair | None) -> PathVerdict:
    """Applies the test results to `path`.

    A passed transfer overrides `unknown`, but not a fault that has appeared since. Rates are ignored.
    """
    card, device = path.accelerator, results.rdma_device_of(pair, context.config)
    if path.verdict in ("broken", "none") or not (device and context.exercised):
        return path
    own, moved = (
        context.exercised.get(each) for each in (str(card.address), results.path_name(card, device))
    )
    for stored in filter(None, (own, moved)):
        for check in stored.checks:
            if check.is_broken and (stored is moved or check.name in results.CARD_TESTS):
                message = f"{check.name} failed at {timestamp(at := stored.time_of(check))}"
                return replace(path, verdict="broken", message=message, promise="none", tested_at=at)
    cards = pair.cards if pair else (card,)
    states = (each for state in context.vendors for each in state.devices if each.device in cards)
    if moved is None or not all(each.verdict.done for each in states):
        return path
    by_address = peer_route(context.facts, vendor, pair.nic.device if pair else None)
    # The label keeps its inferred route, so a test that passed by a different route proves nothing.
    route = next((each for each in _passed(by_address, moved) if path.verdict in (each, "unknown")), None)
    if route is None:
        return path
    message = f"data moved to and from {device} {_BY[route]} at {timestamp(moved.at)}"
    return replace(path, verdict=route, message=message, promise=route, tested_at=moved.at)


def _passed(by_address: Route | None, moved: Exercised) -> list[Route]:
    """The routes that passed their transfer test and are still available."""
    names = {each.name for each in moved.checks if each.result == "pass"}
    routes: dict[str, Route | None] = {"peermem": by_address, "dmabuf": "dmabuf"}
    return [route for key, route in routes.items() if route and results.TRANSFERS[key] in names]
