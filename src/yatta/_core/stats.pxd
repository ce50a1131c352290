cimport cython

cdef int _FIRST_STEP
cdef double[256] _PADDED_BOUNDS_S


@cython.final
cdef class Distribution:
    cdef long long[133] _counts  # one for each of BOUNDS_S
    cdef double _total_s

    @cython.locals(bucket=int, step=int)
    cpdef void add(self, double seconds) noexcept


@cython.final
cdef class HandlerStats:
    cdef long long _succeeded
    cdef dict _outcomes
    cdef readonly object batch_sizes, error_types
    cdef public object workers_lost, last_timeout
    cdef readonly Distribution queued, ran

    cpdef count(self, outcome)
    cpdef void time(self, double queued_s, double ran_s) noexcept
