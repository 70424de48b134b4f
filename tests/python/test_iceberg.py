"""The published files, as other engines see them."""

import json
import math
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import IsNaN
from pyiceberg.table import StaticTable

from harness import INLINE_BYTES_MAX, Server, rows, wait_until
from readers import READERS, open_catalog, read_with_duckdb, read_with_pyiceberg
from samples import every_type, with_clock_as_text

each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def publish(db, table):
    db.run("CALL system.publish()")
    return db.about(table, "location")


def ids(table):
    return sorted(table["id"].to_pylist())


def assert_same(found, expected):
    """Readers differ in offset widths and the names of nested fields, so values are compared, not layouts."""
    found = found.sort_by("id")
    assert found.column_names == expected.column_names
    assert rows(found[:3]) == rows(expected[:3])
    for name in expected.column_names:
        assert found[name].cast(expected[name].type).equals(expected[name]), name


@pytest.mark.parametrize("count", [3, 15_000], ids=["small", "staged"])
def test_every_type_reads_back_equal(server, db, count):
    sent = every_type(count)
    assert (sent.nbytes > INLINE_BYTES_MAX) == (count > 3)
    db.ingest("t", sent)
    recorded_at = db.value("SELECT committed_at FROM system.commits")
    expected = sent.append_column("_commit", pa.repeat(1, count)).append_column("_seq", sent["id"])
    expected = expected.append_column("_recorded_at", pa.repeat(recorded_at, count))
    assert_same(db.arrow("SELECT * FROM t"), expected)

    location = publish(db, "t")
    assert_same(db.arrow("SELECT * FROM t"), expected)
    server.stop()
    expected = with_clock_as_text(expected)
    assert_same(read_with_duckdb(location), expected)
    # pyiceberg turns a NULL list of structs into an empty one, whoever wrote it. DuckDB has just seen the NULL.
    lines = pa.array([value or [] for value in sent["lines"].to_pylist()], sent["lines"].type)
    assert_same(read_with_pyiceberg(location), expected.set_column(sent.column_names.index("lines"), "lines", lines))


@each_reader
def test_small_and_staged_commits_keep_their_order(db, read):
    sizes, start = [2, 200_000, 3, 1], 0
    for size in sizes:
        db.ingest("t", pa.table({"id": range(start, start + size)}))
        start += size
    found = read(publish(db, "t")).sort_by([("_commit", "ascending"), ("_seq", "ascending")])
    assert found["id"].to_pylist() == list(range(start))
    assert found["_commit"].to_pylist() == [commit for commit, size in enumerate(sizes, 1) for _ in range(size)]


