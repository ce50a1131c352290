"""Runs a batch: loads each call's argument, calls the handler once, and sends each outcome."""

from __future__ import annotations

from collections.abc import Coroutine
from types import CoroutineType
from typing import Any

from yatta._batched import results_of
from yatta._errors import PayloadError
from yatta._wire import chunks
from yatta._wire.annotations import rebuild_arguments
from yatta._wire.frames import ITEM
from yatta._wire.handlers import Function, as_batched
from yatta._wire.job_policy import Later
from yatta._wire.specs import Request, Target
from yatta._wire.values import SCALARS, Packed
from yatta._worker import jobs
from yatta._worker.calls import Codec, handler_name, invoke
from yatta._worker.channel import Channel


def run_batch(
    channel: Channel, codec: Codec, request: Request, function: Function
) -> Coroutine[Any, Any, None] | None:
    """Returns a coroutine, which finishes the batch, if the function turns out to be async."""
    task_id, target, _, _, _, extras = request
    assert extras is not None
    members, name = extras.members or [], handler_name(target)
    if (handler := as_batched(function)) is None:
        raise TypeError(f"{name} is batched in the host, but not in the worker")
    entries: list[object] = [None] * len(members)
    items, given = [], []  # of the calls that loaded: the argument; the place and whether a job
    for place in range(len(members)):  # a variable would keep the last payload alive
        try:
            items.append(_load_argument(codec, target, handler.for_batch, *members[place]))
            given.append((place, members[place][1]))
        except Exception as error:
            entries[place] = codec.failed(error)
    members.clear()  # whatever the handler starts may keep the request alive

    def send(returned: object) -> None:
        try:
            results = results_of(name, returned, len(given))
        except (TypeError, ValueError) as error:  # smaller batches would do no better
            results = [error] * len(given)
        for (place, is_job), result in zip(given, results, strict=True):
            entries[place] = _entry_for(codec, target, result, is_job)
        for body in chunks.to_frames(entries):
            channel.send(ITEM, body, task_id)

    async def await_and_send(pending: Coroutine[Any, Any, Any]) -> None:
        try:
            returned = await pending
        except Later as later:
            returned = [later] * len(given)
        send(returned)

    try:
        returned = invoke(handler.for_batch, (items,), {}) if items else []
    except Later as later:
        returned = [later] * len(given)
    if type(returned) is CoroutineType:
        return await_and_send(returned)
    send(returned)
    return None


def _load_argument(
    codec: Codec, target: Target, function: Function, payload: Packed, is_job: bool
) -> object:
    _, args, kwargs = codec.load(target, payload)
    if is_job:
        args, kwargs = jobs.stored_arguments(*args)
    if kwargs or len(args) != 1:
        name = handler_name(target)
        raise TypeError(f"{name} is batched, so a call takes one positional argument")
    if is_job:
        rebuild_arguments(function, batch := [args], {})
        [args] = batch
    return args[0]


def _entry_for(codec: Codec, target: Target, result: object, is_job: bool) -> object:
    if isinstance(result, BaseException) and not (is_job and isinstance(result, Later)):
        return codec.failed(result)
    if is_job:
        result = jobs.reply_for(result, codec.max_payload_bytes)
    if type(result) in SCALARS and result.__sizeof__() < codec.max_scalar_bytes:
        return result
    try:
        return codec.pack(result, "The result", target)
    except PayloadError as error:
        return codec.failed(error)
