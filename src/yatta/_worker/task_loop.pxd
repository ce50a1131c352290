cimport cython
from libc.stdint cimport uint64_t

from yatta._clock cimport monotonic
from yatta._wire.framing cimport Frame
from yatta._wire.plain cimport decode_plain, encode_plain, is_plain
from yatta._worker.channel cimport Channel

cdef int RUN
cdef double MIN_SPAWN_S
cdef object RESULT, CoroutineType, hooks, invoke, _run_in


@cython.final
cdef class TaskLoop:
    cdef public uint64_t current_id, stop_requested_id
    cdef Channel _channel
    cdef Py_ssize_t _max_payload_bytes
    cdef object _codec, _task_context, _variables, _memory_limit, _steps
    cdef object _target, _function, _inputs, _result

    @cython.locals(channel=Channel, frame=Frame)
    cpdef Frame run_tasks(self)
    @cython.locals(began=double, seconds=double)
    cdef _run(self, uint64_t task_id, tuple request)
    cdef tuple _reply_to(self, tuple request)
    cdef _call(self, tuple request)


cdef _run(context, function, first, second, third)
