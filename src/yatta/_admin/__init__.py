"""What an operator sees: reports of metrics, what they mean, and the ways to show them.

In a member:
    report.py    adds up the reports that runtimes make of themselves
    jobs.py      reports on a job queue; its other half combines those reports

In the supervisor. None of these touches a socket or a process:
    monitor.py   makes the service's status from its members' reports, by way of the next seven
    ledger.py    the totals, including those of members that have exited
    counts.py    what happened to calls in some period, and the figures that sum it up
    history.py   the last hour's rates, depths and latencies
    onsets.py    when each handler's present trouble began
    timeline.py  dated events, with repeats grouped
    events.py    their wording
    verdict.py   decides what is wrong

The ways to show a status:
    web.py       the admin port: `/`, `/status` and `/metrics`
    page/        the status page's HTML, CSS and JavaScript, besides what is in `_pages`
    families.py  as Prometheus metrics
    table.py     as text, for `yatta status`
    text.py      words for numbers, and escapes for users' text

It may import the leaf modules (`_checks`, `_cores`, `_errors`, `_pages`, `_platform`).
Of the runtime, it may use only the public names and `yatta.runtime._control`.
"""
