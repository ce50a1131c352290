"""The part of a worker's link that deals in batches.

A batch goes as one request. The outcomes of its calls come back in ITEM frames (_wire/chunks.py),
and then a RESULT for the batch itself. If the handler raised, there is only a RAISED.
"""

from __future__ import annotations

from contextlib import suppress

from yatta._core.batches import Batch
from yatta._core.model import Worker
from yatta._core.scheduler import Scheduler
from yatta._wire import chunks
from yatta._wire.specs import Extras
from yatta._wire.values import Packed
from yatta.runtime._run import outcomes


class BatchLink:
    def __init__(self, scheduler: Scheduler, worker: Worker) -> None:
        self._scheduler = scheduler
        self._worker = worker
        self._items: dict[int, list[Packed]] = {}  # by the id of the batch

    def extras(self, batch: Batch) -> Extras:
        """Its `members` are left for the worker to fill in, from the MEMBER frames."""
        observers = [task.observer for task in batch.members if task.observer]
        reports_progress = any(each.extras.reports_progress for each in observers)
        return Extras(reports_progress=reports_progress, members=[])

    def on_item(self, batch: Batch, packed: Packed) -> bool:
        """Like each method that takes a frame, it says whether that made sense."""
        items = self._items.setdefault(batch.id, [])
        items.append(packed)
        return len(items) <= 2 * len(batch.members)  # at most a list and a pickle for each

    def on_reply(
        self, batch: Batch, has_raised: bool, body: bytes, began_at: float, seconds: float
    ) -> bool:
        items: list[object] = []
        with suppress(Exception):  # they are garbled, or the worker failed while it sent them
            items = list(chunks.from_frames(self._items.pop(batch.id, ())))
        if len(items) == len(batch.members):
            has_raised = False
        elif has_raised or batch.is_settled:
            items = [(True, body)] * len(batch.members)  # each call gets an exception of its own
        else:
            return False
        ended = set(
            self._scheduler.finish_batch(self._worker, batch, began_at, seconds, has_raised)
        )
        for task, item in zip(batch.members, items, strict=True):
            if task.observer is not None:
                task.observer.on_reply(self._worker.id, began_at)
            if task in ended and not task.is_settled:
                if type(item) is tuple:
                    outcomes.settle(self._scheduler, task, *item)
                else:
                    self._scheduler.settle(task, "ok", item)
        return True
