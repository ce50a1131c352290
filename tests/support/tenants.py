"""Handlers and hooks that set context variables, or hold on to their arguments."""

import gc
import weakref
from contextvars import ContextVar
from dataclasses import dataclass

__all__ = ["double"]

tenant = ContextVar("tenant", default=None)
region = ContextVar("region", default=None)
uploads = weakref.WeakSet()


@dataclass
class Multiplier:
    """It compares by value, and so has no hash."""

    factor: int

    def __call__(self, number):
        return self.factor * number


double = Multiplier(2)


class Upload:
    pass


def setup():
    gc.disable()  # so that only reference counts free anything
    region.set("north")


async def setup_async():
    setup()


def enter(name):
    seen = tenant.get(), region.get()
    tenant.set(name)
    region.set("south")
    return seen


async def enter_async(name):
    return enter(name)


def reject(upload):
    uploads.add(upload)
    try:
        raise KeyError("magic")
    except KeyError as error:
        first = error
    raise ValueError("not an image") from first


async def reject_async(upload):
    reject(upload)


def count_uploads():
    return len(uploads)
