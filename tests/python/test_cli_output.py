"""asofdb sql --output, checked by other readers and by loading it back."""

import json
import os
import pty
import re
import signal
import subprocess
from datetime import date, datetime, time
from decimal import Decimal

import duckdb
import fastavro
import openpyxl
import pyarrow.parquet as pq
import pytest

from harness import BINARY, DEADLINE_SECONDS, asofdb, environment, rows, wait_until
from loading import Loader, assert_says

FORMATS = ["parquet", "csv", "jsonl", "avro", "xlsx"]
VALUES = {
    "BOOLEAN": ["true", "false"],
    "INTEGER": ["-7", "2147483647"],
    "BIGINT": ["1", "9007199254740993"],
    "REAL": ["0.1", "'-Infinity'"],
    "DOUBLE": ["'0.30000000000000004'", "'1e300'"],
    "DECIMAL(38,4)": ["-1.5", "'1234567890123456789012.3456'"],
    "VARCHAR": ["'=1+1'", "' Zürich, \"x\"_x000D_' || chr(13) || chr(10) || chr(1)"],
    "BYTEA": ["X'00ff'", "X'61'"],
    "DATE": ["'9999-12-31'", "'1899-12-31'"],
    "TIME": ["'13:45:10.5'", "'23:59:59.999999'"],
    "TIMESTAMP": ["'2024-02-29 13:45:10.123'", "'2024-02-29 13:45:10.000001'"],
    "TIMESTAMPTZ": ["'2024-02-29 13:45:10+01:00'", "'1960-01-01 00:00:00.000001Z'"],
    "JSON": ["'{\"a\": [1.5, null]}'", "'\"text\"'"],
    "UUID": ["'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "NULL"],
    "VARCHAR[]": ["['a', NULL]", "[]"],
    "STRUCT<a INTEGER, b DATE[]>": ["{'a': 1, 'b': [DATE '2024-01-01']}", "{'a': NULL, 'b': NULL}"],
    "MAP(VARCHAR, INTEGER)": ["MAP {'a': 1}", "MAP {'b': 2, 'c': NULL}"],
}
COLUMNS = ", ".join(f"c{place} {kind}" for place, kind in enumerate(VALUES))
EVERY_TYPE = "SELECT * EXCLUDE (_commit, _seq, _recorded_at) FROM every_type ORDER BY _seq"
MANY = "SELECT value AS n, 'row ' || value AS note, [value] AS list FROM generate_series(1, {})"


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    for loader in Loader.start(tmp_path_factory.mktemp("output")):
        lines = [*zip(*VALUES.values(), strict=True), ["NULL"] * len(VALUES)]
        values = ", ".join(f"({', '.join(line)})" for line in lines)
        loader.db.run(f"CREATE TABLE every_type ({COLUMNS})", f"INSERT INTO every_type VALUES {values}")
        yield loader


@pytest.fixture
def write(loader, tmp_path):
    def write(sql, kind):
        printed = asofdb("sql", "--data", loader.server.data, "-c", sql, "-o", f"out.{kind}", cwd=tmp_path).stdout
        assert printed.endswith(f" to out.{kind}.\n")
        return tmp_path / f"out.{kind}"

    return write


@pytest.fixture
def refused(loader, tmp_path):
    def refused(sql, kind):
        """The file that was there stays, and no other is left."""
        (file := tmp_path / f"out.{kind}").write_text("before")
        done = asofdb("sql", "--data", loader.server.data, "-c", sql, "-o", file, status=1)
        assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "before")
        return done.stderr

    return refused


def sheet_rows(path):
    return list(openpyxl.load_workbook(path).active.values)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_type_loads_back(loader, write, kind):
    file = write(f"SET time_zone = 'Asia/Tokyo'; {EVERY_TYPE}", kind)
    assert loader.rows(file.read_bytes(), into=COLUMNS, name=file.name) == loader.db.rows(EVERY_TYPE)


@pytest.mark.parametrize("kind", FORMATS)
def test_many_rows_make_the_same_register(loader, write, kind):
    sql = "SELECT n, note, n * 0.25 AS part, DATE '2024-01-01' + n::INT AS day FROM ({}) ORDER BY n"
    sql = sql.format(MANY.format(20_000))
    assert loader.rows(write(sql, kind).read_bytes(), name=f"a.{kind}") == sorted(loader.db.rows(sql))


@pytest.mark.parametrize("kind", FORMATS)
def test_no_rows(loader, write, kind):
    assert loader.rows(write(f"{EVERY_TYPE} LIMIT 0", kind).read_bytes(), into=COLUMNS, name=f"a.{kind}") == []


def test_pyarrow_and_fastavro_read_every_type(loader, write):
    expected = loader.db.rows(EVERY_TYPE)
    assert rows(pq.read_table(write(EVERY_TYPE, "parquet"))) == expected
    with write(EVERY_TYPE, "avro").open("rb") as file:
        found = [tuple(record.values()) for record in fastavro.reader(file)]
    assert found == [(*row[:-1], row[-1] and dict(row[-1])) for row in expected]


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_duckdb_reads_them(write, kind):
    file = write(MANY.format(20_000), kind)
    assert duckdb.sql(f"SELECT count(DISTINCT note), sum(n) FROM '{file}'").fetchall() == [(20_000, 200_010_000)]


def test_lists_that_are_cut_from_a_larger_batch(write):
    with write(MANY.format(100) + " LIMIT 2 OFFSET 50", "avro").open("rb") as file:
        assert [record["list"] for record in fastavro.reader(file)] == [[51], [52]]


