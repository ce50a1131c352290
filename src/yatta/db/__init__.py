"""SQLite, set up so that many processes can share it, migrate it and be killed."""

from yatta.db._connect import connect
from yatta.db._errors import DatabaseError, MigrationError
from yatta.db._transaction import transaction

__all__ = ["DatabaseError", "MigrationError", "connect", "transaction"]
