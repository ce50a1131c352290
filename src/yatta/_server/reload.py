"""Watches the working directory for edits."""

from __future__ import annotations

import logging
from collections.abc import Callable
from importlib.util import cache_from_source
from pathlib import Path

import watchfiles

_log = logging.getLogger("yatta.serve")

# Source only. A service writes databases, logs and JSON of its own, and would restart for ever.
_ALSO_SOURCE = (".sql", ".toml", ".yaml", ".yml", ".ini", ".env", ".html", ".jinja")


async def watch(restart: Callable[[], None]) -> None:
    source = watchfiles.PythonFilter(extra_extensions=_ALSO_SOURCE)
    async for changes in watchfiles.awatch(
        Path.cwd(), watch_filter=source, ignore_permission_denied=True
    ):
        files = sorted({file for _, file in changes})
        for file in files:
            if file.endswith(".py"):
                # Bytecode is judged by size and whole seconds, so it can hide a quick edit.
                Path(cache_from_source(file)).unlink(missing_ok=True)
        _log.info("%r changed.", files[0])
        restart()
