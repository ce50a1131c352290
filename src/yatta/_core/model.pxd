cimport cython

from yatta._core.stats cimport HandlerStats

cdef object ENDED, QUEUED, READY, SEND, UNWANTED, FROM_CALL
cdef double PREFETCH_S


cdef class Task:
    cdef public object id, state, payload, future, observer, timing, timeout_ms, membership
    cdef public str stop_option
    cdef public Route route
    cdef public TaskQueue queue
    cdef public Worker worker
    cdef public double accepted_at, deadline, watched_until, sent_at, queue_timeout_ms
    cdef public Py_ssize_t size_bytes, place, attempt, retries, key


@cython.final
cdef class Route:
    cdef readonly SubsystemState subsystem
    cdef readonly TaskQueue queue
    cdef readonly HandlerStats stats
    cdef readonly object handler, function, target, batching
    cdef public double cost_s, sent_at
    cdef Route _for_chunks


cdef class SubsystemState:
    cdef object __weakref__
    cdef readonly Pool pool
    cdef readonly object name, policy, spec, queues, loading, timeout_ms, max_queue
    cdef readonly double queue_timeout_ms
    cdef public object handlers, batchings, job_policies, key_order
    cdef readonly bint is_open
    cdef readonly Py_ssize_t waiting, capacity, retries
    cdef public double overloaded_until


@cython.final
cdef class TaskQueue:
    cdef readonly SubsystemState subsystem
    cdef readonly object order, tasks, stale, priority, slot, batching, max_company, turns
    cdef public bint has_turn


@cython.final
cdef class Worker:
    cdef readonly Pool pool
    cdef readonly dict tasks
    cdef readonly object slot, state, history, mounts, stopping
    cdef public object link, job_waits, pinged_at, revoking, kill
    cdef readonly bint multitask
    cdef readonly Py_ssize_t sent, tasks_left
    cdef public double started_at, last_cost_s, answered_at

    cpdef hold(self, Task task, double now)
    cpdef bint may_answer(self, Task task) except -1


@cython.final
cdef class Pool:
    cdef object __weakref__
    cdef readonly object name, role, concurrency, max_tasks, slots, subsystems, turns
    cdef readonly list workers, used_up, lingering
    cdef readonly dict isolated, idle, has_capacity, slots_with_tasks
    cdef public object outage
    cdef readonly bint multitask, is_exclusive, has_priorities
    cdef public bint closed
    cdef readonly Py_ssize_t waiting, waiting_bytes

    cpdef offer(self, Worker worker)
    cpdef give_turn(self, TaskQueue queue)
    cpdef add_capacity(self, SubsystemState subsystem, Py_ssize_t count)
