"""The names on a Node and on a Lease through which agents and `kubectl accelnode` talk."""

DOMAIN = "accelnode.io/"
NAME_PATTERN = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"  # of a Node

HEALTH = "accelnode.io/health"
NODE_GROUP = "accelnode.io/node-group"
SUMMARY = "accelnode.io/summary"
READY_CONDITION = "AcceleratorsReady"

# Annotation prefixes, completed by a vendor's name.
RELOAD = "accelnode.io/reload."
RELOAD_STATUS = "accelnode.io/reload-status."

LEASE_LABEL = "accelnode.io/reload-turn"  # marks the Leases that limit how many nodes reload at once
LEASE_FAILED = "accelnode.io/failed"
