"""What libdcmi says of one chip: its faults, its readings and its traits."""

from __future__ import annotations

from probes.readings import MIB
from probes.vendors.ascend.dcmi_calls import NO_SUCH_CHIP, OUT, At, Call, Caller, text

_MOST_CODES = 128
_DDR, _HBM = 0, 2  # kinds of memory
_AI_CORE_BUSY, _AI_CORE_CLOCK, _VIRTUAL_DIE = 2, 7, 1
_LEVELS = "ok", "minor", "major", "critical"
_ABSENT = 0xFFFFFFFF  # in the place of a level


def _both(name: str, layout: str, *before: int) -> tuple[Call, ...]:
    return tuple(Call(f"{api}_get_device_{name}", layout, (*before, OUT)) for api in ("dcmi", "dcmiv2"))


_HEALTH = _both("health", "I")
_CODES = (
    Call("dcmi_get_device_errorcode_v2", f"i{_MOST_CODES}I", (OUT, At(4), _MOST_CODES)),
    Call("dcmi_get_device_errorcode", f"i{_MOST_CODES}I", (OUT, At(4), At(1024))),
    Call("dcmiv2_get_device_error_code_list", f"i{_MOST_CODES}I", (OUT, At(4), _MOST_CODES)),
)
_ECC = *_both("ecc_info", "i2I", _HBM), *_both("ecc_info", "i2I", _DDR)
_TEMPERATURE = _both("temperature", "i")
_POWER = _both("power_info", "i")
_UTILIZATION = _both("utilization_rate", "I", _AI_CORE_BUSY)
_CLOCK = _both("frequency", "I", _AI_CORE_CLOCK)
_HBM_INFO = _both("hbm_info", "QIQiI")
_DDR_INFO = Call("dcmi_get_device_memory_info_v3", "2Q")
_OLD_DDR_INFO = Call("dcmi_get_memory_info", "Q4xI")
_NAME = *_both("chip_info", "32s32s32s"), Call("dcmi_get_device_chip_info_v2", "32s32s32s")
_DIE = (
    Call("dcmi_get_device_die_v2", "5I", (_VIRTUAL_DIE, OUT)),
    Call("dcmi_get_device_die", "5I"),
    Call("dcmiv2_get_device_die_id", "5I", (_VIRTUAL_DIE, OUT)),
)


def read_chip(chip: Caller, number: int) -> None:
    """Fills in the chip's readings. `number` is the N of /dev/davinciN."""
    # The health check runs first, so that its failures are the ones reported.
    _check(chip, f"davinci{number}")
    for read in (_read_sensors, _read_memory, _read_traits):
        read(chip)


def _check(chip: Caller, node: str) -> None:
    readings = chip.readings
    # The card and chip ids are those that npu-smi takes.
    name = "{} (card {}, chip {})".format(node, *chip.handle) if len(chip.handle) > 1 else node
    health = chip.ask(*_HEALTH, required=True)
    if chip.status == NO_SUCH_CHIP or health == (_ABSENT,):
        readings.faults["not-running"] = f"DCMI says that {name} does not exist or has not started"
        return
    level = _LEVELS[health[0]] if health and health[0] < len(_LEVELS) else "unknown"
    if health and level == "unknown":
        readings.note_failure("dcmi_get_device_health", f"the level {health[0]}", health=True)
    # faults.csv looks for the level in this sentence.
    said = f"{name} has the health '{level}'"
    count, *codes = chip.ask(*_CODES, health=True) or (0,)
    for code in codes[: max(count, 0)]:
        meaning = chip.ask(Call("dcmi_get_device_errorcode_string", "256s", (code, OUT, 256)))
        words = f": {text(meaning[0])}" if meaning and text(meaning[0]) else ""
        readings.faults[f"npu-{code:08x}"] = f"{said} and the fault {code:08X}{words}"
    if not readings.faults and level in _LEVELS[1:]:
        readings.faults[f"npu-{level}"] = said
    if (errors := chip.ask(*_ECC, health=True)) and errors[0]:
        readings.values |= {"ecc_corrected": errors[1], "ecc_uncorrected": errors[2]}


def _read_sensors(chip: Caller) -> None:
    values = chip.readings.values
    if degrees := chip.ask(*_TEMPERATURE):
        values["temperature"] = degrees[0]
    if (power := chip.ask(*_POWER)) and power[0] > 0:
        values["power"] = power[0] / 10
    if (busy := chip.ask(*_UTILIZATION)) and busy[0] <= 100:
        values["utilization"] = busy[0] / 100
    if clock := chip.ask(*_CLOCK):
        values["clock"] = clock[0] * 1e6


def _read_memory(chip: Caller) -> None:
    """Reads HBM, or else DDR. A chip with HBM may have DDR too, but models do not run in it."""
    values, traits = chip.readings.values, chip.readings.traits
    if (hbm := chip.ask(*_HBM_INFO)) and hbm[0]:
        kind, (total, clock, used, degrees, busy) = "hbm", hbm
        values |= {"memory_clock": clock * 1e6, "memory_temperature": degrees}
        values |= {"memory_utilization": busy / 100} if busy <= 100 else {}
        traits["hbm"] = f"{total // 1024}G"
    elif chip.status:
        return
    elif ddr := chip.ask(_DDR_INFO):
        kind, total, used = "ddr", ddr[0], max(ddr[0] - ddr[1], 0)
    elif not chip.status and (ddr := chip.ask(_OLD_DDR_INFO)):
        kind, total, used = "ddr", ddr[0], ddr[0] * ddr[1] // 100
    else:
        return
    for name in ("memory", kind):  # Huawei's exporter has names for each kind
        values |= {f"{name}_total": total * MIB, f"{name}_used": used * MIB}
    traits["memory"] = str(total)


def _read_traits(chip: Caller) -> None:
    traits = chip.readings.traits
    if fields := chip.ask(*_NAME):
        kind, name, version = map(text, fields)
        traits |= {"product": name, "chip": name, "fullName": f"{name}-{kind}-{version}"} if name else {}
    if (die := chip.ask(*_DIE)) and any(die):
        traits["uuid"] = "-".join(f"{word:08X}" for word in die)
