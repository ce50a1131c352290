"""A worker, from fork to exit."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
from functools import partial
from typing import NoReturn

from yatta import _task_context
from yatta._wire.frames import INTERRUPT_SIGNAL, INTERRUPT_TARGET, SLACK_BYTES, STACK_SIGNAL
from yatta._wire.specs import TERMINATE_ID, WorkerSpec
from yatta._worker import exiting, identity, imports, logs, parent_death, script, stacks
from yatta._worker.channel import Channel
from yatta._worker.multitask import MultitaskWorker
from yatta._worker.pins import pins
from yatta._worker.serial import SerialWorker


def run_worker(descriptors: list[int]) -> NoReturn:
    """Set up a newly forked process as a worker, serve the host, and exit."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    requests, replies, rings, descriptor_socket, control_file, parent_death_fd = descriptors[:6]
    os.setsid()
    parent_death.die_with_host(parent_death_fd)
    signal.signal(signal.SIGTERM, partial(_end_if_host_asked, control_file))
    signal.siginterrupt(signal.SIGTERM, False)
    faulthandler.enable(control_file)
    faulthandler.register(STACK_SIGNAL, control_file)

    channel = Channel(requests, replies, rings, descriptor_socket, control_file)
    # A process that a handler forks is an ordinary one: signals stop it as usual, and it cannot
    # use the worker's channel.
    os.register_at_fork(after_in_child=parent_death.restore_stop_signals)
    os.register_at_fork(after_in_child=faulthandler.disable)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(STACK_SIGNAL))
    os.register_at_fork(after_in_child=channel.close)

    spec: WorkerSpec = pickle.loads(channel.next_frame().body)
    _reseed()
    identity.assume(spec.lineage, parent_death_fd)
    sys.argv[:] = spec.argv
    script.install(spec.script)
    logs.forward_to_host()
    worker = make_worker(spec, channel)
    if isinstance(worker, SerialWorker):
        signal.signal(INTERRUPT_SIGNAL, worker.on_interrupt)
    _task_context.process_context, _task_context.is_fork_server = worker.task_context, False
    pins.max_code_bytes = spec.max_payload_bytes + SLACK_BYTES // 2
    imports.install(worker.variables)
    os.register_at_fork(after_in_child=_forget_context)
    for stack_requests in descriptors[6:]:
        worker.reports_stacks = True
        stacks.answer_requests(stack_requests, channel, worker.locate_tasks)
    worker.serve()
    exiting.exit_worker(handler_thread_prefix=f"{spec.worker.id}_")


def make_worker(spec: WorkerSpec, channel: Channel) -> SerialWorker | MultitaskWorker:
    return (SerialWorker if spec.concurrency is None else MultitaskWorker)(spec, channel)


def _end_if_host_asked(control_file: int, *_: object) -> None:
    if os.pread(control_file, INTERRUPT_TARGET.size, 0) == INTERRUPT_TARGET.pack(TERMINATE_ID):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)


def _forget_context() -> None:
    _task_context.process_context = None
    _task_context.current_context.set(None)


def _reseed() -> None:
    """Reseed a preloaded NumPy or PyTorch, so that workers do not all draw the same numbers.

    The `random` module reseeds itself after a fork, but they do not.
    """
    for name in ("numpy.random", "torch"):
        if module := sys.modules.get(name):
            module.seed()
