"""An executor's initializers, and handlers that use what those were given."""

import multiprocessing
import os
import signal
import sys

given = []


class Model:
    def __init__(self, layer):
        self.layer = layer


def keep(*values):
    given[:] = values


async def keep_async(*values):
    given[:] = values


def get(index=0):
    return given[index]


def call(index, method, *args):
    return getattr(given[index], method)(*args)


def use_everything(number):
    lock, queue, value, array, event, condition, pipe = given
    with lock, value.get_lock():
        value.value += 1
        array[number] = number + 1
    queue.put(number)
    pipe.send(number)
    event.set()
    with condition:
        condition.notify_all()


def count(times):
    lock, value = given
    for _ in range(times):
        with lock:
            value.value += 1


def read_all_and_write_one():
    """Returns the first item as it was, and how much memory is this worker's alone."""
    import psutil

    array, blob, *_ = given
    assert array.min() == 1
    assert b"x" not in blob
    first, array[0] = array[0], 2
    return first, psutil.Process().memory_info().rss - shared_bytes()


def shared_bytes():
    import psutil

    areas = psutil.Process().memory_maps()
    return sum(each.rss - min(each.private_dirty, each.anonymous) for each in areas)


def are_the_same():
    return given[0][0] is given[1].inner


def lineage():
    me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    return me.name, (parent.pid, parent.name, parent.is_alive())


def is_loaded(name):
    return name in sys.modules


def note_sigterm(file):
    def note(*_):
        file.write_text("noted")
        os._exit(7)

    signal.signal(signal.SIGTERM, note)


def ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
