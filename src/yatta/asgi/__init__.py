"""Ties a runtime to the life of any ASGI app, on any ASGI server."""

from yatta.asgi._middleware import RuntimeMiddleware

__all__ = ["RuntimeMiddleware"]
