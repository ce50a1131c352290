"""Options, checked and immutable: a runtime's in `settings`, and a subsystem's in `subsystem`.

Nothing here imports the rest of `runtime`.
"""
