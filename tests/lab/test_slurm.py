"""Debian's slurmd and slurmctld, with our gres.conf and our health check."""

import re

import pytest

from tests.lab.machine import becomes, soon

GPU = "0001:03:00.0"
SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=lab(127.0.0.1)
SlurmUser=root
StateSaveLocation=/tmp/slurm
SlurmdSpoolDir=/tmp/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
ReturnToService=2
MessageTimeout=60
HealthCheckProgram=/opt/accelnode/bin/accelnode-slurm-health
HealthCheckInterval=15
GresTypes={}
NodeName=lab NodeAddr=127.0.0.1 CPUs=1 Gres={}
PartitionName=all Nodes=lab Default=YES
"""


def state(node):
    shown = node.sh("scontrol show node lab")
    reason = re.search(r"Reason=(.*) \[", shown)
    return "DRAIN" in re.search(r"State=(\S+)", shown)[1], reason and reason[1]


@pytest.fixture
def slurm(node):
    gres = node.sh("accelnode slurm gres | tee /etc/slurm/gres.conf")
    needs = re.match(r"# slurm.conf needs GresTypes=(\S+), and for this node Gres=(\S+)", gres)
    node.write("/etc/slurm/slurm.conf", SLURM_CONF.format(*needs.groups()))
    node.write("/etc/slurm/cgroup.conf", "CgroupPlugin=disabled\n")
    node.sh("mkdir -p /tmp/slurm /tmp/slurmd; systemctl start munge")
    for daemon in ("slurmctld", "slurmd"):
        node.sh(f"systemd-run --unit lab-{daemon} {daemon} -D")
    try:
        becomes(lambda: node.sh("sinfo --noheader --format=%T"), "idle")
        yield node
    finally:
        print(gres, node.sh("journalctl -u 'lab-slurm*' -n 80 --no-pager"))
        node.sh("systemctl stop lab-slurmd lab-slurmctld munge")
        node.tell("/clear-fault", address=GPU)


def test_slurmd_takes_our_gres_conf_and_a_fault_drains_and_resumes_its_node(slurm):
    node = slurm
    read = node.sh("slurmd -G 2>&1")
    assert ("error" in read, read.count("Gres Name=")) == (False, 9), read
    assert "Type=nvidia_h100_80gb_hbm3 Count=1" in read
    assert all(each in read for each in ("File=/dev/nvidia0 Cores=0", "Links=-1,2", "Links=2,-1")), read
    assert node.sh("srun --gres=gpu:2,mlu:1 printenv CUDA_VISIBLE_DEVICES") == "0,1"

    node.sh(f"echo 'NVRM: Xid (PCI:{GPU[:-2]}): 79, GPU has fallen off the bus.' > /dev/kmsg")
    soon(lambda: state(node)[0])
    assert state(node)[1].startswith(f"accelnode: device-fault: {GPU} has a fatal fault, xid-79")
    node.tell("/clear-fault", address=GPU)
    becomes(lambda: state(node)[0], False)  # without an accounting database, Slurm keeps the old reason

    node.sh("scontrol update NodeName=lab State=DRAIN Reason='new fans'")
    assert node.sh("accelnode slurm health") == "lab has another's reason, which stays: new fans"
    assert state(node) == (True, "new fans")
