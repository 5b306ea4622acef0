"""One device's faults, as kernel lines and checks begin and end them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, get_args

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.persistence.memory import Fault
from probes.fault_rules import FaultSeverity
from probes.fault_table import RESETS, Rule, rule_for
from probes.globs import matches
from probes.incidents import Incident
from probes.profile import Profile

_MOST_CODES = 64


class Active(NamedTuple):
    code: str
    fault: Fault
    rule: Rule
    severity: FaultSeverity

    @property
    def withdraws(self) -> bool:
        return self.severity in ("fatal", "transient")


def chosen_severity(rule: Rule, code: str, profile: Profile | None, config: Config) -> FaultSeverity | None:
    """The severity override for a code, or None.

    The configuration takes precedence over the profile. In each, the longest matching pattern wins.
    """
    for table in (config.health.severities, profile.health.severities if profile else {}):
        for name in filter(None, (code, rule.like)):
            if patterns := [pattern for pattern in table if fnmatchcase(name, pattern)]:
                return table[max(patterns, key=lambda pattern: (pattern == name, len(pattern)))]
    return None


def severity_by(rule: Rule, code: str, profile: Profile | None, config: Config) -> FaultSeverity:
    severity = chosen_severity(rule, code, profile, config) or rule.severity
    return "observe" if config.health.observe_only and severity != "count" else severity


def _rank(severity: FaultSeverity) -> int:
    return get_args(FaultSeverity).index(severity)


class Ledger:
    def __init__(self, codes: Mapping[str, Fault], profile: Profile | None, config: Config) -> None:
        self.codes = dict(codes)
        self._profile = profile
        self._config = config

    def _judged(self, code: str, fault: Fault) -> Active:
        rule = rule_for(self._profile, code, fault.line)
        return Active(code, fault, rule, severity_by(rule, code, self._profile, self._config))

    @property
    def active(self) -> list[Active]:
        """The active faults, most severe first."""
        found = (self._judged(code, fault) for code, fault in self.codes.items() if fault.active)
        return sorted(found, key=lambda each: (_rank(each.severity), -each.rule.gravity, each.code))

    def _chosen(self, each: Active) -> FaultSeverity | None:
        return chosen_severity(each.rule, each.code, self._profile, self._config)

    def log(self, incident: Incident) -> None:
        """Records a kernel log line, and ends the faults that the line shows to be over."""
        new = self._judged(incident.code, Fault(incident.count, incident.at, incident.line, active=True))
        if new.rule.ends:
            over = [each for each in self.active if matches(each.code, new.rule.ends.split())]
            was_reset = any(each.rule.action == "needs-reset" for each in over)
            self._end([*over, *(self._needing_reset() if was_reset else ())])
        if new.rule.action != "forget" and self._has_room(new):
            self._record(new)

    def check(
        self, failing: Mapping[str, str], is_known: Callable[[str], bool], now: float, *, all_clear: bool
    ) -> None:
        """Records the checks that are `failing` now. Any other code that `is_known` has stopped failing.

        A request for a reset ends only on `all_clear`: the library has read the card and found no fault.
        """
        for code, said in failing.items():
            before = self.codes.get(code)
            if before and before.active and before.ongoing:
                self.codes[code] = replace(before, line=said)
            else:
                self._record(self._judged(code, Fault(1, now, said, active=True, ongoing=True)))
        for each in [self._judged(code, fault) for code, fault in self.codes.items() if fault.ongoing]:
            if each.rule.action == "needs-reset":
                self._follow_reset(each, now, asked=each.code in failing, all_clear=all_clear)
            elif each.code not in failing and is_known(each.code):
                self.codes[each.code] = replace(each.fault, ongoing=False, at=now)
                if each.rule.action == "below-par" and not each.withdraws:
                    self._end([each])

    def _follow_reset(self, call: Active, now: float, *, asked: bool, all_clear: bool) -> None:
        """Tracks the driver's request for a reset.

        When the request clears, the faults that were present while it stood end too. Later ones stay.
        """
        faults = self._needing_reset()
        if asked and any(each.fault.at > call.fault.at for each in faults):
            self.codes[call.code] = replace(call.fault, at=now)
        elif all_clear:
            self.codes[call.code] = replace(call.fault, ongoing=False)
            if call.fault.active:
                self._end([call, *(each for each in faults if each.fault.at <= call.fault.at)])

    def _needing_reset(self) -> list[Active]:
        return [each for each in self.active if each.rule.action in RESETS and not each.fault.ongoing]

    def expire(self, now: float, *, passes: bool) -> None:
        """Ends non-fatal faults after the quiet time. One that withdraws the card also needs `passes`."""
        for each in self.active:
            quiet = not each.fault.ongoing and now >= each.fault.at + self._config.health.quiet_seconds
            lasting = (self._chosen(each) or each.rule.severity) == "fatal"  # under `observeOnly` too
            if quiet and not lasting and (passes or not each.withdraws):
                self._end([each])

    def _end(self, faults: Iterable[Active]) -> None:
        """Deactivates the faults, except those overridden to `fatal`, which the user has to clear."""
        for each in faults:
            if self._chosen(each) != "fatal":
                self.codes[each.code] = replace(self.codes[each.code], active=False)

    def _has_room(self, new: Active) -> bool:
        """Whether to record the code. Past the limit, it must be more severe than every active fault."""
        if new.code in self.codes or len(self.codes) < _MOST_CODES:
            return True
        return _rank(new.severity) < min(
            (_rank(each.severity) for each in self.active), default=_rank("count")
        )

    def _record(self, new: Active) -> None:
        # A burst keeps its first line, and so causes one Event, unless a later line is more severe.
        fault = new.fault
        if before := self.codes.get(new.code):
            stays = before.active and self._judged(new.code, before).rule.gravity >= new.rule.gravity
            fault = replace(
                fault, count=before.count + fault.count, line=before.line if stays else fault.line
            )
        self.codes[new.code] = fault
