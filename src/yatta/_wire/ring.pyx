"""The two rings that carry frames between a host and a worker. ring.h has the protocol.

Both lie in one anonymous file, which outlives the worker, so a reply that was written is never
lost. Each has a socket too. A byte on it wakes an end that sleeps, and its closing shows a death.

No method gives up the GIL or runs Python code, except while it waits. So any thread may use an end.
"""

import os
from collections import deque

from yatta._platform import NO_SIGPIPE, anonymous_file, seal

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.errno cimport EAGAIN, EINTR, errno
from posix.mman cimport (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    mmap,
    munmap,
)

from yatta._clock cimport monotonic


cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events

    const short POLLIN
    int poll(pollfd *descriptors, int count, int timeout_ms)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<sys/socket.h>" nogil:
    const int MSG_DONTWAIT
    ssize_t recv(int socket, void *data, size_t size, int flags)
    ssize_t send(int socket, const void *data, size_t size, int flags)


REQUESTS, REPLIES = range(2)  # the order of the rings in their file
# Of the file. A smaller one serves where a limit on files, or a full disk, forbids the first.
FILE_BYTES = 1 << 17, 1 << 13, 1 << 10

POLL_S = 300e-6  # the longest that one wait polls
# A round trip in which both sides sleep can take this long, and would be short if they polled.
BACK_TO_BACK_S = 0.001
cdef double _YIELD_AFTER_S = 2e-6
cdef double _LOST_CORE_S = 0.001
cdef double _PAUSE_FACTOR = 100
cdef int _MAX_MISSES = 8  # each poll in a row that finds nothing doubles the pause before the next
cdef int _SEND_FLAGS = MSG_DONTWAIT | NO_SIGPIPE


class CorruptRingError(Exception):
    """Something has overwritten the ring, so nothing in it can be trusted."""


def create_file():
    """A file with two empty rings. Its size is sealed, as a shorter one would crash the host."""
    file = anonymous_file("rings", can_be_sealed=True)
    try:
        size = _allocate(file)
        seal(file.fileno(), only_size=True)
        _format(file.fileno(), size)
    except BaseException:
        file.close()
        raise
    return file


def _allocate(file):
    """The pages are written, since a store into a hole in a full file system would be fatal."""
    for size in FILE_BYTES:
        if os.pwrite(file.fileno(), bytes(size), 0) == size:
            file.truncate(size)
            return size
    raise OSError(f"no room for a file of {size} bytes")


