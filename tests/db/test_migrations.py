"""Migrations: how they are found, applied, recorded and refused."""

import sqlite3
from contextlib import closing

import pytest

from yatta.db import MigrationError, connect

NOTES = "CREATE TABLE notes (text); INSERT INTO notes VALUES ('first');"


@pytest.fixture
def migrate(tmp_path):
    """Adds files to the migrations folder, connects, and returns the notes."""
    folder = tmp_path / "migrations"
    folder.mkdir()

    def migrate(files):
        for name, script in files.items():
            (folder / name).write_bytes(script if isinstance(script, bytes) else script.encode())
        with closing(connect(tmp_path / "app.db", folder)) as db:
            return [text for (text,) in db.execute("SELECT text FROM notes")]

    return migrate


def note(text):
    return f"INSERT INTO notes VALUES ('{text}')"


def dump(file):
    with closing(sqlite3.connect(file)) as db:
        return list(db.iterdump())


def test_each_script_of_a_list_runs_once(tmp_path):
    for scripts in ([NOTES], [NOTES, note("second")], [NOTES, note("second")]):
        with closing(connect(tmp_path / "app.db", scripts)) as db:
            assert db.execute("SELECT count(*) FROM notes").fetchone() == (len(scripts),)


def test_files_run_in_the_order_of_their_numbers_however_they_are_named(migrate):
    names = ["2.sql", "V3__flyway.sql", "004 - Add Things.SQL", "5_x.up.sql", "10_drop_down.sql"]
    names.append("20240131120000_stamped.sql")
    others = ["README.md", "._1_notes.sql", "1_notes.sql~", "5_x.down.sql", "2.sql.bak"]
    files = {"0_notes.sql": NOTES} | {name: note(name) for name in names + others}
    assert migrate(files) == migrate({}) == ["first", *names]


def test_files_named_by_date_run_in_the_order_of_their_dates(migrate):
    names = ["2024-01-31_b.sql", "2024-01-31-093000_a.sql", "2024_02_01_120000_c.sql"]
    files = {"2023-12-31_notes.sql": NOTES} | {name: note(name) for name in names}
    assert migrate(files) == ["first", *names]


@pytest.mark.parametrize(
    "script",
    [
        f"\ufeff-- it's from Windows;\r\n{note('é;')};\r\n",
        f"BEGIN TRANSACTION;\n{note('é;')};\nCOMMIT;\n-- the end",
        f"PRAGMA foreign_keys = ON; /* ; */ ;; {note('é;')}",
        f"""CREATE TABLE t (x);
        CREATE TRIGGER g AFTER INSERT ON t BEGIN SELECT 1; {note("é;")}; END;
        INSERT INTO t VALUES (1);""",
    ],
)
def test_scripts_as_people_write_them(migrate, script):
    assert migrate({"1.sql": NOTES, "2.sql": script}) == ["first", "é;"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"6_bad.sql": "DELETE FROM notes;\nCOMMIT;\nOOPS;"}, r"6_bad\.sql.* line 3.*OOPS"),
        ({"6.sql": "DELETE FROM notes; ROLLBACK; DROP TABLE notes"}, "cannot ROLLBACK"),
        ({"6_a.sql": note("a"), "06_b.sql": ""}, r"6 is used twice.*06_b\.sql.*6_a\.sql"),
        ({"3_late.sql": note("late"), "6.sql": note("6")}, r"3_late\.sql.*below '5_notes\.sql'"),
        ({"6.sql": note("x").encode("utf-16")}, r"6\.sql.*Save it as UTF-8"),
        ({"6.sql": note("x").encode("utf-16-le")}, r"6\.sql.*Save it as UTF-8"),
        ({"users.sql": note("x")}, r"users\.sql.*Start its name with a number"),
        ({"6.sql.txt": note("x")}, r"6\.sql\.txt.*end it with \.sql"),
        (
            {"6.sql": "CREATE TABLE t (up REFERENCES gone); INSERT INTO t VALUES (1)"},
            "broken foreign key",
        ),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(migrate, tmp_path, files, cause):
    migrate({"5_notes.sql": NOTES})
    before = dump(tmp_path / "app.db")
    with pytest.raises(MigrationError, match=cause):
        migrate(files)
    assert dump(tmp_path / "app.db") == before


