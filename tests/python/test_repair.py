"""Damage is an error and never an answer, and all that is derived can be had again."""

import os
import random
import shutil
from pathlib import Path

import pytest
from adbc_driver_manager import Error

from harness import Server, asofdb
from test_verify import change_tail, flip, problems
from traces import traces

SEED = int(os.environ.get("ASOFDB_TEST_SEED", "1"))
FLIPS = 8 * int(os.environ.get("ASOFDB_TEST_FUZZ", "1"))
SUM = "'merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum', 'freshness' = '1 day'"
BOOKS = [
    "CREATE TABLE t (who VARCHAR, n BIGINT) WITH ('freshness' = '1 day')",
    f"CREATE STATE TABLE s PRIMARY KEY (who) WITH ({SUM}) AS SELECT * FROM t",
    "INSERT INTO t VALUES ('anna', 1), ('zelda-erased', 2)",
    "INSERT INTO t VALUES ('anna', 4)",
    "CREATE TABLE other AS SELECT 'yuri-erased' AS who",
    "CALL system.publish()",
]
TOTALS = "SELECT * FROM s ORDER BY who"


def histories(data: Path) -> list[Path]:
    found = sorted(data.glob("warehouse/history/*"))
    assert found
    return found


def restart_after(server: Server, damage):
    server.stop()
    for path in histories(server.data):
        damage(path)
    return server.start().connect()


