"""The part of a worker's link that deals in stacks."""

from __future__ import annotations

import asyncio
from time import time

from yatta._clock import monotonic
from yatta._core.blame import is_in_stack
from yatta._core.model import Worker
from yatta._wire import stacks


class StackLink:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._answer: asyncio.Future[dict[int, str]] | None = None

    def ask(self) -> asyncio.Future[dict[int, str]]:
        """The stacks of its tasks, by id. A worker that is frozen never answers."""
        if self._answer is None:
            self._answer = asyncio.get_running_loop().create_future()
        self._worker.link.request_live_stacks()
        return self._answer

    def on_frame(self, body: bytes, *, is_answer: bool) -> bool:
        """Says whether it made sense."""
        try:
            found = stacks.decode(body)
        except (TypeError, ValueError):
            return False
        if 0 in found:
            found = self._share_out(found[0])
        self._note_timeouts(found)
        if is_answer and self._answer is not None:
            self._answer.set_result(found)
            self._answer = None
        return True

    def on_exit(self, dump: str | None) -> None:
        self._note_timeouts(self._share_out(dump or ""))

    def _share_out(self, dump: str) -> dict[int, str]:
        """Give each task the thread that is running its handler. A suspended one is in no dump."""
        threads, found = stacks.handler_frames(dump), {}
        for task_id, task in self._worker.tasks.items():
            own = [t for t in threads if is_in_stack(task.route, t) or not self._worker.multitask]
            if own:
                found[task_id] = own[0]
                threads.remove(own[0])
        return found

    def _note_timeouts(self, found: dict[int, str]) -> None:
        for task_id, stack in found.items():
            task = self._worker.tasks.get(task_id)
            if stack and task is not None and task.deadline and task.has_timed_out(monotonic()):
                task.route.stats.last_timeout = time() - (monotonic() - task.deadline), stack
