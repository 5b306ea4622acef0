"""Ask a vendor's tool whether each card's firmware runs."""

from __future__ import annotations

import re

from modules.command import run
from modules.verify import Firmware
from probes.facts import VendorFacts
from probes.root import HostRoot

_DEADLINE = 10.0


async def check_firmware(host: HostRoot, vendor: VendorFacts) -> dict[str, Firmware]:
    check = vendor.profile.driver.firmware
    if check is None:
        return {}
    # The tool numbers the cards that its driver has, in bus order.
    bound = [d for d in vendor.devices if d.role == "accelerator" and d.function.driver and not d.reserved]
    answers = {}
    for index, device in enumerate(bound):
        arguments = [word.format(index=index, address=device.address) for word in check.arguments]
        completed = await run(host, [check.program, *arguments], _DEADLINE, dies_with_us=True)
        if completed.timed_out:
            break  # the next call would hang as well; the other cards keep their last answer
        # chroot exits with 126 or 127 if the program cannot be executed.
        started = completed.status not in (None, 126, 127)
        running = bool(re.search(check.ready, completed.output)) if started else None
        answers[str(device.address)] = Firmware(device.function.binding, running)
    return answers
