import pytest

from core.rig import Rig
from yatta import QueueFullError
from yatta._core.model import Route


def test_a_handler_is_not_prefetched_until_it_is_known_to_be_quick():
    rig = Rig()
    calls = [rig.call() for _ in range(500)]
    assert len(rig.worker.tasks) == 1
    for _ in range(30):
        rig.finish(rig.begin())
    assert len(rig.worker.tasks) > 100
    assert [call.done() for call in calls[29:31]] == [True, False]


def test_quick_tasks_behind_a_slow_one_move_to_an_idle_worker_within_20_ms():
    rig = Rig(size=2)
    rig.quick()
    for _ in range(10):
        rig.call()
    slow, other = rig.pool.workers
    rig.begin(slow)
    while other.link.unclaimed:
        rig.finish(rig.begin(other))
    behind = list(slow.link.unclaimed)
    assert behind
    rig.advance(0.015)
    assert len(slow.tasks) == 1
    assert other.link.unclaimed[0] is behind[0]


def test_a_worker_is_sent_nothing_between_a_revoke_and_its_answer():
    rig = Rig()
    rig.call(timeout_ms=10)
    rig.advance(0.01)
    later = rig.call()
    assert not rig.worker.tasks
    rig.pong(rig.worker)
    assert rig.begin() is later.task


def test_subsystems_take_turns():
    rig = Rig()
    other = Route(rig.add("other")[0], "work")
    rig.boot()
    for _ in range(50):
        rig.call()
    call = rig.call(other)
    for _ in range(3):
        rig.finish(rig.begin())
    assert call.done()


def test_max_concurrency_leaves_workers_for_others():
    rig = Rig(size=3, max_concurrency=2)
    calls = [rig.call() for _ in range(3)]
    assert [call.task.worker is not None for call in calls] == [True, True, False]
    rig.finish(rig.begin(calls[0].task.worker))
    assert calls[2].task.worker is not None


def test_a_many_task_worker_holds_no_more_than_its_concurrency():
    rig = Rig(concurrency=3)
    for _ in range(5):
        rig.call()
    assert len(rig.worker.tasks) == 3


def test_the_queue_limit_counts_only_waiting_tasks():
    rig = Rig(max_queue=2)
    calls = [rig.call() for _ in range(3)]
    with pytest.raises(QueueFullError, match="max_queue"):
        rig.call()
    calls[2].cancel()
    rig.core.cancel(calls[2].task, rig.now)
    rig.call()
    assert rig.core.scheduler.active == 3


def test_settled_tasks_do_not_pile_up_behind_a_stuck_worker():
    rig = Rig()
    rig.call()
    rig.begin()
    for _ in range(5000):
        call = rig.call(timeout_ms=60_000)
        call.cancel()
        rig.core.cancel(call.task, rig.now)
    assert not rig.route.queue.tasks
    assert len(rig.core._timers._in_order) + len(rig.core._timers._heap) < 1100


def test_a_settled_task_at_the_end_of_a_queue_holds_nothing_up():
    rig = Rig()
    calls = [rig.call(), rig.call(), rig.call(timeout_ms=10)]
    first = rig.begin()
    rig.advance(1)
    rig.finish(first)
    rig.finish(rig.begin())
    calls.append(rig.call())
    rig.finish(rig.begin())
    assert [bool(call.exception(0)) for call in calls] == [False, False, True, False]


def test_keyed_and_shared_tasks_take_turns():
    rig = Rig()
    rig.call()
    running, order = rig.begin(), []
    for slot in [rig.worker.slot] * 3 + [None] * 3:
        rig.call(slot=slot)
    for _ in range(6):
        rig.route.cost_s = 1.0
        rig.finish(running)
        running = rig.begin()
        order.append(running.queue.slot is None)
    assert order == [False, True] * 3
