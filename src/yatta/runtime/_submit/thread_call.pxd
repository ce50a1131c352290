cimport cython

from yatta._core.admission cimport is_stocked
from yatta._core.model cimport Route
from yatta.runtime._submit.inbox cimport Inbox

cdef object ThreadFuture, _EXECUTOR_OPTIONS


@cython.final
cdef class ExecutorCalls:
    cdef object __weakref__
    cdef readonly Inbox inbox
    cdef readonly object translate
    cdef readonly dict unsent
    cdef public Route last_route
