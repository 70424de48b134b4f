"""What SHOW CREATE gives makes the same table, on any connection that it is shown on."""

import pytest


def contents(db, name):
    return db.rows(f"DESCRIBE {name}"), db.rows(f"SELECT * FROM {name} ORDER BY ALL")


def assert_is_made_again(db, kind, name):
    before, definition = contents(db, name), db.rows(f"SHOW CREATE {kind} {name}")[0][-1]
    assert before[1], "an empty table would prove little"
    db.run(f"DROP {kind} {name}", definition)
    assert contents(db, name) == before, definition
    return definition


DERIVED = pytest.mark.parametrize(
    ("kind", "create"), [("VIEW", "CREATE VIEW {} AS"), ("TABLE", "CREATE STATE TABLE {} PRIMARY KEY (id) AS")]
)


@DERIVED
@pytest.mark.parametrize(("made_in", "shown_in"), [("Europe/Oslo", "UTC"), ("UTC", "Asia/Tokyo")])
def test_it_keeps_the_time_zone(db, kind, create, made_in, shown_in):
    db.run("CREATE TABLE t (id INT, at TIMESTAMPTZ)", "INSERT INTO t VALUES (1, '2026-07-01 23:30Z')")
    db.run(f"SET TIME ZONE '{made_in}'", f"{create.format('days')} SELECT id, at::DATE AS day FROM t")
    db.run(f"SET TIME ZONE '{shown_in}'")
    assert f"'time-zone' = '{made_in}'" in assert_is_made_again(db, kind, "days")


@DERIVED
@pytest.mark.parametrize(("made_in", "shown_in"), [("sales", "public"), ("public", "sales")])
def test_it_keeps_the_default_schema(db, kind, create, made_in, shown_in):
    db.run("CREATE SCHEMA sales", "CREATE TABLE sales.t AS SELECT 1 AS id", "CREATE TABLE public.t AS SELECT 2 AS id")
    db.run(f"SET schema = '{made_in}'", f"{create.format('ids')} SELECT id FROM t", f"SET schema = '{shown_in}'")
    assert_is_made_again(db, kind, f"{made_in}.ids")


@DERIVED
@pytest.mark.parametrize(
    "query", ["SELECT * FROM t WHERE t.a > 0", "SELECT id, a - b AS gap, x.\"order\" FROM changes('t') AS x"]
)
def test_it_follows_later_changes_of_a_register(db, kind, create, query):
    db.run('CREATE TABLE t (id INT, a INT, b INT, "order" VARCHAR)', "INSERT INTO t VALUES (1, 5, 2, 'x')")
    db.run(f"{create.format('derived')} {query}")
    db.run('ALTER TABLE t RENAME a TO c, RENAME b TO a, RENAME c TO b, RENAME "order" TO "from", ADD extra INT')
    db.run("ALTER TABLE t ALTER id TYPE BIGINT", "INSERT INTO t VALUES (2, 9, 1, 'y', 7)")
    assert_is_made_again(db, kind, "derived")


def test_a_register_of_any_columns(db):
    columns = '"constraint" INT NOT NULL, "a b" DECIMAL(9,3)[], tags MAP(VARCHAR, INT), at STRUCT<"X" TIMESTAMPTZ>'
    db.run(f"CREATE TABLE t ({columns})")
    before, definition = db.rows("DESCRIBE t"), db.rows("SHOW CREATE TABLE t")[0][-1]
    db.run("DROP TABLE t", definition)
    assert db.rows("DESCRIBE t") == before
