"""The two stores. They read and write rows, and decide nothing.

base.py      `Store`, with the SQL that both share; `HostRegistry`, which says who is alive
location.py  checks a path or a URL, and makes the store for it
sqlite.py    SQLite, and lock_files.py, its registry of hosts
postgres.py  PostgreSQL; postgres_schema.py has its tables, postgres_connection.py connects, and
             postgres_hosts.py is its registry
"""
