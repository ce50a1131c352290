"""`yatta serve`: a supervisor that holds the listening sockets, and members that run the app.

A member is what Gunicorn calls a worker: a process that runs the ASGI app, with a runtime of its
own. In Yatta, "worker" always means a process of a runtime. Each member fills one of a fixed
number of slots. `yatta work` is the same, but with no sockets: its members only run jobs.

In the supervisor's process:
    supervisor.py      keeps a member in each slot: boots, replaces and stops them
    member_process.py  starts, commands and kills one member
    port.py            opens the listening sockets
    admin.py           serves the admin port
    uvicorn_check.py   tries the installed uvicorn, before anything else starts
    reload.py          watches source files, for `--reload`
    report_client.py   asks one member for its metrics
    status.py          samples the members' reports, for the admin port

In a member's process:
    member.py          the entry point: loads the app, and follows the supervisor's commands
    http.py            runs uvicorn, and drains its connections
    jobs_only.py       takes the place of `http.py` under `yatta work`
    handover.py        lets running jobs end, after a rolling restart has replaced the member
    loading.py         imports the app or the queue
    reporter.py        answers `report_client.py`

In both:
    acceptor.py        accepts connections, and makes room when descriptors run short
    connection.py      one HTTP connection, with the limits on a request's size and time
    watchdog.py        times the clients that stall or trickle, in a body or a response
    traffic.py         asks the kernel how much has crossed a connection
    descriptors.py     raises the limit on open descriptors, and says how many connections fit
    tls.py             loads the TLS files
    config.py          the command line's options, and fixed timeouts
    protocol.py        the commands and events between the two
    logs.py            the log's formats

It may import `_admin`, `asgi`, `jobs` and the leaf modules (`_checks`, `_cores`, `_errors`,
`_platform`). Of the runtime, it may use only the public names and `yatta.runtime._control`.
"""