class TestFiltersLoseNoRows:
    """Bounds that are too narrow make a reader skip a file that holds a match."""

    ROWS = 140_000
    # Longer than Parquet keeps in statistics, and alike for all of that length.
    LOW, MIDDLE, HIGH, HIGHEST = "a" * 100 + "1", "m" * 100, "z" * 100 + "9", "\U0010ffff" * 40

    @pytest.fixture(scope="class")
    @classmethod
    def published(cls, tmp_path_factory):
        # The extremes are in the last row group, and the first has a short minimum, which is stored exactly.
        text = ["b"] + [cls.MIDDLE] * (cls.ROWS - 3) + [cls.LOW, cls.HIGH]
        amount = [Decimal("1.00")] * (cls.ROWS - 2) + [Decimal("-1.28"), Decimal("-99999999999999999999.99")]
        ratio = [1.0] * (cls.ROWS - 2) + [math.nan, -2.5]
        schema = pa.schema({"id": pa.int64(), "words": pa.string(), "amount": pa.decimal128(22, 2), "ratio": "double"})
        large = pa.table([range(cls.ROWS), text, amount, ratio], schema=schema)
        small = pa.table([[-1, -2], [cls.HIGHEST, None], [Decimal("-0.01"), None], [math.nan, None]], schema=schema)
        with Server(tmp_path_factory.mktemp("filters") / "data") as server:
            db = server.start().connect()
            for table in large, small:
                db.ingest("t", table.to_reader(max_chunksize=10_000))
                location = publish(db, "t")
            files = StaticTable.from_metadata(location).scan().plan_files()
            assert max(pq.read_metadata(task.file.file_path).num_row_groups for task in files) > 1
            yield db, location

    @pytest.mark.parametrize(
        ("condition", "expected"),
        [
            pytest.param(f"words = '{LOW}'", [ROWS - 2], id="least-string"),
            pytest.param("words < 'b'", [ROWS - 2], id="below-a-string"),
            pytest.param(f"words = '{HIGH}'", [ROWS - 1], id="greatest-string"),
            pytest.param(f"words >= '{HIGH}'", [-1, ROWS - 1], id="above-a-string"),
            pytest.param(f"words = '{HIGHEST}'", [-1], id="string-with-no-short-upper-bound"),
            ("words IS NULL", [-2]),
            ("amount < 0.00", [-1, ROWS - 2, ROWS - 1]),
            ("amount = -1.28", [ROWS - 2]),
            ("amount = -0.01", [-1]),
            ("amount <= -99999999999999999999.99", [ROWS - 1]),
            ("ratio < 0.0", [ROWS - 1]),
            ("_commit = 2", [-2, -1]),
        ],
    )
    def test_condition(self, published, condition, expected):
        db, location = published
        assert ids(db.arrow(f"SELECT id FROM t WHERE {condition}")) == expected
        for name, read in READERS.items():
            assert ids(read(location, condition)) == expected, name

    def test_nan(self, published):
        db, location = published
        expected = [-1, self.ROWS - 2]
        assert ids(read_with_pyiceberg(location, IsNaN("ratio"))) == expected
        # In SQL, NaN is above every number.
        for condition in "isnan(ratio)", "ratio > 100":
            assert ids(db.arrow(f"SELECT id FROM t WHERE {condition}")) == expected, condition
            assert ids(read_with_duckdb(location, condition)) == expected, condition


def test_each_snapshot_is_version_2_and_names_its_commit(db):
    db.run("CREATE TABLE t (id BIGINT NOT NULL, note VARCHAR) WITH ('freshness' = '1 day')")
    commits = []
    for number in range(3):
        db.run(f"INSERT INTO t (id) VALUES ({number})")
        commits.append(db.head())
        location = publish(db, "t")
        assert db.about("t", "published_commit") == commits[-1]

    table = StaticTable.from_metadata(location)
    assert table.format_version == 2
    assert [table.schema().find_field(name).required for name in ("id", "note")] == [True, False]
    snapshots = {int(snapshot.summary["asofdb.commit"]): snapshot for snapshot in table.snapshots()}
    assert snapshots[commits[-1]] == table.current_snapshot()
    for count, commit in enumerate(commits, 1):
        assert ids(table.scan(snapshot_id=snapshots[commit].snapshot_id).to_arrow()) == list(range(count))
        assert snapshots[commit].summary["total-records"] == str(count)


def test_publishing_again_changes_nothing(db):
    db.ingest("t", pa.table({"id": [1]}))
    assert publish(db, "t") == publish(db, "t")
    assert db.head() == 1


def test_freshness_publishes_by_itself(db):
    db.run(
        "CREATE TABLE patient (id BIGINT) WITH ('freshness' = '1 day')",
        "CREATE TABLE eager (id BIGINT) WITH ('freshness' = '1 second')",
        "BEGIN; INSERT INTO patient VALUES (1); INSERT INTO eager VALUES (2); COMMIT",
    )
    wait_until(lambda: db.about("eager", "published_commit") == 3, "the register is published")
    assert ids(read_with_pyiceberg(db.about("eager", "location"))) == [2]
    assert (db.about("patient", "published_commit") or 0) < 3


@each_reader
def test_an_empty_register_has_its_columns(db, read):
    db.run("CREATE TABLE t (id BIGINT)")
    found = read(publish(db, "t"))
    assert (found.num_rows, found.column_names) == (0, ["id", "_commit", "_seq", "_recorded_at"])


def test_odd_names_get_their_own_files_inside_the_warehouse(server, db):
    names = ["Mixed Case", "mixed case", "a.b", "../up", "a/b", "50% #1?", "it's", "zürich 東京", "*"]
    for number, name in enumerate(names):
        db.ingest(name, pa.table({"id": [number], "Odd name.1": ["x"]}))
    locations = [publish(db, name) for name in names]
    server.stop()

    catalog = open_catalog(server.data)
    for number, (name, location) in enumerate(zip(names, locations, strict=True)):
        assert Path(location).resolve().is_relative_to(server.data.resolve() / "warehouse")
        assert catalog.load_table(("public", name)).metadata_location == f"file://{location}"
        for reader, read in READERS.items():
            assert rows(read(location).select(["id", "Odd name.1"])) == [(number, "x")], (name, reader)


