"""`accelnode cleanup-nodes`, which the Helm chart runs after it is uninstalled."""

from __future__ import annotations

import re
from pathlib import Path

import click
import msgspec

from agent.cli.options import option
from agent.cli.render_layout import print_error
from agent.cluster.api import Api, ApiError
from agent.cluster.cleanup_pods import PodTemplate, run_everywhere
from probes.document import DocumentError
from probes.text_files import MAX_BYTES, check_size, read_bounded, text_of

_STRING_OR_NO_BREAK_SPACE = re.compile(r'("(?:[^"\\]|\\.)*"?)|\xa0')


@click.command("cleanup-nodes", hidden=True)
@click.argument("template", type=click.Path(path_type=Path))
@option("--kubeconfig", metavar="FILE", type=click.Path(path_type=Path), help="[default: the pod's account]")
@option("--selector", metavar="LABELS", default="", help="Only the Nodes that match, such as pool=a.")
@option("--timeout", metavar="SECONDS", type=click.IntRange(min=1), default=240, show_default=True)
def cleanup_nodes(template: Path, kubeconfig: Path | None, selector: str, timeout: int) -> int:
    """Run the pod in TEMPLATE, a JSON file, once on each Node that has our labels."""
    pod = _read_template(template)
    try:
        clean, troubles = run_everywhere(Api(kubeconfig), pod, selector, timeout)
    except ApiError as error:
        print_error(f"listing the Nodes: {error}")
        return 1
    for node, trouble in troubles.items():
        click.echo(f"{node} was not cleaned: {trouble}")
    click.echo(f"Cleaned {len(clean)} of {len(clean) + len(troubles)} nodes.")
    if troubles:
        click.echo("Run `accelnode cleanup` on the others.")
    return 1 if troubles else 0


def _read_template(path: Path) -> PodTemplate:
    data = read_bounded(path, MAX_BYTES)
    check_size(str(path), data)
    text = _STRING_OR_NO_BREAK_SPACE.sub(lambda found: found[1] or " ", text_of(str(path), data))
    try:
        return msgspec.json.decode(text, type=PodTemplate)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DocumentError(f"{path}: not a pod template: {error}") from None
