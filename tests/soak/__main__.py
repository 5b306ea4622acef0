"""The soak's command line."""

import argparse
import os
import random
import shutil
import signal
import sys
from pathlib import Path

from tests.soak.daemon import REPOSITORY
from tests.soak.faults import KINDS
from tests.soak.launch import soak
from tests.soak.plan import Plan


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options():
    kinds = [kind.name for kind in KINDS]
    parser = argparse.ArgumentParser("make soak ARGS=", epilog="The exit status is 1 if a check fails.")
    option = parser.add_argument
    option("--seed", type=int, default=random.randrange(10**6), help="[default: a new one]")
    option("--faults", type=positive, default=10_000, help="on all hosts together [default: %(default)s]")
    option("--hosts", type=positive, default=8, help="that run side by side [default: %(default)s]")
    option("--replay", type=int, metavar="HOST", help="run only this host of the seed")
    option("--without", nargs="+", default=[], choices=kinds, metavar="KIND", help=", ".join(kinds))
    option("--list", action="store_true", help="print the steps, and run nothing")
    option("--output", type=Path, default=REPOSITORY / "build/soak", help="for logs [default: build/soak]")
    return parser.parse_args()


def main():
    options = parse_options()
    hosts = range(options.hosts) if options.replay is None else [options.replay]
    shares = {host: len(range(index, options.faults, len(hosts))) for index, host in enumerate(hosts)}
    if options.list:
        for host, faults in shares.items():
            for step in Plan(options.seed, host, options.without).steps(faults):
                print(f"host {host}: {step}")
        return 0
    missing = [name for name in ("cc", "mount", "unshare") if not shutil.which(name)]
    if missing or os.geteuid() != 0:
        return f"The soak needs {', '.join(missing) or 'root'}. See CONTRIBUTING.md."
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts end with us
    try:
        return 0 if soak(options, shares) else 1
    except KeyboardInterrupt:
        return "interrupted"


sys.exit(main())
