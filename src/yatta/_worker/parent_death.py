"""Ties a process to its host: it ignores everyone else's requests to stop, and dies with it."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import subprocess

from yatta._platform import has_linux_extras

SHIELDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_WATCHDOG = "trap '' INT TERM HUP; exec 3<&0; (read _ <&3; kill -s KILL 0) &"


def shield() -> None:
    # A handler that does nothing, because SIG_IGN would pass on to the programs that we start.
    for number in SHIELDED:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def unshield() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def hold(parent_death: int) -> None:
    """Have this process group killed when the host's end of the pipe closes.

    Neither way needs this process to run any code, so both work while it is stuck in C.
    """
    if has_linux_extras():
        fcntl.fcntl(parent_death, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(parent_death, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_death, fcntl.F_SETFL, os.O_ASYNC)
    else:
        quiet = subprocess.DEVNULL
        subprocess.run(
            ["/bin/sh", "-c", _WATCHDOG], stdin=parent_death, stdout=quiet, stderr=quiet, check=True
        )
    poll = select.poll()
    poll.register(parent_death)
    if poll.poll(0):  # it closed before anyone was watching
        os.killpg(0, signal.SIGKILL)