cdef int _format(int file, size_t size) except -1:
    cdef char *memory = _map(file, size)
    ring_format(memory)
    ring_format(memory + size // 2)
    return munmap(memory, size)


cdef char *_map(int file, size_t size) except NULL:
    cdef void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
    if memory == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    return <char *>memory


cdef class RingEnd:
    """It owns neither descriptor. The file's may be closed at once, and the socket's after this."""

    def __dealloc__(self):
        if self._memory != NULL:
            munmap(self._memory, self._size)

    def close(self):
        """Let go of the shared pages. Blank ones take their place, as a thread may be polling."""
        cdef int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED
        self._socket = -1
        mmap(self._memory, self._size, PROT_READ | PROT_WRITE, flags, -1, 0)

    cpdef bint clear_wake_ups(self) except -1:
        """Empty the socket, and say whether the other end still has it open."""
        cdef char[64] ignored
        cdef ssize_t count = recv(self._socket, ignored, sizeof(ignored), MSG_DONTWAIT)
        return count > 0 or (count < 0 and errno in (EAGAIN, EINTR))

    cpdef wait(self):
        """Sleep until there is room to write, or something to read. A signal ends it early."""
        cdef pollfd watched = pollfd(self._socket, POLLIN)
        PyErr_CheckSignals()
        ring_ask_to_wake(&self._end)
        if not self._available():
            with nogil:
                poll(&watched, 1, -1)
            if not self.clear_wake_ups():
                raise BrokenPipeError
        ring_stay_awake(&self._end)
        PyErr_CheckSignals()

    cdef int _attach(self, int file, int index, int socket, bint is_writer) except -1:
        self._size = os.fstat(file).st_size
        self._memory = _map(file, self._size)
        self._socket = socket
        ring_attach(&self._end, self._memory + index * self._size // 2, self._size // 2, is_writer)
        return 0

    cdef Py_ssize_t _available(self) except -1:
        if self._socket < 0:
            raise BrokenPipeError
        cdef int64_t count = ring_available(&self._end)
        if count == RING_CORRUPT:
            raise CorruptRingError
        return count

    cdef void _transfer(self, char *data, Py_ssize_t count) noexcept:
        ring_transfer(&self._end, data, count)
        if ring_must_wake(&self._end):
            # If this fails the other end has gone, or has bytes enough to wake it.
            send(self._socket, b"!", 1, _SEND_FLAGS)


cdef class RingWriter(RingEnd):
    """What does not fit waits in a backlog, so two writes never mix."""

    def __cinit__(self, int file, int index, int socket):
        self._attach(file, index, socket, True)
        self._backlog = deque()

    cpdef bint write(self, bytes data) except -1:
        """Says whether all is written. If not, `flush` each time that the socket is readable."""
        if not self._backlog and len(data) <= self._available():
            self._transfer(PyBytes_AS_STRING(data), len(data))
            return True
        self._backlog.append(data)
        return False

    cpdef bint flush(self) except -1:
        """Write what fits of the backlog, and say whether that was all of it."""
        cdef bytes data
        cdef Py_ssize_t count
        while self._backlog:
            if not self._available():
                ring_ask_to_wake(&self._end)
                if not self._available():
                    return False
            data = self._backlog[0]
            count = min(len(data) - self._offset, self._available())
            self._transfer(PyBytes_AS_STRING(data) + self._offset, count)
            self._offset += count
            if self._offset == len(data):
                self._offset = 0
                self._backlog.popleft()
        return True

    cpdef grant(self, Py_ssize_t tasks):
        """Let the reader claim this many more tasks. Do so before writing their requests."""
        ring_grant(&self._end, tasks)

    def revoke(self):
        """Take back the tasks that have not been claimed, and return how many they are."""
        cdef int64_t count = ring_revoke(&self._end)
        if count == RING_CORRUPT:
            raise CorruptRingError
        return count


cdef class RingReader(RingEnd):
    def __cinit__(self, int file, int index, int socket):
        self._attach(file, index, socket, False)
        self._poll_s = POLL_S

    cpdef bytes read(self):
        """A private copy of all that has been written, which may be nothing."""
        cdef Py_ssize_t count = self._available()
        cdef bytes data = PyBytes_FromStringAndSize(NULL, count)
        if count:
            self._transfer(PyBytes_AS_STRING(data), count)
        return data

    cpdef ask_to_wake(self):
        """Have the next write make the socket readable. Earlier ones will not, so `read` next."""
        ring_ask_to_wake(&self._end)

    cpdef stay_awake(self):
        """Spare the writer a system call, until the next `ask_to_wake`."""
        ring_stay_awake(&self._end)

    cpdef bint poll(self) except -1:
        """Wait briefly without sleeping, as a wake-up costs more than a trivial call.

        Says whether `read` has anything to say. Any other process that wants the core gets it.
        """
        if ring_available(&self._end):
            return True
        cdef double began = monotonic(), now = began
        cdef bint is_ready = False
        if now < self._paused_until:
            return False
        with nogil:
            while not is_ready and now - began < self._poll_s:
                if now - began < _YIELD_AFTER_S:
                    ring_pause()
                else:
                    sched_yield()
                is_ready, now = ring_available(&self._end) != 0, monotonic()
        if now - began > _LOST_CORE_S:
            # The core has other work. A sleeper would have been let back in as soon as it woke.
            self._paused_until = now + min(_PAUSE_FACTOR * (now - began), 1.0)
        elif is_ready:
            self._misses //= 2
        else:
            self._paused_until = now + self._poll_s * (1 << self._misses)
            self._misses = min(self._misses + 1, _MAX_MISSES)
        return is_ready

    cpdef bint claim(self) except -1:
        """Whether the next task may begin. If not, the writer has revoked it."""
        cdef int outcome = ring_claim(&self._end)
        if outcome == RING_CORRUPT:
            raise CorruptRingError
        return outcome
