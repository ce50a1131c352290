"""Ordinary logging, with the request's id on each line. It knows nothing of workers."""

import logging
from contextvars import ContextVar

request_id = ContextVar("request_id", default="-")


def _stamp(record: logging.LogRecord) -> bool:
    record.request_id = request_id.get()
    return True


_handler = logging.StreamHandler()
_handler.addFilter(_stamp)
logging.basicConfig(
    level=logging.INFO, format="[%(request_id)s] %(name)s: %(message)s", handlers=[_handler]
)
