"""Importing this turns Yatta's polling off in that process, to show what polling costs."""

from yatta._wire import ring

ring.POLL_S = 0.0
