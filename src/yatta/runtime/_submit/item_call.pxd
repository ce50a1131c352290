cimport cython

from yatta._core.model cimport Task


@cython.final
cdef class ItemCall:
    cdef public object core
    cdef public Task task
    cdef object _on_end, _result, _error
    cdef tuple _callbacks
    cdef bint _is_cancelled

    cpdef bint done(self) noexcept
    cdef _end(self)
