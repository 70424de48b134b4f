"""ALTER TABLE, as the server and outside readers see it, wherever the rows are kept."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pytest
from adbc_driver_manager import Error
from pyiceberg.table import StaticTable

from harness import Server, rows, wait_until
from producers import SHRUNK, assert_refused, columns_of, events_of, post_json
from readers import READERS, open_duckdb, read_with_pypaimon

LAZY = "WITH ('freshness' = '1 day')"
SERVERS = ["_commit", "_seq", "_recorded_at"]


class Database:
    """`settle` does to the rows so far what the test's parameter says."""

    def __init__(self, server: Server, way: str):
        self.server, self.way, self.env = server, way, SHRUNK if way == "shrunk" else None
        self.db = server.start(env=self.env).connect()

    def settle(self):
        if self.way == "published":
            self.db.run("CALL system.publish()")
        elif self.way != "unpublished":
            (self.server.stop if self.way == "stopped" else self.server.kill)()
            self.db = self.server.start(env=self.env).connect()
        return self.db


@pytest.fixture(params=["unpublished", "published", "killed", "stopped", "shrunk"])
def database(request, data):
    with Server(data) as server:
        yield Database(server, request.param)


def plain(table: pa.Table) -> list[dict]:
    return table.sort_by([("_commit", "ascending"), ("_seq", "ascending")]).drop_columns(SERVERS).to_pylist()


def assert_readers_see(db, expected: list[dict]):
    db.run("CALL system.publish()")
    assert events_of(db, "t") == expected
    for name, read in READERS.items():
        found = read(db.about("t", "location"))
        assert found.column_names == [*expected[0], *SERVERS], name
        assert plain(found) == expected, name


def assert_tag_shows(db, tag: str, expected: list[dict]):
    location = db.about("t", "location")
    table = StaticTable.from_metadata(location)
    snapshot = table.refs()[tag].snapshot_id
    assert events_of(db, f"t VERSION AS OF '{tag}'") == expected
    assert plain(table.scan(snapshot_id=snapshot).to_arrow()) == expected, tag
    with open_duckdb("avro", "iceberg") as duck:
        scan = duck.execute(f"SELECT * FROM iceberg_scan(?, snapshot_from_id = {snapshot})", [location])
        assert plain(scan.to_arrow_table()) == expected, tag


