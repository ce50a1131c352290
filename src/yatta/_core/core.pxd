cimport cython

from yatta._core.admission cimport Admission
from yatta._core.model cimport Pool, Task, Worker
from yatta._core.scheduler cimport Scheduler
from yatta._core.timers cimport Timers

cdef object READY


@cython.final
cdef class Core:
    cdef readonly list pools
    cdef public bint is_inherited
    cdef readonly Admission admission
    cdef readonly Scheduler scheduler
    cdef readonly Timers _timers
    cdef object _supervisor, _stopper, _mounter

    cpdef after_replies(self, Worker worker, double now)
    @cython.locals(pool=Pool)
    cpdef dispatch(self, double now)
