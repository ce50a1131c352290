cimport cython

from yatta._core.admission cimport is_stocked
from yatta._core.model cimport Route, Task
from yatta._wire.values cimport pack_call
from yatta.runtime._submit.futures cimport ThreadFuture
from yatta.runtime._submit.inbox cimport Inbox
from yatta.runtime._submit.options cimport Options

cdef object PENDING, _EXECUTOR_OPTIONS, _NO_KWARGS


cdef class BlockingCall(ThreadFuture):
    cdef readonly Inbox inbox
    cdef readonly Task task
    cdef Options _options
    cdef object _admitted, _function, _args, _kwargs, _captured, _payload, _is_carried

    cdef _admit(self)
    cdef _forget_request(self)


@cython.final
cdef class ExecutorCall(BlockingCall):
    cdef public object kept
    cdef ExecutorCalls _calls


@cython.final
cdef class ExecutorCalls:
    cdef object __weakref__
    cdef readonly Inbox inbox
    cdef readonly object translate
    cdef readonly dict unsent
    cdef public Route last_route
