"""Migrations: how they are found, applied, recorded and refused."""

import sqlite3
from contextlib import closing

import pytest

from yatta.db import MigrationError, connect

NOTES = "CREATE TABLE notes (text); INSERT INTO notes VALUES ('first');"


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


@pytest.fixture(params=["file", "memory"])
def path(request, tmp_path):
    return tmp_path / "app.db" if request.param == "file" else ":memory:"


@pytest.mark.parametrize("pragma", ["recursive_triggers", "ignore_check_constraints", "query_only"])
def test_a_migration_leaves_nothing_on_the_connection(path, pragma):
    first = f"{NOTES} CREATE TEMP TABLE notes (text); PRAGMA {pragma} = ON"
    second = f"INSERT INTO notes SELECT * FROM pragma_{pragma}"
    with closing(connect(path, [first, second])) as db:
        assert db.execute(f"PRAGMA {pragma}").fetchone() == (0,)
        assert db.execute("SELECT * FROM notes").fetchall() == [("first",), (0,)]


def test_a_table_that_a_dump_writes_into_the_schema_works_at_once(path):
    script = """PRAGMA writable_schema = ON;
        INSERT INTO sqlite_master VALUES ('table', 'words', 'words', 0,
            'CREATE VIRTUAL TABLE words USING fts5vocab(notes, row)');
        PRAGMA writable_schema = OFF;"""
    notes = f"CREATE VIRTUAL TABLE notes USING fts5(text); {note('hello')}"
    with closing(connect(path, [notes, script])) as db:
        assert db.execute("SELECT term FROM words").fetchall() == [("hello",)]


FORMAT = "pragma page_size(8192); PRAGMA main.auto_vacuum = INCREMENTAL;"


@pytest.mark.parametrize("was_opened", [False, True])
def test_file_format_pragmas_shape_a_new_database(path, was_opened):
    if was_opened:
        connect(path).close()
    with closing(connect(path, [NOTES, FORMAT])) as db:
        query = "SELECT * FROM pragma_page_size, pragma_auto_vacuum, notes"
        assert db.execute(query).fetchall() == [(8192, 2, "first")]


def test_the_encoding_can_be_set_for_a_new_database(path):
    with closing(connect(path, [f"PRAGMA encoding = 'UTF-16le'; {NOTES}"])) as db:
        assert db.execute("SELECT * FROM pragma_encoding, notes").fetchall() == [
            ("UTF-16le", "first")
        ]


@pytest.mark.parametrize("setting", ["page_size = 8192", "auto_vacuum = 1", "encoding = 'UTF-16'"])
def test_a_file_format_pragma_that_comes_too_late_is_refused(migrate, setting):
    migrate({"1.sql": NOTES})
    assert migrate({"2.sql": "PRAGMA encoding = 'UTF-8'; PRAGMA auto_vacuum = NONE"}) == ["first"]
    with pytest.raises(MigrationError, match=rf"3\.sql.*line 2.*{setting.split()[0]} works only"):
        migrate({"3.sql": f"{note('x')};\nPRAGMA {setting}"})


OLD_TROUBLE = f"""{NOTES}
    CREATE TABLE users (id PRIMARY KEY); INSERT INTO users VALUES (1), (2);
    CREATE TABLE posts (author REFERENCES users ON DELETE CASCADE);
    INSERT INTO posts VALUES (1), (7);
    CREATE TABLE countries (code);
    CREATE TABLE cities (country REFERENCES countries (code), mayor REFERENCES users);
    INSERT INTO cities VALUES ('Atlantis', 2);
"""


@pytest.fixture
def old_trouble(tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.executescript(OLD_TROUBLE)


@pytest.mark.usefixtures("old_trouble")
@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE other (x)",
        "ALTER TABLE posts RENAME TO articles",
        "ALTER TABLE users RENAME TO people",
        "ALTER TABLE cities RENAME TO towns",
        "CREATE UNIQUE INDEX codes ON countries (code)",
        "CREATE TABLE t (a REFERENCES users); INSERT INTO t SELECT * FROM posts; DROP TABLE posts",
    ],
)
def test_old_foreign_key_trouble_is_not_a_migrations_fault(migrate, script):
    assert migrate({"1.sql": f"{script}; {note('second')}"}) == ["first", "second"]


@pytest.mark.usefixtures("old_trouble")
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("DELETE FROM users WHERE id = 1", "1 row.* of 'posts'.*CASCADE do not fire"),
        ("DELETE FROM users WHERE id = 2", "'cities' would refer to nothing in 'users'"),
        ("DELETE FROM posts; UPDATE cities SET mayor = 9", "'cities'"),
        ("INSERT INTO posts VALUES (8); ALTER TABLE posts RENAME TO articles", "'articles'"),
        ("CREATE TABLE ports (country REFERENCES countries (code))", "mismatch.*ports"),
    ],
)
def test_old_foreign_key_trouble_hides_no_new_trouble(migrate, script, cause):
    with pytest.raises(MigrationError, match=cause):
        migrate({"1.sql": script})


def test_a_no_break_space_is_a_space_except_in_quotes(migrate):
    script = "CREATE TABLE notes (  text); INSERT INTO notes VALUES ('a b')"
    assert migrate({"1.sql": script.replace(" ", "\xa0")}) == ["a\xa0b"]
