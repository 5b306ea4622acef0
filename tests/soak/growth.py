"""Detects leaks: compares what the agent and its children use each time that no fault is active."""

from tests.soak import processes

# What pools of threads and of connections, and the allocator, may keep after a busy time.
_SLACK = {"processes": 0, "descriptors": 6, "threads": 8, "MiB": 16}


def usage():
    family = processes.others()
    return {
        "processes": len(family),
        "descriptors": sum(each.descriptors for each in family),
        "threads": sum(each.threads for each in family),
        "MiB": sum(each.kibibytes for each in family) // 1024,
    }


class Growth:
    """The baseline is the usage at the first `rest` step, before any fault."""

    def __init__(self):
        self.first = {}

    def objections(self):
        last = usage()
        self.first = self.first or last
        for name, slack in _SLACK.items():
            if last[name] > self.first[name] + slack:
                sizes = (f"{each.command[-40:]}: {each.kibibytes >> 10} MiB" for each in processes.others())
                growth = f"from {self.first[name]} to {last[name]} {name}"
                yield f"the agent has grown {growth} ({'; '.join(sizes)})"
