"""Every reason that a verdict can have. They are public API, and docs/troubleshooting.md explains each."""

from typing import Literal, cast

# Grouped by the worst state that each reason occurs in.
# fmt: off
Reason = Literal[
    # failed
    "api-error", "bad-config", "bad-counters", "bad-install-rule", "bad-parameter", "bad-plugin-config",
    "blacklisted", "built-without-peer-api", "calls-failed", "card-missing", "cdi-disabled", "device-fault",
    "displaced", "dra-unsupported", "fabric-incomplete", "fabric-manager-missing", "kept-out",
    "library-crashed", "library-failed", "library-hung", "limiter-missing", "load-failed", "mig-failed",
    "mig-not-uniform", "mig-reboot-required", "mig-refused", "mig-unchecked", "missing-dependency",
    "no-cluster", "no-control-socket", "no-device", "no-modprobe", "no-rdma-device", "no-vendor-runtime",
    "nodes-ambiguous", "nodes-missing", "nodes-unknown", "none-listed", "not-installed", "not-loaded",
    "not-permitted", "not-registered", "not-root", "other-runtime", "package-failed",
    "partitions-not-uniform", "peer-api-missing", "rdma-stack-mismatch", "reboot-required",
    "registration-refused", "reload-failed", "reload-refused", "runtime-config-generated",
    "runtime-config-invalid", "runtime-config-unwritable", "runtime-down", "runtime-restart-failed",
    "runtime-rolled-back", "runtime-unit-missing", "stale-node", "symbol-mismatch", "sysfs-hung", "timed-out",
    "too-many-devices", "unbound", "unsigned", "write-failed", "wrong-format",
    "rdma-port-down", "switch-fault",
    # waiting
    "after-driver", "card-starting", "connecting", "fabric-starting", "firmware", "held", "identifying",
    "installer-at-work", "loaded-by-others", "loading", "mode-change", "no-devices", "no-node", "node-unread",
    "not-answering", "other-plugin-away", "registering", "reloading", "repartitioning", "runtime-busy",
    "runtime-program-missing", "runtime-silent", "settling", "snapshot", "starting", "unknown",
    # skipped
    "builtin", "cdi-unsupported", "data-direct", "disabled", "display", "dmabuf", "excluded", "mig-manager",
    "no-cards", "no-kubelet", "no-layout", "no-match", "no-monitors", "no-rdma-nic", "no-source",
    "not-needed", "opted-out", "other-plugin", "passthrough", "unsupported", "virtual-devices",
    "virtual-function", "vm-network",
    # ready
    "healthy", "host-paths-unused", "joined", "loaded", "mig-applied", "no-fault", "publishing", "ready",
    "reloaded", "restart-needed", "running", "runtime-configured", "sampling", "serving", "set-aside",
    "verified", "withholding", "written",
]
# fmt: on


def as_reason(code: str) -> Reason:
    """Casts a code that nothing branches on: a finding's, a condition's, or one that names a driver."""
    return cast(Reason, code)
