"""The real Flight SQL JDBC driver: examples/Jdbc.java, metadata, types, parameters, batches and transactions."""

import re
import subprocess
from collections.abc import Iterator
from datetime import UTC, date, datetime, time
from decimal import Decimal
from select import select
from urllib.parse import urlencode

import pyarrow as pa
import pytest

import harness
from harness import DEADLINE_SECONDS, ROOT, Certificate, Server, asofdb, environment, wait_until
from peers import need

EXAMPLE = ROOT / "examples/Jdbc.java"
OPENS = "--add-opens=java.base/java.nio=ALL-UNNAMED"
MORNING = datetime(2026, 7, 1, 9, 30, tzinfo=UTC)


def run(*command, env=None) -> str:
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tell_the_credit_story(server: Server) -> None:
    asofdb("sql", "--data", server.data, "-f", ROOT / "examples/credit.sql")


def test_the_example_compiles(tmp_path):
    _, javac = need("jdk")
    run(javac, "-Xlint:all", "-Werror", "-d", tmp_path, EXAMPLE)
    assert (tmp_path / "Jdbc.class").is_file()


def test_its_queries_take_the_types_that_it_binds(server, db):
    """JDBC binds strictly to the announced types. ADBC can check those without the jar."""
    tell_the_credit_story(server)
    owed, commit_of = re.findall(r'"([^"\n]*SELECT [^"\n]*)"', EXAMPLE.read_text())
    with db.adbc.cursor() as cursor:
        assert cursor.adbc_prepare(commit_of).types == [pa.string()]
        assert cursor.adbc_prepare(owed).types == [pa.int64(), pa.string()]
    assert db.value(owed, (db.value(commit_of, ("that_morning",)), "acme")) == Decimal(12_000)


@pytest.mark.parametrize("is_tls", [False, True], ids=["plain", "tls"])
def test_the_example_runs(data, certificate, is_tls):
    (java, _), [jar] = need("jdk"), need("flight-sql-jdbc")
    with Server(data, certificate if is_tls else None) as server:
        tell_the_credit_story(server.start())
        env = {"ASOFDB_URL": server.url, "ASOFDB_TOKEN": server.token}
        env |= {"ASOFDB_TLS_CA": str(certificate.ca)} if is_tls else {}
        printed = run(java, OPENS, "-cp", jar, EXAMPLE, env=env)
    assert {"TABLE balance", "That morning, acme owed 12000.00"} <= set(printed.splitlines())


class Jdbc:
    """A running JdbcClient.java. Rows come as one text, with | between cells and ; between rows."""

    def __init__(self, process: subprocess.Popen):
        self.process = process

    def ask(self, *parts: str) -> str:
        print(*parts, sep="\t", file=self.process.stdin, flush=True)
        assert select([self.process.stdout], [], [], DEADLINE_SECONDS)[0], f"no answer to {parts}"
        return self.process.stdout.readline().removesuffix("\n")

    def do(self, *parts: str) -> None:
        assert self.ask(*parts) == "ok"

    def connect(self, server: Server, **settings) -> str:
        login = {} if "password" in settings else {"token": server.token}
        query = urlencode(login | {"useEncryption": str(bool(server.certificate)).lower()} | settings)
        return self.ask("connect", f"jdbc:arrow-flight-sql://{server.url.partition('://')[2]}/?{query}")

    def sql(self, sql: str, *values: str) -> str:
        prepared = self.ask("prepare", sql)
        return self.ask("execute", *values) if prepared == "ok" else prepared

    def check(self, script: dict[tuple[str, ...], str]) -> None:
        """Runs each statement with its values. Any refusal will do for "refused"."""
        answers = {step: self.sql(*step) for step in script}
        assert {step: got for step, got in answers.items() if script[step] not in [got, got.partition(":")[0]]} == {}


