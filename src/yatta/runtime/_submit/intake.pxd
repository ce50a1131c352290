cimport cython

from yatta._clock cimport monotonic
from yatta._core.admission cimport Admission
from yatta._core.model cimport Pool, Route, SubsystemState, Task
from yatta._core.scheduler cimport Scheduler
from yatta._wire.values cimport pack_call
from yatta.runtime._submit.options cimport Options

cdef object Call, FROM_CALL, IN_SERIES, PackingFailure, get_ident


@cython.final
cdef class Intake:
    cdef readonly object thread_id, router, max_payload_bytes
    cdef Admission _admission
    cdef Scheduler _scheduler
    cdef dict _routes
    cdef object _loop, _core, _context, _tracer, _plain
    cdef object _is_loop_running
    cdef bint _always_observed, _no_deadlines
    cdef Py_ssize_t _counted_from_bytes

    cpdef call(self, function, args, kwargs, Options options, call=*)
    @cython.locals(route=Route, subsystem=SubsystemState, task=Task)
    cpdef Task admit(
        self, future, function, args, kwargs, Options options, captured=*, payload=*, is_carried=*
    )
    cpdef capture(self, Options options)
    cpdef Route known_route(self, function)
    @cython.locals(subsystem=SubsystemState, pool=Pool)
    cpdef bint may_refuse(
        self, Route route, Options options, payload, Py_ssize_t arriving
    ) except -1
    cdef bint _is_small(self, payload) except -1
    cdef _refuse_if_paused(self, function)
    cdef _refuse_if_full(self, Route route, Options options)
    cdef _measure(self, Task task, Options options)
    @cython.locals(route=Route, subsystem=SubsystemState)
    cdef _apply(self, Options options, Task task, future, captured)


cdef bint _is_observed(Options options) except -1
