"""All that runs inside a worker, and inside the fork server that workers are forked from.

fork_server.py        the fork server: preloads modules, forks workers and reports their exits
main.py               a worker's start-up, from the fork to its main loop
exiting.py            a worker's end: joins threads and runs exit hooks
open_files.py         finds and flushes the files that are still open at that point
base.py               what the two kinds of worker share
serial.py             a one-task worker; task_loop.py has what it does for every task
multitask.py          the main loop of a many-task worker
channel.py            the worker's end of its channel: receives and sends frames
batches.py            runs a batch, and sends each call's outcome
chunks.py             runs the items of one chunk of a map
calls.py              turns a request into a call, and its outcome into a reply
hooks.py              lets a framework's adapter run code around each task
mounts.py             mounts and unmounts subsystems
initializer.py        loads and calls an executor's initializer
identity.py           gives the worker its name and its parent, in `multiprocessing`
variables.py          gives each task context variables of its own
imports.py            lets an import finish, whatever the deadline
pins.py               imports the app's modules as the pool first imported them
script.py             imports the host's `__main__` when a call needs it
streams.py            sends a generator's items, with flow control
threads.py            runs a plain handler on a thread that can be interrupted
logs.py               forwards log records to the host
stacks.py             says where the running tasks are
spans.py              joins the caller's OpenTelemetry trace
memory.py             checks the worker's memory against its limit
child_processes.py    kills the processes that a stopped task left behind
parent_death.py       ignores stop signals, and has the process killed when the host dies

It may import `_wire`, `_task_context` and the leaf modules, such as `_errors` and `_platform`.
"""
