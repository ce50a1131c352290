cimport cython

from yatta._clock cimport monotonic
from yatta._core.core cimport Core
from yatta._core.model cimport Task, Worker
from yatta._core.scheduler cimport Scheduler
from yatta._wire.framing cimport Frame, encode
from yatta._wire.plain cimport decode_plain, encode_plain, is_plain

cdef int RAISED, RESULT, RUN, _MANY_REPLIES
cdef double BACK_TO_BACK_S, POLL_S
cdef object Batch


@cython.final
cdef class WorkerLink:
    cdef public object process
    cdef readonly object stacks
    cdef Scheduler _scheduler
    cdef Worker _worker
    cdef Core _core
    cdef object _dispatch, _on_gone, _batches, _pins, _segments, _loading, _mount_code
    cdef object _target, _levels
    cdef Py_ssize_t _pins_sent
    cdef bint _trusted

    @cython.locals(task=Task, encoded=list)
    cpdef send(self, list tasks)
    @cython.locals(call=Task)
    cdef _encode_request(self, Task task, list encoded)
    cdef bytes _body_of(self, payload)
    @cython.locals(frame=Frame, worker=Worker, core=Core, held_before=Py_ssize_t)
    cpdef on_frames(self, list received)
    @cython.locals(task=Task, worker=Worker, scheduler=Scheduler, has_raised=bint)
    cdef bint _on_reply(self, Frame frame) except -1
    cdef bint _settle_if_plain(self, Task task, packed) except -1


cdef bytes _encode_extras(extras, attempt)
cdef bytes _dump(value)
