"""The service's log, as text or as JSON. Both are escaped, so no message can forge a record."""

from __future__ import annotations

import json
import logging
import re
from datetime import UTC, datetime

from yatta._admin.text import printable, quoted
from yatta._server.config import ServeConfig

_log = logging.getLogger("yatta.serve")


def log_event(event: str, message: str, *, level: int = logging.INFO, **fields: object) -> None:
    """Log a message with an event name and fields, which the JSON format shows as keys."""
    _log.log(level, "%s", message, extra={"event": event, "yatta_fields": fields})


def configure_logging(config: ServeConfig) -> None:
    """Log to standard error, unless the app has already set up handlers of its own.

    `--log-level` sets the root logger's level. Workers follow their host's levels by themselves.
    """
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")
    handler.setFormatter(_JsonFormatter() if config.log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    if config.log_level is not None:
        logging.getLogger().setLevel(config.log_level.upper())
    elif logging.getLogger("yatta").level == logging.NOTSET:
        logging.getLogger("yatta").setLevel(logging.INFO)


class _TextFormatter(logging.Formatter):
    """Escapes the first line of a record, and indents the other lines behind a bar."""

    def format(self, record: logging.LogRecord) -> str:
        first, _, rest = super().format(record).partition("\n")
        job_id = getattr(record, "job_id", None)
        if job_id is not None and not _names_job(record.message, str(job_id)):
            first += f" (job {job_id})"
        return "\n".join([printable(first), *(quoted(rest) if rest else ())])


def _names_job(message: str, job_id: str) -> bool:
    """The id alone does not count, because a small number may be in a message by chance."""
    return job_id in re.findall(r"\b[Jj]ob ([\w-]+)", message)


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
            "job_id": getattr(record, "job_id", None),
            "message": message,
            "detail": detail or None,
            **getattr(record, "yatta_fields", {}),
        }
        return json.dumps({k: v for k, v in line.items() if v is not None}, default=str)
