cimport cython

from yatta._core.core cimport Core
from yatta.runtime._submit.intake cimport Intake


@cython.final
cdef class Inbox:
    cdef readonly Core core
    cdef readonly Intake intake
    cdef readonly object loop, life, callback_thread, arrivals
    cdef object _loop_watch
    cdef bint _delivery_due

    cpdef post(self, call)
