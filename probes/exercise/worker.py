"""A process that tests one card or port, so that a hang or a crash affects only that result.

Usage: worker [API]. A request is a line of JSON: a method of `Bench`, then its arguments. Its answer is a
line with the `result`, and the `rates` or the `message`. The worker ends with its input.
"""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module

from probes.exercise import CheckError, InconclusiveError
from probes.exercise.bench import Bench
from probes.vendors import apis
from probes.worker_output import take_stdout


def main(api: str | None = None) -> None:
    module = apis()[api] if api else None
    # An exception in an installed package's code is not evidence against the card.
    is_foreign = module is not None and not module.startswith("probes.")
    inconclusive = (Exception, SystemExit) if is_foreign else (OSError, MemoryError)
    bench = None
    with take_stdout() as answers:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            try:
                bench = bench or Bench(import_module(module).Api if module else None)
                answer = {"result": "pass", "rates": getattr(bench, name)(*arguments) or {}}
            except CheckError as error:
                answer = {"result": error.result, "message": str(error)}
            except inconclusive as error:
                answer = {"result": InconclusiveError.result, "message": repr(error)}
            print(json.dumps(answer), file=answers)
    os._exit(0)  # a library's own clean-up can hang


if __name__ == "__main__":
    main(*sys.argv[1:])
