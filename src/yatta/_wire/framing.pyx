"""Turns frames into bytes and back: a header, a body and a fixed trailer. frames.py has the kinds.

A task's id is in the header, outside the body, so a body that fails to load costs only that task.
"""

from yatta._wire.frames import KINDS as _KINDS

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcmp, memcpy


cdef packed struct Header:
    uint8_t kind
    uint64_t task_id
    uint64_t body_bytes
    double at
    double seconds


cdef enum:
    TRAILER_BYTES = 4

# Without this, a frame that was cut short would take the start of the next for the rest of itself.
cdef const char *_TRAILER = b"\xf7\xc1\xa5\xfd"
cdef bint[256] _is_kind = [kind in _KINDS for kind in range(256)]


@cython.final
@cython.freelist(512)
@cython.no_gc
cdef class Frame:
    """In a request, `at` is the deadline. In a reply it is when the task began, for `seconds`."""

    def __init__(self, kind, body=b"", task_id=0, at=0.0, seconds=0.0):
        self.kind, self.body, self.task_id, self.at, self.seconds = kind, body, task_id, at, seconds

    def __reduce__(self):
        return Frame, (self.kind, self.body, self.task_id, self.at, self.seconds)


cpdef bytes encode(int kind, bytes body=b"", uint64_t task_id=0, double at=0, double seconds=0):
    cdef Header header = Header(kind, task_id, len(body), at, seconds)
    cdef bytes frame = PyBytes_FromStringAndSize(NULL, sizeof(Header) + len(body) + TRAILER_BYTES)
    cdef char *start = PyBytes_AS_STRING(frame)
    memcpy(start, &header, sizeof(Header))
    memcpy(start + sizeof(Header), PyBytes_AS_STRING(body), header.body_bytes)
    memcpy(start + sizeof(Header) + header.body_bytes, _TRAILER, TRAILER_BYTES)
    return frame


def kind_of(bytes encoded):
    """The kind of the first of these frames, which is its first byte."""
    return encoded[0]


cdef class Decoder:
    """Turns a byte stream, split anywhere, into frames, in time linear in its length."""

    def __cinit__(self, max_body_bytes):
        self._max_body_bytes = min(max_body_bytes, 2**62)
        self._pieces = []

    cpdef list feed(self, bytes data):
        """Return the frames that `data` completes.

        A malformed frame sets `error`. The frames before it are still good, and are returned.
        """
        cdef list frames = []
        if self.error is not None:
            return frames
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return frames
            data, self._pieces = b"".join(self._pieces), []

        cdef Header header
        cdef Frame frame
        cdef const char *stream = PyBytes_AS_STRING(data)
        cdef Py_ssize_t start = 0, body, end, size = len(data)
        while start < size:
            end = body = start + sizeof(Header)
            if body <= size:
                memcpy(&header, stream + start, sizeof(Header))
                if not _is_sane(header) or header.body_bytes > self._max_body_bytes:
                    self.error = f"a bad frame (kind {header.kind}, {header.body_bytes} bytes)"
                    break
                end += header.body_bytes + TRAILER_BYTES
            if end > size:
                self._pieces.append(data[start:])
                self._missing = end - size
                break
            if memcmp(stream + end - TRAILER_BYTES, _TRAILER, TRAILER_BYTES):
                self.error = f"a frame that was cut short or overrun (kind {header.kind})"
                break
            frame = Frame.__new__(Frame)
            frame.kind, frame.task_id = header.kind, header.task_id
            frame.at, frame.seconds = header.at, header.seconds
            frame.body = PyBytes_FromStringAndSize(stream + body, header.body_bytes)
            frames.append(frame)
            start = end
        return frames


cdef inline bint _is_sane(Header header) noexcept:
    return _is_kind[header.kind] and 0 <= header.seconds < 1e9 and -1e13 < header.at < 1e13
