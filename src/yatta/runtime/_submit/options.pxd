cimport cython


@cython.final
cdef class Options:
    cdef public object timeout_ms, retries, slot, on_progress, priority, queue_timeout_ms
    cdef public object stream, timing, job
    cdef public bint is_chunk, is_counted
