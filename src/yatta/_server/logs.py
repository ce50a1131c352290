"""The service's log: as text or as JSON, and in neither can a message pass for another record."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from yatta._admin.text import printable, quoted

_log = logging.getLogger("yatta.serve")


def log_event(event: str, message: str, *, level: int = logging.INFO, **fields: object) -> None:
    _log.log(level, "%s", message, extra={"event": event, "yatta_fields": fields})


def configure_logging(log_format: str) -> None:
    """Does nothing to the handlers of an app that has set up its own."""
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")
    handler.setFormatter(_Json() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    if logging.getLogger("yatta").level == logging.NOTSET:
        logging.getLogger("yatta").setLevel(logging.INFO)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        first, _, rest = super().format(record).partition("\n")
        return "\n".join([printable(first), *(quoted(rest) if rest else ())])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message, _, detail = super().format(record).partition("\n")
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "event": getattr(record, "event", None),
            "message": message,
            "detail": detail or None,
            **getattr(record, "yatta_fields", {}),
        }
        return json.dumps({k: v for k, v in line.items() if v is not None}, default=str)
