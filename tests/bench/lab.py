"""How soon the kubelet hears of a real kernel's event, under emulation."""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from tests.bench.report import ms, progress
from tests.lab.control_plane import ControlPlane
from tests.lab.machine import Guest, soon


@contextmanager
def healthy_node(directory):
    progress("booting the lab")
    directory = Path(mkdtemp(dir=directory))
    with ExitStack() as stack:
        cluster = ControlPlane(directory)
        stack.callback(cluster.stop)
        cluster.start()
        node = Guest(directory, cluster)
        stack.callback(node.stop)
        node.join()
        soon(node.is_healthy)
        yield node


def measure(directory):
    with healthy_node(directory) as node:
        node.write("/tmp/unbind.py", Path(__file__).with_name("unbind.py").read_text())
        times = list(map(float, node.sh("/opt/accelnode/bin/python /tmp/unbind.py").split()))
    print(f"\nKernel event to kubelet told, in the lab: {ms(median(times))}, slowest {ms(max(times))}")
