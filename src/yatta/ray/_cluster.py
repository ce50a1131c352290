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
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import urlsplit

import ray

from yatta._errors import MountError
from yatta._launch.interface import Origin
from yatta._wire.specs import WorkerNeeds
from yatta.ray._relay import Relay
from yatta.ray._sigterm import sigterm_preserved

T = TypeVar("T")
Resources = Mapping[str, float]  # the amount of each resource
ResourcesByNode = dict[str, Resources]

# How long a shortage must last before placement fails. Ray takes a moment to notice that an actor
# has ended, and that its resources are free.
_PLACEMENT_WAIT_S = 1.0
_RECHECK_S = 0.1
# How long Ray gets to find one node with room, when it is asked to try.
_TRIAL_S = 3.0
# How long to avoid a node that was lost. By then Ray has declared it dead, or else it is alive.
_AVOID_NODE_S = 90.0
_CONNECT_S = 10.0

_join_lock = threading.Lock()
# The `runtime_env` of each Ray job that Yatta started, by node id and job id. Actors inherit their
# job's, so they are given one only if it differs.
_job_runtime_envs: dict[tuple[str, str], dict[str, Any]] = {}
_actor_class: Any = ray.remote(Relay)


class PlacementError(Exception):
    """The cluster has no room for an actor. The message says which resource is short."""


@dataclass(eq=False)
class Reservation:
    """Tracks one actor, from before it is created until it is released."""

    needs: WorkerNeeds
    actor: Future[Any] | None = None  # gives Ray's handle; set once the actor has been requested
    node: str | None = None  # the node's id; set once the actor is running


class Cluster:
    """The host's view of a Ray cluster: the actors that it has asked for, and nodes to avoid."""

    def __init__(self, origin: Origin, address: str, runtime_env: dict[str, Any]) -> None:
        self._origin = origin
        self._address = address
        self._runtime_env = runtime_env
        self._reservations: list[Reservation] = []
        # For each node that was lost, the time until which to avoid it.
        self._avoid_until: dict[str, float] = {}
        self.kills: set[Future[None]] = set()  # the calls to `ray.kill` that have not returned

    async def join(self) -> None:
        try:
            await asyncio.wrap_future(_call_in_thread(self._join))
        except Exception as error:
            why = summarize_error(error)
            raise MountError(
                f"The Ray cluster at {self._address!r} could not be joined: {why}. "
                "Yatta never starts one; `ray start --head` does.",
                graph_id="ray",
            ) from error

    def reserve(self, needs: WorkerNeeds) -> Reservation:
        """Record that an actor is wanted. Earlier reservations get resources first."""
        self._reservations.append(reservation := Reservation(needs))
        return reservation

    async def place(self, reservation: Reservation) -> Any:
        """Create the actor and return its handle, or raise `PlacementError` if there is no room."""
        give_up_at = monotonic() + _PLACEMENT_WAIT_S
        while True:
            totals, free = await asyncio.wrap_future(_call_in_thread(_read_resources))
            if (shortage := self._shortage(reservation, totals, free)) is None:
                break
            if monotonic() > give_up_at:
                raise PlacementError(shortage)
            await asyncio.sleep(_RECHECK_S)
        wanted = reservation.needs.resources
        avoided = await self._nodes_to_avoid(wanted, totals)
        # Ray tells only what is free in the whole cluster. Unless the actor wants a single unit of
        # one resource, that may be split over nodes, and the actor would wait for ever.
        may_be_split = len(totals) > 1 and list(wanted.values()) != [1]
        if may_be_split and not avoided and not await _has_room(wanted, avoided=[]):
            raise PlacementError(_no_single_node(wanted))
        reservation.actor = _call_in_thread(self._create, reservation.needs, avoided)
        actor = await asyncio.wrap_future(reservation.actor)
        reservation.node = await actor.open.remote()
        return actor

    def release(self, reservation: Reservation) -> None:
        """Drop a reservation, and kill its actor if one was requested."""
        if reservation not in self._reservations:
            return
        self._reservations.remove(reservation)
        if (actor := reservation.actor) is not None:
            self.kills.add(kill := _call_in_thread(lambda: ray.kill(actor.result())))
            kill.add_done_callback(self.kills.discard)

    def release_all(self) -> None:
        for reservation in list(self._reservations):
            self.release(reservation)

    def avoid_node(self, node: str) -> None:
        """Keep new actors off a node that was lost, for a while."""
        self._avoid_until[node] = monotonic() + _AVOID_NODE_S

    def _shortage(
        self, reservation: Reservation, totals: ResourcesByNode, free: Resources
    ) -> str | None:
        """Say what the cluster lacks for this reservation, or return None if it fits."""
        wanted = reservation.needs.resources
        # Earlier reservations are counted here, because Ray may not know of them all yet.
        earlier = self._reservations[: self._reservations.index(reservation)]
        for name, amount in wanted.items():
            total = sum(each.get(name, 0) for each in totals.values())
            ours = sum(each.needs.resources.get(name, 0) for each in earlier)
            left = max(min(free.get(name, 0), total - ours), 0)
            if left < amount - 1e-9:
                return (
                    f"it needs {amount:g} of {name!r}, and the cluster has {total:g}, "
                    f"with {left:g} free"
                )
        if not any(_fits(wanted, resources) for resources in totals.values()):
            return _no_single_node(wanted)
        return None

    async def _nodes_to_avoid(self, wanted: Resources, totals: ResourcesByNode) -> list[str]:
        """The lost nodes to keep this actor off. It is empty if no other node has room.

        Ray would go on placing actors on a silent node, until it too declared the node dead.
        """
        now = monotonic()
        self._avoid_until = {
            node: until for node, until in self._avoid_until.items() if until > now
        }
        lost = [node for node in self._avoid_until if node in totals]
        others = (resources for node, resources in totals.items() if node not in lost)
        has_choice = any(_fits(wanted, resources) for resources in others)
        return lost if lost and has_choice and await _has_room(wanted, lost) else []

    def _join(self) -> None:
        # This runs off the main thread, where `ray.init` leaves Python's SIGTERM handler alone.
        with _join_lock:
            if not ray.is_initialized():
                address = self._address
                _check_address(os.getenv("RAY_ADDRESS", address) if address == "auto" else address)
                runtime_env = deepcopy(self._runtime_env)  # Ray rewrites what it is given
                with sigterm_preserved():
                    ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
                _job_runtime_envs[_current_job()] = self._runtime_env

    def _create(self, needs: WorkerNeeds, avoided: list[str]) -> Any:
        resources = dict(needs.resources)
        inherited = self._runtime_env == _job_runtime_envs.get(_current_job())
        return _actor_class.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            scheduling_strategy="SPREAD",
            label_selector=_excluding(avoided),
            runtime_env=None if inherited else self._runtime_env,
            enable_task_events=False,
        ).remote(self._origin, replace(needs, env=dict(needs.env), resources={}))


