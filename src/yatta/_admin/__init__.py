"""What an operator sees: reports of metrics, their totals, and the ways to show them.

    report.py    one process's metrics, as JSON data
    ledger.py    the service's totals, including those of members that have exited
    families.py  reports as Prometheus metrics
    web.py       the admin port: `/`, `/status` and `/metrics`
    page/        the status page's HTML, CSS and JavaScript
    table.py     the status as text, for `yatta status`
    text.py      escapes users' text for a terminal or a log

It may import the leaf modules (`_checks`, `_cores`, `_errors`, `_platform`).
Of the runtime, it may use only the public names and `yatta.runtime._control`.
"""
