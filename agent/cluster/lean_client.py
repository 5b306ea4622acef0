"""The Kubernetes client's configuration loaders and its transport, without the rest of the package.

`import kubernetes` also loads pydantic, requests, oauthlib and a websocket client, which take 16 MiB and
which plain JSON requests never use. Here they are loaded on first use, as when an OIDC token is refreshed.
This file can go when the client's packages import their modules lazily.
"""

from __future__ import annotations

from importlib import import_module

from probes.lazy_imports import defer, defer_callable

__all__ = [
    "ApiException",
    "Configuration",
    "HTTPError",
    "RESTClientObject",
    "ReadTimeoutError",
    "create_urllib3_context",
    "load_incluster_config",
    "load_kube_config",
]

for _package in ("kubernetes", "kubernetes.utils", "oauthlib.oauth2"):
    defer(_package)
with (
    defer_callable(import_module("kubernetes.client"), "ApiClient"),
    defer_callable(defer("requests_oauthlib"), "OAuth2Session"),
    defer_callable(defer("importlib.metadata"), "version"),  # urllib3 imports it
):
    from kubernetes.client.configuration import Configuration
    from kubernetes.client.exceptions import ApiException
    from kubernetes.client.rest import RESTClientObject
    from kubernetes.config.incluster_config import load_incluster_config
    from kubernetes.config.kube_config import load_kube_config
    from urllib3.exceptions import HTTPError, ReadTimeoutError
    from urllib3.util import create_urllib3_context
