"""The kinds of frame, which are the messages between a host and a worker. framing.pyx encodes them.

To add a kind of frame:

1. Give it a constant below, and add that to `KINDS_TO_WORKER` or `KINDS_FROM_WORKER`. The decoder
   rejects every other kind.
2. Send it. The host does so in runtime/_run/link.py, and a worker with `Channel.send`.
3. Handle it: in runtime/_run/link.py if it comes from a worker, and in _worker/base.py if it goes
   to one. If the two kinds of worker treat it differently, use serial.py and multitask.py there.
"""

from __future__ import annotations

import signal
from struct import Struct
from typing import Final

# From the host to a worker. Each comment says what the body holds.
HELLO: Final = 1  # a pickled WorkerSpec; this is always the first frame
RUN: Final = 2  # a task's packed arguments; empty if they were sent as a shared buffer
TARGET: Final = 23  # the Target of every RUN until the next of these
# These two add to the next RUN, and most tasks have neither.
EXTRAS: Final = 24  # the fields of its Extras, or None; the task id field holds its attempt
MEMBER: Final = 30  # as in RUN, for one call of a batch; the task id field is 1 if it is a job
PING: Final = 3  # empty; the worker answers with PONG
MOUNT: Final = 4  # a pickled MountRequest
UNMOUNT: Final = 5  # the graph id
CANCEL: Final = 6  # empty; only for a many-task worker, which reads frames while it works
STOP: Final = 7  # empty; the worker runs its teardown hooks and exits
LEVELS: Final = 8  # the pickled levels of the host's loggers
DJANGO_TESTS: Final = 29  # the host is running them; see _django_tests.py
CREDIT: Final = 9  # how many bytes of items a stream's reader has taken; empty if it has left
PINS: Final = 19  # a pickled list of ModuleCode, to be imported in place of what is on disk
# In these two, the task id field holds the id of a segment: the memory behind a `Shared`.
SHARE: Final = 26  # its contents; empty if it was sent as a shared buffer
RELEASE: Final = 27  # empty
KINDS_TO_WORKER = frozenset({
    HELLO, RUN, PING, MOUNT, UNMOUNT, CANCEL, STOP, LEVELS, CREDIT, PINS, SHARE, RELEASE,
    DJANGO_TESTS, TARGET, EXTRAS, MEMBER,
})  # fmt: skip

# From a worker to the host.
RESULT: Final = 10  # the packed result; empty if it was sent as a shared buffer
RAISED: Final = 11  # a packed exception
ITEM: Final = 12  # a stream's item, packed like a result, or a batch's outcomes (chunks.py)
PROGRESS: Final = 13  # the pickled arguments of `on_progress`
LOG: Final = 14  # the pickled fields of a log record
PONG: Final = 15  # empty
MOUNTED: Final = 16  # pickled: by handler, BatchOptions or None, and JobPolicy. It answers UNMOUNT
MOUNT_FAILED: Final = 17  # a packed exception
OVER_MEMORY_LIMIT: Final = 18  # empty; the worker has passed `max_worker_memory_mb`
IMPORT_BEGAN: Final = 20  # empty; a task is importing a module, and cannot be stopped meanwhile
IMPORT_ENDED: Final = 21  # empty
MODULE_CODE: Final = 22  # a pickled ModuleCode; the task id is 0 if a mount imported the module
STACKS: Final = 25  # JSON: see _wire/stacks.py
JOB_WAIT: Final = 28  # not empty when a task has long been waiting for a job; empty when it stops
KINDS_FROM_WORKER = frozenset({
    RESULT, RAISED, ITEM, PROGRESS, LOG, PONG, MOUNTED, MOUNT_FAILED, OVER_MEMORY_LIMIT,
    IMPORT_BEGAN, IMPORT_ENDED, MODULE_CODE, STACKS, JOB_WAIT,
})  # fmt: skip

KINDS = KINDS_TO_WORKER | KINDS_FROM_WORKER

# Flow control for streams: a generator pauses once it is this many bytes ahead of its reader.
STREAM_WINDOW_BYTES = 1 << 20
# Every item counts as at least this many bytes. Otherwise a generator of tiny items would run
# thousands of steps that nobody asked for.
MIN_ITEM_BYTES = 1 << 12

# The signals that ask a worker to interrupt its task, and to dump its stack. Both are ignored by
# default, so they are harmless to a worker that has not yet installed its handlers.
INTERRUPT_SIGNAL = signal.SIGURG
STACK_SIGNAL = signal.SIGWINCH
# Each worker shares a control file with the host. It starts with this field, the id of the task
# that INTERRUPT_SIGNAL is meant for. The id of the thread that reports live stacks follows, and
# then the worker's stack dumps.
INTERRUPT_TARGET = Struct("<Q")
STACK_THREAD = Struct("<Q")

# What the fork server reports to the host: (FORKED, pid or minus errno, whether `memfd_create` is
# allowed) after each request to fork, and (EXITED, pid, wait status) when a worker ends. These are
# not frames.
FORK_SERVER_EVENT = Struct("<Bii")
FORKED: Final = 1
EXITED: Final = 2

# How far a body may exceed `max_payload_bytes`, to leave room for tracebacks and names.
SLACK_BYTES = 1 << 20
