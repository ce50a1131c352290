"""A binding with a classic bug: it never checks for NULL."""

import ctypes

SECONDS_PER_YEAR = 31_556_952

_libc = ctypes.CDLL(None)
_libc.ctime.restype = ctypes.c_void_p


def new_year(year: int) -> str:
    """Segfaults on a year so distant that `ctime` gives up."""
    seconds = ctypes.c_int64((year - 1970) * SECONDS_PER_YEAR)
    return ctypes.string_at(_libc.ctime(ctypes.byref(seconds)) or 0).decode().strip()
