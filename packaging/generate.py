"""Rewrites the files that are derived from the Helm chart, the configuration and the vendors. Needs helm."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import yaml
from msgspec import inspect

from agent.configuration.groups import FIXED
from agent.configuration.schema import Config
from probes.document import Deferred
from probes.vendors import files_named
from probes.vendors.profiles import load_profiles

ROOT = Path(__file__).parents[1]
CHART = ROOT / "packaging/chart"

_NOTICE = "# Generated from packaging/chart by `make manifests`.\n"
_DAEMONSET_HEAD = """\
# accelnode on every Linux node. Build the image from packaging/Containerfile and name it below.
# From Kubernetes 1.30, also apply packaging/admission-policy.yaml.
apiVersion: v1
kind: Namespace
metadata:
  name: accelnode
  labels:
    pod-security.kubernetes.io/enforce: privileged
"""


def _render(helm: str, *options: str) -> str:
    command = [helm, "template", "accelnode", str(CHART), "--namespace=accelnode", "--no-hooks", *options]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return re.sub(r"(?m)^(# Source: .*)?\n", "", text)


def daemonset(helm: str) -> str:
    """The chart rendered with its defaults, for the oldest supported Kubernetes."""
    return _NOTICE + _DAEMONSET_HEAD + _render(helm, "--kube-version=1.25.0")


def admission_policy(helm: str) -> str:
    return _NOTICE + _render(helm, "--kube-version=1.30.0", "--show-only=templates/admission-policy.yaml")


def _chart_files() -> dict[str, str]:
    return {vendor: Path(path).read_text() for vendor, path in files_named("chart.yaml").items()}


def values() -> str:
    """values.yaml with `drivers` regenerated. Each section is copied as text, to keep its comments."""
    sections = (
        (name, re.search(r"(?m)^driver:\n((?: .*\n)+)", text)) for name, text in _chart_files().items()
    )
    drivers = "".join(textwrap.indent(f"{name}:\n{found[1]}", "  ") for name, found in sections if found)
    text = (CHART / "values.yaml").read_text()
    return re.sub(r"(?m)^drivers:\n(?: .*\n)*", lambda _: f"drivers:\n{drivers}", text)


def vendors() -> str:
    """What the templates need to know of each vendor. A chart cannot read files outside itself."""
    found, charts = {}, _chart_files()
    for profile in load_profiles():
        runtime, resource = profile.container.runtime, profile.resource
        exclusive = resource and not resource.pooled
        facts = yaml.safe_load(charts.get(profile.name, "{}")) | {
            "accelerator": any(match.role == "accelerator" for match in profile.pci.match),
            "resources": sorted({resource.name, *resource.name_by_device.values()}) if exclusive else [],
            "pooled": resource and resource.pooled,
            "knowsRoot": bool(profile.driver.roots),
            "idleEnv": runtime.idle_env if runtime else {},
        }
        found[profile.name] = {key: value for key, value in facts.items() if value and key != "driver"}
    return "# Generated from probes/vendors by `make manifests`.\n" + yaml.safe_dump(found)


def values_schema() -> str:
    """The chart's schema with `config` brought up to date, so that helm refuses a misspelt key."""
    schema = json.loads((CHART / "values.schema.json").read_text())
    schema["properties"]["config"] = config = _schema_of(inspect.type_info(Config))
    group = config["properties"]["nodeGroups"]["items"]["properties"]
    sections = {key: {"$ref": f"#/properties/config/properties/{key}"} for key in config["properties"]}
    varying = {key: section for key, section in sections.items() if key not in FIXED}
    group["config"] = {"type": "object", "additionalProperties": False, "properties": varying}
    return json.dumps(schema, indent=2) + "\n"


def _schema_of(kind: inspect.Type) -> dict[str, Any]:
    """A type's JSON schema. String patterns are left to the agent: Helm's Go regexps cannot parse them."""
    match kind:
        case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())):
            return _schema_of(inner)
        case inspect.StructType(cls=cls) if cls is Deferred:
            return {"type": ["string", "object"]}
        case inspect.StructType(fields=fields):
            properties = {field.encode_name: _schema_of(field.type) for field in fields}
            required = [field.encode_name for field in fields if field.required]
            schema = {"type": "object", "additionalProperties": False, "properties": properties}
            return schema | ({"required": required} if required else {})
        case inspect.DictType(key_type=inspect.LiteralType(values=keys), value_type=value):
            properties = dict.fromkeys(keys, _schema_of(value))
            return {"type": "object", "additionalProperties": False, "properties": properties}
        case inspect.DictType(value_type=value):
            return {"type": "object", "additionalProperties": _schema_of(value)}
        case inspect.VarTupleType(item_type=item):
            return {"type": "array", "items": _schema_of(item)}
        case inspect.LiteralType(values=values):
            # Helm reads a bare `on` or `off` as a boolean, and the chart turns it back.
            return {"enum": [*values, *(word == "on" for word in values if word in ("on", "off"))]}
        case inspect.IntType(ge=least, le=most) | inspect.FloatType(ge=least, le=most):
            name = "integer" if isinstance(kind, inspect.IntType) else "number"
            bounds = {"minimum": least, "maximum": most}
            return {"type": name} | {key: bound for key, bound in bounds.items() if bound is not None}
        case inspect.BoolType():
            return {"type": "boolean"}
        case inspect.StrType():
            return {"type": ["string", "integer"]}  # a module's parameter or a device id, without quotes
    raise TypeError(f"no schema for {kind}")


def main(helm: str = "helm") -> None:
    (CHART / "values.yaml").write_text(values())
    (CHART / "files/vendors.yaml").write_text(vendors())
    (CHART / "values.schema.json").write_text(values_schema())
    try:
        (ROOT / "daemonset.yaml").write_text(daemonset(helm))
        (ROOT / "packaging/admission-policy.yaml").write_text(admission_policy(helm))
    except FileNotFoundError:
        sys.exit(f"error: {helm} is not installed; name another with HELM=PATH")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