def jvm(zone: str) -> Iterator[Jdbc]:
    (java, _), [jar] = need("jdk"), need("flight-sql-jdbc")
    options = [OPENS, f"-Duser.timezone={zone}", "-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]
    command = [java, *options, "-cp", jar, ROOT / "tests/python/JdbcClient.java"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        yield Jdbc(process)
        process.kill()


@pytest.fixture(scope="module")
def utc_jvm():
    yield from jvm("UTC")


@pytest.fixture(scope="module")
def oslo_jvm():
    yield from jvm("Europe/Oslo")


@pytest.fixture
def jdbc(utc_jvm, server):
    assert utc_jvm.connect(server) == "ok"
    yield utc_jvm
    utc_jvm.ask("close")


@pytest.fixture
def oslo(oslo_jvm, server):
    assert oslo_jvm.connect(server) == "ok"
    yield oslo_jvm
    oslo_jvm.ask("close")


def test_the_driver_cuts_no_parameter_and_keeps_its_settings(jdbc, db):
    db.run("CREATE TABLE t (qty INT, id BIGINT, opens TIME)", "INSERT INTO t (qty) VALUES (7)")
    jdbc.check({
        ("SELECT qty * ? FROM t", "double 0.5"): "3.5",
        ("SELECT qty * ? FROM t", "decimal 0.5"): "3.5",
        ("SELECT sum(qty) * ? FROM t", "double 0.5"): "3.5",
        ("SELECT qty / ? FROM t", "int 2"): "3",
        ("SELECT qty + ? FROM t", "long 9007199254740993"): "refused",
        ("SELECT qty FROM t WHERE qty = ?", "int 7"): "7",
        ("SELECT qty FROM t WHERE qty = ?", "double 7.5"): "no row",
        ("SELECT qty FROM t WHERE qty = ?", "long 4294967303"): "no row",
        ("INSERT INTO t (qty) VALUES (?)", "long 5000000000"): "refused",
        ("INSERT INTO t (qty) VALUES (?)", "double 1.5"): "refused",
        ("INSERT INTO t (qty) VALUES (?)", "int 8"): "wrote 1",
        ("INSERT INTO t (id) VALUES (?)", "long 9007199254740993"): "wrote 1",
        ("INSERT INTO t (opens) VALUES (?)", "time 12:34:56"): "wrote 1",
        ("SELECT concat_ws(' ', max(qty), max(id), max(opens)) FROM t",): "8 9007199254740993 12:34:56",
        ("SET as_of = 2",): "wrote 0",
        ("SELECT count(*) FROM t",): "1",
    })  # fmt: skip


def test_parameters_take_their_types_from_their_use(jdbc, db):
    db.run(
        "CREATE TABLE t (sku VARCHAR, qty INT, r DOUBLE, price DECIMAL(20,2))",
        "INSERT INTO t VALUES ('bolt', 7, 1.256, 1.50), ('bolt', 1, 0, 0), ('nut', 2, 0, 0)",
    )
    large = "decimal 12345678901234567.89"
    jdbc.check({
        ("SELECT sku FROM t GROUP BY sku HAVING count(*) > ?", "int 1"): "bolt",
        ("SELECT sku FROM t GROUP BY sku HAVING count(*) > ?", "long 2"): "no row",
        ("SELECT coalesce(?, qty) FROM t WHERE qty = 7", "int 5"): "5",
        ("SELECT coalesce(?, qty) FROM t WHERE qty = 7", "double 0.5"): "0.5",
        ("SELECT coalesce(?, qty) FROM t WHERE qty = 7", "null"): "7",
        ("SELECT round(r, ?) FROM t WHERE qty = 7", "int 2"): "1.26",
        ("SELECT qty FROM t WHERE price = ?", "decimal 1.5"): "7",
        ("SELECT qty FROM t WHERE price = ?", "decimal 1.5000"): "7",
        ("SELECT qty FROM t WHERE price = ?", "decimal 1.501"): "no row",
        ("SELECT price * ? FROM t WHERE qty = 7", "decimal 0.125"): "0.18750",
        ("INSERT INTO t (price) VALUES (?)", "decimal 2.1"): "wrote 1",
        ("INSERT INTO t (price) VALUES (?)", "decimal 2.105"): "refused",
        ("INSERT INTO t (price) VALUES (?)", large): "refused",
        ("SELECT price * ? FROM t WHERE qty = 7", "decimal 0.33333333333333333333"): "refused",
        ("INSERT INTO t (price) VALUES (CAST(? AS VARCHAR))", large.replace("decimal", "text")): "wrote 1",
        ("SELECT price FROM t WHERE sku IS NULL ORDER BY 1",): "2.10; 12345678901234567.89",
    })  # fmt: skip


def test_metadata_lists_tables_columns_and_keys(jdbc, db):
    db.run(
        "CREATE TABLE a_b (id BIGINT NOT NULL, region VARCHAR, price DECIMAL(12,2))",
        "CREATE TABLE axb (other INT)",
        "CREATE STATE TABLE s_t PRIMARY KEY (region, id) AS SELECT * FROM a_b",
        "CREATE STATE TABLE sxt PRIMARY KEY (other) AS SELECT * FROM axb",
        "CREATE VIEW v AS SELECT price FROM a_b",
        "COMMENT ON COLUMN a_b.price IS 'In euros.'",
    )
    assert jdbc.ask("tables", "public", "%") == "a_b|TABLE; axb|TABLE; s_t|TABLE; sxt|TABLE; v|VIEW"
    assert jdbc.ask("tables", "public", "a_b") == "a_b|TABLE"
    assert jdbc.ask("tables", "public", r"a\_b") == "a_b|TABLE"
    assert jdbc.ask("tables", "public", "_x_") == "axb|TABLE; sxt|TABLE"
    assert jdbc.ask("columns", "public", "a_b", "COLUMN_NAME") == "id; region; price; _commit; _seq; _recorded_at"
    about = ["ORDINAL_POSITION", "TYPE_NAME", "DATA_TYPE", "COLUMN_SIZE", "DECIMAL_DIGITS", "REMARKS"]
    assert jdbc.ask("columns", "public", "a_b", *about).split("; ")[2] == "3|DECIMAL|3|12|2|In euros."
    assert sorted(jdbc.ask("keys", "public", "s_t").split("; ")) == ["id|2", "region|1"]
    assert jdbc.ask("keys", "public", "a_b") == "no row"


def test_every_type_goes_in_and_comes_out(jdbc, db):
    uuid, exact = "123e4567-e89b-12d3-a456-426614174000", "1234567890123456789.0123456789"
    # The column, what is bound, what is stored, and what is read.
    columns = [
        ("a BOOLEAN", "boolean true", True, "true"),
        ("b INT", "int -2147483648", -(2**31), "-2147483648"),
        ("c BIGINT", "long 9223372036854775807", 2**63 - 1, "9223372036854775807"),
        ("string REAL", "float 1.25", 1.25, "1.25"),
        ("e DOUBLE", "double 0.1", 0.1, "0.1"),
        ("f DECIMAL(12,2)", "decimal -0.1", Decimal("-0.10"), "-0.10"),
        ("g DECIMAL", f"decimal {exact}", Decimal(exact), exact),
        ("h VARCHAR", "text blåbær 🫐", "blåbær 🫐", "blåbær 🫐"),
        ("i VARBINARY", "bytes 00ff", b"\0\xff", "00ff"),
        ("j JSON", 'text {"b":1,"a":2}', '{"a": 2, "b": 1}', '{"a": 2, "b": 1}'),
        ("k UUID", f"text {uuid}", uuid, uuid),
        ("l DATE", "date 2026-07-01", date(2026, 7, 1), "2026-07-01"),
        ("m TIME", "time 12:34:56", time(12, 34, 56), "12:34:56"),
        ("local TIMESTAMP", "local 2026-07-01 09:30:00", MORNING.replace(tzinfo=None), "2026-07-01T09:30"),
        ("instant TIMESTAMPTZ", "instant 2026-07-01T09:30:00Z", MORNING, "2026-07-01T09:30:00Z"),
        ("n INT[]", "ints 1,2", [1, 2], "[1, 2]"),
    ]
    declared, bound, stored, read = zip(*columns, strict=True)
    db.run(f"CREATE TABLE t ({', '.join(declared)})")
    for values in [bound, ["null"] * len(bound)]:
        assert jdbc.sql(f"INSERT INTO t VALUES ({', '.join('?' * len(bound))})", *values) == "wrote 1"
    query = "SELECT * EXCEPT (_commit, _seq, _recorded_at) FROM t ORDER BY a"
    assert db.rows(query) == [stored, (None,) * len(bound)]
    assert [row.split("|") for row in jdbc.sql(query).split("; ")] == [list(read), ["null"] * len(bound)]

    # The driver binds neither structs, maps nor microseconds, but it reads them.
    nested = "SELECT named_struct('a', ?::int), MAP {'k': 2}, CAST(?::text AS TIMESTAMPTZ) AS instant"
    micros = "2026-07-01T09:30:00.123456Z"
    assert jdbc.sql(nested, "int 1", f"text {micros}") == '{"a":1}|{"k":2}|' + micros


def test_times_in_another_zone_than_utc(oslo, db):
    db.run("CREATE TABLE t (day DATE, local TIMESTAMP, instant TIMESTAMPTZ)")
    # Without a calendar, the driver would add the zone's offset to the instant.
    values = ["date 2026-07-01", "local 2026-07-01 09:30:00", "utc 2026-07-01T09:30:00Z"]
    assert oslo.sql("INSERT INTO t VALUES (?, ?, ?)", *values) == "wrote 1"
    assert db.rows("SELECT day, local, instant FROM t") == [(MORNING.date(), MORNING.replace(tzinfo=None), MORNING)]
    assert oslo.sql("SELECT day, local, instant FROM t") == "2026-07-01|2026-07-01T09:30|2026-07-01T09:30:00Z"
    assert oslo.sql("SELECT count(*) FROM t WHERE instant = ?::text::timestamptz", "text 2026-07-01 11:30+02") == "1"


def test_a_point_is_a_commit_a_tag_or_a_time_in_text(oslo, db):
    db.run("CREATE TABLE t (n INT)", "INSERT INTO t VALUES (1)", "CALL system.create_tag('first')")
    [(commit, when)] = db.rows("SELECT _commit, _recorded_at FROM t")
    db.run("INSERT INTO t VALUES (2)")
    oslo.check({
        ("SELECT max(n) FROM t VERSION AS OF ?", f"long {commit}"): "1",
        ("SELECT max(n) FROM t VERSION AS OF ?::text", "text first"): "1",
        ("SELECT max(n) FROM t FOR SYSTEM_TIME AS OF ?", f"text {when}"): "1",
        ("AS OF ? SELECT max(n) FROM t", f"text {when}"): "1",
        ("SELECT max(n) FROM t",): "2",
    })  # fmt: skip


@pytest.mark.parametrize("point", ["?", "?::timestamptz"])
def test_as_of_never_reads_a_shifted_time(oslo, db, point):
    db.run("CREATE TABLE t (n INT)")
    # The refusal of a time before the table names the time that the server got.
    answer = oslo.sql(f"AS OF {point} SELECT * FROM t", "instant 2020-07-01T09:30:00Z")
    assert "2020-07-01 09:30:00+00:00 is before" in answer or "Binding value of type JAVA_SQL_TIMESTAMP" in answer


def test_a_batch_is_one_commit_or_none(jdbc, db):
    def batch(*quantities: str) -> str:
        for quantity in quantities:
            jdbc.do("addBatch", "text bolt", quantity)
        return jdbc.ask("executeBatch")

    db.run("CREATE TABLE t (sku VARCHAR, qty INT)")
    jdbc.do("prepare", "INSERT INTO t VALUES (?, ?)")
    assert batch("int 1", "null", "int 3") == "[3]"
    assert batch("int 4") == "[1]"
    assert "Row 2" in batch("int 5", "double 5.5")
    assert db.rows("SELECT qty, _commit FROM t ORDER BY _commit, _seq") == [(1, 2), (None, 2), (3, 2), (4, 3)]


def test_transactions_are_made_in_sql(jdbc, db):
    db.run("CREATE TABLE t (n INT)")
    for end, kept in [("ROLLBACK", []), ("COMMIT", [(1, 2), (2, 2)])]:
        assert jdbc.ask("statement", "BEGIN") == "wrote 0"
        assert [jdbc.sql("INSERT INTO t VALUES (?)", f"int {n}") for n in [1, 2]] == ["wrote 1"] * 2
        assert db.rows("SELECT n FROM t") == []
        assert jdbc.ask("statement", end) == f"wrote {len(kept)}"
        assert db.rows("SELECT n, _commit FROM t ORDER BY n") == kept


def test_the_faults_of_the_driver_that_users_must_avoid(jdbc, db):
    """Once this fails, a newer driver has mended one, and its warning can go."""
    db.run("CREATE TABLE t (n INT)")
    jdbc.do("setAutoCommit", "false")
    assert jdbc.sql("INSERT INTO t VALUES (1)") == "wrote 1"
    jdbc.do("rollback")
    assert db.rows("SELECT n FROM t") == [(1,)]

    jdbc.do("prepare", "INSERT INTO t VALUES (?)")
    jdbc.do("addBatch", "int 2")
    assert [jdbc.ask("executeBatch"), jdbc.ask("executeBatch")] == ["[1]", "[1]"]
    assert db.value("SELECT count(*) FROM t WHERE n = 2") == 2
    assert "not implemented" in jdbc.sql("SELECT now()")


def test_tls_needs_the_right_authority(utc_jvm, data, certificate, tmp_path):
    with Server(data, certificate) as server:
        server.start()
        login = {"user": "anyone", "password": server.token}
        other = Certificate(tmp_path / "other", "127.0.0.1")
        assert utc_jvm.connect(server, **login, tlsRootCerts=other.ca).startswith("refused")
        assert utc_jvm.connect(server, **login, useEncryption="false").startswith("refused")
        assert utc_jvm.connect(server, **login, tlsRootCerts=certificate.ca) == "ok"
        assert utc_jvm.sql("SELECT ? + 1", "int 41") == "42"
        utc_jvm.do("close")


@pytest.mark.parametrize("setting", [None, "SET as_of = 2", "BEGIN"])
def test_a_connection_outlives_a_restart_unless_it_lost_something(jdbc, server, db, monkeypatch, setting):
    db.run("CREATE TABLE t (n INT)", "INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)")
    assert jdbc.sql("SELECT max(n) FROM t") == "2"
    assert not setting or jdbc.ask("statement", setting) == "wrote 0"
    server.kill()
    monkeypatch.setattr(harness, "ANY_PORTS", ("--listen", server.url.partition("://")[2], *harness.ANY_PORTS[2:]))
    server.start()
    wait_until(lambda: "UNAVAILABLE" not in jdbc.sql("SELECT 1"), "the driver has a new socket")
    if setting:
        assert "UNAUTHENTICATED" in jdbc.sql("INSERT INTO t VALUES (3)")
        jdbc.ask("close")
        assert jdbc.connect(server) == "ok"
    assert jdbc.sql("SELECT max(n) FROM t") == "2"
