"""Validated string types for profiles and the configuration, each with its description for errors."""

import re
from typing import Annotated

from probes.document import shaped


def _template(literal: str, *variables: str) -> str:
    return rf"(?:{literal}|\{{(?:{'|'.join(variables)})\}})+"


def placeholders(template: str) -> list[str]:
    return re.findall(r"\{(\w+)\}", template)


DEVICE_ID = r"[A-Za-z0-9]([-A-Za-z0-9_.:]{0,54}[A-Za-z0-9])?"  # what the kubelet and CDI both take
_WORD = "[a-z][A-Za-z0-9]{0,31}"
LABEL_NAME = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"(?=[^/]{1,244}/)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_NO_DOT_DOT = r"(?a)(?!.*/\.\.(/|$))"

VendorName = Annotated[
    str,
    shaped(
        r"(?!all$)[a-z]([-a-z0-9]{0,30}[a-z0-9])?",
        "a vendor name (up to 32 letters, digits and dashes; not 'all')",
        lower=True,
    ),
]
HexId = Annotated[str, shaped(r"[0-9a-f]{4}", "four hex digits, such as 10de", lower=True, prefix="0x")]
IdPattern = Annotated[
    str, shaped(r"[0-9a-f?]{4}", "four hex digits, with ? for any digit", lower=True, prefix="0x")
]
IdGlob = Annotated[
    str,
    shaped(
        r"([0-9a-f?]|\[!?([0-9a-f](-[0-9a-f])?)+\]){4}",
        "four hex digits, with ? for any digit or a set such as [0-3b]",
        lower=True,
        prefix="0x",
    ),
]
AcsBits = Annotated[str, shaped(r"[01x]{7}", "seven ACS control bits, with x for either", lower=True)]
ClassPrefix = Annotated[
    str, shaped(r"([0-9a-f]{2}){1,3}", "2, 4 or 6 hex digits of a PCI class", lower=True, prefix="0x")
]
ModuleName = Annotated[str, shaped(r"(?a)\w[-\w]{0,54}", "a kernel module name")]
LibraryName = Annotated[str, shaped(r"(?a)\w[-\w.+]*", "a library's file name")]
FileGlob = Annotated[
    str,
    shaped(
        r"(?a)(?!/|(.*/)?\.\.(/|$))" + _template(r"[-\w./+*?]", "version"),
        "a relative path, in which *, ? and {version} may stand",
    ),
]
UnitName = Annotated[str, shaped(r"(?a)\w[-\w.@]*", "a systemd service's name")]
HostPath = Annotated[str, shaped(_NO_DOT_DOT + r"/[-\w./:+@]*", "an absolute path without '..' or spaces")]
NodePath = Annotated[
    str,
    shaped(
        _NO_DOT_DOT + "/dev/" + _template(r"[-\w./:+@]", "minor", "name"),
        "a path under /dev, in which {minor} and {name} may stand",
    ),
]
NodeGlob = Annotated[
    str,
    shaped(
        _NO_DOT_DOT + "/dev/" + _template(r"[-\w./:+@*]", "minor", "name"),
        "a path under /dev, in which *, {minor} and {name} may stand",
    ),
]
SysfsGlob = Annotated[
    str, shaped(r"(?a)(?!/|(.*/)?\.\.(/|$))[-\w./:+@*?\[\]]+", "a glob below the PCI function")
]
AttributeName = Annotated[str, shaped(_WORD, "a name of letters and digits, such as moduleId")]
CounterName = Annotated[str, shaped(r"(?a)\w{1,63}", "the name of a counter's file")]
LabelKey = Annotated[str, shaped(rf"(?a)({_DOMAIN}/)?{LABEL_NAME}", "a Kubernetes label or taint key")]
LabelValue = Annotated[
    str, shaped("(?a)" + _template(r"[-\w.]", _WORD), "a label value, in which a {placeholder} may stand")
]
_RESOURCE = rf"(?a)(?!requests\.)(?!([^/]*\.)?kubernetes\.io/){_DOMAIN}/{LABEL_NAME}"
ResourceName = Annotated[str, shaped(_RESOURCE, "an extended resource name, such as example.com/card")]
EnvName = Annotated[str, shaped(r"(?a)[A-Za-z_]\w*", "an environment variable's name")]
EnvValue = Annotated[
    str, shaped(_template(r"[^{}]", _WORD), "text in which {uuid}, {address}, {minor} or an attribute stand")
]
DeviceId = Annotated[
    str, shaped("(?a)" + _template(r"[-\w.:]", _WORD), "a device id, in which a {placeholder} may stand")
]
Argument = Annotated[str, shaped(_template(r"[^{}\0]", "index", "address"), "text with {index} or {address}")]
HookArgument = Annotated[
    str, shaped(_template(r"[^{}\0]", "version", "libraries"), "text with {version} or {libraries}")
]
PartitionName = Annotated[str, shaped(r"[-a-z0-9.]{0,30}\{shape\}", "a name that ends in {shape}")]
SlurmFlag = Annotated[str, shaped(r"[a-z_]{1,32}", "a flag of gres.conf", lower=True)]


def is_resource_name(text: str) -> bool:
    return re.fullmatch(_RESOURCE, text) is not None
