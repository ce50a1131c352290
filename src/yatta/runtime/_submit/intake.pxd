cimport cython

from yatta._core.admission cimport Admission
from yatta._core.model cimport Pool, Route, SubsystemState, Task
from yatta._core.scheduler cimport Scheduler
from yatta._wire.values cimport pack_call

cdef object Call, FROM_CALL, IN_SERIES, PackingFailure, get_ident, monotonic


@cython.final
cdef class Intake:
    cdef readonly object thread_id
    cdef Admission _admission
    cdef Scheduler _scheduler
    cdef dict _routes
    cdef object _loop, _core, _router, _max_payload_bytes, _context, _tracer, _plain
    cdef bint _always_observed, _no_deadlines
    cdef Py_ssize_t _counted_from_bytes

    cpdef call(self, function, args, kwargs, options)
    @cython.locals(route=Route, subsystem=SubsystemState, task=Task)
    cpdef Task admit(self, future, function, args, kwargs, options, captured=*, tuple packed=*)
    cpdef capture(self, options)
    @cython.locals(route=Route)
    cpdef pack(self, function, args, kwargs, options)
    @cython.locals(route=Route, subsystem=SubsystemState, pool=Pool)
    cpdef bint may_refuse(self, request, Py_ssize_t arriving) except -1
    cdef bint _is_small(self, payload) except -1
    cdef _refuse_if_paused(self, function)
    cdef _refuse_if_full(self, Route route, options)
    cdef _measure(self, Task task, options)
    @cython.locals(route=Route, subsystem=SubsystemState)
    cdef _apply(self, options, Task task, future, captured)


cdef bint _is_observed(options) except -1
