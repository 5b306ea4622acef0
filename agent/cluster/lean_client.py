"""The Kubernetes client's configuration loaders and its transport, without the rest of the package.

`import kubernetes` also loads pydantic, requests, oauthlib and a websocket client, which take 14 MiB and
which plain JSON requests never use. Here they are loaded on first use, as when an OIDC token is refreshed.
This file can go when the client's packages import their modules lazily.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

__all__ = [
    "ApiException",
    "Configuration",
    "RESTClientObject",
    "load_incluster_config",
    "load_kube_config",
]


def _defer(name: str) -> ModuleType:
    """Imports a package, but runs its `__init__` only when one of its names is asked for.

    importlib's LazyLoader would run it on the import of any submodule.
    """
    if name in sys.modules:
        return sys.modules[name]
    spec = find_spec(name)
    if spec is None or (loader := spec.loader) is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    package = sys.modules[name] = module_from_spec(spec)

    def load(attribute: str) -> Any:
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = load
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)
    return package


@contextmanager
def _defer_class(package: ModuleType, name: str) -> Iterator[None]:
    """Meanwhile `from package import name` gives a function that imports the class and calls it."""
    if name in vars(package):
        yield
        return
    setattr(package, name, lambda *arguments, **options: getattr(package, name)(*arguments, **options))
    try:
        yield
    finally:
        delattr(package, name)


for _package in ("kubernetes", "kubernetes.utils", "oauthlib.oauth2"):
    _defer(_package)
with (
    _defer_class(import_module("kubernetes.client"), "ApiClient"),
    _defer_class(_defer("requests_oauthlib"), "OAuth2Session"),
):
    from kubernetes.client.configuration import Configuration
    from kubernetes.client.exceptions import ApiException
    from kubernetes.client.rest import RESTClientObject
    from kubernetes.config.incluster_config import load_incluster_config
    from kubernetes.config.kube_config import load_kube_config
