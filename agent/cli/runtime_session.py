"""One run of `accelnode runtime configure`."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

import click
from msgspec import Struct

from agent.cli.render_layout import print_error, warn
from agent.configuration.schema import ToolkitConfig
from agent.configuration.settings import DEFAULT_STATE_DIR, Settings, SettingsError
from agent.kubelet.cri import ask_runtime
from agent.runtime import restart
from agent.runtime.docker import ask_docker
from agent.runtime.journal import Journal, write
from agent.runtime.plan import FILES, Plan, make_plan
from agent.runtime.wanted import RefusedError, vendor_handler, want
from modules.verdict import Verdict
from probes.runtime import KNOWN_SOCKETS, Runtime

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


class Session(Struct, frozen=True):
    settings: Settings
    config: ToolkitConfig
    dry_run: bool
    restart: bool

    async def run(self, *, undo: bool, cdi: bool) -> int:
        state_dir = self.settings.state_dir
        if not state_dir and not self.dry_run:
            raise SettingsError("only root can keep the backup; use sudo, --dry-run or --state-dir")
        journal = Journal(state_dir or self.settings.host.locate(str(DEFAULT_STATE_DIR)))
        try:
            with nullcontext(journal.peek()) if self.dry_run else journal.locked():
                if (unfinished := journal.record.trial) and not self.dry_run:
                    click.echo(f"Finishing an interrupted restart of {unfinished.runtime} first.")
                    await restart.conclude(
                        self.settings.host, journal, partial(self._ask, unfinished.runtime)
                    )
                return await (self._undo(journal) if undo else self._configure(journal, cdi))
        except RefusedError as error:
            return _complain(error.verdict)

    async def _configure(self, journal: Journal, cdi: bool) -> int:
        host, config = self.settings.host, self.config
        vendors = [each for each in self.settings.profiles if each.name == config.add_runtime]
        handler = vendor_handler(host, vendors[0], default=config.set_as_default) if vendors else None
        name, running = await self._choose()
        wanted = want(running, handler, cdi=cdi)
        plan = make_plan(host, name, config.config_file, wanted, running)
        _show(plan)
        if not plan.edits:
            click.echo(f"Nothing to change: {name} is configured for {wanted}.")
        if self.dry_run or (not plan.edits and running and wanted.met_by(running)):
            return 0
        if self.restart:
            await restart.begin(host, journal, name, plan, wanted, restart.fingerprint(plan, wanted, running))
        elif plan.edits:
            journal.write(host, name, plan)
        if plan.edits:
            backup = journal.backup(journal.record.changes[-1])
            created = plan.before.data is None
            click.echo(
                f"Created {plan.after.path}." if created else f"Changed {plan.after.path}. Backup: {backup}"
            )
        if verdict := await restart.conclude(host, journal, partial(self._ask, name)):
            if not verdict.done:
                return _complain(verdict)
            click.echo(f"{verdict.message}.")
        elif plan.edits or (running and wanted.met_by(running) is False):
            click.echo(f"It takes effect when {name} restarts. To do that and verify it, add --restart.")
        return 0

    async def _undo(self, journal: Journal) -> int:
        host, config = self.settings.host, self.config
        changes = [
            each
            for each in journal.record.changes
            if config.runtime in (None, each.runtime)
            and config.config_file in (None, each.path, each.main_file)
        ]
        if not changes:
            click.echo(f"Nothing to undo: {journal.path} records no such change.")
        names = sorted({each.runtime for each in changes})
        for name in names if self.restart and not self.dry_run else ():
            await restart.check_unit(host, name)
        for path in dict.fromkeys(each.path for each in changes):
            own = [each for each in changes if each.path == path]
            plan, kept = journal.reversal(host, own)
            _show(plan)
            for key in kept:
                warn(f"{path}: {key} stays, as someone has changed or chosen it since")
            if not self.dry_run:
                write(host, plan)
                journal.forget(own)
                click.echo(f"Undid accelnode's changes to {path}.")
        if changes and config.enabled:
            warn("the agent will redo this while containerToolkit.enabled is true")
        status = 0
        for name in () if self.dry_run else names:
            if not self.restart:
                click.echo(f"It takes effect when {name} restarts: systemctl restart {name}")
            elif isinstance(outcome := await restart.restart(host, name, partial(self._ask, name)), str):
                print_error(f"{outcome}\nSee `journalctl -u {name}`.")
                status = 1
            else:
                click.echo(f"{name} {outcome.version} has restarted.")
        return status

    async def _choose(self) -> tuple[str, Runtime | None]:
        host, name = self.settings.host, self.config.runtime
        if name:
            return name, await self._ask(name)
        found = await ask_runtime(host, self.config.socket)
        if not found or found.name == "docker":
            found = await ask_docker(host, None if found else self.config.socket) or found
        if found and found.name in FILES:
            return found.name, found
        present = [each for each in FILES if host.exists(f"/etc/{each}")]
        if found or self.config.config_file or len(present) != 1:
            what = f"{found.name} answers" if found else "no container runtime answers"
            raise SettingsError(f"{what}; choose one with --runtime {'|'.join(FILES)}")
        return present[0], None

    async def _ask(self, name: str) -> Runtime | None:
        host, socket = self.settings.host, self.config.socket
        if name == "docker":
            # The socket may be cri-dockerd's, which reports too little; then ask Docker's default socket.
            bridged = socket and await ask_runtime(host, socket)
            return await ask_docker(host, None if bridged else socket)
        usual = [path for path, owner in KNOWN_SOCKETS.items() if owner == name]
        for each in [socket] if socket else [None, *usual]:
            if (found := await ask_runtime(host, each)) and found.name == name:
                return found
        return None


def _show(plan: Plan) -> None:
    for line in plan.diff().splitlines():
        click.secho(line, fg=_COLOURS.get(line[:1]))


def _complain(verdict: Verdict) -> int:
    print_error(f"{verdict.message}\n{verdict.remedy}")
    return 1
