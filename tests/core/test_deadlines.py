from core.rig import Rig
from yatta import TaskTimeoutError, WorkerCrashError
from yatta._core.policy import FROM_SEND, IN_SERIES
from yatta._core.states import QUARANTINED


def expired_while_running(**options):
    rig = Rig(**options)
    call = rig.call(timeout_ms=100)
    rig.begin()
    rig.advance(0.1)
    assert isinstance(call.exception(0), TaskTimeoutError)
    assert call.exception(0).started
    return rig, call.task


def test_queue_time_counts_and_the_task_never_begins():
    rig = Rig()
    rig.call()
    first = rig.begin()
    call = rig.call(timeout_ms=100)
    rig.advance(0.099)
    assert not call.done()
    rig.advance(0.002)
    assert call.exception(0).started is False
    rig.finish(first)
    assert not rig.worker.tasks
    assert rig.core.scheduler.active == 0


def test_a_task_that_was_sent_but_not_claimed_has_not_started():
    rig = Rig()
    call = rig.call(timeout_ms=100)
    rig.advance(10)
    assert call.exception(0).started is False
    assert "kill" not in rig.worker.link.requests


def test_a_task_that_heeds_the_interrupt_keeps_its_worker():
    rig, task = expired_while_running()
    assert rig.worker.link.requests[-1] == f"interrupt {task.id}"
    rig.finish(task)
    rig.advance(10)
    assert "kill" not in rig.worker.link.requests


def test_a_task_that_ignores_it_is_killed_after_the_grace_and_the_queue_waits():
    rig, _ = expired_while_running()
    queued = rig.call()
    rig.advance(0.49)
    assert "kill" not in rig.worker.link.requests
    rig.advance(0.05)
    assert rig.worker.link.requests[-2:] == ["stack", "kill"]
    rig.die()
    rig.boot()
    assert rig.begin() is queued.task


def test_kill_mode_kills_at_once():
    rig, _ = expired_while_running(on_timeout="kill")
    assert rig.worker.link.requests[-1] == "kill"


def test_kill_mode_spares_a_worker_that_has_moved_on():
    rig = Rig(on_timeout="kill")
    rig.quick()
    rig.call(timeout_ms=1)
    rig.call()
    rig.begin(), rig.begin()
    rig.advance(10)
    assert "kill" not in rig.worker.link.requests


def test_an_abandoned_task_keeps_its_slot():
    rig, task = expired_while_running(on_timeout="abandon")
    rig.quick()
    queued = rig.call()
    rig.advance(100)
    assert queued.task.worker is None
    rig.finish(task)
    assert rig.begin() is queued.task


def stuck_beside_a_bystander():
    rig = Rig(concurrency=5)
    rig.call(timeout_ms=100)
    bystander = rig.call()
    rig.begin(), rig.begin()
    worker = rig.worker
    rig.advance(0.1)
    return rig, worker, bystander


def test_a_many_task_worker_is_replaced_but_lives_until_its_other_tasks_end():
    rig, worker, bystander = stuck_beside_a_bystander()
    rig.pong(worker)
    rig.advance(0.6)
    assert (worker.state, worker.public_state) == (QUARANTINED, "retiring")
    assert rig.worker is not worker
    rig.finish(bystander.task)
    assert bystander.result(0) == "done"
    assert worker.link.requests[-1] == "kill"
    rig.die(worker)
    assert len(rig.spawned) == 2


def test_a_bystander_with_no_deadline_gets_the_drain_timeout():
    rig, worker, _ = stuck_beside_a_bystander()
    while worker.alive:
        rig.pong(worker)
        rig.advance(0.1)
    assert 10 < rig.now < 11


def test_a_bystander_gets_until_its_own_deadline():
    rig = Rig(concurrency=5)
    rig.call(timeout_ms=100), rig.call(timeout_ms=60_000), rig.begin(), rig.begin()
    worker = rig.worker
    while worker.alive:
        rig.pong(worker)
        rig.advance(0.1)
    assert 60 <= rig.now < 61


def test_a_third_stuck_worker_in_a_pool_kills_the_oldest():
    rig, workers = Rig(concurrency=5), []
    for _ in range(3):
        assert all(each.alive for each in workers)
        rig.call(timeout_ms=100), rig.call(timeout_ms=60_000), rig.begin(), rig.begin()
        workers.append(rig.worker)
        while rig.worker is workers[-1]:
            for worker in workers:
                rig.pong(worker)
            rig.advance(0.1)
        rig.boot()
    assert [each.alive for each in workers] == [False, True, True]


def test_a_blocked_loop_is_killed_and_bystanders_learn_the_stuck_task():
    rig, worker, bystander = stuck_beside_a_bystander()
    rig.advance(0.6)
    assert worker.link.requests[-1] == "kill"
    rig.die(worker)
    assert isinstance(bystander.exception(0), WorkerCrashError)
    assert "jobs.work would not stop" in str(bystander.exception(0))


def test_a_task_in_a_series_is_not_charged_for_its_wait_behind_its_own_kind():
    rig = Rig()
    calls = [rig.call(timeout_ms=1000, timing=IN_SERIES) for _ in range(10)]
    for _ in calls:
        task = rig.begin()
        rig.advance(0.9)
        rig.route.cost_s = 0.9
        rig.finish(task)
    assert [call.result(0) for call in calls] == ["done"] * 10


def test_a_task_in_a_series_still_expires_behind_other_work():
    rig = Rig()
    rig.call(), rig.begin()
    call = rig.call(timeout_ms=1000, timing=IN_SERIES)
    rig.advance(1)
    assert not call.exception(0).started


def test_a_task_timed_from_its_send_waits_for_ever_and_then_has_its_whole_deadline():
    rig = Rig()
    rig.call()
    running, call = rig.begin(), rig.call(timeout_ms=1000, timing=FROM_SEND)
    rig.advance(3600)
    rig.finish(running)
    rig.begin()
    rig.advance(0.99)
    assert not call.done()
    rig.advance(0.02)
    assert call.exception(0).started
