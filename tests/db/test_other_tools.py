"""Migrations that were written for other tools: their undo sections, names and folders."""

import sqlite3
from contextlib import closing

import pytest

from yatta.db import MigrationError, connect

NOTES = "CREATE TABLE notes (text);\nINSERT INTO notes VALUES ('first');\n"
SECOND = "INSERT INTO notes VALUES ('second');\n"
DROP = "DROP TABLE notes;\n"


def notes_after(*scripts):
    with closing(connect(":memory:", scripts)) as db:
        return [text for (text,) in db.execute("SELECT text FROM notes")]


@pytest.mark.parametrize(
    ("up", "down"),
    [
        ("-- migrate:up", "-- migrate:down transaction:false"),
        ("-- +goose Up", "-- +goose Down\n-- !DO NOT run this by hand"),
        ("-- +goose Up", "-- +goose Down (drops the notes)"),
        ("-- +migrate Up", "--+MIGRATE\tDOWN notransaction"),
        ("-- // create notes", "-- //@UNDO"),
        ("", "--//@undo"),
        ("# The notes' schema\n# --- !Ups", "# --- !Downs"),
        ("-- !Ups", "-- !Downs"),
        ("", "---- create above / drop below ----"),
        ("-----\n-- Up\n-----", "-----\n-- Down\n-----"),
        ("-- Up Migration", "-- Down Migration"),
        ("-- ==== UP ====", "-- ==== DOWN ===="),
        ("/* up */", "/*\n * down\n */"),
        ("-- Up: make the table", "-- Down: drop it"),
        ("-- upgrade", "-- downgrade"),
        ("-- +tool up", "-- +tool down"),
        ("", "\xa0--\xa0+goose\xa0Down\xa0"),
        ("", "\ufeff-- migrate\u200b:\u3000down\r"),
        ("", "/* migrate:down */"),
    ],
)
def test_an_undo_section_is_not_run(up, down):
    assert notes_after(f"{up}\n{NOTES}{down}\n{DROP}") == ["first"]


def test_an_up_section_may_follow_an_undo_section():
    script = f"-- migrate:down\n{DROP}-- migrate:up\n{NOTES}"
    assert notes_after(script) == ["first"]
    with pytest.raises(MigrationError, match="line 6"):
        notes_after(script + "OOPS")


@pytest.mark.parametrize(
    "rest",
    [
        f"-- Down\n{DROP}",
        f"--rollback\n{DROP}",
        f"-- @down\n{DROP}",
        f"-- Rollback: remove the table\n{DROP}",
        f"-- To roll this back, run:\n{DROP}",
        f"-- sometool down\nBEGIN; {DROP} COMMIT;",
        "-- UNDO SECTION\nUPDATE notes SET text = NULL;",
        f"SELECT 1; -- +goose Down\n{DROP}",
    ],
)
def test_a_comment_that_may_start_an_undo_section_is_refused(rest):
    with pytest.raises(MigrationError, match=r"script 1.*comment at line 3"):
        notes_after(NOTES + rest)


@pytest.mark.parametrize(
    "comment",
    [
        "-- Down the road, these will have authors",
        "-- downloads",
        "-- Undo the typo in the last release",
        "-- Rollback: restore last night's backup",
        "-- TODO: rollback",
        "--rollback DROP TABLE notes;\n--changeset ada:2",
        "/* liquibase rollback\nDROP TABLE notes;\n*/",
        "SELECT '\n-- migrate:down\n';",
        "SELECT 1; -- down",
        "CREATE TABLE votes (\n-- up\nup,\n-- down\ndown);",
        "CREATE TABLE scratch (x);\n-- tear down the scratch table\nDROP TABLE scratch;",
    ],
)
def test_an_ordinary_comment_stays_a_comment(comment):
    assert notes_after(f"{NOTES}{comment}\nUPDATE notes SET text = 'new'") == ["new"]


def test_a_heading_is_a_comment_where_there_is_nothing_to_undo():
    assert notes_after(f"{NOTES}-- down\n{SECOND}") == ["first", "second"]
    assert notes_after(f"-- migrate:down is not used here\n{NOTES}") == ["first"]
    assert notes_after(NOTES, "-- Revert\nDELETE FROM notes") == []


@pytest.mark.parametrize(
    ("first", "second", "other"),
    [
        ("V1__a.sql", "V2__b.sql", "U2__b.sql"),
        ("0001.a.sql", "0002.b.sql", "0002.b.rollback.sql"),
        ("001.do.a.sql", "002.do.b.sql", "002.undo.b.sql"),
        ("1-a-up.sql", "2-b-up.sql", "2-b-down.sql"),
        ("0_init/migration.sql", "20240131120000_seed/migration.sql", "migration_lock.toml"),
        (
            "2024-01-31-000000_a/up.sql",
            "2024-01-31-000001_b/UP.sql",
            "2024-01-31-000000_a/down.sql",
        ),
        ("1.sql", "2_b/up.sql", "queries/report.sql"),
        *(
            ("1.sql", "2.sql", other)
            for other in ("archive/0.sql", "Down/1_a.sql", "_mine/3.sql", "postgres/2.sql")
        ),
    ],
)
def test_the_names_and_folders_of_other_tools(migrate, first, second, other):
    files = {first: NOTES, second: SECOND, other: DROP}
    assert migrate(files) == migrate({}) == ["first", "second"]


@pytest.mark.parametrize(
    "names",
    [
        ["2024/002_b.sql"],
        ["billing/deep/002_b.sql"],
        ["2_b/data.sql", "2_b/up.sql"],
        ["users/up.sql"],
        ["2_b.rollback.sql"],
        ["R__views.sql"],
    ],
)
def test_a_script_whose_place_is_not_clear_is_refused_by_name(migrate, names):
    migrate({"1.sql": NOTES})
    with pytest.raises(MigrationError, match=names[0]):
        migrate(dict.fromkeys(names, DROP))


def test_what_was_already_applied_is_not_judged_again(migrate, tmp_path):
    migrate({"1.sql": NOTES})
    files = {
        "2.sql": f"{SECOND}-- Down\n{DROP}",
        "3.rollback.sql": DROP,
        "done/4.sql": DROP,
        "5.sql": "PRAGMA page_size = 512",
    }
    with closing(sqlite3.connect(tmp_path / "app.db")) as db, db:
        rows = enumerate((name.removeprefix("done/") for name in files), 2)
        db.executemany("INSERT INTO yatta_migrations (version, name) VALUES (?, ?)", rows)
    assert migrate(files | {"6.sql": SECOND}) == ["first", "second"]
