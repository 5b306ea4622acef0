"""Configuring the real containerd, under systemd and while a pod runs."""

import pytest

from tests.lab.machine import soon

FILE = "/etc/containerd/config.toml"
CONFIGURE = "/opt/accelnode/bin/accelnode runtime configure --state-dir /tmp/runtime-state --restart"
# Reads the CDI setting from containerd's startup log, which shares no code with the agent's own check.
LAST_START = "journalctl -o cat _PID=$(systemctl show -P MainPID containerd) | grep -o 'EnableCDI:[a-z]*'"
PICKY = "/run/systemd/system/containerd.service.d/picky.conf"


def restart_containerd(guest):
    guest.sh("systemctl reset-failed containerd; systemctl restart containerd")


@pytest.fixture
def without_cdi(node):
    node.sh(f"cp -p {FILE} /tmp/config.toml")
    try:
        node.sh(f"sed -i 's/^enable_cdi.*/# CDI is off by default./' {FILE}")
        restart_containerd(node)
        yield node
    finally:
        node.sh(f"cp -p /tmp/config.toml {FILE}; rm -rf /tmp/config.toml /tmp/runtime-state")
        if node.exists(PICKY):
            node.sh(f"rm {PICKY}; rmdir $(dirname {PICKY}); systemctl daemon-reload")
        restart_containerd(node)
        soon(lambda: node.sh(LAST_START) == "EnableCDI:true")


def test_cdi_is_turned_on_below_a_pod_undone_and_rolled_back(without_cdi):
    node = without_cdi
    original = node.sh(f"sha256sum {FILE}; stat -c %a:%U {FILE}")
    node.start_pod("bystander", {}, script="true", then="exec sleep 98765")
    bystander = soon(lambda: node.sh("grep -lx 9876[5] -z /proc/[0-9]*/cmdline 2>/dev/null || true"))

    output = node.sh(CONFIGURE)
    assert "+enable_cdi = true" in output
    assert output.endswith("runs with CDI on.")
    assert soon(lambda: node.sh(LAST_START)) == "EnableCDI:true"

    node.sh(CONFIGURE.replace("--restart", "--undo"))
    assert node.sh(f"sha256sum {FILE}; stat -c %a:%U {FILE}") == original

    node.write(PICKY, f"[Service]\nExecStartPre=/bin/sh -c '! grep enable_cdi {FILE}'\n")
    node.sh("systemctl daemon-reload")
    status, _, errors = node.attempt(CONFIGURE)
    assert status == 1
    assert "containerd did not start" in errors
    assert f"{FILE} was restored\n" in errors
    assert node.sh(f"sha256sum {FILE}; stat -c %a:%U {FILE}") == original
    assert soon(lambda: node.sh(LAST_START)) == "EnableCDI:false"
    assert "98765" in node.sh(f"cat {bystander.split()[0]}")
