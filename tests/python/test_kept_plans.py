"""A prepared key read keeps its plan, and still follows each commit, definition, right and setting."""

from uuid import UUID

import psycopg
import pytest

from harness import wait_until
from postgres_client import connect, rows

READ = "SELECT amount * 2 FROM latest WHERE id = %s"


def thrice(pg, sql: str, *parameters) -> list[tuple]:
    """The third run is the first with a kept plan."""
    first, *others = [rows(pg, sql, parameters or None, prepare=True) for _ in range(3)]
    assert others == [first, first]
    return first


def test_it_follows_commits_erasures_and_definitions(team, pg):
    db = team.db
    assert [thrice(pg, READ, key) for key in (1, 2, 9, None, 2**40)] == [[(20,)], [(40,)], [], [], []]
    db.run("INSERT INTO sales VALUES (2, 'south', NULL, 7)")
    assert thrice(pg, READ, 2) == [(14,)]
    db.run("CALL system.erase('sales', 'id = 2', 'asked')")
    assert thrice(pg, READ, 2) == []
    db.run("CREATE OR REPLACE STATE TABLE latest PRIMARY KEY (id) AS SELECT id, -amount AS amount FROM sales")
    assert thrice(pg, READ, 1) == [(-20,)]
    through_view = "SELECT n FROM shown WHERE id = %s"
    for factor in 3, 4:
        db.run(f"CREATE OR REPLACE VIEW shown AS SELECT id, amount * {factor} AS n FROM latest")
        assert thrice(pg, through_view, 1) == [(-10 * factor,)]


def test_it_follows_rights_policies_and_receipts(team):
    db = team.db
    team.add("PERSON anna", "SELECT ON latest")
    with connect(team.server, "anna", team.tokens["anna"]) as pg:
        assert thrice(pg, READ, 1) == [(20,)]
        db.run("CREATE POLICY others ON latest TO anna USING (id <> 1)")
        assert [thrice(pg, READ, key) for key in (1, 2)] == [[], [(40,)]]
        db.run("DROP POLICY others ON latest", "ALTER TABLE latest SET ('record-reads' = 'all')")
        assert thrice(pg, READ, 1) == [(20,)]
        wait_until(lambda: db.value("SELECT count(*) FROM system.reads") == 3, "each run is recorded")
        db.run("ALTER TABLE latest SET ('record-reads' = 'agents')")
        assert thrice(pg, READ, 1) == [(20,)]
        db.run("REVOKE SELECT ON latest FROM anna")
        with pytest.raises(psycopg.errors.UndefinedTable):
            rows(pg, READ, (1,), prepare=True)


def test_it_follows_settings_and_points(team, pg):
    db = team.db
    db.run(
        "CREATE SCHEMA other", "CREATE STATE TABLE other.latest PRIMARY KEY (id) AS SELECT id, 0 AS amount FROM sales"
    )
    before = db.head()
    fixed = f"WITH unused AS (FROM latest) SELECT amount FROM latest VERSION AS OF {before} WHERE id = %s"
    clock = "SELECT current_commit() FROM latest WHERE id = 1"
    hour = "SELECT date_part('hour', TIMESTAMPTZ '2026-01-01 09:00Z') FROM latest WHERE id = 1"
    assert [thrice(pg, fixed, 1), thrice(pg, clock), thrice(pg, hour)] == [[(10,)], [(before,)], [(9,)]]
    assert thrice(pg, READ, 1) == [(20,)]
    db.run("INSERT INTO sales VALUES (1, 'north', NULL, 11)")
    assert [thrice(pg, fixed, 1), thrice(pg, clock), thrice(pg, READ, 1)] == [[(10,)], [(before + 1,)], [(22,)]]
    pg.execute(f"SET as_of = {before}")
    assert thrice(pg, READ, 1) == [(20,)]
    pg.execute("RESET as_of")
    pg.execute("SET TIME ZONE 'Asia/Tokyo'")
    assert [thrice(pg, hour), thrice(pg, READ, 1)] == [[(18,)], [(22,)]]
    pg.execute("SET search_path = other")
    assert thrice(pg, READ, 1) == [(0,)]


def test_each_parameter_counts_in_each_run(db, pg):
    key = UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
    db.run(
        f"CREATE TABLE e AS SELECT 1 AS n, 'a' AS word, UUID '{key}' AS id",
        "CREATE STATE TABLE pair PRIMARY KEY (n, word) AS SELECT * FROM e",
        "CREATE STATE TABLE by_id PRIMARY KEY (id) AS SELECT * FROM e",
    )
    cases = {
        "SELECT n FROM pair WHERE word = %s AND n = %s": {("a", 1): [1], ("b", 1): [], ("a", 2): [], ("a", 1.4): []},
        "SELECT n + %s FROM pair WHERE word = 'a' AND n = %s": {(5, 1): [6], (6, 1): [7]},
        "SELECT n FROM pair WHERE word = 'a' AND n = 1 AND n < %s": {(2,): [1], (1,): []},
        "SELECT n FROM pair WHERE word = 'a' AND n = 1 LIMIT %s": {(1,): [1], (0,): []},
        "SELECT n FROM by_id WHERE id = %s": {(key,): [1], (str(key),): [1], (str(key).upper(),): [1]},
    }
    for sql, answers in cases.items():
        for parameters, expected in answers.items():
            assert thrice(pg, sql, *parameters) == [(n,) for n in expected], (sql, parameters)
