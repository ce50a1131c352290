"""The process that watches over one case: it starts the host, prints its verdict and clears up."""

import ctypes
import subprocess
import sys

from benchmarks.faults import marks, processes
from benchmarks.faults.matrix import FAULTS
from benchmarks.faults.rig import NO_VERDICT

LIMIT_S = 20.0
PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep every process of the case a descendant, whatever its session and whoever dies."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def run_case(pool: str, row: int) -> str:
    with open("log", "w") as log:
        host = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.faults.host", pool, str(row)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that a signal to its group reaches nothing else
        )

    def is_over() -> bool:
        return marks.exists("verdict") or host.poll() is not None

    if in_watchdog := FAULTS[row].in_watchdog:
        marks.block_until(lambda: marks.exists("cue") or is_over(), LIMIT_S)
        if marks.exists("cue"):
            in_watchdog(host.pid)
    if not marks.block_until(is_over, LIMIT_S):
        return "host hangs"
    return marks.read("verdict") if marks.exists("verdict") else NO_VERDICT


if __name__ == "__main__":
    adopt_orphans()
    try:
        verdict = run_case(sys.argv[1], int(sys.argv[2]))
    finally:
        processes.end_descendants()
    if verdict == NO_VERDICT:
        print(marks.read("log"), file=sys.stderr)
    print(verdict)
