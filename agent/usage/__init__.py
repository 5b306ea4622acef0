"""PodUsageMonitor: what a pod uses, recorded on its own node."""
