"""After a call: immutable views of the core. Health and topology are `snapshots`; see `metrics`.

Nothing here imports the rest of `runtime`, or waits for a worker.
"""
