"""Step 2 of a call: a function and its arguments become a task in the core.

`intake` does that on the loop, and `inbox` brings it the calls of other threads. `router` chooses
the subsystem. `call` has the future and the options. `observer`, `context` and `tracing` serve the
few calls that want progress, items, context variables or spans. `loading` serves those whose
results need an import. This may import `_config`.
"""
