"""Every row. One opens its pool, warms it up, takes one sample and checks the results."""

from benchmarks.rows import blocking, calls, everyday, http, load, scale, sharing, values, workers

ROWS = {
    name: row
    for module in (calls, values, workers, http, load, everyday, blocking, sharing, scale)
    for name, row in module.ROWS.items()
}
