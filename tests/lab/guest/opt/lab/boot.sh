#!/bin/sh
set -eu
# At each switch of processes QEMU forgets its address translations, so let each run for longer.
echo 50000000 >/sys/kernel/debug/sched/base_slice_ns
echo NO_WAKEUP_PREEMPTION >/sys/kernel/debug/sched/features
hostname lab
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.1
modprobe labbus
python3 /opt/lab/bus.py