def test_each_point_shows_its_own_columns(database):
    db, big, money = database.db, 2**40, Decimal("1.25")
    db.run(f"CREATE TABLE t (id INT NOT NULL, note VARCHAR, ratio REAL, amount DECIMAL(4,2)) {LAZY}")
    # Each change, what it does to an earlier row, and a row to add after it.
    steps = [
        ("SET ('freshness' = '2 days')", lambda row: row, [1, "first", 0.5, money]),
        ("ADD COLUMN qty INT", lambda row: row | {"qty": None}, [2, "second", 1.5, money, 7]),
        (
            "RENAME COLUMN note TO memo",
            lambda row: {name.replace("note", "memo"): value for name, value in row.items()},
            [3, "third", None, None, 8],
        ),
        (
            "ALTER COLUMN id TYPE BIGINT, ALTER ratio SET DATA TYPE DOUBLE, ALTER amount TYPE DECIMAL(30,2)",
            lambda row: row,
            [big, "fourth", 0.1, money * 10**20, 9],
        ),
        ("DROP COLUMN memo", lambda row: {name: row[name] for name in row if name != "memo"}, [5, 2.5, money, 10]),
        ("ADD memo VARCHAR, ADD note INT", lambda row: row | {"memo": None, "note": None}, [6, 0, 0, 0, "new", 11]),
    ]
    expected, points = [], {}
    for change, alter, values in steps:
        head = db.head()
        db.run(f"ALTER TABLE t {change}")
        assert db.rows("SELECT commit, kind, tables FROM system.commits WHERE commit > ?", (head,)) == [
            (head + 1, "alter_table", ["t"])
        ]
        points[head + 1] = expected = [alter(row) for row in expected]
        row = dict(zip(columns_of(db, "t"), values, strict=True))
        post_json(database.server, "t", [row] * 12).counts()
        points[head + 2] = expected = expected + [row] * 12
        db = database.settle()
        assert events_of(db, "t") == expected, change

    for commit, then in points.items():
        assert events_of(db, f"t VERSION AS OF {commit}") == then, commit
    assert db.arrow("SELECT id, ratio FROM t VERSION AS OF 3").schema.types == [pa.int32(), pa.float32()]
    assert db.arrow("SELECT id, ratio FROM t").schema.types == [pa.int64(), pa.float64()]
    assert_refused(db, "SELECT qty FROM t VERSION AS OF 3", "qty")
    changes = db.arrow("SELECT id, memo, note FROM changes('t', 0) ORDER BY _commit")
    assert rows(changes) == [(row["id"], row["memo"], row["note"]) for row in expected]
    assert_readers_see(db, expected)

    # Statistics are by field id and in the type of their day, and must hide no row.
    for condition, ids in {
        "id = 2": {2},
        f"id >= {big}": {big},
        "memo = 'third'": set(),
        "memo IS NULL": {1, 2, 3, big, 5},
        "note IS NOT NULL": {6},
        "qty IS NULL": {1},
        "ratio > 1.0": {2, 5},
        "amount = 1.25": {1, 2, 5},
    }.items():
        assert set(db.arrow(f"SELECT id FROM t WHERE {condition}")["id"].to_pylist()) == ids, condition
        for name, read in READERS.items():
            assert set(read(db.about("t", "location"), condition)["id"].to_pylist()) == ids, (name, condition)


def test_swapped_names_keep_their_values(database):
    database.db.run(f"CREATE TABLE t (a INT, b INT) {LAZY}", "INSERT INTO t SELECT 1, 2 FROM range(100)")
    database.settle().run(
        "ALTER TABLE t RENAME a TO c, RENAME b TO a, RENAME c TO b", "INSERT INTO t (a, b) VALUES (3, 4)"
    )
    db = database.settle()
    assert db.rows("SELECT count(*), min(b) FROM t WHERE a = 2") == [(100, 1)]
    assert_readers_see(db, [{"b": 1, "a": 2}] * 100 + [{"b": 4, "a": 3}])


def test_a_nested_column_that_is_dropped_and_added_again_is_empty(database):
    kind = "STRUCT<sku VARCHAR, sizes INT[]>"
    database.db.run(
        f"CREATE TABLE t (id INT, line {kind}) {LAZY}", "INSERT INTO t VALUES (1, {sku: 'old', sizes: [1]})"
    )
    database.settle().run("ALTER TABLE t DROP line")
    database.settle().run(f"ALTER TABLE t ADD line {kind}", "INSERT INTO t VALUES (2, {sku: 'new', sizes: [2]})")
    assert_readers_see(database.settle(), [{"id": 1, "line": None}, {"id": 2, "line": {"sku": "new", "sizes": [2]}}])


def test_a_tag_shows_outside_readers_the_columns_of_its_commit(database):
    database.db.run(
        f"CREATE TABLE t (id INT, note VARCHAR) {LAZY}",
        "INSERT INTO t VALUES (1, 'old')",
        "CALL system.create_tag('at_once')",
        "INSERT INTO t VALUES (2, 'old')",
        "INSERT INTO t VALUES (3, 'old')",
    )
    database.settle().run(
        "ALTER TABLE t DROP note, RENAME id TO key, ALTER key TYPE BIGINT, ADD note INT",
        "CALL system.create_tag('no_row_since')",
        "INSERT INTO t VALUES (4, 44)",
    )
    database.settle().run("CALL system.create_tag('afterwards', at_commit => 4)")
    db = database.settle()
    assert_tag_shows(db, "at_once", [{"id": 1, "note": "old"}])
    assert_tag_shows(db, "afterwards", [{"id": 1, "note": "old"}, {"id": 2, "note": "old"}])
    altered = [{"key": key, "note": None} for key in (1, 2, 3)]
    assert_tag_shows(db, "no_row_since", altered)
    assert_readers_see(db, [*altered, {"key": 4, "note": 44}])


