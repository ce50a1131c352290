"""A worker, from fork to exit."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
from typing import NoReturn

from yatta import _desk
from yatta._platform import exit_without_waiting
from yatta._wire.frames import INTERRUPT_SIGNAL, STACK_SIGNAL
from yatta._wire.specs import WorkerSpec
from yatta._worker import lifeline, logs, script
from yatta._worker.channel import Channel
from yatta._worker.multitask import MultitaskWorker
from yatta._worker.serial import SerialWorker


def live(descriptors: list[int]) -> NoReturn:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    orders, replies, claims, post, notebook, lifeline_fd = descriptors
    os.setsid()
    lifeline.hold(lifeline_fd)
    faulthandler.enable(notebook)
    faulthandler.register(STACK_SIGNAL, notebook)

    channel = Channel(orders, replies, claims, post)
    # A process that a handler forks is an ordinary one, and does not speak for the worker.
    os.register_at_fork(after_in_child=lifeline.unshield)
    os.register_at_fork(after_in_child=channel.close)

    spec: WorkerSpec = pickle.loads(channel.receive_first())
    _reseed()
    sys.argv[:] = spec.argv
    script.install(spec.script)
    logs.forward()
    worker: SerialWorker | MultitaskWorker
    if spec.concurrency is None:
        worker = SerialWorker(spec, channel, notebook)
        signal.signal(INTERRUPT_SIGNAL, worker.on_interrupt)
    else:
        worker = MultitaskWorker(spec, channel)
    _desk.process_desk = worker.desk
    os.register_at_fork(after_in_child=_leave_desk)
    worker.serve()
    exit_without_waiting(0)


def _leave_desk() -> None:
    _desk.process_desk = None
    _desk.current_desk.set(None)


def _reseed() -> None:
    # `random` sees to itself after a fork, but a preloaded NumPy or PyTorch does not.
    for name in ("numpy.random", "torch"):
        if module := sys.modules.get(name):
            module.seed()
