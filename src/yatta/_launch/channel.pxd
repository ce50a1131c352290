cimport cython

from yatta._wire.framing cimport Decoder
from yatta._wire.ring cimport RingReader, RingWriter

cdef object OPEN, PAUSED, CLOSED


@cython.final
cdef class HostChannel:
    cdef public object deliver
    cdef readonly object descriptors, reply_socket
    cdef object _state, _loop, _control_file, _watcher, _on_hung_up, _stacks
    cdef object _request_socket, _descriptor_socket, _worker_only_ends
    cdef Decoder _decoder
    cdef RingWriter _requests
    cdef RingReader _replies
    cdef bint _is_awaiting_room, _is_expecting_reply

    cpdef drain(self)
    cdef bint _is_readable(self) noexcept
