"""Handlers that would take a service down if they ran inside it."""

import ctypes
import re


def read_memory(address: int) -> bytes:
    """Stands for any native library that follows a bad pointer."""
    return ctypes.string_at(address)


def is_only_words(text: str) -> bool:
    """Looks harmless, but backtracks for years when the answer is no."""
    return re.fullmatch(r"(\w+\s?)+", text) is not None
