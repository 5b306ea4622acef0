"""Plans which modules each vendor needs, in order, and what prevents each load. Does no I/O."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from modules.explain import never_permitted, not_installed, peer_api_missing
from modules.history import REMOVAL_LIMIT, Failure, History, ModuleHistory
from modules.modprobe import Load
from modules.policy import Policy, held, installer_at_work, keeps_off, left_alone, opted_out, paused
from modules.reasons import as_reason
from modules.verdict import Verdict, failed, ready, skipped, waiting
from probes.facts import HostFacts, ModuleFacts, VendorFacts
from probes.globs import matches
from probes.gpudirect import dmabuf_suffices, limit_of, needs_peer_memory, uses_peer_api
from probes.topology import Topology, work_out

Part = Literal["driver", "optional", "peermem"]


class Step(Struct, frozen=True):
    vendor: str
    part: Part
    module: str | None  # None where a modalias resolves to nothing
    verdict: Verdict
    load: Load | None = None  # set if the module is to be loaded, as soon as the earlier steps succeed
    after: str | None = None  # the first module of those earlier steps that has yet to be loaded
    wake_at: float | None = None
    failure: Failure | None = None  # of the last attempt, if nothing has changed since
    # A driver that holds a driver container's cards. The agent unloads it if this step is waiting.
    blocked_by: str | None = None

    @property
    def state(self) -> str:
        if self.load:
            return "would-load"
        return "loaded" if self.verdict.state == "ready" else self.verdict.state


def unusable_rule(module: ModuleFacts) -> Verdict | None:
    if (rule := module.unclear_rule) is None or rule.why == "opaque":
        return None
    flaw = "calls modprobe in a circle" if rule.why == "loops" else "has a quotation that does not end"
    message = f"the install rule for {module.name} at {rule.place} {flaw}"
    return failed("bad-install-rule", message, f"Correct or remove the rule: {rule.place}")


def plan(
    facts: HostFacts, policy: Policy, history: History, now: float, topology: Topology | None = None
) -> list[Step]:
    """Returns a step for every module, in load order. Later steps assume that the due loads will succeed."""
    planner = _Planner(facts, policy, history, now, topology or work_out(facts, {}))
    drivers = {vendor.name: list(planner.driver(vendor)) for vendor in facts.vendors}
    steps: list[Step] = []
    before_peermem = dict(drivers)
    for vendor in facts.vendors:
        driver = drivers[vendor.name]
        optional = [planner.optional(vendor, each, driver) for each in vendor.optional_modules]
        steps += (*driver, *optional)
        if vendor.profile.provides_rdma:  # an optional module may bring the peer-memory API
            untried = [step for step in optional if step.load and step.module not in history]
            before_peermem[vendor.name] = driver + untried
        if vendor.peer_modules:
            steps.append(planner.peermem(vendor, before_peermem))
    return steps


class _Planner(Struct, frozen=True):
    facts: HostFacts
    policy: Policy
    history: History
    now: float
    topology: Topology

    def driver(self, vendor: VendorFacts) -> Iterator[Step]:
        earlier: list[Step] = []
        for candidates in vendor.chain:
            module = _choose(candidates)
            step = self._driver_step(vendor, module, earlier)
            earlier.append(step)
            yield step

    def _driver_step(self, vendor: VendorFacts, module: ModuleFacts | None, earlier: list[Step]) -> Step:
        if blocked := self._blocked(vendor, module):
            return blocked
        verdict = (
            left_alone(vendor, self.policy)
            or (module and _loaded(module))
            or keeps_off(vendor, self.policy)
            or _behind(earlier)
            or _conflict(vendor)
            or (module and self._rests_on_another(vendor, module))
        )
        if verdict or module is None:
            name = module.name if module else None
            return Step(vendor.name, "driver", name, verdict or self._unresolved(vendor))
        chain = [other.name for other in vendor.modules]
        return self._due(vendor, "driver", module, earlier, chain)

    def _rests_on_another(self, vendor: VendorFacts, module: ModuleFacts) -> Verdict | None:
        """Returns a wait if `module` needs the RDMA core while the agent keeps off another NIC's driver.

        NIC vendors share the core, so loading or using it would interfere with work on the other driver.
        """
        wanted = {*module.names, *(module.file.needs if module.file else ())}
        for other in (each for each in self.facts.rdma_vendors if each is not vendor):
            if left_alone(other, self.policy) or not (verdict := keeps_off(other, self.policy)):
                continue
            shared = wanted & other.rdma_core
            if verdict.state == "skipped":  # opted out: wait only for that driver's owner to load the core
                shared -= {*(self.facts.kernel.modules or ())}
            if shared:
                message = f"{other.name} uses {min(shared)} too: {verdict.message}"
                return replace(verdict, state="waiting", message=message)
        return None

    def _blocked(self, vendor: VendorFacts, module: ModuleFacts | None) -> Step | None:
        """Returns a step if another driver, such as nouveau, holds cards that a driver container needs.

        A driver image does not unload such a driver itself.
        """
        pending = vendor.name in self.policy.containerised and (vendor.root is None or vendor.root.unready)
        holders = [card.function.driver or "" for card in vendor.cards] if pending else []
        holder = next((each for each in holders if matches(each, vendor.profile.driver.conflicts)), None)
        if holder is None:
            return None
        verdict = held_by(holder, "a card that the driver container needs")
        step = Step(vendor.name, "driver", module.name if module else None, verdict, blocked_by=holder)
        if not self._may_unload(holder, vendor):
            return step
        message = f"{verdict.message}; it is idle, so the agent unloads it"
        return replace(step, verdict=replace(verdict, state="waiting", message=message))

    def _may_unload(self, driver: str, vendor: VendorFacts) -> bool:
        """Whether the agent may unload the conflicting `driver`, which has to be idle.

        Configuring a driver image counts as asking for that, unless `driver` also serves an excluded card.
        """
        module = (self.facts.kernel.modules or {}).get(driver)
        idle = module is not None and module.live and module.references == 0
        wanted = any(device.excluded and device.function.driver == driver for device in vendor.devices)
        return idle and not (wanted or paused(vendor, self.policy) or held(vendor, self.policy))

    def optional(self, vendor: VendorFacts, module: ModuleFacts, driver: list[Step]) -> Step:
        verdict = (
            left_alone(vendor, self.policy)
            or _loaded(module)
            or keeps_off(vendor, self.policy)
            or _behind(driver)
            or self._rests_on_another(vendor, module)
        )
        if verdict:
            return Step(vendor.name, "optional", module.name, verdict)
        chain = [other.name for other in (*vendor.modules, module)]
        step = self._due(vendor, "optional", module, driver, chain)
        unwanted = step.verdict.because("blacklisted", "kept-out")
        return replace(step, verdict=replace(step.verdict, state="skipped")) if unwanted else step

    def peermem(self, vendor: VendorFacts, drivers: Mapping[str, list[Step]]) -> Step:
        step = self._peermem_step(vendor, drivers)
        if step.verdict.state != "failed" or self.policy.force_peermem:
            return step
        if needs_peer_memory(self.facts, vendor, self.topology):
            return step
        message = f"no accelerator here is known to need it: {step.verdict.message}"
        return replace(step, verdict=skipped("not-needed", message))

    def _peermem_step(self, vendor: VendorFacts, drivers: Mapping[str, list[Step]]) -> Step:
        module = _choose(_peer_candidates(vendor)) or vendor.peer_modules[0]
        # Wait only for NIC drivers that can load, so that one vendor's failure does not block the others.
        every = [each for each in self.facts.rdma_vendors if uses_peer_api(each)] or self.facts.rdma_vendors
        rdma = [each for each in every if each.loaded or _is_coming(drivers[each.name])] or every
        beneath = [*(step for other in rdma for step in drivers[other.name]), *drivers[vendor.name]]
        earlier = [step for step in beneath if step.verdict.state != "skipped"]
        verdict = (
            left_alone(vendor, self.policy)
            or self._peermem_unwanted(vendor)
            or _loaded(module)
            or next(filter(None, map(self._keeps_peermem_off, (*rdma, vendor))), None)
            or next(filter(None, map(self._is_worked_on, self.facts.rdma_vendors)), None)
            or _behind(earlier)
            or self._no_peer_api(vendor, module, rdma, earlier)
        )
        if verdict:
            return Step(vendor.name, "peermem", module.name, verdict)
        chain = [step.module for step in earlier if step.module] + [peer.name for peer in vendor.peer_modules]
        return self._due(vendor, "peermem", module, earlier, chain)

    def _keeps_peermem_off(self, beneath: VendorFacts) -> Verdict | None:
        # An opted-out driver is no obstacle once loaded. Until then, modprobe would load it as a dependency.
        return self._is_worked_on(beneath) if beneath.loaded else keeps_off(beneath, self.policy)

    def _is_worked_on(self, vendor: VendorFacts) -> Verdict | None:
        return installer_at_work(vendor, self.policy) or held(vendor, self.policy)

    def _peermem_unwanted(self, vendor: VendorFacts) -> Verdict | None:
        if verdict := opted_out(vendor.name, "peermem", self.policy):
            return verdict
        if self.policy.force_peermem:
            return None
        if vendor.name in self.policy.without_peermem:
            return skipped("disabled", f"vendors.{vendor.name}.peermem is false")
        if not self.facts.rdma_vendors:
            covered = " that a profile covers" * bool(self.facts.other_nics)
            return skipped("no-rdma-nic", f"this host has no RDMA NIC{covered}")
        if not any(map(uses_peer_api, self.facts.rdma_vendors)):
            return skipped("not-needed", "the driver of this host's NICs takes no peer-memory module")
        limits = [limit_of(self.facts, "none", card) for card in vendor.cards]
        return skipped("unsupported", limits[0].why) if limits and limits[0] and all(limits) else None

    def _no_peer_api(
        self, vendor: VendorFacts, module: ModuleFacts, rdma: list[VendorFacts], earlier: list[Step]
    ) -> Verdict | None:
        unmanaged = [other for other in rdma if other.name in self.policy.disabled]
        if unmanaged and not any(card.rdma_devices for other in rdma for card in other.cards):
            return waiting(
                "after-driver", f"{unmanaged[0].name} is disabled, and no RDMA device has appeared"
            )
        # The symbols say nothing until the stack that would export them is loaded.
        if (
            self.facts.peer_api is not False
            or not rdma
            or any(s.load for s in earlier if s.vendor != vendor.name)
        ):
            return None
        if dmabuf_suffices(self.facts, vendor, self.topology):
            return skipped("dmabuf", "the RDMA stack has no peer-memory API, and DMA-BUF needs none")
        # Whether DMA-BUF will do shows only once the accelerator's driver is loaded.
        if any(step.load for step in earlier):
            return None
        return peer_api_missing(module.name, [each.name for each in rdma])

    def _due(
        self, vendor: VendorFacts, part: Part, module: ModuleFacts, earlier: list[Step], chain: Sequence[str]
    ) -> Step:
        """Plans a module that no earlier step blocks. Its own files or history may still prevent the load."""
        name = module.name
        step = Step(vendor.name, part, name, waiting("loading", f"{name} is about to be loaded"))
        if obstacle := self._obstacle(vendor, part, module):
            return replace(step, verdict=obstacle)
        gone = [past.gone_at for other in chain if (past := self.history.get(other)) and past.gone_at]
        settled = max(gone, default=0.0) + self.policy.settle_seconds
        if gone and self.now < settled:
            verdict = waiting(
                "settling", f"a module was just removed; {name} is loaded once that has settled"
            )
            return replace(step, verdict=verdict, wake_at=settled)
        load = self._load(vendor, part, module)
        failure = self.history.get(name, ModuleHistory()).failure
        if failure and failure.circumstances in ("", load.circumstances):
            # The verdict stays failed during a retry, so that labels and metrics do not flap.
            step = replace(step, verdict=failure.verdict, failure=failure)
            if failure.retry_at is None or self.now < failure.retry_at:
                return replace(step, wake_at=failure.retry_at)
        return replace(step, load=load, after=next((each.module for each in earlier if each.load), None))

    def _obstacle(self, vendor: VendorFacts, part: Part, module: ModuleFacts) -> Verdict | None:
        name = module.name
        if module.loaded is None:
            return waiting("unknown", f"/proc/modules cannot be read, so {name} may or may not be loaded")
        if module.changing:
            return waiting("loading", f"the kernel is loading or unloading {name}")
        loader = _loader(vendor)
        absent = not (module.file or module.unclear_rule) and (module.installed is False or not vendor.root)
        if part == "driver" and loader and absent:
            return _left_to(loader, f"{name} is not in the module tree; waiting for {loader} to load it")
        if module.installed is False and not self.facts.modprobe.forbids(name):
            target = module.other_names[-1:]
            return self._not_installed(f"{target[0]}, which modprobe loads for {name}," if target else name)
        return (
            self._forbidden(vendor, module)
            or unusable_rule(module)
            or never_permitted(name, self.facts.platform.distribution)
        )

    def _forbidden(self, vendor: VendorFacts, module: ModuleFacts) -> Verdict | None:
        name, rules = module.name, self.facts.modprobe
        # Debian's nvidia_uvm depends on nvidia_current, the file of nvidia, which an earlier step checks.
        renamed = (other for each in vendor.modules for other in each.other_names)
        present = {*(self.facts.kernel.modules or ()), *renamed} - {name}
        for needed in (name, *(module.file.needs if module.file else ())):
            # modprobe -b exits 0 on a blacklisted module, and loads a blacklisted dependency.
            if needed in present:
                continue
            subject = name if needed == name else f"{needed}, which {name} needs,"
            if place := module.forbidden_by(rules) if needed == name else rules.forbids(needed):
                for expected in vendor.profile.driver.expected_blacklists:
                    if place.startswith(f"{expected.file}:"):
                        message = f"{place} keeps {name} for {expected.installer} to load"
                        remedy = f"Read its log. If it is not meant to, remove the entry: {place}"
                        return waiting("loaded-by-others", message, remedy)
                return failed("blacklisted", f"{subject} is blacklisted", f"Remove the entry: {place}")
            if self.history.get(needed, ModuleHistory()).kept_out:
                return failed(
                    "kept-out",
                    f"{subject} was removed {REMOVAL_LIMIT} times in ten minutes, so someone wants it out",
                    f"Run `accelnode load {vendor.name}` to bring it back.",
                )
        return None

    def _unresolved(self, vendor: VendorFacts) -> Verdict:
        if not vendor.aliases_known:
            return waiting("unknown", "modules.alias cannot be read, so the driver's name is unknown")
        if loader := _loader(vendor):
            return _left_to(loader, f"waiting for {loader} to load the driver")
        function = vendor.devices[0].function
        return self._not_installed(f"a driver for {function.vendor_id}:{function.device_id}")

    def _not_installed(self, subject: str) -> Verdict:
        return not_installed(
            subject, f"for kernel {self.facts.kernel.release}", self.facts.platform.distribution
        )

    def _load(self, vendor: VendorFacts, part: Part, module: ModuleFacts) -> Load:
        parameters = self.policy.parameters.get(module.name, ())
        needs = module.file.needs if module.file else ()
        present = self.facts.kernel.modules or {}
        versions = {vendor.driver.version, vendor.library_version} - {None}
        circumstances = (
            module.file,
            parameters,
            [self.facts.modprobe.options.get(name) for name in module.names],
            [(present[name].size, present[name].address) for name in needs if name in present],
            self.facts.kernel.rdma_stack if part == "peermem" else None,
        )
        return Load(
            vendor=vendor.name,
            module=module.name,
            root=module.file.root if module.file else "/",
            parameters=parameters,
            needs=needs,
            log_tags=vendor.profile.driver.log_tags,
            peermem=part == "peermem",
            peer_api=self.facts.peer_api,
            dmabuf=dmabuf_suffices(self.facts, vendor, self.topology),
            circumstances=hashlib.sha256(repr(circumstances).encode()).hexdigest()[:16],
            other_names=module.other_names,
            after_upgrade=len(versions) > 1 or any(each.outdated for each in vendor.modules),
            distribution=self.facts.platform.distribution,
        )


def _loader(vendor: VendorFacts) -> str | None:
    """Returns the name of the program that loads this driver when the module tree lacks it."""
    return vendor.profile.driver.loaded_by or (vendor.root.root.installer if vendor.root else None)


def _left_to(loader: str, message: str) -> Verdict:
    return waiting("loaded-by-others", message, f"Check that {loader} is installed, and read its log.")


def _choose(candidates: Sequence[ModuleFacts]) -> ModuleFacts | None:
    """Picks one of several alternative modules: the one in the kernel, the first installed, or the first."""
    return min(candidates, key=lambda m: (not (m.loaded or m.changing), not m.installed), default=None)


def _peer_candidates(vendor: VendorFacts) -> list[ModuleFacts]:
    digits = (vendor.driver.version or "").partition(".")[0]
    major = int(digits) if digits.isdigit() else None
    pairs = list(zip(vendor.peer_modules, vendor.profile.peermem.modules, strict=True))
    if major is None:
        return [module for module, _ in pairs]
    fitting = [
        (m, peer) for m, peer in pairs if m.loaded or not peer.below_driver or major < peer.below_driver
    ]
    if not any(module.installed for module, _ in fitting):
        fitting.sort(key=lambda pair: not pair[1].below_driver)  # report the module that suits this driver
    return [module for module, _ in fitting]


def _loaded(module: ModuleFacts) -> Verdict | None:
    return ready("loaded", f"{module.name} is loaded") if module.loaded else None


def _behind(earlier: Sequence[Step]) -> Verdict | None:
    for step in earlier:
        if not step.verdict.done and step.load is None:
            return waiting("after-driver", f"{step.module or step.vendor + ' driver'} has to load first")
    return None


def _is_coming(steps: Sequence[Step]) -> bool:
    return all(step.load or step.verdict.state == "ready" for step in steps)


def _conflict(vendor: VendorFacts) -> Verdict | None:
    holders = [card.function.driver or "" for card in vendor.cards]
    if holders and all(matches(holder, vendor.profile.driver.conflicts) for holder in holders):
        return held_by(holders[0], "every card")
    return None


def held_by(driver: str, subject: str) -> Verdict:
    return failed(
        as_reason(f"held-by-{driver}"),
        f"{driver} has taken {subject}",
        f"Add `blacklist {driver}` to /etc/modprobe.d, rebuild the initramfs and reboot.",
    )
