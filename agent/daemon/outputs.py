"""Writes the node state to the host's files, and tracks which of those writes are failing."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path

from agent.configuration.schema import LabelsConfig
from agent.local.cdi import publish_specs
from agent.local.feature_file import publish_features
from agent.local.store import Store
from agent.local.wait_files import WaitFiles
from agent.persistence.memory import Memory, uptime
from agent.state import NodeState
from modules.verdict import Verdict, failed, ready

log = logging.getLogger(__name__)


class FileOutputs:
    def __init__(self, store: Store, run_dir: Path, cdi_dir: Path | None) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self._store = store
        self._run_dir = run_dir
        self._cdi_dir = cdi_dir
        self._wait_files = WaitFiles(run_dir)

    @property
    def state_file_lost(self) -> bool:
        return not self._store.is_intact

    def works(self, *names: str) -> bool:
        return all(self.verdicts[name].done for name in names if name in self.verdicts)

    def write(self, state: NodeState, memory: Memory, labels: LabelsConfig) -> None:
        # Specs first: whoever waits for a wait file may start a container next.
        if cdi_dir := self._cdi_dir:
            self._attempt("cdi", cdi_dir, lambda: publish_specs(cdi_dir, state.specs))
        self._attempt(
            "wait-files", self._run_dir / "ready", lambda: self._wait_files.publish(state, uptime())
        )
        self._attempt("state-file", self._store.path, lambda: self._store.save(memory), self._store.set_aside)
        if labels.feature_file and state.facts.bus_readable:
            path = Path(labels.feature_file)
            self._attempt("feature-file", path, lambda: publish_features(path, state.labels, labels))

    def _attempt(self, name: str, path: Path, write: Callable[[], None], remark: str | None = None) -> None:
        """Turns a write's outcome into a verdict: a full disk must not stop loading or serving pods."""
        try:
            write()
            verdict = ready("set-aside", remark) if remark else ready("written", str(path))
        except OSError as error:
            verdict = failed(
                "write-failed", f"cannot write {path}: {error.strerror}", "Check space and permissions."
            )
            if verdict != self.verdicts.get(name):
                log.error("%s", verdict.message)
        self.verdicts = {**self.verdicts, name: verdict}
