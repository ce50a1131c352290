"""Batches: several calls to one handler, which a worker runs as one task.

- A batch forms when a worker is free, from what waits then, higher priorities first. It is never
  prefetched. With `linger_ms`, one that is not full waits that long for more.
- The worker holds the `Batch`. Its members stay tasks of their own, with their own deadlines, and
  the batch is stopped only when none of them waits any more.
- A batch that fails can be split. Its halves run again, apart from each other and from new calls,
  until each call at fault fails alone.
- A crash fails every batch in a many-task worker. So after one, its calls are *suspects*, and each
  batch of them runs in a worker that holds no other batch of its handler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import takewhile
from math import inf

from yatta._core.model import Task, TaskQueue, Worker
from yatta._core.policy import FROM_CALL
from yatta._core.states import RELEASE, SEND, SETTLE

_RECHECK_S = 0.004  # how often a batch that is kept apart from another tries again


class Batch(Task):
    """It is no call, and has no future. It is UNWANTED once no member waits."""

    __slots__ = ("_waiting", "members")

    def __init__(self, members: list[Task], worker: Worker, now: float) -> None:
        first = members[0]
        super().__init__(first.route, None, None)
        self.timeout_ms = self.retries = 0
        self.members = members
        self._waiting = len(members)
        self.id, self.queue, self.accepted_at = first.id, first.queue, first.accepted_at
        self.attempt = max(each.attempt for each in members)
        latest = max(each.deadline or inf for each in members)
        self.deadline = 0.0 if latest == inf else latest
        worker.hold(self, now)
        for each in members:
            each.state, each.worker, each.sent_at = SEND[each.state], worker, now
            each.membership.batch = self

    def calls(self) -> list[Task]:
        return self.members

    def note_member_ended(self) -> bool:
        """Says whether that was the last one that anybody waited for."""
        self._waiting -= 1
        if not self._waiting:
            self.state = SETTLE[self.state]
        return not self._waiting

    def release(self) -> None:
        self.state, self.worker = RELEASE[self.state], None
        for each in self.members:
            each.membership.batch = None
            each.release()

    def split(self) -> list[Task]:
        """After a failure: prepare the members that should run again, and return them."""
        return self._rerun_in_halves() if len(self.members) > 1 else []

    def split_after_crash(self, held: Iterable[Task]) -> list[Task]:
        """The same, given all that the worker held. Even one call may not have been at fault."""
        suspects = sum(len(t.calls()) for t in held if t.route.batching is self.route.batching)
        again = self._rerun_in_halves() if suspects > 1 else []
        for each in again:
            each.membership.is_suspect = True
        return again

    def _rerun_in_halves(self) -> list[Task]:
        if not (self.route.batching and self.route.batching.split_on_failure):
            return []
        again = [each for each in self.members if not each.is_settled]
        halves = object(), object()
        for index, each in enumerate(again):
            each.membership.group = halves[2 * index >= len(again)]
            each.attempt += 1
            each.retries += 1  # a rerun does not use up the retries that are for its own crash
        return again


def waits_until(head: Task, worker: Worker, now: float) -> float:
    """When to look again at the batch that would begin with this task, if that is after `now`."""
    return now + _RECHECK_S if _must_keep_apart(head, worker) else _lingers_until(head)


def _must_keep_apart(head: Task, worker: Worker) -> bool:
    """Whether the batch that would begin with this task must wait for one that the worker holds."""
    batching = head.route.batching
    assert batching is not None
    if not (batching.split_on_failure and worker.tasks):
        return False
    alike = [each.calls()[0] for each in worker.tasks.values() if each.route.batching is batching]
    return bool(alike) and any(each.membership.is_suspect for each in (head, *alike))


def _lingers_until(head: Task) -> float:
    """When the batch that would begin with this task should go, full or not."""
    batching = head.route.batching
    assert batching is not None
    if not batching.linger_ms or head.attempt > 1 or head.membership.group is not None:
        return -inf
    if head.queue.max_company:
        return -inf
    if head.queue.slot is not None and head.route.subsystem.pool.has_priorities:
        return -inf  # or a later call with its key, and a lower priority, would overtake it
    if sum(each.order.count() for each in _sources(head)) >= batching.max_size:
        return -inf
    state = head.membership
    state.due_at = min(state.due_at, head.accepted_at + batching.linger_ms / 1000)
    for task in takewhile(lambda each: each.id > state.seen_id, reversed(head.queue.tasks)):
        # It leaves each call most of any time limit that it has.
        for limit_ms in filter(None, (task.timeout_ms, task.queue_timeout_ms)):
            state.due_at = min(state.due_at, task.accepted_at + limit_ms / 2000)
    state.seen_id = max(state.seen_id, head.queue.tasks[-1].id)
    return state.due_at


def take_members(head: Task, now: float, prepare: Callable[[Task, float], bool]) -> list[Task]:
    """Take a batch's worth of tasks out of their queues. `head` is first, and has been prepared."""
    batching, group = head.route.batching, head.membership.group
    assert batching is not None
    members = [head.queue.tasks.popleft()]
    most = min(batching.max_size, head.queue.max_company or batching.max_size)
    for queue in _sources(head):
        while len(members) < most and (task := queue.next_task(now)) is not None:
            if task.route.batching is not batching or task.membership.group is not group:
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
        if (each.slot, each.batching, each.max_company) == (own.slot, own.batching, own.max_company)
    ]
    # A higher one has a task only if it is lingering.
    return sorted(alike, key=lambda each: -each.priority)
