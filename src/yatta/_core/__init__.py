"""Every decision: queues, routing, deadlines, the life of a worker, backoff.

The core touches no socket, process or clock. It is told what happened and when (`now`, in seconds),
and acts through the protocols in `port`, so that a simulation can drive the very code that ships.
"""
