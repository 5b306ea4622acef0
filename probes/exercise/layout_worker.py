"""A process that reads or changes how cards are partitioned, so that a hang or a crash is not the agent's.

Usage: layout_worker VENDOR ROOT LIBRARY. A request is a line of JSON: a card's address, and the layout that
it is to have, or null to only read it. Its answer is a line too. The worker ends with its input.
"""

from __future__ import annotations

import os
import sys

import msgspec
from msgspec.structs import replace

from probes.chroot import change_root
from probes.layouts import Answer, Layout
from probes.text import real_name, safe_name
from probes.vendors import module_of
from probes.worker_output import take_stdout


def main(vendor: str, root: str, path: str) -> None:
    module, driver = module_of(vendor, "mig_driver"), None
    assert module
    requests = msgspec.json.Decoder(tuple[str, Layout | None])
    with take_stdout() as answers:
        for address, wanted in map(requests.decode, sys.stdin):
            try:
                if driver is None:
                    change_root(root)
                    root = "/"  # if loading fails, the next request tries again
                    driver = module.Driver(real_name(path))
                answer = driver.advance(address, wanted) if wanted else driver.survey(address)
            except Exception as error:
                answer = Answer(None, "error", f"{path}: {error}")
            answer = replace(answer, message=safe_name(answer.message))
            print(msgspec.json.encode(answer).decode(), file=answers)
    os._exit(0)  # a library's own clean-up can hang


if __name__ == "__main__":
    main(*sys.argv[1:])
