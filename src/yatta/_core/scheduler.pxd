cimport cython

from yatta._core.admission cimport Admission
from yatta._core.dispatch cimport outranked_workers, share_out
from yatta._core.model cimport Pool, Route, SubsystemState, Task, TaskQueue, Worker
from yatta._core.timers cimport Timers

cdef object ENDED, FROM_SEND, QUEUED, RELEASE, SETTLE, _append
cdef double OVERHEAD_S


@cython.final
cdef class Scheduler:
    cdef readonly Py_ssize_t active
    cdef public object on_ping
    cdef object _environment
    cdef Timers _timers
    cdef Admission _admission
    cdef list _pools
    cdef unsigned long long _last_id
    cdef bint _deferred

    @cython.locals(queue=TaskQueue, subsystem=SubsystemState, pool=Pool)
    cpdef accept(self, Task task, double now)
    @cython.locals(route=Route, queued_s=double)
    cpdef bint finish(self, Worker worker, Task task, double began_at, double run_s) except -1
    cpdef settle(self, Task task, outcome, result, error=*)
    cpdef reject(self, Task task, outcome, error, double now)
    cpdef dispatch_soon(self)
    cpdef make_room(self, Route route, Py_ssize_t size_bytes, double now)
    @cython.locals(pool=Pool)
    cpdef dispatch(self, double now)
    cdef _on_idle(self)
    cdef _dispatch(self, Pool pool, double now)
    cpdef bint _prepare(self, Task task, double now) except -1


@cython.locals(subsystem=SubsystemState)
cdef _count_waiting(Task task, int sign)
