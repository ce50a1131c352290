"""The service's log, as text or as JSON. Both are escaped, so no message can forge a record."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from yatta._admin.text import printable, quoted

_log = logging.getLogger("yatta.serve")


def log_event(event: str, message: str, *, level: int = logging.INFO, **fields: object) -> None:
    """Log a message with an event name and fields, which the JSON format shows as keys."""
    _log.log(level, "%s", message, extra={"event": event, "yatta_fields": fields})


def configure_logging(log_format: str) -> None:
    """Log to standard error, unless the app has already set up handlers of its own."""
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    if logging.getLogger("yatta").level == logging.NOTSET:
        logging.getLogger("yatta").setLevel(logging.INFO)


class _TextFormatter(logging.Formatter):
    """Escapes the first line of a record, and indents the other lines behind a bar."""

    def format(self, record: logging.LogRecord) -> str:
        first, _, rest = super().format(record).partition("\n")
        return "\n".join([printable(first), *(quoted(rest) if rest else ())])


class _JsonFormatter(logging.Formatter):
    """One JSON object for each record. Lines after the first go in `detail`."""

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
