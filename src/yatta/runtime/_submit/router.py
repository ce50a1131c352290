"""Decides which subsystem a call belongs to."""

from __future__ import annotations

import functools
import inspect
import operator
import pickle
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import NamedTuple

from yatta._core.model import Route, SubsystemState
from yatta._core.policy import Batching
from yatta._core.stats import MAX_HANDLERS, OTHER, HandlerStats, StatsTable
from yatta._errors import HandlerNotFoundError, MountError, YattaError
from yatta._wire import by_value, pickling, values
from yatta._wire.handlers import as_batched
from yatta.runtime._submit.call import Args

# A callable with state or with no name, such as a `partial` or a lambda, must be pickled anew for
# each call. So it travels as the first argument, and the worker calls this function.
_CARRIED = pickle.dumps(operator.call)
# A program can make up names as it runs, and each route takes room in the host and in workers.
_MAX_CARRIED_ROUTES = 4 * MAX_HANDLERS


class Ref(NamedTuple):
    """A handler, by name."""

    graph_id: str
    handler: str


def ref(graph_id: str, handler: str, /) -> Ref:
    """Name a handler without importing it. The result stands wherever a function does."""
    return Ref(graph_id, handler)


class Router:
    def __init__(self, stats_table: StatsTable) -> None:
        self._stats_table = stats_table
        by_value.note_script()
        self.subsystems: dict[str, SubsystemState] = {}
        self.defaults: dict[str, SubsystemState] = {}  # by role, for functions of no subsystem
        self.known: dict[object, Route] = {}  # by function or name: the fast path looks here first
        self._by_module: dict[str | None, dict[str, SubsystemState]] = {}
        self._carried: dict[tuple[SubsystemState, str], Route] = {}

    def add(self, subsystem: SubsystemState) -> None:
        self.subsystems[subsystem.name] = subsystem
        self._by_module.setdefault(subsystem.spec.module, {})[subsystem.name] = subsystem
        self._forget_routes()

    def remove(self, subsystem: SubsystemState) -> None:
        subsystem.close()
        del self.subsystems[subsystem.name]
        del self._by_module[subsystem.spec.module][subsystem.name]
        self._forget_routes()

    def find(self, function: object, args: Args, carried: bool | None = None) -> tuple[Route, Args]:
        """The route, and the arguments to send along it.

        Give `carried` if the arguments are packed already, since a name can be rebound meanwhile.
        """
        try:
            if not carried:
                return self.known[function], args
        except (KeyError, TypeError):
            pass
        try:
            return self._find(function, args, carried)
        except YattaError as error:
            self.stats_of(function).note_refusal(error)
            raise

    def find_carried(self, function: object) -> Route | None:
        """Any thread: the route of a callable that must be carried, if an earlier call made it."""
        with suppress(YattaError, ValueError):
            return self._carried.get(self._place(function))
        return None

    def stats_of(self, function: object) -> HandlerStats:
        """Where to count a refusal. Unknown names share one entry, since callers can invent any."""
        try:
            route, _ = self._find(function, ())
            return route.stats
        except (YattaError, TypeError, ValueError):
            graph_id = function.graph_id if isinstance(function, Ref) else None
            mounted = isinstance(graph_id, str) and graph_id in self.subsystems
            return self._stats_table.of(str(graph_id) if mounted else OTHER, OTHER)

    def _find(
        self, function: object, args: Args, carried: bool | None = None
    ) -> tuple[Route, Args]:
        if isinstance(function, Ref):
            self.known[function] = route = self._by_name(*function)
            return route, args
        if not callable(function):
            raise TypeError(
                f"Expected a function, not {function!r}. "
                "To call a handler by name, use execute(graph_id, name) or ref(graph_id, name)."
            )
        subsystem, name = self._place(function)
        if _is_global(function) if carried is None else not carried:
            try:
                pickled = pickling.dumps(function)
            except Exception as error:
                raise values.cannot_cross(f"The function {name}", "pickled", error) from error
            batching = _batching_of(function, subsystem, name)
            self.known[function] = route = self._route(subsystem, name, pickled, batching)
            return route, args
        if len(self._carried) >= _MAX_CARRIED_ROUTES and (subsystem, name) not in self._carried:
            name = OTHER
        if (subsystem, name) not in self._carried:
            self._carried[subsystem, name] = self._route(subsystem, name, _CARRIED)
        return self._carried[subsystem, name], (function, *args)

    def subsystem(self, graph_id: str) -> SubsystemState:
        if not isinstance(graph_id, str) or graph_id not in self.subsystems:
            raise HandlerNotFoundError(
                f"No subsystem has the graph id {graph_id!r}. "
                f"Those registered are: {', '.join(self.subsystems) or 'none'}."
            )
        return self.subsystems[graph_id]

    def _place(self, function: object) -> tuple[SubsystemState, str]:
        """The subsystem that a callable belongs to, and its name as a handler."""
        while isinstance(function, functools.partial):
            function = function.func
        name = getattr(function, "__qualname__", None) or type(function).__qualname__
        return self._subsystem_of(function, name), name

    def _by_name(self, graph_id: str, handler: str) -> Route:
        subsystem = self.subsystem(graph_id)
        if handler not in subsystem.handlers:
            raise HandlerNotFoundError(
                f"{graph_id} has no handler {handler!r}. "
                f"Its handlers are: {', '.join(sorted(subsystem.handlers)) or 'none'}."
            )
        return self._route(subsystem, handler, None, subsystem.batchings.get(handler))

    def _route(
        self,
        subsystem: SubsystemState,
        handler: str,
        pickled: bytes | None,
        batching: Batching | None = None,
    ) -> Route:
        stats = self._stats_table.of(subsystem.name, handler)
        return Route(subsystem, handler, pickled, stats, batching)

    def _subsystem_of(self, function: object, name: str) -> SubsystemState:
        module = getattr(function, "__module__", None)
        owners = list(self._by_module.get(module, {}).values())
        if len(owners) > 1:
            raise ValueError(
                f"{name} is in {module}, which is the entrypoint of "
                f"{' and '.join(each.name for each in owners)}. "
                "Choose one with ref(graph_id, name)."
            )
        if owners:
            return owners[0]
        forms = function, type(function).__call__
        is_async = any(map(inspect.iscoroutinefunction, forms))
        if "io-pool" in self.defaults:  # without one, an async generator runs well in the cpu-pool
            is_async |= any(map(inspect.isasyncgenfunction, forms))
        kind = "io" if is_async else "cpu"
        if f"{kind}-pool" not in self.defaults:
            raise MountError(
                f"{name} belongs in the {kind}-pool, but this runtime has {kind}_workers=0.",
                graph_id=f"{kind}-pool",
            )
        return self.defaults[f"{kind}-pool"]

    def _forget_routes(self) -> None:
        self.known.clear()
        self._carried.clear()


def _batching_of(function: object, subsystem: SubsystemState, name: str) -> Batching | None:
    if name in subsystem.handlers:  # then the workers have said, and calls by name batch with these
        return subsystem.batchings.get(name)
    if (handler := as_batched(function)) is None:
        return None
    key = f"{function.__module__}:{name}"  # a pool's default subsystem serves many modules
    return subsystem.batching_for(key, Batching(*handler.options))


def _is_global(function: object) -> bool:
    """Whether it pickles as a name, so that one pickle serves for every call."""
    if isinstance(function, BuiltinFunctionType):
        return isinstance(function.__self__, ModuleType)
    return isinstance(function, FunctionType | type) and pickling.has_name(function)


def carries_function(route: Route) -> bool:
    return route.function is _CARRIED


def must_be_carried(function: object) -> bool:
    """Whether a call must send the function as its first argument."""
    return callable(function) and not _is_global(function)
