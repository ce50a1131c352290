from contextlib import closing

import pytest

from yatta.db import connect


@pytest.fixture
def migrate(tmp_path):
    """Adds files to the migrations folder, connects, and returns the notes."""
    folder = tmp_path / "migrations"
    folder.mkdir()

    def migrate(files):
        for name, script in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(script if isinstance(script, bytes) else script.encode())
        with closing(connect(tmp_path / "app.db", folder)) as db:
            return [text for (text,) in db.execute("SELECT text FROM notes")]

    return migrate
