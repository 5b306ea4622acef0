"""From a new kubelet's socket to that kubelet having the device list."""

import shutil
import time
from statistics import median

from tests.bench.host import CARDS
from tests.bench.report import Result, ms
from tests.support.agent import fetch
from tests.support.waiting import eventually

WHAT = "New kubelet's socket to its device list"
TARGET = 0.025
RESTARTS = 15
FIRST_KUBELETS = 5


def registration(bench, agent_url):
    kubelet = bench.kubelet

    def arrive():
        kubelet.start()
        return kubelet.told(CARDS) - kubelet.appeared

    def restart(number):
        kubelet.stop()
        time.sleep(0.3 + 0.037 * number)  # out of step with any polling
        seconds = arrive()
        time.sleep(1)
        return seconds

    def first(number):
        """The agent has started with no kubelet, and none of its directories."""
        bench.agent.stop()
        kubelet.stop()
        shutil.rmtree(kubelet.root)
        bench.agent.start()
        eventually(lambda: _is_sampling(agent_url), 60, 0.2)
        time.sleep(2 + 0.11 * number)
        return arrive()

    for what, once, count in ((WHAT, restart, RESTARTS), (f"{WHAT}, first of a boot", first, FIRST_KUBELETS)):
        times = [once(number) for number in range(count)]
        figure = f"{ms(median(times))}, slowest {ms(max(times))}"
        yield Result(what, figure, "", None, f"at most {TARGET * 1e3:g} ms", median(times) <= TARGET)


def _is_sampling(url):
    try:
        return "accelnode_device_power_watts" in fetch(f"{url}/metrics")[1]
    except OSError:
        return False
