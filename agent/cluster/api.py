"""Plain JSON to and from the API server, each request with a deadline. Every call blocks."""

from __future__ import annotations

import json
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from agent import __version__

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

Json = dict[str, Any]
RequestMeter = Callable[[str, str], None]  # method, status code

MERGE = "application/merge-patch+json"
_DEADLINE = 10.0
_CREDENTIALS_LIFETIME = 60.0


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None: no answer


class Api:
    def __init__(self, kubeconfig: Path | None, meter: RequestMeter = lambda *_: None) -> None:
        self._kubeconfig = kubeconfig
        self._meter = meter
        self._lock = threading.Lock()
        self._client: ApiClient | None = None
        self._connected_at = 0.0

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
        content_type: str = "application/json",
    ) -> Json:
        with self._response(method, path, query or {}, body, content_type, _DEADLINE) as response:
            answer: Json = json.loads(response.data)
            if not isinstance(answer, dict) or not (
                answer.get("kind") == "Status" or "resourceVersion" in answer.get("metadata", ())
            ):
                raise ApiError(f"{path} did not answer with a Kubernetes object; is this an API server?")
            return answer

    def server(self) -> str | None:
        """Its host name or address."""
        return urlsplit(str(self._connect().configuration.host)).hostname

    def watch(self, path: str, query: Mapping[str, str], silence: float) -> Iterator[Json]:
        """Ends after `silence` seconds without a byte: the server's timeout cannot end a dead link.

        That is no error, because a server sends no bookmark while no object of the kind changes.
        """
        from urllib3.exceptions import ReadTimeoutError

        with self._response(
            "GET", path, {**query, "watch": "1"}, None, "application/json", silence
        ) as response:
            pending = b""
            with suppress(ReadTimeoutError):
                for chunk in response.stream(None):
                    *lines, pending = (pending + chunk).split(b"\n")
                    yield from map(json.loads, filter(None, lines))

    @contextmanager
    def _response(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Json | None,
        content_type: str,
        silence: float,
    ) -> Iterator[Any]:
        # Imported here, in a worker thread: it takes half a second that the kubelet should not wait for.
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        def send(client: ApiClient) -> Any:
            headers = {"Accept": "application/json", "Content-Type": content_type}
            request = client.param_serialize(
                method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
            )
            response = client.call_api(*request, _request_timeout=(_DEADLINE, silence)).response
            self._meter(method, str(response.status))
            return response

        response = None
        try:
            response = send(self._connect())
            if response.status == 401:  # the token or the certificate may just have rotated
                response.close()
                response = send(self._connect(afresh=True))
            if response.status >= 300:
                raise ApiError(_server_message(response.data, response.status), response.status)
            yield response
        except (ApiException, HTTPError, OSError, TypeError, ValueError) as error:
            self._meter(method, "error")
            cause = error.reason if isinstance(error, ApiException) else error
            raise ApiError(f"the API server does not answer: {' '.join(str(cause).split())}") from None
        finally:
            if response is not None:
                response.close()

    def _connect(self, *, afresh: bool = False) -> ApiClient:
        """The client reads a kubeconfig's token file and certificates once, so it is built anew."""
        with self._lock:
            if (
                afresh
                or self._client is None
                or time.monotonic() - self._connected_at > _CREDENTIALS_LIFETIME
            ):
                self._client, self._connected_at = _new_client(self._kubeconfig), time.monotonic()
            return self._client


def pages(api: Api, path: str, query: Mapping[str, str], size: int) -> Iterator[Json]:
    """A list, in answers of at most `size` items."""
    query = {**query, "limit": str(size)}
    while True:
        yield (page := api.request("GET", path, query))
        if not (token := page["metadata"].get("continue")):
            return
        query = {**query, "continue": token}


def _new_client(kubeconfig: Path | None) -> ApiClient:
    from kubernetes import config
    from kubernetes.client import ApiClient, Configuration
    from urllib3.util import create_urllib3_context

    configuration = Configuration(retries=False)
    if kubeconfig and not kubeconfig.is_file():
        raise ApiError(f"the kubeconfig {kubeconfig} does not exist")
    try:
        if kubeconfig:
            config.load_kube_config(str(kubeconfig), client_configuration=configuration, persist_config=False)
        else:
            config.load_incluster_config(client_configuration=configuration)
    except Exception as error:  # the loader lets through whatever a malformed file causes
        raise ApiError(f"{kubeconfig or 'the service account'} cannot be used: {error}") from None
    client = ApiClient(configuration)
    client.user_agent = f"accelnode/{__version__}"
    if configuration.verify_ssl:
        # Python 3.13 refuses the certificates of older EKS and GKE clusters, which lack key identifiers
        # and which the kubelet accepts. The chain and the host name are still checked.
        context = create_urllib3_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not configuration.ssl_ca_cert:
            context.load_default_certs()
        client.rest_client.pool_manager.connection_pool_kw["ssl_context"] = context
    return client


def _server_message(data: bytes, status: int) -> str:
    try:
        return f"{json.loads(data)['message']} (HTTP {status})"
    except (ValueError, KeyError, TypeError):
        return f"HTTP {status}"
