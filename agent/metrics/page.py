"""The page that Prometheus scrapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from agent.configuration.schema import MetricsConfig
from agent.metrics import CONTENT_TYPE
from agent.metrics.compatible import compatible_families
from agent.metrics.counters import Counter
from agent.metrics.readings import health_metrics, measured, reading_metrics
from agent.metrics.state import state_metrics
from agent.metrics.text import PageWriter
from agent.state import NodeState, Sample
from modules.verdict import Verdict

__all__ = ["CONTENT_TYPE", "node_page"]

_writer = PageWriter()


def node_page(
    state: NodeState,
    *,
    outputs: Mapping[str, Verdict],
    samples: Mapping[str, Sample],
    read_errors: Mapping[str, int],
    counters: Sequence[Counter],
    config: MetricsConfig,
    node: str,
) -> bytes:
    devices = measured(state, samples)
    standalone = {vendor.name for vendor in state.facts.vendors if vendor.profile.standalone}
    exported = [device for device in devices if device.vendor.name not in standalone]
    log_readable = not any(each.subject == "kernel log" and each.code == "unknown" for each in state.findings)
    families = (
        *state_metrics(state, outputs),
        *health_metrics(state, read_errors),
        *reading_metrics(devices),
        *compatible_families(
            exported,
            state.faults,
            counters,
            node,
            vendor_names=config.vendor_names,
            log_readable=log_readable,
        ),
    )
    page = _writer.write(family for family in families if family.samples)
    # The library would add _total to a counter's name, and the vendors' exporters do not.
    for name in (counter.field for counter in counters if counter.type == "counter"):
        page = page.replace(f"# TYPE {name} gauge\n".encode(), f"# TYPE {name} counter\n".encode())
    return page
