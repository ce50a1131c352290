"""Explains why a call's arguments could not be pickled."""

from __future__ import annotations

from dataclasses import dataclass

from yatta._core.model import Route
from yatta._errors import PayloadError
from yatta._wire import values
from yatta._wire.shared_buffers import TooLargeError
from yatta.runtime._submit.call import Args, Kwargs
from yatta.runtime._submit.router import carries_function


@dataclass(frozen=True, slots=True)
class PackingFailure:
    args: Args
    kwargs: Kwargs
    error: BaseException

    def explain(self, route: Route, max_bytes: int) -> PayloadError:
        """The error names the argument at fault."""
        args, kwargs, error = self.args, self.kwargs, self.error
        if isinstance(error, PayloadError):  # of a context variable
            return error
        if isinstance(error, TooLargeError):
            return values.too_large(f"The arguments of {route}", error, max_bytes)
        if carries_function(route):
            function, *rest = args
            if not values.can_pickle(function):
                variable = values.blame_variable(function)
                what = f"{variable} of {route}" if variable else f"The callable {route}"
                return values.cannot_cross(what, "pickled", error)
            args = tuple(rest)
        what = f"{values.blame_argument(args, kwargs)} of {route}"
        return values.cannot_cross(what, "pickled", error)
