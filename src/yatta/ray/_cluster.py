"""Asks Ray for actors, and says what is missing when it has no room. Ray does the placing."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.state import available_resources_per_node

from yatta._errors import MountError
from yatta._launch.interface import Origin
from yatta._wire.specs import WorkerNeeds
from yatta.ray._relay import Relay

T = TypeVar("T")
ByNode = dict[str, dict[str, float]]  # resources

_RELEASE_S = 1.0  # for Ray to notice that an actor has ended, and that its resources are free
_RECHECK_S = 0.1
_SUSPICION_S = 90.0  # by then Ray has declared the node dead, or it was not
_CONNECT_S = 10.0

_joining = threading.Lock()
_our_jobs: dict[tuple[str, str], dict[str, Any]] = {}  # the runtime_env of each that Yatta made
_actor_class: Any = ray.remote(Relay)


class PlacementError(Exception):
    """The cluster has no room."""


@dataclass(eq=False)
class Seat:
    """One actor, from the wish for it to its end."""

    needs: WorkerNeeds
    actor: Future[Any] | None = None
    node: str | None = None


class Cluster:
    def __init__(self, origin: Origin, address: str, runtime_env: dict[str, Any]) -> None:
        self._origin = origin
        self._address = address
        self._runtime_env = runtime_env
        self._seats: list[Seat] = []
        self._suspects: dict[str, float] = {}  # nodes that were lost, and until when to shun them
        self.kills: set[Future[None]] = set()

    async def join(self) -> None:
        try:
            await asyncio.wrap_future(_aside(self._join))
        except Exception as error:
            raise MountError(
                f"The Ray cluster at {self._address!r} could not be joined: {gist(error)}. "
                "Yatta never starts one; `ray start --head` does.",
                graph_id="ray",
            ) from error

    def reserve(self, needs: WorkerNeeds) -> Seat:
        self._seats.append(seat := Seat(needs))
        return seat

    async def place(self, seat: Seat) -> Any:
        give_up_at = monotonic() + _RELEASE_S
        while True:
            totals, free = await asyncio.wrap_future(_aside(_survey))
            if (shortage := self._shortage(seat, totals, free)) is None:
                break
            if monotonic() > give_up_at:
                raise PlacementError(shortage)
            await asyncio.sleep(_RECHECK_S)
        seat.actor = _aside(self._create, seat.needs, self._shunned(seat, free))
        actor = await asyncio.wrap_future(seat.actor)
        seat.node = await actor.open.remote()
        return actor

    def release(self, seat: Seat) -> None:
        if seat not in self._seats:
            return
        self._seats.remove(seat)
        if (actor := seat.actor) is not None:
            self.kills.add(kill := _aside(lambda: ray.kill(actor.result())))
            kill.add_done_callback(self.kills.discard)

    def release_all(self) -> None:
        for seat in list(self._seats):
            self.release(seat)

    def suspect(self, node: str) -> None:
        self._suspects[node] = monotonic() + _SUSPICION_S

    def _shortage(self, seat: Seat, totals: ByNode, free: ByNode) -> str | None:
        wanted = seat.needs.resources
        earlier = self._seats[: self._seats.index(seat)]  # some of which Ray has yet to hear of
        for name, amount in wanted.items():
            total, unused = (sum(each.get(name, 0) for each in n.values()) for n in (totals, free))
            ours = sum(each.needs.resources.get(name, 0) for each in earlier)
            left = max(min(unused, total - ours), 0)
            if left < amount - 1e-9:
                return (
                    f"it needs {amount:g} of {name!r}, and the cluster has {total:g}, "
                    f"with {left:g} free"
                )
        if not any(_fits(wanted, resources) for resources in free.values()):
            return f"no single node has {dict(wanted)} free"
        return None

    def _shunned(self, seat: Seat, free: ByNode) -> list[str]:
        """Ray would go on placing actors on a silent node, until it too gave the node up."""
        now = monotonic()
        self._suspects = {node: until for node, until in self._suspects.items() if until > now}
        others = (resources for node, resources in free.items() if node not in self._suspects)
        has_choice = any(_fits(seat.needs.resources, resources) for resources in others)
        return list(self._suspects) if has_choice else []

    def _join(self) -> None:
        # Off the main thread, `ray.init` leaves Python's handler of SIGTERM alone.
        with _joining:
            if not ray.is_initialized():
                address = self._address
                _check_address(os.getenv("RAY_ADDRESS", address) if address == "auto" else address)
                runtime_env = deepcopy(self._runtime_env)  # Ray rewrites what it is given
                # Its native crash handler takes SIGTERM too, and aborts a drain after 3 s.
                ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
                ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
                _our_jobs[_job()] = self._runtime_env

    def _create(self, needs: WorkerNeeds, shunned: list[str]) -> Any:
        resources = dict(needs.resources)
        return _actor_class.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            scheduling_strategy="SPREAD",
            label_selector={"ray.io/node-id": f"!in({','.join(shunned)})"} if shunned else None,
            runtime_env=None if self._runtime_env == _our_jobs.get(_job()) else self._runtime_env,
            enable_task_events=False,
        ).remote(self._origin, dict(needs.env))


def gist(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip().rstrip('.')}"


def _check_address(address: str) -> None:
    if address == "local":
        raise ValueError('the address "local" asks for a new cluster')
    where = urlsplit(f"//{address.rpartition('//')[2]}")
    if where.hostname and where.port:  # Ray would go on trying for many minutes
        socket.create_connection((where.hostname, where.port), _CONNECT_S).close()


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _survey() -> tuple[ByNode, ByNode]:
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    free = available_resources_per_node()
    return totals, {node: free.get(node, {}) for node in totals}


def _fits(wanted: Mapping[str, float], resources: Mapping[str, float]) -> bool:
    return all(resources.get(name, 0) >= amount for name, amount in wanted.items())


def _aside(function: Callable[..., T], *arguments: object) -> Future[T]:
    """Ray's control calls block, for long if its head is down. That must not hold up an exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name="yatta-ray", daemon=True).start()
    return future
