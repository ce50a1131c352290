"""Step 2 of a call: a function and its arguments become a task in the core.

`intake` does that on the loop, and `inbox` brings it the calls of other threads, whose futures are
in `futures` and `blocking_call`. `router` chooses the subsystem. `call` has the options, and the
future of an awaited call. `observer`, `context` and `tracing` serve the
few calls that want progress, items, context variables or spans. `loading` serves those whose
results need an import. This may import `_config`.
"""
