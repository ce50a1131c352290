"""Carries out the core's decisions, and brings it the workers' replies.

session.py     one run of a runtime, from its start to its shutdown
driver.py      gives the core its timer, its processes and its log
link.py        turns tasks into frames, and frames into events of the core
outcomes.py    unpickles a result or an exception
batches.py     the part of a link that deals in batches; stacks.py, in stacks
sharing.py     gives a worker each shared value before the first task that needs it
pins.py        keeps the code that a pool first imported, for its later workers
entrypoint.py  finds a subsystem's module

It may import `_config`, `_submit` and `_observe`.
"""
