"""Ties a runtime to the life of any ASGI app, on any ASGI server.

    _middleware.py  `RuntimeMiddleware`, with the health and readiness probes
    _lifespan.py    starts the runtime before the app, and stops it after the app
    _jobs.py        enters and leaves the queue of `jobs=`
    _failures.py    turns a call's unhandled failure into an HTTP status
    _disconnect.py  cancels a request whose client has gone
    _service.py     the state that the middleware shares with `yatta serve`
    _types.py       the type aliases of ASGI

It may import `jobs`, for an app that has them, and the leaf modules (`_checks`, `_cores`,
`_errors`, `_platform`). Of the runtime, it may use only the public names and
`yatta.runtime._control`.
"""

from yatta.asgi._middleware import RuntimeMiddleware

__all__ = ["RuntimeMiddleware"]