def test_a_flipped_bit_in_a_large_history_file_gives_no_wrong_lookup(server, db):
    db.run(
        "CREATE TABLE t AS SELECT value AS k, md5(value::VARCHAR) AS note, value * 79 % 1003 AS n FROM range(100000)",
        f"CREATE STATE TABLE s PRIMARY KEY (k) WITH ({SUM}) AS SELECT * FROM t",
        "CALL system.publish()",
    )
    server.stop()
    path = max(histories(server.data), key=lambda path: path.stat().st_size)
    whole, chance = path.read_bytes(), random.Random(SEED)
    assert len(whole) > 1 << 20
    agreeing = "SELECT count(*) FROM t JOIN s VERSION AS OF t._commit USING (k) WHERE (s.note, s.n) = (t.note, t.n)"
    refusals = 0
    for attempt in range(FLIPS):
        # The footer is a small part of the file, and says where all else is.
        at = chance.randrange(len(whole) - 4000 if attempt % 4 == 3 else 0, len(whole))
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :])
        try:
            outcome = server.start().connect().value(agreeing)
        except Error as error:
            outcome, refusals = str(error), refusals + 1
        assert outcome == 100_000 or (path.name in outcome and "system.rebuild" in outcome), at
        server.kill()
    assert refusals > FLIPS / 2

    path.write_bytes(whole[:100] + bytes(len(whole) // 2) + whole[100 + len(whole) // 2 :])
    db = server.start().connect()
    db.run("INSERT INTO t SELECT k, note, 1 FROM t")
    with pytest.raises(Error, match=r"system\.rebuild"):
        db.value("SELECT sum(n) FROM s")
    db.run("CALL system.rebuild('s')")
    assert db.value("SELECT sum(n) FROM s") == db.value("SELECT sum(n) FROM t")


@pytest.mark.parametrize("damage", [flip, Path.unlink])
@pytest.mark.parametrize("name", ["", "'s'"])
def test_a_rebuild_gives_every_point_back_and_lets_backups_go_on(server, db, tmp_path, damage, name):
    db.run(*BOOKS, f"CREATE OR REPLACE STATE TABLE s PRIMARY KEY (who) WITH ({SUM}) AS SELECT who, n * 10 AS n FROM t")
    questions = [f"AS OF VERSION {commit} {TOTALS}" for commit in range(2, db.head() + 1)]
    answers, head = [db.rows(question) for question in questions], db.head()
    db = restart_after(server, damage)
    with pytest.raises(Error, match=r"CALL system.rebuild\("):
        db.rows(TOTALS)
    backup = ["backup", "--data", server.data, tmp_path / "backup"]
    assert "system.rebuild" in asofdb(*backup, status=1).stderr

    assert db.value(f"CALL system.rebuild({name})") == ["s"]
    assert ([db.rows(question) for question in questions], db.head(), problems(db)) == (answers, head, [])
    assert db.value("CALL system.rebuild()") == []
    assert asofdb(*backup).stdout == asofdb("verify", "--data", tmp_path / "backup").stdout


def test_a_rebuild_writes_lost_paimon_files_again(server, db):
    db.run(*BOOKS)
    shutil.rmtree(server.data / "warehouse/state/public.db/s/bucket-0")
    assert problems(db)
    assert db.value("CALL system.rebuild()") == ["s"]
    assert problems(db) == []


def test_a_register_cannot_be_rebuilt(db):
    db.run(*BOOKS)
    with pytest.raises(Error, match="t is a register"):
        db.run("CALL system.rebuild('t')")


@pytest.mark.parametrize("is_dropped", [False, True])
def test_erasures_finish_beside_a_damaged_table(server, db, is_dropped):
    db.run(*BOOKS, *["DROP STATE TABLE s"] * is_dropped)
    db = restart_after(server, flip)
    db.run("CALL system.erase('other', 'who = ''yuri-erased''', 'asked')")
    db.run("CALL system.erase('t', 'who = ''zelda-erased''', 'asked')")
    assert db.rows("SELECT is_finished FROM system.erasures") == [(True,), (True,)]
    assert traces(server.data, "yuri-erased", "zelda-erased") == []
    assert db.rows(f"AS OF VERSION 4 {TOTALS}") == [("anna", 5)]


def test_a_damaged_base_is_given_up_only_when_asked(server, db):
    db.run(*BOOKS, "CALL system.retire_history('t', now())", "INSERT INTO t VALUES ('bo', 8)")
    db = restart_after(server, flip)
    with pytest.raises(Error, match=r"cannot be derived again.*from-horizon"):
        db.run("CALL system.rebuild('s')")
    db.run(f"CREATE OR REPLACE STATE TABLE s PRIMARY KEY (who) WITH ({SUM}, 'from-horizon' = 'true') AS FROM t")
    db.run("CALL system.rebuild('s')")
    assert db.rows(TOTALS) == [("bo", 8)]
    with pytest.raises(Error, match="has lost the rows"):
        db.rows(f"AS OF VERSION {db.head() - 1} {TOTALS}")


def test_a_changed_unpublished_row_is_never_served(server, db):
    db.run(*BOOKS, "INSERT INTO t VALUES ('paid 100', 1)")
    commit = db.head()
    server.kill()
    change_tail(server.data, commit, b"paid 100", b"paid 900")
    db = server.start().connect()
    for sql in "FROM t", TOTALS, "FROM changes('t', 0)", "INSERT INTO t VALUES ('bo', 1)", "CALL system.publish('t')":
        with pytest.raises(Error, match=f"commit {commit} added to t are damaged"):
            db.rows(sql)
    assert db.value(f"SELECT sum(n) FROM t VERSION AS OF {commit - 1}") == 7
    db.run("INSERT INTO other VALUES ('bo')")


@pytest.mark.parametrize(
    "statements",
    [
        ['CREATE TABLE t ("a.b" INT, a STRUCT<b INT>)'],
        ['CREATE TABLE t (a INT[], "a.element" INT)'],
        ["CREATE TABLE t (a STRUCT<b INT>)", 'ALTER TABLE t ADD COLUMN "a.b" INT'],
        ["CREATE TABLE t (a STRUCT<b INT>, c INT)", 'ALTER TABLE t RENAME COLUMN c TO "a.b"'],
    ],
)
def test_names_that_iceberg_cannot_tell_apart_are_refused(db, statements):
    db.run(*statements[:-1])
    with pytest.raises(Error, match=r"a\.(b|element)"):
        db.run(statements[-1])
    db.run("CALL system.publish()")


def test_a_catalog_that_cannot_hold_all_text_is_refused(deployment):
    name, home = f"latin_{deployment.database.rpartition('_')[2]}", deployment.database.rpartition("/")[0]
    deployment.sql(f"CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    env = deployment.env | {"ASOFDB_CATALOG": f"{home}/{name}"}
    done = asofdb("sql", "--data", deployment.folder / "data", "-c", "SELECT 'Łukasz'", env=env, status=1)
    assert "its encoding is LATIN1" in done.stderr
    assert deployment.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", f"{home}/{name}") == [(0,)]


@pytest.mark.parametrize("is_first", [True, False])
def test_a_publication_of_the_catalogs_database_stops_nothing(deployment, is_first):
    publish = "CREATE PUBLICATION everything FOR ALL TABLES"
    if is_first:
        deployment.sql(publish)
    server = deployment.start("writer")
    if not is_first:
        deployment.sql(publish)
    server.connect().run(*BOOKS, "CALL system.erase('t', 'n = 2', 'asked')", "AS OF now() SELECT 1")
    server.stop()
    assert server.start("serve", env=deployment.env).connect().rows(TOTALS) == [("anna", 5)]
