"""`accelnode slurm` and `accelnode nccl`."""

from __future__ import annotations

import os
import re
import socket
from concurrent.futures import TimeoutError as LateError
from functools import partial

import click
import msgspec
from msgspec.structs import replace

from agent.cli import answers, render
from agent.cli.control import NoAgentError, agent_status
from agent.cli.options import option, output_option, with_settings
from agent.cli.reports import warn_of_blind_spots
from agent.configuration.settings import Settings, SettingsError
from agent.daemon.once import scan_once
from agent.reporting.documents import Json, status_json
from agent.slurm import drain, gres
from agent.slurm import nccl as for_nccl
from agent.slurm.scontrol import find_scontrol, read_node, update_node
from probes.cpus import cpus_near, read_sockets
from probes.slow_reads import start_thread
from probes.text_files import text_of
from probes.topology import work_out

# These 20 s, 5 s to ask the agent and two scontrol calls take at most 41 of the 60 s that Slurm allows.
_SCAN_SECONDS, _LIBRARY_SECONDS = 20.0, 12.0


def _node_name(text: str) -> str:
    """Validates a single node's name. Slurm would expand a comma, a bracket or ALL to other nodes."""
    if not re.fullmatch(r"(?a)\w[-\w.]{0,252}", text) or text.upper() == "ALL":
        raise click.BadParameter(f"{text!r} is not one node's name")
    return text


@click.group()
def slurm() -> None:
    """Describe this host to Slurm, and drain it while it has a fault."""


@slurm.command("gres")
@option("--node", type=_node_name, metavar="NAME", help="Start each line with it, for a shared gres.conf.")
@output_option
@with_settings
def print_gres(settings: Settings, node: str | None, output: str) -> int:
    """Print gres.conf, with a line for each accelerator. Exits 1 if one is left out."""
    state, host = scan_once(settings).state, settings.host
    warn_of_blind_spots(settings, state.facts)
    places = state.diagnosis.topology.accelerators
    near = {str(p.device.address): cpus_near(host, p.device.function, p.numa_node) for p in places}
    lines, left_out = list(gres.resources(state, read_sockets(host), near)), gres.left_out(state)
    for address, why in left_out.items():
        render.warn(f"{address} is left out: {why}")
    if not places:
        render.warn("no accelerator was found")

    def draw(report: Json) -> None:
        if lines:
            click.echo(
                "# slurm.conf needs GresTypes={GresTypes}, and for this node Gres={Gres}".format_map(
                    report["slurmConf"]
                )
            )
        for line in lines:
            click.echo(line.line(node))

    report = {"gres": msgspec.json.decode(msgspec.json.encode(lines)), "slurmConf": gres.slurm_conf(lines)}
    render.emit(report, output, draw)
    return int(bool(left_out))


@slurm.command()
@click.option(
    "--node",
    type=_node_name,
    envvar=("ACCELNODE_NODE", "SLURMD_NODENAME"),
    metavar="NAME",
    help="Its name in Slurm.  [default: as slurmd says, or the short host name]",
)
@option("--dry-run", is_flag=True, help="Say what would be done.")
@output_option
@answers.asks_agent
def health(settings: Settings, node: str | None, dry_run: bool, output: str) -> int:
    """Drain this node while it has a fault, and resume it afterwards. Exits 1 while it has one.

    In slurm.conf: HealthCheckProgram=/opt/accelnode/bin/accelnode-slurm-health
    """
    if not (settings.host.live or node or dry_run):
        raise SettingsError("a snapshot says nothing of this machine; name its --node, or give --dry-run")
    name = node or _node_name(socket.gethostname().partition(".")[0])
    scontrol, verdict = find_scontrol(settings.config.slurm.scontrol), _verdict(settings)
    # Read the node last, to narrow the window in which we could overwrite someone else's drain reason.
    step = drain.next_step(read_node(scontrol, name), verdict)
    if step.action != "none" and not dry_run:
        update_node(scontrol, name, step)
    report = {"node": name, "faulted": verdict.faulted, "action": step.action, "message": step.message}
    remark = " (not done: this is a dry run)" if dry_run and step.action != "none" else ""
    render.emit(report, output, lambda _: render.say(f"{name} {step.message}{remark}"))
    return int(bool(verdict.faulted))


def _verdict(settings: Settings) -> drain.Verdict:
    config = settings.config
    try:
        return drain.judge(agent_status(settings), config.slurm.drain_on, has_agent=True)
    except NoAgentError:
        metrics = replace(
            config.metrics, timeout_seconds=min(config.metrics.timeout_seconds, _LIBRARY_SECONDS)
        )
    try:
        hurried = replace(settings, config=replace(config, metrics=metrics))
        scan = start_thread(partial(scan_once, hurried)).result(_SCAN_SECONDS)
    except LateError:
        return drain.Verdict(None, f"no agent answers, and the host was not read in {_SCAN_SECONDS:g} s")
    return drain.judge(status_json(scan.state, {}, scan.samples), config.slurm.drain_on, has_agent=False)


@click.command()
@option("--topology", "as_xml", is_flag=True, help="Print the topology file instead.")
@output_option
@with_settings
def nccl(settings: Settings, as_xml: bool, output: str) -> int:
    """Print NCCL's settings for this host, as lines of /etc/nccl.conf."""
    facts, file = settings.observer(hurried=True).observe(), settings.topology_file
    warn_of_blind_spots(settings, facts)
    topology = work_out(facts, settings.stated_places)
    variables = {"NCCL_IB_HCA": for_nccl.ib_hca(topology)}
    if file and (settings.host.live or not file.is_relative_to(settings.host.directory)):
        variables["NCCL_TOPO_FILE"] = render.printable(settings.host.path_on_host(file))
    if topology.hidden:
        render.warn("no switch shows above the accelerators, so pairs are a guess; give a --topology-file")
    for nic in for_nccl.passed_over(topology):
        render.warn(f"{nic.device.address} is near an accelerator, and is left out because its port is down")
    if not variables["NCCL_IB_HCA"]:
        render.warn("no RDMA port serves an accelerator here")
    xml = text_of(os.fspath(file), file.read_bytes()) if file else for_nccl.topology_file(topology)
    report: Json = {"variables": {key: value for key, value in variables.items() if value}, "topology": xml}
    lines = xml.splitlines() if as_xml else [f"{key}={value}" for key, value in report["variables"].items()]
    text = "".join(f"{render.printable(line.expandtabs(2))}\n" for line in lines)
    render.emit(report, output, lambda _: click.echo(text, nl=False))
    return 0
