"""Ties a process's life to its host's: it ignores stop signals, and is killed when the host dies.

A Ctrl-C or a SIGTERM may reach every process of a service, but only the host decides when its
workers stop.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess

from yatta._platform import kill_group_on_close

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# The fallback off Linux: a background shell that waits for its standard input to close, and then
# kills the process group.
_WATCHDOG = "trap '' INT TERM HUP; exec 3<&0; (read _ <&3; kill -s KILL 0) &"


def ignore_stop_signals() -> None:
    """Ignore SIGINT, SIGTERM and SIGHUP, and unblock all signals."""
    # This uses a handler that does nothing, because the programs that we start would inherit
    # SIG_IGN.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def restore_stop_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def die_with_host(pipe: int) -> None:
    """Have this process group killed when the host's end of the parent-death pipe closes.

    On Linux the kernel sends SIGKILL, and elsewhere a watchdog shell does. Neither needs this
    process to run any code, so both work while it is stuck in C.
    """
    if not kill_group_on_close(pipe):
        quiet = subprocess.DEVNULL
        subprocess.run(
            ["/bin/sh", "-c", _WATCHDOG], stdin=pipe, stdout=quiet, stderr=quiet, check=True
        )
    poll = select.poll()
    poll.register(pipe)
    if poll.poll(0):  # the pipe had closed before the watch was set up
        os.killpg(0, signal.SIGKILL)
