"""The two stores. Each offers the same verbs, and leaves the decisions to `_rules`.

store.py       `Store`: the verbs, in the SQL that both databases understand. It is built on:
searches.py    finds and counts jobs, for an operator
claims.py      claims, under limits
workflows.py   parks and wakes workflows
holds.py       writes jobs, and releases those that wait behind a key or in a group
table.py       the connection, and what the verbs share
enqueue.py     the one verb that also runs on a connection of the application's
drivers.py     reaches such a connection, through whichever library it belongs to
migrations.py  the tables, as numbered steps
leases.py      `Leases`, the record of which hosts are alive
location.py    checks a path or a URL, and makes the store for it
sqlite.py      SQLite; lock_files.py has its leases
scratch.py     SQLite in memory, for an application's tests
postgres.py    PostgreSQL; postgres_hosts.py has its leases, postgres_url.py reads its address,
               postgres_connection.py connects, postgres_schema.py finds and migrates the tables,
               and postgres_enqueue.py inserts
"""
