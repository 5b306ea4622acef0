"""The feature gates that the running kubelet was given."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from probes.root import HostRoot
from probes.runtime import command_lines, kubelet_config_files

_FLAG = "--feature-gates"
_TRUE = ("true", "t", "1", "yes", "on")


def kubelet_gates(host: HostRoot, names: Sequence[str]) -> dict[str, bool] | None:
    """The values of the gates in `names` that are set. None if no kubelet process runs, as under k3s."""
    arguments = next(iter(command_lines(host, "kubelet")), None)
    if arguments is None:
        return None
    files = kubelet_config_files(host, arguments)
    all_off = " ".join(f"{name}=false" for name in names)  # assumed for a file that cannot be read
    contents = (all_off if (text := host.text(file)) is None else text for file in files)
    # A drop-in overrides the file, and a flag overrides both. The files are YAML or JSON.
    texts = [*(re.sub(r"(?m)(^|\s)#.*", "", text) for text in contents), *_flags(arguments)]
    setting = re.compile(rf"""(?<!\w)({"|".join(names)})["']?\s*[:=]\s*(\w+)""")
    return {name: value.lower() in _TRUE for text in texts for name, value in setting.findall(text)}


def _flags(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments that hold a value of --feature-gates, which may be given more than once."""
    for before, word in zip(("", *arguments), arguments, strict=False):
        if before == _FLAG or word.startswith(f"{_FLAG}="):
            yield word
