"""Yatta beside other process pools. `python -m benchmarks --help` lists the options.

A *pool* is a small adapter in `pools`, and a *row* is one measurement in `rows`, written once for
every pool. Each sample is taken by a `host` process that lives for that sample alone.
"""
