"""Drivers' kernel lines, each with the code, action and severity that its maker prescribes."""

from probes.incidents import IncidentMatcher
from probes.kernel_log import Record
from tests.support.faults import xid
from tests.support.host import PROFILES

MATCHER = IncidentMatcher(PROFILES)
BY_NAME = {profile.name: profile for profile in PROFILES}


def numbers(text):
    spans = (word.partition("-") for word in text.split())
    return [number for first, _, last in spans for number in range(int(first), int(last or first) + 1)]


# Written from NVIDIA's Xid catalogue, independently of the shipped table.
XIDS = {
    ("reset", "fatal"): "46 48 62 64 74 95 110 119 120 136 140 143 155 156 158 159 171 172",
    ("reboot", "fatal"): "79 151",
    ("inspect", "fatal"): "54",
    (
        "restart-app",
        "count",
    ): "8 11 13 25 31 32 39-41 60 68-72 75-77 80 82-86 88 89 94 96-105 109 126-135 139",
    ("ignore", "count"): "14 37 38 43-45 66 67 93 106-108 121 137 141 152 153 157 160-162",
    ("warn", "observe"): "63 78 92 163-165",
    ("report", "transient"): "1-7 9 10 12 15-24 26-30 33-36 42 47 49-53 55-59 61 65 73 81 87 90 91 111-118 "
    "122-125 138 142",
    ("wait", "transient"): "144-150 154 166-170 173 999",  # the line does not say, or no action is known
}


def nvlink(number, word, process=""):
    return f"NVRM: Xid (PCI:0000:0f:00): {number}, {process}NETIR_LINK_EVT  {word}   XC0 i0 Link 01 (0x2)"


def recovery(action, before="None"):
    return (
        f"NVRM: Xid (PCI:0000:0f:00): 154, GPU recovery action changed from 0x0 ({before}) to 0x1 ({action})"
    )


def sxid(rest):
    return f"nvidia-nvswitch1: SXid (PCI:0000:84:00.0): {rest}"


def mlx5(rest):
    return f"mlx5_core 0000:e1:00.0: {rest}"


def port(rest):
    return f"pcieport 0000:00:01.0: {rest}"


def mlu(number, rest="some text"):
    return f"CNRM: Xid [Card1]: {number}, {rest}"


