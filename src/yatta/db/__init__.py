"""SQLite, set up so that many processes can share it, migrate it and be killed.

    _connect.py      `connect`: opens a database, and explains why when it cannot
    _transaction.py  `transaction`: commits or rolls back, even when interrupted
    _migrate.py      applies each migration exactly once
    _scripts.py      finds migrations, and splits them into statements
    _locks.py        retries while the database is locked
    _errors.py       the exceptions

It needs no runtime, and may import only the leaf modules (`_checks`, `_cores`, `_errors`,
`_platform`).
"""

from yatta.db._connect import connect
from yatta.db._errors import DatabaseError, MigrationError
from yatta.db._transaction import transaction

__all__ = ["DatabaseError", "MigrationError", "connect", "transaction"]
