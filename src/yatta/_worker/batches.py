"""Runs a batch: loads each call's argument, calls the handler once, and sends each outcome."""

from __future__ import annotations

from collections.abc import Coroutine
from types import CoroutineType
from typing import Any

from yatta._batched import results_of
from yatta._wire.frames import ITEM, ITEM_RAISED, RESULT
from yatta._wire.handlers import Function, as_batched
from yatta._wire.json_values import load_job_arguments, result_to_json
from yatta._wire.specs import Member, Request, RequestView, TargetView
from yatta._wire.values import Payload
from yatta._worker.calls import Codec, Reply, invoke
from yatta._worker.channel import Channel


def run_batch(
    channel: Channel, codec: Codec, request: Request, function: Function
) -> Coroutine[Any, Any, None] | None:
    """Returns a coroutine, which finishes the batch, if the function turns out to be async."""
    return BatchRun(channel, codec, RequestView(*request)).run(function)


class BatchRun:
    def __init__(self, channel: Channel, codec: Codec, request: RequestView) -> None:
        assert request.extras is not None
        assert request.extras.members is not None
        self._channel = channel
        self._codec = codec
        self._task_id = request.task_id
        self._target = request.target
        self._handler = TargetView(*request.target).handler
        self._members: list[Member] = request.extras.members
        self._replies: dict[int, Reply] = {}  # by the member's place
        self._given: list[tuple[int, bool]] = []  # the places of those that loaded; whether jobs

    def run(self, function: Function) -> Coroutine[Any, Any, None] | None:
        if (handler := as_batched(function)) is None:
            raise TypeError(f"{self._handler} is batched in the host, but not in the worker")
        items = self._load()
        returned = invoke(handler.for_batch, (items,), {}) if items else []
        if type(returned) is CoroutineType:
            return self._await_and_send(returned)
        self._send(returned)
        return None

    def _load(self) -> list[object]:
        items = []
        for place, (payload, is_job) in enumerate(self._members):
            try:
                items.append(self._load_argument(payload, is_job))
            except Exception as error:
                self._replies[place] = self._codec.error(error)
            else:
                self._given.append((place, is_job))
        self._members.clear()  # whatever the handler starts may keep the request alive
        return items

    def _load_argument(self, payload: Payload, is_job: bool) -> object:
        _, args, kwargs = self._codec.load(self._target, payload)
        if is_job:
            args, kwargs = load_job_arguments(*args)
        if kwargs or len(args) != 1:
            raise TypeError(f"{self._handler} is batched, so a call takes one positional argument")
        return args[0]

    async def _await_and_send(self, pending: Coroutine[Any, Any, Any]) -> None:
        self._send(await pending)

    def _send(self, returned: object) -> None:
        codec, replies = self._codec, self._replies
        try:
            results = results_of(self._handler, returned, len(self._given))
        except (TypeError, ValueError) as error:  # smaller batches would do no better
            results = [error] * len(self._given)
        for (place, is_job), result in zip(self._given, results, strict=True):
            if isinstance(result, BaseException):
                replies[place] = codec.error(result)
            else:
                sent = result_to_json(result, codec.max_payload_bytes) if is_job else result
                replies[place] = codec.result(self._target, sent)
        in_order = map(replies.__getitem__, range(len(replies)))
        items = [(ITEM if kind == RESULT else ITEM_RAISED, body) for kind, body in in_order]
        self._channel.send_all(items, self._task_id)
