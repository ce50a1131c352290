"""Asks Ray for actors, and says what is missing when it has no room. Ray does the placing."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

import ray

from yatta._errors import MountError
from yatta._launch.interface import Needs, Origin
from yatta.ray._relay import Relay

T = TypeVar("T")

_RELEASE_S = 1.0  # for Ray to notice that an actor has ended, and that its resources are free
_RECHECK_S = 0.1
_SUSPICION_S = 90.0  # by then Ray has declared the node dead, or it was not
_PLACEMENT_S = 20.0

_joining = threading.Lock()
_joined_with: dict[str, Any] | None = None  # the job's own runtime_env, if Yatta made the job
_actor_class: Any = ray.remote(Relay)


class PlacementError(Exception):
    """The cluster has no room."""


@dataclass(eq=False)
class Seat:
    """One actor, from the wish for it to its end."""

    needs: Needs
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

    def reserve(self, needs: Needs) -> Seat:
        self._seats.append(seat := Seat(needs))
        return seat

    async def place(self, seat: Seat) -> Any:
        give_up_at = monotonic() + _RELEASE_S
        while True:
            nodes, free = await asyncio.wrap_future(_aside(_survey))
            if (shortage := self._shortage(seat, nodes, free)) is None:
                break
            if monotonic() > give_up_at:
                raise PlacementError(shortage)
            await asyncio.sleep(_RECHECK_S)
        seat.actor = _aside(self._create, seat.needs, self._shunned(seat, nodes))
        actor = await asyncio.shield(asyncio.wrap_future(seat.actor))
        opened = asyncio.ensure_future(actor.open.remote())
        try:
            # Ray may be building the `runtime_env`. That is slow, but takes no resources.
            while not (await asyncio.wait([opened], timeout=_PLACEMENT_S))[0]:
                nodes, free = await asyncio.wrap_future(_aside(_survey))
                if (shortage := self._shortage(seat, nodes, free)) or self._suspects:
                    self._suspects.clear()
                    raise PlacementError(shortage or "the nodes that answer have no room")
        finally:
            opened.cancel()
        seat.node = opened.result()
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

    def _shortage(
        self, seat: Seat, nodes: dict[str, dict[str, float]], free: dict[str, float]
    ) -> str | None:
        wanted = seat.needs.resources
        earlier = self._seats[: self._seats.index(seat)]
        for name, amount in wanted.items():
            total = sum(resources.get(name, 0) for resources in nodes.values())
            ours = sum(each.needs.resources.get(name, 0) for each in earlier)
            left = max(min(free.get(name, 0), total - ours), 0)
            if left < amount - 1e-9:
                return (
                    f"it needs {amount:g} of {name!r}, and the cluster has {total:g}, "
                    f"with {left:g} free"
                )
        if not any(_fits(wanted, resources) for resources in nodes.values()):
            return f"no single node has {dict(wanted)}"
        return None

    def _shunned(self, seat: Seat, nodes: dict[str, dict[str, float]]) -> list[str]:
        """Ray would go on placing actors on a silent node, until it too gave the node up."""
        now = monotonic()
        self._suspects = {node: until for node, until in self._suspects.items() if until > now}
        others = (resources for node, resources in nodes.items() if node not in self._suspects)
        has_choice = any(_fits(seat.needs.resources, resources) for resources in others)
        return list(self._suspects) if has_choice else []

    def _join(self) -> None:
        # Off the main thread, `ray.init` leaves the handler of SIGTERM alone.
        global _joined_with
        with _joining:
            if not ray.is_initialized():
                address = self._address
                if (os.environ.get("RAY_ADDRESS") if address == "auto" else address) == "local":
                    raise ValueError('the address "local" asks for a new cluster')
                ray.init(address, runtime_env=self._runtime_env, logging_level=logging.ERROR)
                _joined_with = self._runtime_env

    def _create(self, needs: Needs, shunned: list[str]) -> Any:
        resources = dict(needs.resources)
        return _actor_class.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            scheduling_strategy="SPREAD",
            label_selector={"ray.io/node-id": f"!in({','.join(shunned)})"} if shunned else None,
            runtime_env=None if self._runtime_env == _joined_with else self._runtime_env,
            enable_task_events=False,
        ).remote(self._origin, dict(needs.env))


def gist(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip().rstrip('.')}"


def _survey() -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return nodes, ray.available_resources()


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
