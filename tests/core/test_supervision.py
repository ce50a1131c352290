from concurrent.futures import Future
from itertools import pairwise, product

import pytest

from core.rig import Rig
from yatta import MountError, RuntimeClosedError
from yatta._core.model import SubsystemState
from yatta._core.states import READY


@pytest.mark.parametrize("signs", [s for s in product("ce", repeat=3) if "e" in s])
def test_a_worker_is_replaced_once_whatever_signs_of_death_arrive(signs):
    rig = Rig()
    worker, call = rig.worker, rig.call()
    rig.begin()
    for sign in signs:
        rig.die(worker) if sign == "e" else rig.core.channel_closed(worker, rig.now)
    assert len(rig.spawned) == 2
    assert len(rig.incidents) == 1
    assert "killed by SIGKILL while running jobs.work" in str(call.exception(0))


@pytest.mark.parametrize("prefetched", [False, True])
def test_a_lone_worker_fails_its_queue_and_batching_changes_nothing(prefetched):
    rig = Rig()
    if prefetched:
        rig.quick()
    calls = [rig.call() for _ in range(3)]
    rig.begin()
    rig.die()
    assert [call.exception(0).started for call in calls] == [True, False, False]


@pytest.mark.parametrize("options", [{"size": 2}, {"on_crash": "requeue"}])
def test_the_queue_survives_if_another_worker_can_take_it_or_policy_says_so(options):
    rig = Rig(**options)
    rig.quick()
    calls = [rig.call() for _ in range(6)]
    begun = rig.begin()
    rig.die()
    assert [call.task for call in calls if call.done()] == [begun]


def test_a_call_made_after_the_first_sign_of_death_waits():
    rig = Rig()
    rig.core.channel_closed(rig.worker, rig.now)
    rig.advance(0.001)
    call = rig.call()
    rig.die()
    assert not rig.worker.tasks
    rig.boot()
    assert rig.begin() is call.task


def test_retries_are_counted_and_a_retried_task_has_started():
    rig = Rig()
    call = rig.call(retries=1)
    for _ in range(2):
        assert not call.done()
        rig.begin()
        rig.die()
        rig.boot()
    assert call.exception(0).started


def test_poison_tasks_never_cause_backoff():
    rig = Rig()
    for _ in range(20):
        rig.call()
        rig.begin()
        rig.die()
        rig.boot()
        assert rig.worker.state is READY


def test_failed_starts_back_off_fail_fast_and_recover():
    rig = Rig()
    rig.die()
    waiting = rig.call()
    starts = []
    while len(starts) < 12:
        if rig.worker:
            starts.append(rig.now)
            rig.pong(rig.worker)
            rig.mounted(rig.worker, ImportError("no model"))
            rig.die()
        else:
            rig.advance(0.01)
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    assert gaps[:2] == [0, 0]
    assert gaps[2] > 0
    assert gaps[-1] == pytest.approx(2, abs=0.02)
    assert isinstance(waiting.exception(0), MountError)
    with pytest.raises(MountError, match="no model"):
        rig.call()
    rig.advance(2)
    rig.boot()
    assert rig.call().task.worker is rig.worker


def test_workers_that_keep_dying_young_back_off():
    rig = Rig()
    for _ in range(3):
        rig.boot()
        rig.die()
    assert rig.worker is None
    rig.advance(0.1)
    assert rig.worker is not None


def test_a_mount_that_kills_its_worker_harms_no_other_call():
    rig = Rig()
    _, done = rig.add("broken")
    call = rig.call()
    rig.die(signal=11)
    assert "SIGSEGV while mounting broken" in str(done.exception(0))
    rig.boot()
    assert rig.begin() is call.task
    assert "mount broken" not in rig.worker.link.requests


def test_a_busy_worker_mounts_a_newcomer_after_its_task():
    rig = Rig(size=2)
    busy = rig.call().task.worker
    task = rig.begin(busy)
    _, done = rig.add("late")
    rig.boot()
    assert done.done()
    assert "mount late" not in busy.link.requests
    rig.finish(task)
    assert busy.link.requests[-1] == "mount late"


def test_removal_rejects_what_is_left_and_waits_for_teardown():
    rig = Rig()
    rig.add("stays")
    rig.boot()
    call, done = rig.call(), Future()
    rig.core.remove(rig.subsystem, done, rig.now)
    assert isinstance(call.exception(0), RuntimeClosedError)
    rig.pong(rig.worker)
    assert rig.worker.link.requests[-1] == "unmount jobs"


def test_shutdown_asks_waits_kills_and_replaces_nothing():
    rig = Rig(size=2)
    calls = [rig.call() for _ in range(3)]
    rig.core.shutdown(rig.now)
    assert all(isinstance(call.exception(0), RuntimeClosedError) for call in calls)
    rig.advance(4.1)
    for worker in rig.spawned:
        assert worker.link.requests[-2:] == ["stop", "kill"]
        rig.die(worker)
    assert len(rig.spawned) == 2
    assert not rig.core.pools


def test_a_worker_that_froze_while_idle_is_replaced_but_a_busy_one_is_not():
    frozen, busy = Rig(), Rig()
    busy.quick()
    busy.call(), busy.begin()
    for rig in (frozen, busy):
        rig.call(timeout_ms=10)
        rig.advance(60)
    assert "kill" in frozen.worker.link.requests
    assert "kill" not in busy.worker.link.requests


def test_registering_looks_at_no_other_subsystem(monkeypatch):
    """It is counted in comparisons, so that the check needs no clock."""
    rig, looks = Rig(size=2), []

    class Counted(SubsystemState):
        def __eq__(self, other):
            return looks.append(1) or self is other

        def __hash__(self):
            return looks.append(1) or id(self)

    monkeypatch.setitem(Rig.add.__globals__, "SubsystemState", Counted)
    mounted = [rig.add(f"tenant-{number}")[1] for number in range(500)]
    rig.boot()
    assert all(each.done() for each in mounted)
    assert 500 < len(looks) < 500 * 100
