"""SQLite, set up so that many processes can share it, migrate it and be killed.

    _connect.py       `connect`: opens a database, and explains why when it cannot
    _transaction.py   `transaction`: commits or rolls back, even when interrupted
    _locks.py         waits for a locked database; writers wait in order of arrival
    _checkpoints.py   keeps checkpoints apart from writes, where SQLite has the WAL-reset bug
    _pragmas.py       reads a connection's settings, whatever its row and text factories
    _migrate.py       applies each migration exactly once
    _find.py          finds migrations, in a list or by the names of files and folders
    _undo.py          leaves out the part of a script that undoes the rest
    _scripts.py       splits a script into statements and comments
    _file_format.py   applies the pragmas that only an empty database accepts
    _foreign_keys.py  tells the references that a migration broke from those that it found broken
    _errors.py        the exceptions

It needs no runtime, and may import only `_task_context` and the leaf modules (`_checks`, `_cores`,
`_errors`, `_platform`).
"""

from yatta.db._connect import connect
from yatta.db._errors import DatabaseError, MigrationError
from yatta.db._transaction import transaction

__all__ = ["DatabaseError", "MigrationError", "connect", "transaction"]
