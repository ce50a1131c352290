"""The ways to make a call from code with no event loop: `runtime.blocking`.

`runtime` has its life cycle, `caller` its call methods, and `stream` and `map` its two iterators,
which share `reader`. All of it runs on the caller's thread, and reaches the loop by `_bridge`.
"""
