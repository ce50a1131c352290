cdef object FINISHED, PENDING, RUNNING


cdef class FutureFields:
    cdef public object _state, _result, _exception, _waiters, _done_callbacks
    cdef object _lock


cdef class ThreadFuture(FutureFields):
    cdef dict __dict__
    cdef object __weakref__
    cdef readonly object _callback_thread

    cdef bint mark_as_running(self) except -1
    cdef _finish(self, result, exception)
