"""Step 3 of a call: the core's decisions are carried out, and replies come back to it.

`session` is one run, from start to shutdown. `driver` gives the core its clock and its processes.
`link` turns tasks into frames and frames into outcomes. `entrypoint` finds a subsystem's module.
This may import `_config`, `_submit` and `_observe`.
"""
