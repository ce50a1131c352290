"""Batches: several calls to one handler, which a worker runs as one task.

- A batch forms when a worker is free, from what waits then, higher priorities first. It is never
  prefetched. With `linger_ms`, one that is not full waits that long for more.
- The worker holds the `Batch`. Its members stay tasks of their own, with their own deadlines, and
  the batch is stopped only when none of them waits any more.
- A batch that fails can be split. Its halves run again, apart from each other and from new calls,
  until each call at fault fails alone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

from yatta._core.task import FROM_CALL, Task

if TYPE_CHECKING:
    from yatta._core.queue import TaskQueue
    from yatta._core.worker import Worker


@dataclass(slots=True)
class Membership:
    """What a call to a batched handler has, besides what every task has."""

    batch: Batch | None = None  # while a worker holds it
    group: object = None  # it batches only with calls of the same group
    may_rerun: bool = True  # False if someone else counts its attempts, as for a job


def membership(task: Task) -> Membership:
    if not hasattr(task, "membership"):
        task.membership = Membership()
    return task.membership


class Batch(Task):
    """It is no call, so nothing settles it. Its `future` is None once no member waits."""

    __slots__ = ("_waiting", "members")

    def __init__(self, members: list[Task], worker: Worker, now: float) -> None:
        first = members[0]
        assert first.future is not None
        super().__init__(first.route, None, first.future, 0, 0)
        self.members = members
        self._waiting = len(members)
        self.id, self.queue, self.accepted_at = first.id, first.queue, first.accepted_at
        self.attempt = max(each.attempt for each in members)
        latest = max(each.deadline or inf for each in members)
        self.deadline = None if latest == inf else latest
        for each in (self, *members):
            each.worker, each.sent_at = worker, now
        for each in members:
            membership(each).batch = self

    def calls(self) -> list[Task]:
        return self.members

    def note_member_ended(self) -> bool:
        """Says whether that was the last one that anybody waited for."""
        self._waiting -= 1
        if not self._waiting:
            self.future = None
        return not self._waiting

    def release(self) -> None:
        self.worker = self.future = None
        for each in self.members:
            each.membership.batch = None
            each.release()

    def split(self) -> list[Task]:
        """After a failure: prepare the members that should run again, and return them."""
        batching = self.route.batching
        if not (batching and batching.split_on_failure and len(self.members) > 1):
            return []
        again = [
            each for each in self.members if each.future is not None and each.membership.may_rerun
        ]
        halves = object(), object()
        for index, each in enumerate(again):
            each.membership.group = halves[2 * index >= len(again)]
            each.attempt += 1
            each.retries += 1  # a rerun does not use up the retries that are for its own crash
        return again


def lingers_until(head: Task) -> float:
    """When the batch that would begin with this task should go, full or not."""
    batching = head.route.batching
    assert batching is not None
    if not batching.linger_ms or head.attempt > 1 or membership(head).group is not None:
        return -inf
    if head.queue.slot is not None and head.route.subsystem.pool.has_priorities:
        return -inf  # or a later call with its key, and a lower priority, would overtake it
    if sum(each.count() for each in _sources(head)) >= batching.max_size:
        return -inf
    # It leaves the call most of any time limit that it has.
    limits = (each / 2 for each in (head.timeout_ms, head.queue_timeout_ms) if each)
    return head.accepted_at + min([batching.linger_ms, *limits]) / 1000


def take_members(head: Task, now: float, prepare: Callable[[Task, float], bool]) -> list[Task]:
    """Take a batch's worth of tasks out of their queues. `head` is first, and has been prepared."""
    batching, group = head.route.batching, membership(head).group
    assert batching is not None
    members = [head.queue.tasks.popleft()]
    for queue in _sources(head):
        while len(members) < batching.max_size and (task := queue.head(now)) is not None:
            if task.route.batching is not batching or membership(task).group is not group:
                return members  # to look past it could change the order of a key's calls
            if task.timing is FROM_CALL or prepare(task, now):
                members.append(queue.tasks.popleft())
        queue.leave_turns_if_empty()
    return members


def _sources(head: Task) -> list[TaskQueue]:
    """The head's queue, and the others that differ from it only in priority, highest first."""
    own = head.queue
    if not own.subsystem.pool.has_priorities:
        return [own]
    alike = [
        each
        for each in own.subsystem.queues.values()
        if each.slot is own.slot and each.batching is own.batching
    ]
    # A higher one has a task only if it is lingering.
    return sorted(alike, key=lambda each: -each.priority)
