cimport cython

from yatta._core.admission cimport Window


@cython.final
cdef class MapState:
    cdef readonly Window window
    cdef readonly dict running
    cdef readonly object packer, ready, entries
    cdef public object failure
    cdef object _unread, _reading
    cdef dict _chunks
    cdef bint _ordered, _return_exceptions

    cpdef bint has_ended_call(self) except -1
