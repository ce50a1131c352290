"""What the operating system says about a process, so that no pool is taken at its word."""

import time

import psutil

from benchmarks.faults import marks

SAMPLES = 20


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def is_busy(pid: int) -> bool:
    """Whether it mostly wants a core. Unlike CPU time, that holds on a loaded machine too."""
    runnable = 0
    for _ in range(SAMPLES):
        runnable += _is_runnable(pid)
        time.sleep(marks.POLL_S)
    return runnable > SAMPLES // 4


def _is_runnable(pid: int) -> bool:
    try:
        threads = psutil.Process(pid).threads()
        return any(psutil.Process(each.id).status() == psutil.STATUS_RUNNING for each in threads)
    except psutil.NoSuchProcess:
        return False


def descendants() -> list[psutil.Process]:
    return [each for each in psutil.Process().children(recursive=True) if is_alive(each.pid)]


def end_descendants() -> None:
    # Resource trackers go last: given a moment, they unlink their pool's semaphores and exit.
    marks.block_until(lambda: _sweep(spare_trackers=True), marks.RESPONSE_S)
    if not marks.block_until(lambda: _sweep(spare_trackers=False), marks.START_S):
        raise RuntimeError(f"could not end {descendants()}")


def _sweep(*, spare_trackers: bool) -> bool:
    """Kill the descendants, and say whether there were none."""
    found = descendants()
    for process in found:
        try:
            if not (spare_trackers and "resource_tracker" in " ".join(process.cmdline())):
                process.kill()
        except psutil.NoSuchProcess:
            pass
    return not found