def test_json_keeps_nan_and_the_order_of_columns(write):
    file = write("SELECT 'NaN'::DOUBLE AS z, '{\"k\": 1}'::JSON AS a, 0.10 AS m, NULL AS b", "jsonl")
    assert list(json.loads(file.read_text(), parse_float=Decimal).items()) == [
        ("z", "NaN"),
        ("a", {"k": 1}),
        ("m", Decimal("0.10")),
        ("b", None),
    ]


def test_a_sheet_has_as_text_what_it_would_round_or_run(write):
    file = write(EVERY_TYPE, "xlsx")
    header, plain, awkward, nulls = sheet_rows(file)
    assert header == tuple(f"c{place}" for place in range(len(VALUES)))
    assert plain[:8] == (True, -7, 1, 0.1, 0.1 + 0.2, -1.5, "=1+1", r"\x00ff")
    moments = (date(9999, 12, 31), time(13, 45, 10, 500000), datetime(2024, 2, 29, 13, 45, 10, 123000))
    assert (plain[8].date(), *plain[9:12]) == (*moments, "2024-02-29T12:45:10Z")
    assert awkward[2:6] == ("9007199254740993", "-inf", 10**300, "1234567890123456789012.3456")
    assert awkward[8:11] == ("1899-12-31", "23:59:59.999999", "2024-02-29T13:45:10.000001")
    assert set(nulls) == {r"\N", None}
    assert openpyxl.load_workbook(file).active["G2"].data_type == "s"


@pytest.mark.parametrize("kind", FORMATS)
def test_types_that_only_results_have(loader, write, kind):
    file = write("SELECT 1::SMALLINT AS a, NULL AS b, [NULL] AS c, length('ab') AS d, X'' AS e", kind)
    found = loader.rows(file.read_bytes(), into="a INT, b INT, c INT[], d INT, e BYTEA", name=file.name)
    assert found == [(1, None, [None], 2, b"")]


def test_an_interval_is_text_where_that_is_a_type(write):
    assert sheet_rows(write("SELECT INTERVAL '1 day' AS span", "xlsx")) == [("span",), ("1 days",)]


@pytest.mark.parametrize(
    ("sql", "kind", "cause"),
    [
        *[("SELECT 1 / (30000 - value) AS n FROM generate_series(1, 30000)", kind, "zero") for kind in FORMATS],
        ("SELECT * FROM nothing", "csv", "nothing"),
        ("SELECT INTERVAL '1 day' AS span", "parquet", "Column span has the type"),
        ("SELECT INTERVAL '1 day' AS span", "avro", "Column span has the type"),
        ("SELECT count(*) FROM every_type", "avro", "Rename it with AS"),
        ("SELECT MAP {1: 2} AS pairs", "avro", "the keys of Avro's maps are text"),
        ('SELECT 1 AS a, 2 AS "A"', "jsonl", "two columns named A"),
        ("SELECT repeat('😀', 16384) AS long", "xlsx", "In row 1, column long has more than the 32,767"),
        (r"SELECT '\N' AS only_one", "xlsx", "marks a row of NULLs"),
        ("SELECT true AS yes FROM generate_series(1, 1048576)", "xlsx", "A sheet holds 1048575 rows"),
        ("SET time_zone = 'UTC'", "csv", "gives no rows"),
        ("SUBSCRIBE SELECT c0 FROM changes('every_type', 0)", "csv", "does not end"),
        ("", "csv", "needs a query"),
        ("SELECT 1", "txt", "End it in .parquet"),
    ],
)
def test_a_failure_leaves_the_old_file(refused, sql, kind, cause):
    assert cause in refused(sql, kind)


def test_a_place_that_cannot_be_written_stops_the_script_before_it_runs(loader, tmp_path):
    head, script = loader.db.head(), "CREATE TABLE never (id INT); SELECT 1"
    (tmp_path / "folder.csv").mkdir()
    for name in "missing/out.csv", "folder.csv":
        assert_says(
            asofdb("sql", "--data", loader.server.data, "-c", script, "-o", tmp_path / name, status=1).stderr, name
        )
    assert loader.db.head() == head


def test_a_file_keeps_its_mode_and_its_link(write, tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (tmp_path / "out.csv").symlink_to(real)
    assert write("SELECT 1 AS a", "csv").is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("a\n1\n", 0o600)


def test_a_terminal_shows_progress_and_ctrl_c_leaves_nothing(loader, tmp_path):
    screen, terminal = pty.openpty()
    command = [BINARY, "sql", "--data", loader.server.data, "-c", MANY.format(10**12), "-o", tmp_path / "out.parquet"]
    with subprocess.Popen(command, env=environment({"TERM": "xterm"}), stderr=terminal) as process:
        try:
            wait_until(lambda: re.search(rb"\d,\d{3} rows", os.read(screen, 4096)), "it shows the first rows")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE_SECONDS) == 1
    os.close(screen)
    os.close(terminal)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("form", ["table", "csv", "json"])
def test_an_instant_from_before_standard_time_stays_exact(data, form):
    times = "(VALUES (TIMESTAMPTZ '1850-01-01 00:00Z'), ('1950-01-01 00:00Z'), (NULL)) AS times (t)"
    sql = f"SET TIME ZONE 'Europe/Berlin'; SELECT t, [t] AS listed, {{'t': t}} AS nested FROM {times}"
    printed = asofdb("sql", "--data", data, "--format", form, "-c", sql).stdout
    found = re.findall(r"\d{4}-[-\dT:+Z]+", printed)
    assert found == ["1850-01-01T00:00:00Z"] * 3 + ["1950-01-01T01:00:00+01:00"] * 3
