"""An earlier release of the subsystem "work", which has only one of its handlers."""

from jobs import handlers


def exclusive(item):
    handlers.exclusive(item)