def test_a_schema_is_a_namespace(server, db):
    db.run("CREATE SCHEMA shop", "CREATE TABLE shop.t AS SELECT 1 AS id", "CREATE TABLE t AS SELECT 2 AS id")
    server.stop()
    catalog = open_catalog(server.data)
    assert sorted(catalog.list_namespaces()) == [("public",), ("shop",)]
    assert [ids(catalog.load_table(name).scan().to_arrow()) for name in ("shop.t", "public.t")] == [[1], [2]]


def test_a_name_that_is_dropped_and_used_again_is_a_new_table(server, db):
    db.run("CREATE TABLE t AS SELECT 1 AS id")
    old = publish(db, "t")
    db.run("DROP TABLE t", "CALL system.publish()")
    assert not open_catalog(server.data).table_exists("public.t")

    db.run("CREATE TABLE t AS SELECT 'new' AS word, 2 AS id")
    new = publish(db, "t")
    assert db.rows("SELECT id FROM t VERSION AS OF 1") == [(1,)]
    server.stop()
    assert open_catalog(server.data).load_table("public.t").metadata_location == f"file://{new}"
    assert StaticTable.from_metadata(old).metadata.table_uuid != StaticTable.from_metadata(new).metadata.table_uuid
    for name, read in READERS.items():
        assert rows(read(new).select(["word", "id"])) == [("new", 2)], name
        assert ids(read(old)) == [1], name


def test_tags_on_a_quiet_register_add_no_snapshot(db):
    db.run("CREATE TABLE t AS SELECT 1 AS n", "CALL system.publish()", "CREATE TABLE other (n INT)")
    db.run(*(f"CALL system.create_tag('tag{number}')" for number in range(40)))
    table = StaticTable.from_metadata(db.about("t", "location"))
    assert (len(table.refs()), len(table.snapshots())) == (41, 1)


def test_no_version_of_the_metadata_lacks_a_tag_that_the_one_before_had(db, data):
    db.run("CREATE TABLE t AS SELECT 1 AS n", *[f"CALL system.create_tag('day_{day}')" for day in range(4)])
    db.run("INSERT INTO t VALUES (2)", "CALL system.publish()")
    versions = sorted(data.glob("warehouse/registers/*-t/metadata/*.metadata.json"))
    assert [len(json.loads(path.read_text())["refs"]) - 1 for path in versions] == [1, 2, 3, 4, 4]


@pytest.mark.parametrize("name", ["a#b", "a?b", "a b%20c"])
def test_the_data_folder_may_have_signs_that_mean_something_in_a_url(tmp_path, name):
    with Server(tmp_path / name) as server:
        db = server.start().connect()
        db.run("CREATE TABLE t AS SELECT 1 AS n", "CALL system.publish()")
        assert open_catalog(server.data).load_table("public.t").scan().to_arrow()["n"].to_pylist() == [1]


def test_a_filter_on_a_time_finds_its_rows_in_files_that_have_it_as_text(db):
    db.run("CREATE TABLE t (at TIME, digit DECIMAL(1,0))")
    times = ["09:14", "09:14:00.5", "09:14:00.000001", "09:14:00.499999", "23:59:59.999999", "00:00"]
    for place, time in enumerate(times):
        db.run(f"INSERT INTO t VALUES ('{time}', {place})", *["CALL system.publish()"] * (place % 2))
    for sign in ["<", "=", ">="]:
        for time in times:
            found = db.rows(f"SELECT digit FROM t WHERE at {sign} TIME '{time}' AND digit < 9 ORDER BY 1")
            each = ", ".join(f"({place}, TIME '{own}')" for place, own in enumerate(times))
            assert found == db.rows(f"SELECT n FROM (VALUES {each}) v (n, at) WHERE at {sign} TIME '{time}' ORDER BY 1")
    assert [str(time) for time in db.rows("SELECT min(at), max(at) FROM t")[0]] == ["00:00:00", "23:59:59.999999"]
