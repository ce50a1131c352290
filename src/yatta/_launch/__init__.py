"""Starts, watches and kills worker processes. All of this runs in the host.

interface.py    the protocols through which the runtime uses any launcher
local.py        the launcher for this machine, which keeps one fork server for each `env`
interpreter.py  finds the Python that runs a fork server, and makes its command line
fork_server.py  the host's side of a fork server: starts it, asks it to fork, reads its events
process.py      the life of one worker: its start, its signals and its exit
channel.py      the host's end of its channel to one worker: sends and receives frames
control_file.py names the task to interrupt, and reads the stacks that a worker has dumped
exclusive.py    tells when a killed worker and its processes have let go of all that they held
stacks.py       asks a worker for the stacks of its running tasks
memory.py       samples busy workers, and kills one that passes `hard_memory_limit_mb`
tracker.py      lends `multiprocessing`'s resource tracker to workers
pipes.py        pipes, socket pairs and the parent-death pipe

It may import `_wire` and the leaf modules, such as `_errors` and `_platform`. It never imports
`_worker`, which only the processes that it starts do.
"""