def test_views_and_state_tables_follow_renames_and_not_names(database):
    database.db.run(
        f"CREATE TABLE t (id INT, qty INT) {LAZY}",
        "CREATE VIEW v AS SELECT id, qty FROM t WHERE qty > 0",
        "CREATE VIEW every AS SELECT * FROM t",
        """CREATE STATE TABLE s PRIMARY KEY (id)
           WITH ('merge-engine' = 'aggregation', 'fields.qty.aggregate-function' = 'sum') AS SELECT * FROM t""",
        "INSERT INTO t VALUES (1, 10)",
    )
    database.settle().run("ALTER TABLE t RENAME qty TO pieces, ADD qty VARCHAR", "INSERT INTO t VALUES (1, 5, 'no')")
    database.settle().run("CREATE STATE TABLE later PRIMARY KEY (pieces) AS SELECT pieces, qty FROM t")
    db = database.settle()
    for view in "v", "every":
        assert db.rows(f"SELECT id, qty FROM {view} ORDER BY qty") == [(1, 5), (1, 10)]
        assert db.rows(f"SELECT id, qty FROM {view} VERSION AS OF 5") == [(1, 10)]
    assert "pieces" not in db.arrow("SELECT * FROM every").column_names
    assert db.arrow("SELECT * FROM s").to_pylist() == [{"id": 1, "qty": 15}]
    assert db.rows("SELECT * FROM later ORDER BY 1") == [(5, "no"), (10, None)]
    assert db.rows("SELECT * FROM later VERSION AS OF 5") == [(10, None)]
    db.run("CREATE VIEW young AS SELECT pieces, qty FROM t", "CALL system.publish()")
    assert db.rows("SELECT * FROM young VERSION AS OF 5") == [(10, None)]
    assert rows(read_with_pypaimon(db.about("s", "location"))) == [(1, 15)]


def test_a_view_takes_a_widened_type_and_a_feed_skips_what_overflows_its_own(database):
    database.db.run(
        f"CREATE TABLE t (id INT NOT NULL, qty INT) {LAZY}",
        "CREATE VIEW v AS SELECT id, qty + 1 AS more FROM t",
        "CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT * FROM t",
        "INSERT INTO t VALUES (1, 1)",
    )
    database.settle().run(
        "ALTER TABLE t ALTER qty TYPE BIGINT, ALTER id DROP NOT NULL",
        "INSERT INTO t VALUES (2, 5000000000), (3, 3), (NULL, 4)",
    )
    db = database.settle()
    assert db.rows("SELECT * FROM v ORDER BY id") == [(1, 2), (2, 5000000001), (3, 4), (None, 5)]
    assert db.rows("SELECT more FROM v WHERE id IS NULL") == [(5,)]
    with pytest.raises(Error, match="could not process the event of t with _commit 6"):
        db.rows("SELECT * FROM s")
    db.run("CALL system.accept_skipped('s')")
    assert db.rows("SELECT * FROM s ORDER BY id") == [(1, 1), (3, 3)]
    assert db.rows("SELECT table_name, commit, seq FROM system.skipped ORDER BY seq") == [("s", 6, 0), ("s", 6, 2)]
    db.run("CREATE OR REPLACE STATE TABLE s PRIMARY KEY (id) AS SELECT * FROM t WHERE id IS NOT NULL")
    assert db.rows("SELECT * FROM s ORDER BY id") == [(1, 1), (2, 5000000000), (3, 3)]
    assert_readers_see(db, [{"id": id, "qty": qty} for id, qty in [(1, 1), (2, 5000000000), (3, 3), (None, 4)]])


