"""Prometheus metrics. A scrape serves the latest node state and samples, and never reads a device."""

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
