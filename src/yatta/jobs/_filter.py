"""Which jobs an operator means."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from yatta.jobs._rows import Name


class Filter(NamedTuple):
    """What is empty matches every job."""

    states: tuple[str, ...] = ()
    handler: str | None = None
    group: str | None = None
    parent: int | None = None
    error: str | None = None  # the type of the latest attempt's
    is_root: bool = False  # no step
    ended_by: int | None = None


def is_named(name: Name, text: str) -> bool:
    """As "mail.send", or by its subsystem alone. Either part may have dots of its own."""
    return text in (name[0], f"{name[0]}.{name[1]}")


def is_paused(name: Name, pauses: Iterable[str]) -> bool:
    return any(is_named(name, each) for each in pauses)
