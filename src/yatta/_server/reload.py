"""Watches the working directory for edits."""

from __future__ import annotations

import logging
from collections.abc import Callable
from importlib.util import cache_from_source
from pathlib import Path

import watchfiles

_log = logging.getLogger("yatta.serve")

# Only source files are watched. A service writes databases, logs and JSON of its own, and watching
# those would restart it for ever.
_ALSO_SOURCE = (".sql", ".toml", ".yaml", ".yml", ".ini", ".env", ".html", ".jinja")


async def watch(restart: Callable[[], None]) -> None:
    """Call `restart` after each batch of changes to source files."""
    source = watchfiles.PythonFilter(extra_extensions=_ALSO_SOURCE)
    async for changes in watchfiles.awatch(
        Path.cwd(), watch_filter=source, ignore_permission_denied=True
    ):
        files = sorted({file for _, file in changes})
        for file in files:
            if file.endswith(".py"):
                # Delete the cached bytecode. Python validates it by the source's size and its time
                # in whole seconds, so it could miss a quick edit and run the old code.
                Path(cache_from_source(file)).unlink(missing_ok=True)
        _log.info("%r changed.", files[0])
        restart()