LINES = [
    ("ionic 0000:09:00.0: FW heartbeat stalled at 7", "nic-stalled", "reset", "fatal"),
    ("ionic 0000:09:00.0: FW stopped 0x0", "nic-stopped", "reset", "fatal"),
    ("ionic 0000:09:00.0: FW heartbeat restored at 8", "nic-resumed", "forget", "count"),
    ("ionic 0000:09:00.0: FW running 0x1", "nic-restarted", "forget", "count"),
    (
        "bnxt_en 0000:12:00.0: QPLIB: bnxt_re_is_fw_stalled: FW STALL Detected.",
        "nic-stalled",
        "reset",
        "fatal",
    ),
    (
        "bnxt_en 0000:12:00.0 eno1np0: Fatal firmware reset event, data1: 0x201",
        "nic-restarting",
        "wait",
        "transient",
    ),
    ("bnxt_en 0000:12:00.0 eno1np0: Firmware reset aborted", "nic-recovery-failed", "reboot", "fatal"),
    ("habanalabs 0000:19:00.0: Device heartbeat failed!", "gaudi-heartbeat-lost", "wait", "transient"),
    (
        "habanalabs 0000:19:00.0: Failed to reset! Device is NOT usable",
        "gaudi-reset-failed",
        "reset",
        "fatal",
    ),
    *((xid(n), f"xid-{n}", *verdict) for verdict, text in XIDS.items() for n in numbers(text)),
    *((nvlink(n, "Fatal"), f"xid-{n}", "reset", "fatal") for n in range(144, 151)),
    *((nvlink(n, "Nonfatal"), f"xid-{n}", "ignore", "count") for n in range(144, 151)),
    (nvlink(145, "Nonfatal", "pid=1, name=a Fatal b, "), "xid-145", "ignore", "count"),
    (nvlink(145, "Fatal", "pid=1, name=Nonfatal, "), "xid-145", "reset", "fatal"),
    (recovery("GPU Reset Required"), "xid-154", "needs-reset", "fatal"),
    (recovery("Drain and Reset"), "xid-154", "needs-reset", "fatal"),
    (recovery("Node Reboot Required", "GPU Reset Required"), "xid-154", "reboot", "fatal"),
    (recovery("Drain P2P"), "xid-154", "wait", "transient"),
    (recovery("Recover IMEX Domain"), "xid-154", "warn", "observe"),
    (recovery("None", "GPU Reset Required"), "xid-154", "ignore", "count"),
    ("NVRM: GPU 0000:0f:00.0: RmInitAdapter failed! (0x24:0x72:1568)", "init-failed", "wait", "transient"),
    *(
        (line, "fell-off-bus", "reboot", "fatal")
        for line in (
            "NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.",
            "NVRM: GPU at 0000:02:00.0 has fallen off the bus.",
            r"NVRM: The NVIDIA GPU 0000:b3:00.0\x0aNVRM: (PCI ID: 10de:26b5) installed in this system has"
            r"\x0aNVRM: fallen off the bus and is not responding to commands.",
        )
    ),
    (sxid("20034, Fatal, Link 30 LTSSM Fault Up"), "sxid-20034", "reset", "fatal"),
    (sxid("26006, SOE HALTED"), "sxid-26006", "reset", "fatal"),
    *((sxid(f"{n}, Non-fatal, Link 3 stall"), f"sxid-{n}", "reset", "fatal") for n in (11004, 19084)),
    *((sxid(f"{n}, no severity"), f"sxid-{n}", "reset", "fatal") for n in (10003, 22003, 22011)),
    (sxid("10006, PMGR OVERT Threshold reached. Shutting Down"), "sxid-10006", "inspect", "fatal"),
    (sxid("10004, NVSWITCH Temperature 102C | TSENSE WARN Threshold 102C"), "sxid-10004", "warn", "observe"),
    (sxid("10005, NVSWITCH Temperature 90C | TSENSE WARN Threshold 102C"), "sxid-10005", "ignore", "count"),
    (sxid("22013, Non-fatal, Link 57 Minion Link DLREQ interrupt"), "sxid-22013", "ignore", "count"),
    (sxid("12028, Data {0x000001c0, 0x00bd5c8a}"), "sxid-12028", "ignore", "count"),
    (sxid("12028, Severity 0 Engine instance 46 Sub-engine instance 00"), "sxid-12028", "ignore", "count"),
    (sxid("10007, IO failure"), "sxid-10007", "warn", "observe"),
    (mlx5("poll_health:801:(pid 0): device's health compromised - reached"), "nic-stalled", "reset", "fatal"),
    (mlx5("poll_health:803: Fatal error 1 detected"), "nic-failed", "reset", "fatal"),
    ("mlx4_core 0000:e1:00.0: Internal error detected:", "nic-failed", "reset", "fatal"),
    (mlx5("f:1:(pid 9): health recovery failed"), "nic-recovery-failed", "reboot", "fatal"),
    (mlx5("synd 0x7: irisc not responding"), "nic-syndrome", "reset", "fatal"),
    (
        mlx5("Health issue observed, firmware internal error, severity(3) ERROR:"),
        "nic-syndrome",
        "warn",
        "observe",
    ),
    (
        mlx5("Health issue observed, firmware internal error, severity(6) INFO:"),
        "nic-syndrome",
        "ignore",
        "count",
    ),
    (
        mlx5("wait_func:1189:(pid 7): ACCESS_REG(0x805) timeout. Will cause"),
        "nic-timeout",
        "wait",
        "transient",
    ),
    (
        mlx5("0000:e1:00.0:wait_func:790:(pid 3): ALLOC_UAR(0x802) timeout."),
        "nic-timeout",
        "wait",
        "transient",
    ),
    (mlx5("health revovery succeded"), "nic-restarted", "forget", "count"),
    (mlx5("temp_warn:170:(pid 0): High temperature on sensors"), "nic-overheating", "warn", "observe"),
    (mlx5("Detected insufficient power on the PCIe slot (27W)."), "nic-underpowered", "warn", "observe"),
    (
        mlx5("Port module event[error]: module 0, Cable error, Bus stuck"),
        "nic-cable-error",
        "warn",
        "observe",
    ),
    (port("PCIe Bus Error: severity=Correctable, type=Physical Layer"), "aer-corrected", "ignore", "count"),
    (
        port("AER: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=T"),
        "aer-nonfatal",
        "warn",
        "observe",
    ),
    (port("PCIe Bus Error: severity=Uncorrectable (Fatal), type=T"), "aer-fatal", "reset", "fatal"),
    (port("AER: aer_uncor_severity: 0x00463010"), "aer-uncorrected", "warn", "observe"),
    (port("AER: can't recover (no error_detected callback)"), "aer-unhandled", "warn", "observe"),
    (port("AER: device recovery successful"), "aer-recovered", "warn", "observe"),
    (port("AER: Device recovery failed"), "aer-recovery-failed", "reboot", "fatal"),
    (port("DPC: containment event, status:0x1f01 source:0x0000"), "pcie-contained", "wait", "transient"),
    (port("not ready 65535ms after bus reset; giving up"), "pcie-inaccessible", "reboot", "fatal"),
    (
        port("Unable to change power state from D3cold to D0, device inaccessible"),
        *("pcie-inaccessible", "reboot", "fatal"),
    ),
    (
        port("can't change power state from D3hot to D0 (config space inaccessible)"),
        *("pcie-inaccessible", "reboot", "fatal"),
    ),
    (mlu(3, "DDR chl 2 two bit ecc occured in address:0x10"), "mlu-xid-3", "reset", "fatal"),
    (mlu(3, "DDR chl 2 one bit ecc!"), "mlu-xid-3", "ignore", "count"),
    *(
        (mlu(n), f"mlu-xid-{n}", *verdict)
        for verdict, text in {
            ("reset", "fatal"): "2 8 12 15 28-31",
            ("reboot", "fatal"): "14",
            ("wait", "transient"): "4 7 9 13 16 20 200257",
            ("warn", "observe"): "3 6 10",
            ("restart-app", "count"): "1 5 17",
            ("ignore", "count"): "11 19",
        }.items()
        for n in numbers(text)
    ),
]


def incidents(line):
    return MATCHER.incidents(Record(0, 0.0, line))
