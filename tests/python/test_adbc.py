"""Logging in, writes, parameters, results and errors, through the ADBC driver."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from adbc_driver_manager import AdbcStatusCode as Code
from adbc_driver_manager import Error

from harness import rows
from samples import TYPES, every_type


@pytest.mark.parametrize("way", ["bearer", "password"])
def test_the_token_logs_in(server, way):
    db = server.connect(getattr(server, way)())
    db.run("CREATE TABLE t (id INT)")
    assert db.value("SELECT actor FROM system.commits") == "admin"


@pytest.mark.parametrize("way", ["bearer", "password", "anonymous"])
def test_nothing_else_logs_in(server, db, way):
    login = {} if way == "anonymous" else getattr(server, way)("wrong")
    for attempt in (
        lambda client: client.run("CREATE TABLE t (id INT)"),
        lambda client: client.ingest("t", pa.table({"id": [1]})),
        lambda client: client.adbc.adbc_get_objects().read_all(),
    ):
        with pytest.raises(Error, match="token") as refusal:
            attempt(server.connect(login))
        assert refusal.value.status_code == Code.UNAUTHENTICATED
    assert db.value("SELECT count(*) FROM system.commits") == 0


@pytest.mark.parametrize("fetch", [False, True], ids=["unfetched", "fetched"])
def test_each_execute_writes_exactly_once(db, fetch):
    db.run("CREATE TABLE t (id INT)")
    with db.adbc.cursor() as cursor:
        for number in range(20):
            cursor.execute("INSERT INTO t VALUES (?)", (number,))
            if fetch:
                cursor.fetchall()
        # The driver reuses the prepared statement when the text repeats.
        for _ in range(5):
            cursor.execute("INSERT INTO t VALUES (-1)")
            if fetch:
                cursor.fetchall()
    assert db.rows("SELECT id, _commit FROM t ORDER BY _commit") == list(
        zip([*range(20), *[-1] * 5], range(2, 27), strict=True)
    )


def test_preparing_writes_nothing(db):
    db.run("CREATE TABLE t (id INT, note VARCHAR)")
    with db.adbc.cursor() as cursor:
        # JDBC cuts a value to the announced type, so an INT is announced as a type that holds what does not fit it.
        assert cursor.adbc_prepare("INSERT INTO t VALUES (?, ?)").types == [pa.float64(), pa.string()]
        cursor.adbc_prepare("INSERT INTO t VALUES (1, 'a')")
        cursor.adbc_prepare("DROP TABLE t")
    assert db.head() == 1


def test_a_script_is_one_commit_or_none(db):
    db.run("CREATE TABLE a (id INT NOT NULL)", "CREATE TABLE b (id INT NOT NULL)")
    script = "BEGIN; INSERT INTO a VALUES (?); INSERT INTO b VALUES (?); COMMIT"
    with pytest.raises(Error, match="NULL"):
        db.arrow(script, (1, None))
    db.arrow(script, (2, 3))
    assert db.rows("SELECT id, _commit FROM a UNION ALL SELECT id, _commit FROM b ORDER BY id") == [(2, 3), (3, 3)]


def test_parameters_of_every_type_are_stored_exactly(db):
    sent = every_type(3)
    db.ingest("t", sent.to_batches()[0].slice(0, 0))
    for row in sent.to_batches(max_chunksize=1):
        db.arrow(f"INSERT INTO t VALUES ({', '.join('?' * sent.num_columns)})", row)
    assert rows(db.arrow("SELECT * FROM t ORDER BY id").select(sent.column_names)) == rows(sent)


def test_python_values_work_in_conditions(db):
    db.ingest("t", every_type(3))
    for name, (kind, *values) in TYPES.items():
        if not pa.types.is_nested(kind):
            for row, value in enumerate(values):
                assert db.rows(f"SELECT id FROM t WHERE {name} = ?", (value,)) == [(row,)], (name, value)
            assert db.rows(f"SELECT id FROM t WHERE {name} = ?", (None,)) == [], name


def test_a_parameter_is_not_rounded_to_fit_its_column(db):
    db.run("CREATE TABLE t (id INT, price DECIMAL(5,2))", "INSERT INTO t VALUES (1, 1.00)")
    assert db.rows("SELECT id FROM t WHERE id = ?", (1.4,)) == []
    assert db.rows("SELECT id FROM t WHERE price < ?", (Decimal("1.001"),)) == [(1,)]
    assert db.rows("SELECT id FROM t WHERE id < ?", (2**40,)) == [(1,)]


def test_parameters_bind_by_position(db):
    marks = ", ".join(f"CAST(? AS BIGINT) AS c{number}" for number in range(12))
    assert db.rows(f"SELECT '?' AS mark, {marks} -- ?", tuple(range(12))) == [("?", *range(12))]


@pytest.mark.parametrize("parameters", [None, (1,), (1, 2, 3)], ids=["none", "too-few", "too-many"])
def test_the_wrong_number_of_parameters_is_refused(db, parameters):
    db.run("CREATE TABLE t (a INT, b INT)")
    with pytest.raises(Error, match="parameter"):
        db.arrow("INSERT INTO t VALUES (?, ?)", parameters)
    assert db.head() == 1


def test_executemany_is_one_commit_or_none(db):
    db.run("CREATE TABLE t (id INT NOT NULL, note VARCHAR)")
    many = [(number, f"note {number}") for number in range(2_000)]
    with db.adbc.cursor() as cursor:
        with pytest.raises(Error, match="NULL"):
            cursor.executemany("INSERT INTO t VALUES (?, ?)", [*many, (None, "bad")])
        cursor.executemany("INSERT INTO t VALUES (?, ?)", many)
        assert cursor.rowcount == len(many)
    assert db.rows("SELECT id, note FROM t ORDER BY _seq") == many
    assert db.rows("SELECT DISTINCT _commit FROM t") == [(2,)]


def test_a_point_in_time_may_be_a_parameter(db):
    db.run("CREATE TABLE t (id INT)", "INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)")
    db.run("CALL system.create_tag(name => 'first', at_commit => 2)")
    second = db.value("SELECT _recorded_at FROM t WHERE id = 2")
    just_before = second - timedelta(microseconds=1)
    for sql in "SELECT max(id) FROM t FOR SYSTEM_TIME AS OF ?", "AS OF ? SELECT max(id) FROM t":
        found = [db.value(sql, (point,)) for point in (just_before, second, just_before.isoformat())]
        assert found == [1, 2, 1], sql
    for sql in "SELECT max(id) FROM t VERSION AS OF ?", "AS OF VERSION ? SELECT max(id) FROM t":
        assert [db.value(sql, (point,)) for point in (2, 3, "first")] == [1, 2, 1], sql
    with pytest.raises(Error, match="future"):
        db.value("SELECT max(id) FROM t FOR SYSTEM_TIME AS OF ?", (datetime(2999, 1, 1, tzinfo=UTC),))


def test_results_have_types_that_every_client_reads(db):
    db.run("CREATE TABLE t AS SELECT 'a' AS word")
    cases = {
        "word": (pa.string(), "a"),
        "arrow_cast(word, 'LargeUtf8')": (pa.string(), "a"),
        "arrow_cast(word, 'Dictionary(Int32, Utf8)')": (pa.string(), "a"),
        "arrow_cast(word, 'BinaryView')": (pa.binary(), b"a"),
        "arrow_cast(7, 'UInt32')": (pa.int64(), 7),
        "row_number() OVER ()": (pa.int64(), 1),
        "arrow_cast(1.5::REAL, 'Float16')": (pa.float32(), 1.5),
        "make_array(word)": (pa.list_(pa.string()), ["a"]),
        "0.1 + 0.2": (pa.decimal128(2, 1), Decimal("0.3")),
        "TIMESTAMP '2026-10-21 09:14:00'": (pa.timestamp("us"), datetime(2026, 10, 21, 9, 14)),
        "TIMESTAMPTZ '2026-10-21 09:14:00+02:00'": (
            pa.timestamp("us", "UTC"),
            datetime(2026, 10, 21, 7, 14, 0, 0, UTC),
        ),
    }
    for expression, expected in cases.items():
        column = db.arrow(f"SELECT {expression} FROM t").column(0)
        assert (column.type, column[0].as_py()) == expected, expression


def test_a_large_unsigned_value_never_turns_negative(db):
    largest = 2**64 - 1
    assert db.value(f"SELECT {largest}") == largest
    db.ingest("t", pa.table({"id": pa.array([largest], pa.uint64())}))
    assert db.value("SELECT id FROM t") == largest
    # Unsigned results are sent as Int64, which cannot hold this one.
    with pytest.raises(Error, match=str(largest)):
        db.value("SELECT arrow_cast(id, 'UInt64') FROM t")


def test_result_fields_describe_their_sql_type(db):
    db.run("CREATE TABLE t (price DECIMAL(12,2))")
    empty = db.arrow("SELECT price FROM t")
    assert empty.num_rows == 0
    described = empty.schema.field("price").metadata
    keys = [b"ARROW:FLIGHT:SQL:" + key for key in (b"TYPE_NAME", b"PRECISION", b"SCALE")]
    assert [described[key] for key in keys] == [b"DECIMAL", b"12", b"2"]


def test_the_announced_schema_is_the_one_sent(db):
    db.run("CREATE TABLE t (id BIGINT NOT NULL)", "INSERT INTO t VALUES (1), (2)", "CALL system.publish()")
    # Statistics answer this, in a plan with other nullability.
    sql = "SELECT min(id), max(id), count(*) FROM t"
    with db.adbc.cursor() as cursor:
        announced = cursor.adbc_execute_schema(sql)
    found = db.arrow(sql)
    assert (found.schema, rows(found)) == (announced, [(1, 2, 2)])


def test_a_few_huge_rows_fit_the_default_message_limit(server):
    db = server.connect(server.bearer() | {"adbc.flight.sql.client_option.with_max_msg_size": str(4 << 20)})
    notes = ["x" * (3 << 20)] * 3 + ["small"] * 1_000
    server.connect().ingest("t", pa.table({"note": notes}))
    assert db.arrow("SELECT note FROM t ORDER BY _seq")["note"].to_pylist() == notes


def test_errors_name_their_cause_and_the_server_goes_on(db):
    db.run("CREATE TABLE t (id INT NOT NULL)", "INSERT INTO t VALUES (1)")
    for sql, code, cause in [
        ("SELEC 1", Code.INVALID_ARGUMENT, "SELEC"),
        ("SELECT * FROM absent", Code.NOT_FOUND, "absent"),
        ("SELECT absent FROM t", Code.INVALID_ARGUMENT, "absent"),
        ("CREATE TABLE t (id INT)", Code.ALREADY_EXISTS, "exists"),
        ("INSERT INTO t VALUES (2), (NULL)", Code.INVALID_ARGUMENT, "NULL"),
        ("INSERT INTO t VALUES ('seven')", Code.INVALID_ARGUMENT, "seven"),
        ("DELETE FROM t", Code.INVALID_ARGUMENT, "DELETE"),
        ("COMMIT", Code.INVALID_ARGUMENT, "No transaction is open"),
        ("SELECT * FROM t VERSION AS OF 99", Code.INVALID_ARGUMENT, "99"),
        ("SELECT * FROM t FOR SYSTEM_TIME AS OF 'teatime'", Code.INVALID_ARGUMENT, "teatime"),
    ]:
        with pytest.raises(Error, match=cause) as refusal:
            db.run(sql)
        assert refusal.value.status_code == code, sql
        assert db.rows("SELECT id, current_commit() FROM t") == [(1, 2)], sql


def test_a_late_error_is_not_a_short_result(db):
    db.ingest("t", pa.table({"id": range(200_000, -1, -1)}))
    # Once rows flow, the driver passes an error on through pyarrow.
    with pytest.raises((Error, pa.ArrowException, OSError), match=r"Division by zero"):
        db.arrow("SELECT 1 / id FROM t")
    assert db.value("SELECT count(*) FROM t") == 200_001
