"""Snapshots as archives: save what the probes read, and unpack it again."""