def test_a_file_that_was_saved_blank_runs_once_it_is_written(migrate):
    assert migrate({"1.sql": NOTES, "2.sql": "-- to do\n"}) == ["first"]
    assert migrate({"2.sql": note("second")}) == migrate({"2.sql": ""}) == ["first", "second"]


def test_a_database_newer_than_the_code_is_refused(tmp_path):
    file = tmp_path / "app.db"
    connect(file, [NOTES, note("second")]).close()
    before = file.read_bytes()
    with pytest.raises(MigrationError, match=r"newer than this code.*migration 2"):
        connect(file, [NOTES])
    assert file.read_bytes() == before


def test_a_missing_folder_is_not_taken_to_be_empty(tmp_path):
    with pytest.raises(MigrationError, match=r"migratoins.*No such file"):
        connect(tmp_path / "app.db", tmp_path / "migratoins")
    assert not list(tmp_path.iterdir())


def test_rebuilding_a_table_keeps_its_child_rows(migrate):
    first = """CREATE TABLE users (id PRIMARY KEY); INSERT INTO users VALUES ('ada');
        CREATE TABLE notes (text REFERENCES users ON DELETE CASCADE);"""
    rebuild = """CREATE TABLE new (id PRIMARY KEY, age); INSERT INTO new SELECT id, 0 FROM users;
        DROP TABLE users; ALTER TABLE new RENAME TO users;"""
    assert migrate({"1.sql": first + note("ada"), "2.sql": rebuild}) == ["ada"]


# As it was first released. Never edit it: a new format gets a new constant beside this one.
FORMAT_1 = """
CREATE TABLE yatta_migrations (
    version INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    applied_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now'))
);
INSERT INTO yatta_migrations VALUES (1, '001_notes.sql', '2026-01-01T00:00:00Z');
CREATE TABLE notes (text);
INSERT INTO notes VALUES ('old');
PRAGMA user_version = 77;
"""


def test_a_database_in_stored_format_1_opens(migrate, tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.executescript(FORMAT_1)
        assert migrate({"001_notes.sql": NOTES, "7_more.sql": note("new")}) == ["old", "new"]
        ledger = db.execute("SELECT version, name FROM yatta_migrations").fetchall()
        assert ledger == [(1, "001_notes.sql"), (7, "7_more.sql")]
        assert db.execute("PRAGMA user_version").fetchone() == (77,)


def test_a_new_database_is_written_in_stored_format_1(migrate, tmp_path):
    migrate({"1.sql": NOTES})
    assert FORMAT_1.strip().partition(";")[0] + ";" in dump(tmp_path / "app.db")


@pytest.mark.parametrize("space", ["\xa0", "\ufeff", "\v"])
def test_a_trigger_stays_whole_after_an_odd_space(migrate, space):
    trigger = "CREATE TRIGGER t AFTER DELETE ON notes BEGIN SELECT 1; END;"
    assert migrate({"1.sql": NOTES + space + trigger}) == ["first"]


def test_the_part_of_a_file_that_undoes_it_is_not_run(migrate):
    files = {
        "20240131_120000_a.sql": f"-- migrate:up\n{NOTES}\n-- migrate:down\nDROP TABLE notes;",
        "20240131_130000_b.sql": f"{note('second')};\r\n-- +goose Down\r\nDELETE FROM notes;",
    }
    assert migrate(files) == ["first", "second"]


def test_a_reference_that_was_already_broken_blocks_no_migration(migrate, tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.executescript(
            "CREATE TABLE a (id PRIMARY KEY); CREATE TABLE b (a REFERENCES a);"
            "INSERT INTO b VALUES (1)"
        )
    assert migrate({"1.sql": NOTES}) == ["first"]
