"""Imports the app or the queue that the command line names."""

from __future__ import annotations

import os
import sys

from uvicorn.importer import ImportFromStringError, import_from_string

from yatta._server.config import ServeError


def load_object(name: str, example: str) -> object:
    """Import `module:attribute`. A wrong name raises ServeError; the app's errors propagate."""
    if "://" in name:  # not quoted, because a database's URL may hold a password
        raise ServeError(f"Cannot load the app. Name a module, not a URL: {example}.")
    if name.startswith("."):
        raise ServeError(f"Cannot load the app {name!r}. Name a module, not a path: {example}.")
    sys.path.insert(0, os.getcwd())
    try:
        return import_from_string(name)
    except ImportFromStringError as error:
        raise ServeError(f"Cannot load the app {name!r}. {error}") from None
    except ModuleNotFoundError as error:
        if name.startswith(f"{error.name}."):
            raise ServeError(f"Cannot load the app {name!r}. {error}.") from None
        raise
