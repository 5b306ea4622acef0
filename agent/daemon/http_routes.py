"""What an HTTP route takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from http import HTTPStatus

from msgspec import Struct


class Reply(Struct, frozen=True):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


Query = Mapping[str, list[str]]
Route = Callable[[Query], Reply]  # called in a thread, except a health probe's, which must not block
Routes = Mapping[tuple[str, str], Route]  # by method and path
