from libc.stdint cimport int64_t, uint64_t


cdef extern from "yatta/_wire/ring.h" nogil:
    ctypedef struct ring_end:
        pass

    const int RING_CORRUPT
    void ring_format(void *memory)
    void ring_attach(ring_end *end, void *memory, uint64_t size, bint is_writer)
    int64_t ring_available(const ring_end *end)
    void ring_transfer(ring_end *end, char *data, uint64_t count)
    bint ring_must_wake(ring_end *end)
    void ring_ask_to_wake(ring_end *end)
    void ring_stay_awake(ring_end *end)
    void ring_grant(ring_end *end, uint64_t tasks)
    int64_t ring_revoke(ring_end *end)
    int ring_claim(ring_end *end)
    void ring_pause()


cdef class RingEnd:
    cdef ring_end _end
    cdef char *_memory
    cdef size_t _size
    cdef int _socket  # or -1, once it is closed

    cdef int _attach(self, int file, int index, int socket, bint is_writer) except -1
    cdef Py_ssize_t _available(self) except -1
    cdef void _transfer(self, char *data, Py_ssize_t count) noexcept
    cpdef bint clear_wake_ups(self) except -1
    cpdef wait(self)


cdef class RingWriter(RingEnd):
    cdef object _backlog
    cdef Py_ssize_t _offset  # in the backlog's first item

    cpdef bint write(self, bytes data) except -1
    cpdef bint flush(self) except -1
    cpdef grant(self, Py_ssize_t tasks)


cdef class RingReader(RingEnd):
    cdef double _poll_s, _paused_until
    cdef int _misses

    cpdef bytes read(self)
    cpdef ask_to_wake(self)
    cpdef stay_awake(self)
    cpdef bint poll(self) except -1
    cpdef bint claim(self) except -1
