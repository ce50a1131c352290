"""Every decision that Yatta makes about calls and workers.

The core touches no socket, process or clock. It is told what happened and when (`now`, in seconds),
and acts through the protocols in `link` and `interface`. So a simulation can drive the very code
that ships.

- `core`: the entry point, with one method for each thing that can happen.
- `admission`: whether a call is accepted, and how far a producer may run ahead.
- `queue`: the order in which waiting tasks begin.
- `dispatch`: which worker gets the next task, and how many it is sent at once.
- `batches`: how the calls to a batched handler become one task, and come apart again.
- `scheduler`: a task's life, from `accept` to `settle`.
- `stopper`: stopping the work of a call that has ended early.
- `supervisor`: starting, stopping and replacing workers. `blame` names the handler at fault.
- `mounter`: getting each subsystem imported on the workers of its pool.
- `timers`, `stats`, `messages`: deadlines and alarms, counts, and the wording of errors.
- `model`, `states`, `policy`: the records that the others share, their tables, and their options.

It may import `_errors`, and for annotations alone, the types of `_wire` that it carries unopened.
"""
