"""Plain JSON requests to the API server, each with a deadline. Calls block, so make them from a thread."""

from __future__ import annotations

import json
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

from agent import __version__
from agent.cluster.backoff import Backoff
from agent.cluster.errors import ApiError as ApiError
from agent.cluster.errors import from_response, from_status, printable

if TYPE_CHECKING:
    from agent.cluster.lean_client import RESTClientObject

Json = dict[str, Any]
RequestMeter = Callable[[str, str], None]  # method, status code

MERGE = "application/merge-patch+json"
_USER_AGENT = f"accelnode/{__version__}"
_DEADLINE = 10.0
_CREDENTIALS_LIFETIME = 60.0
_ANSWER_BYTES = 64 << 20  # of one answer, or of one event of a watch
_CHUNK = 64 << 10


class Api:
    def __init__(self, kubeconfig: Path | None, meter: RequestMeter = lambda *_: None) -> None:
        self.backoff = Backoff()
        self._kubeconfig = kubeconfig
        self._meter = meter
        self._lock = threading.Lock()
        self._client: RESTClientObject | None = None
        self._connected_at = 0.0

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
        content_type: str = "application/json",
        *,
        urgent: bool = False,
    ) -> Json:
        """Sends one request and returns the decoded object. Raises ApiError.

        An `urgent` request, one that the kubelet or a Lease depends on, is sent even during a Retry-After
        pause.
        """
        if not urgent:
            self._sit_out_pause()
        with self._response(method, path, query or {}, body, content_type, _DEADLINE) as response:
            answer: Json = json.loads(_body(response))
            if not isinstance(answer, dict) or not (
                answer.get("kind") == "Status" or "resourceVersion" in answer.get("metadata", ())
            ):
                raise ApiError(f"{path} did not answer with a Kubernetes object; is this an API server?")
            return answer

    def server(self) -> str | None:
        """The API server's host name or address."""
        return urlsplit(str(self._connect().configuration.host)).hostname

    def watch(
        self, path: str, query: Mapping[str, str], silence: float, on_open: Callable[[], None] = lambda: None
    ) -> Iterator[Json]:
        """Yields watch events, and ends after `silence` seconds without a byte.

        The server's timeout cannot end a dead connection. Silence is not an error, because the server sends
        no bookmark while no object of the kind changes.
        """
        from agent.cluster.lean_client import ReadTimeoutError

        self._sit_out_pause()
        with self._response(
            "GET", path, {**query, "watch": "1"}, None, "application/json", silence
        ) as response:
            on_open()
            with suppress(ReadTimeoutError):
                for event in map(json.loads, _lines(response)):
                    if isinstance(event, dict) and event.get("type") == "ERROR":
                        raise _watch_error(event.get("object"))
                    yield event

    def _sit_out_pause(self) -> None:
        """Sleeps through a Retry-After pause. Raises PausedError if it would outlast a request's deadline."""
        give_up = time.monotonic() + _DEADLINE
        while pause := self.backoff.paused():
            if time.monotonic() + pause.retry_after > give_up:
                raise pause
            time.sleep(pause.retry_after)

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
        # Imported here, in a worker thread, so that the kubelet's first device list does not wait for it.
        from agent.cluster.lean_client import ApiException, HTTPError

        def send(client: RESTClientObject) -> Any:
            url = f"{client.configuration.host}{path}{'?' if query else ''}{urlencode(query)}"
            headers = {"Accept": "application/json", "Content-Type": content_type, "User-Agent": _USER_AGENT}
            headers |= {each["key"]: each["value"] for each in client.configuration.auth_settings().values()}
            response = client.request(method, url, headers, body, None, (_DEADLINE, silence)).response
            self._meter(method, str(response.status))
            return response

        response = None
        try:
            response = send(self._connect())
            if response.status == 401:  # the token or the certificate may just have rotated
                response.close()
                response = send(self._connect(afresh=True))
            if response.status >= 300:
                raise from_response(response.status, response.headers, _body(response))
            yield response
        except ApiError as error:
            self.backoff.note_retry_after(error)
            raise
        except (ApiException, HTTPError, OSError, RecursionError, TypeError, ValueError) as error:
            self._meter(method, "error")
            cause = error.reason if isinstance(error, ApiException) else error
            raise ApiError(f"the API server does not answer: {printable(cause)}") from None
        finally:
            if response is not None:
                response.close()

    def _connect(self, *, afresh: bool = False) -> RESTClientObject:
        """The client, rebuilt each minute as it reads a kubeconfig's token and certificates only once."""
        with self._lock:
            if (
                afresh
                or self._client is None
                or time.monotonic() - self._connected_at > _CREDENTIALS_LIFETIME
            ):
                old, self._client = self._client, _new_client(self._kubeconfig)
                self._connected_at = time.monotonic()
                if old:
                    _close_idle_connections(old)
            return self._client


def pages(api: Api, path: str, query: Mapping[str, str], size: int) -> Iterator[Json]:
    """Yields a list in pages of at most `size` items."""
    query = {**query, "limit": str(size)}
    while True:
        yield (page := api.request("GET", path, query))
        if not (token := page["metadata"].get("continue")):
            return
        query = {**query, "continue": token}


def _new_client(kubeconfig: Path | None) -> RESTClientObject:
    from agent.cluster.lean_client import (
        Configuration,
        RESTClientObject,
        create_urllib3_context,
        load_incluster_config,
        load_kube_config,
    )

    configuration = Configuration(retries=False)
    if kubeconfig and not kubeconfig.is_file():
        raise ApiError(f"the kubeconfig {kubeconfig} does not exist")
    try:
        if kubeconfig:
            load_kube_config(str(kubeconfig), client_configuration=configuration, persist_config=False)
        else:
            load_incluster_config(client_configuration=configuration)
    except Exception as error:  # the loader lets through whatever a malformed file causes
        raise ApiError(f"{kubeconfig or 'the service account'} cannot be used: {printable(error)}") from None
    client = RESTClientObject(configuration)
    if configuration.verify_ssl:
        # Python 3.13 refuses the certificates of older EKS and GKE clusters, which lack key identifiers
        # and which the kubelet accepts. The chain and the host name are still checked.
        context = create_urllib3_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not configuration.ssl_ca_cert:
            context.load_default_certs()
        client.pool_manager.connection_pool_kw["ssl_context"] = context
    return client


def _close_idle_connections(client: RESTClientObject) -> None:
    """Frees the idle connections of a replaced client, whose pool a watch keeps alive for minutes.

    Closing the whole pool could fail a request in flight.
    """
    pools = client.pool_manager.pools
    for pool in filter(None, map(pools.get, pools.keys())):
        with suppress(Empty):
            while pool.pool is not None:
                if connection := pool.pool.get_nowait():
                    connection.close()


def _body(response: Any) -> bytes:
    data = bytearray()
    for chunk in response.stream(_CHUNK):
        data += chunk
        _check_size(data)
    return bytes(data)


def _lines(response: Any) -> Iterator[bytes]:
    line = bytearray()
    for chunk in response.stream(_CHUNK):
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            if line := line + end:
                yield bytes(line)
            line = bytearray()
        line += rest
        _check_size(line)


def _check_size(data: bytearray) -> None:
    if len(data) > _ANSWER_BYTES:
        raise ApiError(f"the API server's answer is larger than the limit of {_ANSWER_BYTES >> 20} MiB")


def _watch_error(status: object) -> ApiError:
    code = status.get("code") if isinstance(status, dict) else None
    return from_status(code if isinstance(code, int) else 500, status)