def summarize_error(error: BaseException) -> str:
    """The exception's type and the last line of its message. Ray's messages run to many lines."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip().rstrip('.')}"


def _check_address(address: str) -> None:
    """Fail early if the address asks for a new cluster, or if nothing listens there."""
    if address == "local":
        raise ValueError('the address "local" asks for a new cluster')
    where = urlsplit(f"//{address.rpartition('//')[2]}")
    if where.hostname and where.port:  # Ray would go on trying for many minutes
        socket.create_connection((where.hostname, where.port), _CONNECT_S).close()


def _current_job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _read_resources() -> tuple[ResourcesByNode, Resources]:
    """Return the total resources of each node that is alive, and what is free in all of them."""
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return totals, ray.available_resources()


async def _has_room(wanted: Resources, avoided: list[str]) -> bool:
    """Whether one node has all of this free, found by reserving it for a moment."""
    bundle = {name: amount for name, amount in wanted.items() if amount}

    def try_to_reserve() -> bool:
        group = ray.util.placement_group(
            [bundle], bundle_label_selector=[_excluding(avoided)] if avoided else None
        )
        try:
            return bool(group.wait(_TRIAL_S))
        finally:
            ray.util.remove_placement_group(group)

    return not bundle or await asyncio.wrap_future(_call_in_thread(try_to_reserve))


def _excluding(nodes: list[str]) -> dict[str, str] | None:
    """The label selector for every node but these."""
    return {"ray.io/node-id": f"!in({','.join(nodes)})"} if nodes else None


def _no_single_node(wanted: Resources) -> str:
    return f"no single node has {dict(wanted)} free"


def _fits(wanted: Resources, resources: Resources) -> bool:
    return all(resources.get(name, 0) >= amount for name, amount in wanted.items())


def _call_in_thread(function: Callable[..., T], *arguments: object) -> Future[T]:
    """Call a function on a new daemon thread.

    Ray's control calls block, and for a long time if its head node is down. On a daemon thread they
    hold up neither the loop nor the program's exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name="yatta-ray", daemon=True).start()
    return future
