"""The API server's failures as our own types, with its messages made safe to print."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import datetime, timezone

from probes.text import safe_name
from probes.utf8 import cut_to_bytes

LONGEST_RETRY_AFTER = 300.0
_TEXT_BYTES = 1024


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status  # None: no answer
        self.retry_after = retry_after  # seconds


class PausedError(ApiError):
    """The request was not sent, because the server has asked this agent to wait."""


class DisruptionBudgetError(ApiError):
    """An eviction's 429, which is about one pod and not about the server's load."""


def printable(text: object) -> str:
    """Text from the cluster as one line of bounded length, without control characters."""
    return safe_name(cut_to_bytes(" ".join(str(text).split()), _TEXT_BYTES))


def from_response(code: int, headers: Mapping[str, str], body: bytes) -> ApiError:
    try:
        status = json.loads(body)
    except (ValueError, RecursionError):  # such as a proxy's error page
        status = None
    return from_status(code, status, _retry_after(headers))


def from_status(code: int | None, status: object, retry_after: float = 0.0) -> ApiError:
    """Builds the error from a Status object. In a watch there are no headers, so `details` has the delay."""
    status = status if isinstance(status, dict) else {}
    details = status["details"] if isinstance(status.get("details"), dict) else {}
    if isinstance(seconds := details.get("retryAfterSeconds"), int):
        retry_after = max(retry_after, seconds)
    causes = details["causes"] if isinstance(details.get("causes"), list) else ()
    budget = any(isinstance(cause, dict) and cause.get("reason") == "DisruptionBudget" for cause in causes)
    message = f"{printable(status['message'])} (HTTP {code})" if "message" in status else f"HTTP {code}"
    kind = DisruptionBudgetError if budget else ApiError
    return kind(message, code, min(retry_after, LONGEST_RETRY_AFTER))


def _retry_after(headers: Mapping[str, str]) -> float:
    """Retry-After in seconds. A date is compared with the Date header, as this host's clock may be wrong."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch("[0-9]+", value):
        return float(value)
    until, now = _date(value), _date(headers.get("Date", "")) or datetime.now(timezone.utc)
    return max((until - now).total_seconds(), 0.0) if until else 0.0


def _date(text: str) -> datetime | None:
    from email.utils import parsedate_to_datetime  # not needed before the first device list

    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=timezone.utc)
