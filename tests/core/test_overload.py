"""Order, priorities and bounds."""

from random import Random

import pytest

from core.rig import Rig
from yatta import QueueFullError
from yatta._core.model import Route
from yatta._core.policy import IN_SERIES


def run_all(rig):
    """Finish the task that is running and all that follow, and return them in order."""
    order = []
    while rig.worker.link.unclaimed:
        order.append(rig.begin().future)
        rig.route.cost_s = 1.0
        rig.finish(order[-1].task)
    return order


def results_under(load, **policy):
    """Of one worker's capacity, with 50 ms tasks, a 1 s deadline and random arrivals."""
    rig, random, calls = Rig(on_timeout="abandon", **policy), Random(0), []
    next_at, running, ends_at = 0.0, None, 0.0
    while rig.now < 60:
        rig.advance(0.005)
        while next_at <= rig.now:
            calls.append(rig.call(timeout_ms=1000))
            next_at += random.expovariate(20 * load)
        if running and rig.now >= ends_at:
            rig.route.cost_s = 1.0
            rig.finish(running)
            running = None
        if rig.worker.pinged_at is not None and not running:
            rig.pong(rig.worker)
        if not running and rig.worker.link.unclaimed:
            running, ends_at = rig.begin(), rig.now + 0.0499
    return sum(call.done() and not call.exception() for call in calls) / (60 * 20)


@pytest.mark.parametrize("load", [1.2, 2, 10])
def test_an_overloaded_pool_works_at_its_capacity(load):
    assert results_under(load) > 0.95


def test_fifo_collapses():
    assert results_under(2, order="fifo") < 0.3


def test_only_a_call_with_a_deadline_of_its_own_is_passed_over():
    rig = Rig()
    running = rig.call()
    rig.call(timeout_ms=1000)
    rig.advance(0.4)
    stale = [rig.call(timeout_ms=1000) for _ in range(2)]
    in_turn = [rig.call(), rig.call(timeout_ms=1000, timing=IN_SERIES), rig.call(timeout_ms=9000)]
    first = rig.begin()
    rig.route.sent_at = rig.now
    rig.advance(0.7)
    rig.finish(first)
    assert running.done()
    assert run_all(rig) == [*in_turn, *reversed(stale)]


def test_long_waits_keep_their_order_while_nothing_times_out():
    rig = Rig()
    calls = [rig.call(timeout_ms=1000) for _ in range(3)]
    rig.advance(0.9)
    calls.append(rig.call(timeout_ms=1000))
    assert run_all(rig) == calls


def test_higher_priority_goes_first_and_equals_take_turns():
    rig = Rig()
    other = Route(rig.add("other", priority=5)[0], "work")
    rig.boot()
    first, low, keyed = (
        rig.call(),
        rig.call(priority=-1),
        rig.call(slot=rig.worker.slot, priority=3),
    )
    ours, theirs = [rig.call(priority=5) for _ in range(2)], [rig.call(other) for _ in range(2)]
    other.cost_s = 1.0
    assert run_all(rig) == [first, ours[0], theirs[0], ours[1], theirs[1], keyed, low]


def test_prefetched_tasks_hold_up_no_higher_priority():
    rig = Rig()
    rig.quick()
    for _ in range(50):
        rig.call()
    running = rig.begin()
    urgent = rig.call(priority=1)
    rig.finish(running)
    rig.pong(rig.worker)
    assert rig.begin() is urgent.task


def test_an_urgent_call_takes_the_earlier_calls_of_its_key_with_it():
    rig = Rig()
    slot = rig.worker.slot
    first, other, earlier = rig.call(), rig.call(slot=slot, key=1), rig.call(slot=slot, key=2)
    urgent, later = rig.call(slot=slot, key=2, priority=9), rig.call(slot=slot, key=2)
    assert run_all(rig) == [first, earlier, urgent, other, later]


def test_a_queue_timeout_spares_only_what_has_begun():
    rig = Rig()
    rig.quick()
    running, prefetched = rig.call(queue_timeout_ms=2), rig.call(queue_timeout_ms=2)
    task = rig.begin()
    rig.advance(0.003)
    assert isinstance(prefetched.exception(0), QueueFullError)
    assert not rig.worker.link.unclaimed
    rig.finish(task)
    assert running.result(0) == "done"


def test_bounds_refuse_only_a_subsystem_that_has_tasks_waiting():
    rig = Rig(max_queue=4, max_queue_bytes=100)
    bounded, other = (Route(rig.add(name, max_queue=2)[0], "work") for name in "ab")
    rig.boot()
    for route in (None, bounded, bounded):
        rig.call(route, size_bytes=30)
    with pytest.raises(QueueFullError, match="the subsystem's max_queue"):
        rig.call(bounded)
    rig.call(size_bytes=30)
    with pytest.raises(QueueFullError, match="max_queue_mb"):
        rig.call(size_bytes=11)
    rig.call(size_bytes=10)
    with pytest.raises(QueueFullError, match="4 tasks are already waiting"):
        rig.call()
    assert not rig.call(other, size_bytes=500).done()


def test_under_max_concurrency_no_key_starves_another():
    rig = Rig(size=2, max_concurrency=1)
    one, two = rig.pool.slots
    calls = [rig.call(slot=one), rig.call(slot=one), rig.call(slot=two, key=1), rig.call(slot=one)]
    calls.insert(1, rig.call(slot=two, key=2, priority=1))
    for call in calls:
        assert call.task.worker is not None
        rig.finish(rig.begin(call.task.worker))