def test_a_column_that_a_definition_uses_cannot_be_dropped(server, db):
    db.run(
        "CREATE TABLE t (id INT, shown INT, filtered INT, fed INT, spare INT NOT NULL)",
        "CREATE VIEW v AS SELECT shown FROM t WHERE id IN (SELECT filtered FROM t)",
        "CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT id FROM t WHERE fed > 0",
        "ALTER TABLE t RENAME fed TO eaten",
    )
    for column, dependant in ("shown", "view v"), ("filtered", "view v"), ("eaten", "state table s"):
        assert_refused(db, f"ALTER TABLE t DROP COLUMN {column}", column, dependant)
    db.run("ALTER TABLE t DROP spare", "INSERT INTO t VALUES (1, 2, 1, 4)")
    server.kill()
    db = server.start().connect()
    assert (db.rows("SELECT * FROM v"), db.rows("SELECT * FROM s")) == ([(2,)], [(1,)])
    assert_refused(db, "ALTER TABLE t DROP eaten", "state table s")
    db.run("DROP VIEW v", "ALTER TABLE t DROP shown")
    assert db.rows("SELECT * FROM v VERSION AS OF 6") == [(2,)]


def test_what_would_change_a_stored_row_is_refused(server, db):
    db.run(
        "CREATE TABLE t (id INT, big BIGINT, amount DECIMAL(6,2))",
        "CREATE TABLE one (id INT)",
        "CREATE VIEW v AS SELECT 1 AS id",
        "CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT id FROM t",
    )
    for change, words in {
        "t ADD x INT NOT NULL": ["x", "NOT NULL"],
        "t ADD x INT DEFAULT 1": ["x", "DEFAULT"],
        "t ADD id INT": ["id"],
        't ADD "ID" INT': ["ID"],
        "t ADD _commit BIGINT": ["_commit"],
        "t ADD x INTERVAL": ["x"],
        "t ADD x INT, DROP absent": ["absent"],
        "t DROP _seq": ["_seq"],
        "one DROP id": ["at least one column"],
        "t RENAME id TO big": ["big"],
        "t RENAME id TO _seq": ["_seq"],
        "t RENAME TO one": ["one"],
        "t ALTER id TYPE DOUBLE": ["id", "CASCADE"],
        "t ALTER big TYPE INT[]": ["big", "USING"],
        "t ALTER id SET NOT NULL": ["DROP NOT NULL"],
        "t SET ('freshness' = 'soon')": ["soon"],
        "t SET ('colour' = 'red')": ["colour", "freshness"],
        "v ADD x INT": ["CREATE OR REPLACE"],
        "s ADD x INT": ["CREATE OR REPLACE"],
        "absent ADD x INT": ["absent"],
        "system.reads ADD x INT": ["system"],
    }.items():
        assert_refused(db, f"ALTER TABLE {change}", *words)
    db.run("ALTER TABLE IF EXISTS absent ADD x INT", "ALTER TABLE t ADD IF NOT EXISTS id INT, DROP IF EXISTS absent")
    assert db.head() == 4

    writer = server.connect(server.bearer(db.value("CREATE PERSON writer")))
    db.run("GRANT ALL ON t TO writer")
    assert_refused(writer, "ALTER TABLE t ADD x INT", "admin")
    db.run("ALTER TABLE t ADD x INT")
    writer.run("INSERT INTO t (id, x) VALUES (1, 2)")
    assert writer.rows("SELECT x FROM t") == [(2,)]


