"""Turns a function and its arguments into a task in the core.

intake.py       the one way in, on the loop
inbox.py        brings it the calls of other threads
life.py         the states of a run, which say whether calls are taken
router.py       chooses the subsystem
packing.py      explains why arguments could not be pickled
options.py      a call's options
call.py         the future of an awaited call; item_call.py has that of a map's
thread_call.py  the futures of blocking calls and of an `Executor`'s; futures.py has their base
job_run.py      one attempt at a job, as a call
observer.py     serves the calls that want progress or items, context.py variables, tracing.py spans
loading.py      loads a result that needs an import, away from the loop

It may import `_config`.
"""
