cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class Frame:
    cdef readonly int kind
    cdef readonly uint64_t task_id
    cdef readonly double at, seconds
    cdef readonly bytes body


cpdef bytes encode(int kind, bytes body=*, uint64_t task_id=*, double at=*, double seconds=*)


cdef class Decoder:
    cdef uint64_t _max_body_bytes
    cdef list _pieces  # the start of a frame that is not yet complete
    cdef Py_ssize_t _missing  # how many more bytes it needs before it is worth parsing again
    cdef readonly str error

    cpdef list feed(self, bytes data)
