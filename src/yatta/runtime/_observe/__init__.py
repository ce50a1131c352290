"""After a call: views of the core.

    report.py     reads the core's counts, workers and pools, as JSON data
    metrics.py    the public, immutable form of a report
    snapshots.py  health and topology

Nothing here imports the rest of `runtime`, or waits for a worker.
"""
