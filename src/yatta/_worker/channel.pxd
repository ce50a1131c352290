cimport cython
from libc.stdint cimport uint64_t

from yatta._clock cimport monotonic
from yatta._wire.framing cimport Decoder, Frame, encode
from yatta._wire.ring cimport RingReader, RingWriter
from yatta._wire.values cimport unpack

cdef int EXTRAS, MEMBER, RELEASE, SHARE, TARGET
cdef double BACK_TO_BACK_S


@cython.final
cdef class Channel:
    cdef readonly object control_file, request_socket, inbox
    cdef public Decoder _decoder
    cdef public RingWriter _replies
    cdef RingReader _requests
    cdef object _reply_socket, _descriptor_socket, _failure, _segments, _room_lock, _buffer_lock
    cdef object _target, _attempt, _extras
    cdef bint _is_back_to_back

    @cython.locals(idle_since=double)
    cpdef Frame next_frame(self)
    cpdef await_frames(self)
    @cython.locals(frames=list)
    cpdef bint receive(self) except -1
    cpdef bint claim(self) except -1
    cpdef bint absorb(self, Frame frame) except -1
    cpdef tuple request_for(self, Frame frame)
    cpdef send(self, int kind, body=*, uint64_t task_id=*, double at=*, double seconds=*)
    cdef _contents(self, Frame frame)
