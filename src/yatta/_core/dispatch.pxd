cimport cython

from yatta._core.model cimport Pool, Route, SubsystemState, Task, TaskQueue, Worker

cdef object FROM_CALL, _popleft
cdef double PREFETCH_S


cpdef list outranked_workers(Pool pool)

@cython.locals(worker=Worker, prefetched=bint, share=Py_ssize_t)
cpdef bint share_out(Pool pool, double now, prepare) except -1

cdef bint _fill(Pool pool, Worker worker, turns, Py_ssize_t limit, double now, prepare) except -1

cdef _send(Pool pool, Worker worker, list tasks)

@cython.locals(
    queue=TaskQueue, subsystem=SubsystemState, task=Task, route=Route, taken=list,
    count=Py_ssize_t, most=Py_ssize_t, fitting=Py_ssize_t, slower_s=double,
    serial=bint, has_priorities=bint, is_in_order=bint,
)
cdef list _take(Pool pool, Worker worker, turns, rival, Py_ssize_t limit, double now, prepare)

@cython.locals(queue=TaskQueue, subsystem=SubsystemState)
cdef list _take_batch(Pool pool, Worker worker, Task head, double now, prepare)

cdef _use_up(Pool pool, Worker worker)

@cython.locals(task=Task, route=Route, run=list)
cdef list _take_run(tasks, Worker worker, Py_ssize_t most, double now, prepare)
