"""The clock of `time.monotonic`, which compiled code can read without making an object.

All that times a task uses this one. A library that freezes time in a test replaces the standard
function only where it can see it, and a mix of the two would end calls at once.
"""

from cpython cimport time


cpdef double monotonic() noexcept nogil:
    return time.monotonic()
