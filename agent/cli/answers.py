"""Gets a report from the running agent, or else by scanning the host, and records which one it was."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct

from agent.cli import render
from agent.cli.control import NoAgentError, RefusedError, agent_run_dir, agent_status, ask
from agent.cli.options import Options, with_settings
from agent.configuration.schema import Config
from agent.configuration.settings import Settings, resolve
from agent.daemon.once import scan_once
from agent.daemon.reports import OF_FACTS, OF_STATE, Report, inputs_of
from agent.reporting.documents import Json, status_json
from probes.document import DocumentError


class Answer(Struct, frozen=True):
    report: Report
    source: str | None  # "agent" or "host"; None for a snapshot, which has no agent without --run-dir
    why_not_agent: str = ""

    def show(self, output: str, draw: Callable[[Json], None], *, tagged: bool = True) -> None:
        """Prints the report. Its source goes into JSON or YAML if `tagged`, and otherwise to stderr."""
        body, tagged = self.report.body, tagged and output != "table"
        for warning in self.report.warnings:
            render.warn(warning)
        render.emit(body | {"source": self.source} if tagged and self.source else body, output, draw)
        if self.source and not tagged:
            render.say(self.origin, err=True)

    @property
    def has_error(self) -> bool:
        """Whether any finding is an error, which makes `status`, `top` and `doctor` exit 1."""
        return any(finding["severity"] == "error" for finding in self.report.body["findings"])

    @property
    def origin(self) -> str:
        return (
            f"Read from the host: {self.why_not_agent}." if self.why_not_agent else "From the running agent."
        )


def _resolve_or_rely_on_agent(options: Options) -> Settings:
    """Resolves the settings, ignoring a broken configuration file if the running agent reports it broken too.

    That agent still has its last good configuration, so it can be asked.
    """
    try:
        return resolve(options)
    except DocumentError as error:
        try:
            settings = resolve({**options, "config": os.devnull})
            broken_there_too = agent_status(settings)["outputs"]["config"]["state"] == "failed"
        except (DocumentError, NoAgentError):
            broken_there_too = False
        if not broken_there_too:
            raise
        render.warn(error)
        return settings


asks_agent = partial(with_settings, resolver=_resolve_or_rely_on_agent)


def _from_agent_or_host(
    settings: Settings, from_agent: Callable[[], Report], from_host: Callable[[], Report]
) -> Answer:
    try:
        return Answer(from_agent(), "agent")
    except (NoAgentError, RefusedError) as error:
        return Answer(from_host(), "host" if agent_run_dir(settings) else None, str(error))


def report(settings: Settings, name: str, *, opens_devices: bool = True) -> Answer:
    def from_agent() -> Report:
        # The agent refuses if the files named here are not the ones that it runs with.
        inputs = inputs_of(settings)
        if settings.config_optional or settings.config == Config():
            inputs.pop("--config", None)
        if not settings.profile_files:
            del inputs["--vendors-dir"]
        return msgspec.convert(ask(settings, "GET", "/report", name=name, **inputs), Report)

    def from_host() -> Report:
        if name in OF_FACTS:
            return OF_FACTS[name](settings, settings.observer(hurried=True).observe())
        scan = scan_once(settings, ask_kubelet=name == "doctor", opens_devices=opens_devices)
        return OF_STATE[name](settings, scan.state)

    return _from_agent_or_host(settings, from_agent, from_host)


def status(settings: Settings) -> Answer:
    return _from_agent_or_host(
        settings, lambda: Report(agent_status(settings)), partial(_status_from_host, settings)
    )


def _status_from_host(settings: Settings) -> Report:
    scan = scan_once(settings, ask_kubelet=True)
    return Report(status_json(scan.state, {}, scan.samples))