def test_a_script_writes_before_and_after_its_change(database):
    database.db.run(
        f"CREATE TABLE t (id INT, note VARCHAR) {LAZY}",
        "CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT id FROM t",
        """BEGIN;
           INSERT INTO t SELECT 1, 'old' FROM range(100);
           ALTER TABLE t DROP note, ADD note INT, RENAME id TO key;
           INSERT INTO t VALUES (2, 22);
           COMMIT""",
    )
    db = database.settle()
    assert (db.head(), db.rows("SELECT * FROM s ORDER BY id")) == (3, [(1,), (2,)])
    assert_readers_see(db, [{"key": 1, "note": None}] * 100 + [{"key": 2, "note": 22}])


@pytest.mark.parametrize("count", [2, 200_000], ids=["small", "staged"])
def test_a_write_that_began_before_a_change_fills_the_columns_that_it_meant(server, db, count):
    db.run(f"CREATE TABLE t (a BIGINT, b BIGINT) {LAZY}")
    other, part = server.connect(), pa.record_batch({"a": [1] * count, "b": [2] * count})

    def parts():
        yield part
        wait_until(lambda: other.value("SELECT count(*) FROM system.queries WHERE kind = 'ingest'"), "the write began")
        other.run("ALTER TABLE t DROP a, RENAME b TO a, ADD b BIGINT")
        yield part

    assert db.ingest("t", pa.RecordBatchReader.from_batches(part.schema, parts()), "append") == 2 * count
    assert db.rows("SELECT a, b, count(*) FROM t GROUP BY a, b") == [(2, None, 2 * count)]
    server.stop()
    for name, read in READERS.items():
        found = read(server.start().connect().about("t", "location"))
        server.stop()
        assert rows(found.group_by(["a", "b"]).aggregate([([], "count_all")])) == [(2, None, 2 * count)], name


def test_changes_at_once_lose_no_column(server, db):
    db.run("CREATE TABLE t (id INT)")

    def add(client, name):
        try:
            client.run(f"ALTER TABLE t ADD {name} INT")
        except Error as error:
            return "run it again" in str(error) and add(client, name)
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(add, [server.connect() for _ in "abcd"], "abcd"))
    db.run("INSERT INTO t (a, b, c, d) VALUES (1, 2, 3, 4)")
    assert_readers_see(
        db, [{name: dict(zip("abcd", range(1, 5), strict=True)).get(name) for name in columns_of(db, "t")}]
    )


def test_a_subscription_keeps_its_columns(server, db):
    db.run("CREATE TABLE t (id INT, note VARCHAR)", "INSERT INTO t VALUES (1, 'a')")
    with server.connect().adbc.cursor() as cursor:
        cursor.execute("SUBSCRIBE SELECT id, note FROM changes('t', 0)")
        batches = (batch.to_pylist() for batch in cursor.fetch_record_batch() if batch.num_rows)
        assert next(batches) == [{"id": 1, "note": "a"}]
        db.run("ALTER TABLE t RENAME note TO memo, ADD note INT", "INSERT INTO t VALUES (2, 'b', 9)")
        assert next(batches) == [{"id": 2, "note": "b"}]
        cursor.adbc_cancel()


def test_comments_and_listings_follow_the_point(server, db):
    db.run(
        "CREATE TABLE t (id INT, a INT, b INT)",
        "COMMENT ON COLUMN t.a IS 'Of a'",
        "COMMENT ON COLUMN t.b IS 'Of b'",
        "ALTER TABLE t RENAME a TO c, DROP b, ADD b VARCHAR, ADD a DATE, SET ('freshness' = '1 hour')",
    )
    listing = """SELECT column_name, comment FROM information_schema.columns
                 WHERE table_name = 't' AND length(column_name) = 1 ORDER BY ordinal_position"""
    assert db.rows(listing) == [("c", "Of a"), ("b", None), ("a", None)]
    assert db.about("t", "freshness") == "1 hour"
    db.run("SET as_of = 3")
    assert db.rows(listing) == [("a", "Of a"), ("b", "Of b")]
    assert columns_of(db, "t") == dict.fromkeys(["id", "a", "b"], "INTEGER")
    assert db.about("t", "freshness") == "1 minute"
