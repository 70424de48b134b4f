"""A copy of a register keeps its order, which the state over the copy depends on."""

import pyarrow as pa
import pytest

from harness import Server

ROWS, KEYS, COMMITS = 600_000, 1000, 6


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("copies") / "data") as server:
        db = server.start().connect()
        for start in range(0, ROWS, ROWS // COMMITS):
            numbers = range(start, start + ROWS // COMMITS)
            db.ingest("events", pa.table({"k": [number % KEYS for number in numbers], "n": numbers}))
            if start < ROWS // 2:
                db.run("CALL system.publish()")
        db.run(
            f"CREATE TABLE keys AS SELECT value AS k FROM range({KEYS})", "CREATE VIEW same AS SELECT k, n FROM events"
        )
        yield db


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE copy AS SELECT * FROM events",
        "INSERT INTO copy SELECT * FROM events",
        "INSERT INTO copy SELECT * FROM same WHERE k IN (SELECT k FROM keys)",
        "INSERT INTO copy SELECT k, n FROM events JOIN keys USING (k)",
        "INSERT INTO copy SELECT * FROM events WHERE n < 250000 UNION ALL SELECT * FROM events WHERE n >= 250000",
        f"INSERT INTO copy SELECT value % {KEYS}, value FROM range({ROWS})",
    ],
)
def test_rows_keep_their_order(db, statement):
    db.run("DROP TABLE IF EXISTS copy")
    if statement.startswith("INSERT"):
        db.run("CREATE TABLE copy (k BIGINT, n BIGINT)")
    db.run(statement)
    assert db.rows("SELECT count(*), count(*) FILTER (WHERE n = _seq) FROM copy") == [(ROWS, ROWS)]


def test_ties_of_an_order_keep_it_too_and_give_the_same_state(db):
    db.run(
        "CREATE TABLE by_key AS SELECT * FROM events ORDER BY k",
        "CREATE STATE TABLE last PRIMARY KEY (k) AS SELECT * FROM by_key",
    )
    assert db.value(f"SELECT count(*) FROM last WHERE n = {ROWS - KEYS} + k") == KEYS
