"""The same runtime, with its workers on a Ray cluster.

Each slot of a pool gets one Ray actor, which starts ordinary workers on its node and relays frames
between them and the host.

_launcher.py    the launcher that the runtime calls, which keeps one connection for each slot
_cluster.py     joins the cluster, checks that it has room, and creates and kills actors
_connection.py  the host's connection to one actor: requests, events and heartbeats
_process.py     the host's handle on one remote worker
_pieces.py      cuts messages into pieces that Ray carries inside a call
_sigterm.py     keeps Ray from taking SIGTERM over in the host
_relay.py       the actor itself, and the only part that runs on a node

It may import `runtime`, `_launch`, `_wire` and the leaf modules, such as `_checks` and `_errors`.
Ray itself is not imported until a runtime starts.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from yatta import _checks as _check
from yatta._launch.interface import LauncherChoice, Origin, WorkerLauncher
from yatta.ray._sigterm import crash_handler_disabled

__all__ = ["Launcher"]


class Launcher(LauncherChoice):
    """For `create_runtime(launcher=...)`. It joins a cluster at `start`, and never starts one.

    A process that has already joined a cluster stays on it, whatever `address` says. A node that is
    silent for `node_timeout_ms` is given up.
    """

    def __init__(
        self,
        address: str = "auto",
        *,
        runtime_env: Mapping[str, Any] | None = None,
        node_timeout_ms: float = 4_000,
    ) -> None:
        _check.text("address", address, '"auto", or the host and port of a cluster\'s head')
        _check.duration("node_timeout_ms", node_timeout_ms, zero=False)
        if not isinstance(runtime_env, Mapping | None):
            raise TypeError(f"runtime_env must be a mapping, not {type(runtime_env).__name__}")
        if find_spec("ray") is None:
            raise ModuleNotFoundError('This needs Ray. Install Yatta with its "ray" extra.')
        self._address = address
        self._runtime_env = dict(runtime_env or {})
        self._node_timeout_s = node_timeout_ms / 1000

    def _open(self, origin: Origin) -> WorkerLauncher:
        with crash_handler_disabled():
            from yatta.ray._launcher import RayLauncher

        return RayLauncher(origin, self._address, self._runtime_env, self._node_timeout_s)
