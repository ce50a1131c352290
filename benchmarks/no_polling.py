"""Importing this turns Yatta's polling off in that process, to show what polling costs."""

from yatta._polling import BusyPoll

BusyPoll.wait = lambda self, now: False  # type: ignore[method-assign]
