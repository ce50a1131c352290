"""Fourteen faults, put to Yatta and six other process pools: `python -m benchmarks.faults`.

A *case* is one fault from `matrix` on one pool from `pools`. It runs in a `host` process, under a
`watchdog` process that enforces the time limit and ends whatever the case leaves behind.
"""
