"""Runs durable jobs on Yatta, Huey, Procrastinate and PgQueuer, with every commit synced.

rows.py       what is measured
trial.py      one sample's database, log and processes
host.py       what runs in those processes, on any of the queues in `on_*.py`
handlers.py   the jobs
"""
