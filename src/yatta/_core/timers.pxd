cimport cython

from yatta._core.model cimport Task

cdef object _append
cdef double inf
cdef Py_ssize_t _MIN_TASKS_BETWEEN_SWEEPS


@cython.final
cdef class Timers:
    cdef readonly double wakes_at
    cdef readonly dict alarms
    cdef readonly object _in_order
    cdef object _environment
    cdef readonly list _heap, _queue_timeouts
    cdef double _latest

    cpdef watch(self, Task task, double deadline)
    @cython.locals(watched=Py_ssize_t, task=Task)
    cpdef sweep(self, Py_ssize_t active)
    cpdef forget_deadlines(self)
