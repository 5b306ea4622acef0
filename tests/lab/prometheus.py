"""Debian's Prometheus, on the lab's own loopback."""

import json
import subprocess
from contextlib import contextmanager

from tests.lab.control_plane import end
from tests.lab.prepare import CURRENT

BIN = CURRENT / "prometheus/usr/bin"


@contextmanager
def scraping(job, directory):
    (directory / "prometheus.json").write_text(json.dumps({"scrape_configs": [job]}))
    options = (
        "--config.file=prometheus.json",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    )
    server = subprocess.Popen([BIN / "prometheus", *options], cwd=directory)
    try:
        yield
    finally:
        end(server)
