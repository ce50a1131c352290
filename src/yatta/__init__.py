"""Yatta runs a service's risky work in supervised worker processes.

Every call ends, exactly once, with a result or an error that says why, and nothing is left behind.
"""

import importlib as _importlib
import typing as _typing

from yatta import _platform as _platform  # first, because it explains why Windows will not do
from yatta.runtime import *  # noqa: F403
from yatta.runtime import __all__ as __all__

if _typing.TYPE_CHECKING:
    from yatta import asgi as asgi
    from yatta import db as db
    from yatta import joblib as joblib
    from yatta import jobs as jobs
    from yatta import prometheus as prometheus
    from yatta import ray as ray
    from yatta import testing as testing
    from yatta._executor import Executor as Executor
else:

    def __getattr__(name):
        # Loaded on first use, so that a worker never pays for them.
        if name in ("asgi", "db", "joblib", "jobs", "prometheus", "ray", "testing"):
            return _importlib.import_module(f"yatta.{name}")
        if name == "Executor":
            return _importlib.import_module("yatta._executor").Executor
        raise AttributeError(f"module 'yatta' has no attribute {name!r}")
