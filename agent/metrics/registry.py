"""What the agent counts about itself."""

from __future__ import annotations

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from agent import __version__


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Info("accelnode_build", "The agent's version.", registry=registry).info({"version": __version__})
        self._loads = Counter(
            "accelnode_module_loads", "Runs of modprobe.", ["vendor", "module", "result"], registry=registry
        )
        self._rpcs = Counter(
            "accelnode_rpcs", "Calls from the kubelet.", ["resource", "method", "code"], registry=registry
        )
        self._rpc_seconds = Histogram(
            "accelnode_rpc_duration_seconds",
            "Time to answer the kubelet.",
            ["method"],
            buckets=(0.0001, 0.001, 0.01, 0.1, 1),
            registry=registry,
        )
        self._requests = Counter(
            "accelnode_api_requests", "Requests to the API server.", ["method", "code"], registry=registry
        )

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def count_load(self, vendor: str, module: str, result: str) -> None:
        self._loads.labels(vendor, module, result).inc()

    def count_rpc(self, resource: str, method: str, code: str, seconds: float | None) -> None:
        self._rpcs.labels(resource, method, code).inc()
        if seconds is not None:
            self._rpc_seconds.labels(method).observe(seconds)

    def count_request(self, method: str, code: str) -> None:
        self._requests.labels(method, code).inc()
