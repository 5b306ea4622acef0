"""Logs go to stderr, one line each, as text or JSON."""

from __future__ import annotations

import json
import logging
import os
from datetime import datetime, timezone

_FIELDS = ("vendor", "component", "state", "reason")  # passed as `extra`
PACKAGES = ("agent", "modules", "probes")  # other packages log only errors
_SYSLOG_PRIORITY = {"DEBUG": 7, "INFO": 6, "WARNING": 4}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if _goes_to_journal():  # journald adds the time itself, and reads the level from this prefix
            return f"<{_SYSLOG_PRIORITY.get(record.levelname, 3)}>{text}"
        return f"{_time(record)[:19]}Z {record.levelname.lower():7} {text}"


def _goes_to_journal() -> bool:
    stream = os.environ.get("JOURNAL_STREAM")
    return stream is not None and stream == f"{os.fstat(2).st_dev}:{os.fstat(2).st_ino}"


def configure(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _PlainFormatter())
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
