cimport cython

from yatta._core.model cimport Pool, Route, SubsystemState

cdef double PREFETCH_S
cdef Py_ssize_t _MAX_UNREAD_WINDOWS


@cython.final
cdef class Admission:
    cdef readonly object waiters
    cdef readonly bint paused
    cdef readonly double small_bytes
    cdef readonly Py_ssize_t check_from
    cdef list _pools
    cdef Py_ssize_t _max_queue
    cdef double _max_queue_bytes

    @cython.locals(subsystem=SubsystemState)
    cpdef check_room(self, Route route, Py_ssize_t size_bytes)
    cpdef check_queue_length(self, Route route, Py_ssize_t waiting)


@cython.locals(pool=Pool)
cpdef bint is_stocked(Route route) except -1


@cython.final
cdef class Window:
    cdef public Route route
    cdef public Py_ssize_t finished
    cdef readonly Py_ssize_t size

    cpdef bint is_full(self, Py_ssize_t in_flight, Py_ssize_t unread) except -1
