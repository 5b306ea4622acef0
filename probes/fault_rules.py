"""The `health` part of a profile: which kernel lines report a fault, and what to do about it."""

from typing import Annotated, Literal

from probes.document import Costly, Section, compiled, shaped

FaultSeverity = Literal["fatal", "transient", "observe", "count"]
FaultCode = Annotated[
    str, shaped(r"[-a-z0-9*?]{1,40}", "a fault's code, such as xid-79 or xid-*", lower=True)
]
Remedy = Annotated[str, shaped(r"(?:[^{}]|\{address\})+", "text in which {address} may stand")]


class LogEvent(Costly, frozen=True):
    """How a kernel line that reports an error starts. The group `number` is added to the code."""

    code: FaultCode
    pattern: str
    # A suffix for the code -> the pattern for the rest of the line. If any is given, one must match.
    kinds: dict[FaultCode, str] = {}

    def check(self) -> None:
        if compiled("pattern", self.pattern).groupindex.keys().isdisjoint(("address", "minor")):
            raise ValueError("'pattern' needs a group (?P<address>...) or (?P<minor>...)")
        for kind, pattern in self.kinds.items():
            compiled(kind, pattern)

    @property
    def codes(self) -> list[str]:
        """The fault codes that this event can give, without their numbers."""
        return [f"{self.code}-{kind}" for kind in self.kinds] or [self.code]


class HealthRules(Section, frozen=True):
    events: tuple[LogEvent, ...] = ()
    severities: dict[FaultCode, FaultSeverity] = {}
    remedies: dict[FaultCode, Remedy] = {}  # by code or by action
