"""PostgreSQL's protocol through psycopg: values, parameters, cursors, COPY, cancelling and errors."""

import datetime as dt
import uuid
from decimal import Decimal

import psycopg
import pytest
from psycopg.types.json import Jsonb

from harness import wait_until
from postgres_client import connect, refusal, rows, value

VALUES = {
    "BOOLEAN": [True, False],
    "INT": [-(2**31), 7],
    "BIGINT": [2**63 - 1, -1],
    "REAL": [1.5, float("inf")],
    "DOUBLE": [0.1, -1e300],
    "DECIMAL(38,10)": [Decimal("-9999999999999999999999999999.9999999999"), Decimal("0.0000100000")],
    "DECIMAL(9,0)": [Decimal(0), Decimal(100_000_000)],
    "VARCHAR": ['tab\tline\nquote" comma, back\\slash Łódź', ""],
    "VARBINARY": [b"\x00\xff\\", b""],
    "DATE": [dt.date(1, 1, 1), dt.date(2026, 10, 21)],
    "TIME": [dt.time(23, 59, 59, 999_999), dt.time(0)],
    "TIMESTAMP": [dt.datetime(1969, 12, 31, 23, 59, 59, 1), dt.datetime(9999, 12, 31)],
    "TIMESTAMPTZ": [dt.datetime(2026, 10, 25, 0, 30, tzinfo=dt.UTC), dt.datetime(2026, 10, 25, 1, 30, tzinfo=dt.UTC)],
    "UUID": [uuid.UUID(int=2**127 + 5), uuid.UUID(int=0)],
    "JSON": [{"a": [1, None, "é"]}, "text"],
    "INT[]": [[1, None, 3], []],
    "VARCHAR[]": [["a b", "", "NULL", None, '{"\\'], ["x"]],
    "DECIMAL(5,2)[]": [[Decimal("1.50"), Decimal("-0.01")], []],
    "STRUCT<n INT, day DATE>": [{"n": 1, "day": "2026-01-02"}, {"n": None, "day": None}],
    "MAP(VARCHAR, INT)": [{"a": 1}, {}],
    "INT[][]": [[[1], [2, 3]], [[]]],
}
ROWS = [*zip(*VALUES.values(), strict=True), (None,) * len(VALUES)]
NAMES = ", ".join(f"c{place}" for place in range(len(VALUES)))
COLUMNS = ", ".join(f"c{place} {kind}" for place, kind in enumerate(VALUES))
AS_JSON = ("JSON", "STRUCT", "MAP", "INT[][]")
ENDLESS = "SELECT count(*) FROM generate_series(1, 1000000000000) WHERE value % 7 = 9"


def sent(row: tuple) -> list:
    each = zip(VALUES, row, strict=True)
    return [Jsonb(own) if kind.startswith(AS_JSON) and own is not None else own for kind, own in each]


@pytest.mark.parametrize("mark", ["%t", "%b"])
def test_every_type_goes_in_and_out_as_text_and_as_binary(pg, mark):
    pg.execute(f"SET TIME ZONE 'Europe/Oslo'; CREATE TABLE t ({COLUMNS})")
    for row in ROWS:
        pg.execute(f"INSERT INTO t VALUES ({', '.join([mark] * len(row))})", sent(row))
    for is_binary in [False, True]:
        found = rows(pg, f"SELECT {NAMES} FROM t ORDER BY _commit", binary=is_binary)
        # Python holds a repeated local time unequal to any of another zone.
        in_utc = [
            tuple(own.astimezone(dt.UTC) if getattr(own, "tzinfo", None) else own for own in row) for row in found
        ]
        assert in_utc == ROWS
        span = dt.timedelta(days=-3, seconds=5, microseconds=7)
        assert value(pg, f"SELECT {mark} + INTERVAL '1 day'", [span], binary=is_binary) == span + dt.timedelta(1)


@pytest.mark.parametrize("options", ["", "(FORMAT csv, HEADER)", "(FORMAT binary)", "CSV DELIMITER ';' NULL 'NA'"])
def test_what_copy_gives_can_be_copied_in_however_it_is_cut(pg, db, options):
    pg.execute(f"CREATE TABLE t ({COLUMNS}); CREATE TABLE u ({COLUMNS})")
    with pg.cursor().copy("COPY t FROM STDIN") as copy:
        for row in ROWS:
            copy.write_row(sent(row))
    with pg.cursor().copy(f"COPY t TO STDOUT {options}") as copy:
        whole = b"".join(copy)
    before = db.head()
    with pg.cursor() as cursor:
        with cursor.copy(f"COPY u FROM STDIN {options}") as copy:
            for start in range(0, len(whole), 7):
                copy.write(whole[start : start + 7])
        assert cursor.rowcount == 3
    assert rows(pg, f"SELECT {NAMES} FROM u ORDER BY _seq") == ROWS
    assert db.head() == before + 1


def test_a_large_copy_is_one_commit_and_a_bad_row_leaves_nothing(pg):
    pg.execute("CREATE TABLE t (id INT, amount DECIMAL(5,2), note VARCHAR)")
    good = "".join(f'{number},1.5,"two\r\nlines"\r\n' for number in range(60_000))
    for last, code, words in [
        ("1,1.505,x", "22023", "Row 60001.*precision"),
        ("1,2", "22P04", "Row 60001 of the COPY has 2 values"),
        ('1,2,"open', "22P04", "quote that is not closed"),
        ("\\.\n1,2,x", "22P04", "after the mark of its end"),
    ]:
        with pytest.raises(psycopg.Error, match=words) as caught, pg.cursor().copy("COPY t FROM STDIN CSV") as copy:
            copy.write(good + last)
        assert caught.value.sqlstate == code
    with pytest.raises(ZeroDivisionError), pg.cursor().copy("COPY t FROM STDIN CSV") as copy:
        [copy.write(good * (1 // number)) for number in [1, 0]]
    assert value(pg, "SELECT count(*) FROM t") == 0
    with pg.cursor().copy("COPY t FROM STDIN CSV") as copy:
        copy.write(f"\ufeff{good}\\.\n")
    assert rows(pg, "SELECT count(*), count(DISTINCT _commit), max(note) FROM t") == [(60_000, 1, "two\r\nlines")]
    for sql in ["COPY t FROM '/etc/passwd'", "COPY t TO PROGRAM 'true'", "COPY (SELECT 1) TO 'file'"]:
        assert refusal(pg, sql)[0] == "42501"


def test_parameters_stand_wherever_a_constant_can(pg):
    pg.execute("CREATE TABLE t (qty INT, price DECIMAL(9,2), day DATE); INSERT INTO t VALUES (7, 1.25, '2026-01-02')")
    pg.execute("CALL system.create_tag(%s)", ["first"])
    then = value(pg, "SELECT now()")
    pg.execute("INSERT INTO t (price) VALUES (%s)", [Decimal(3)])
    for sql, parameters, answer in [
        ("SELECT count(*) FROM t HAVING count(*) > %s", [1], 2),
        ("SELECT sum(coalesce(%s, qty)) FROM t", [None], 7),
        ("SELECT round(min(price), %s) FROM t", [1], Decimal("1.3")),
        ("SELECT qty FROM t WHERE price = %s", [Decimal("1.250")], 7),
        ("SELECT qty FROM t WHERE qty = ANY(%s) AND day = %s LIMIT %s", [[6, 7], "2026-01-02", "1"], 7),
        ("SELECT count(*) FROM t VERSION AS OF %s", ["first"], 1),
        ("SELECT count(*) FROM t VERSION AS OF %s", [1 + 1], 1),
        ("AS OF %s SELECT count(*) FROM t", [then], 1),
        ("AS OF %s SELECT count(*) FROM t", [str(then)], 1),
        ("SELECT %s", ["'; DROP TABLE t --"], "'; DROP TABLE t --"),
    ]:
        assert [value(pg, sql, parameters, prepare=is_kept) for is_kept in (False, True, True)] == [answer] * 3, sql


def test_errors_have_postgresqls_codes_and_leave_the_connection_usable(pg):
    pg.execute("CREATE TABLE t (n INT NOT NULL)")
    for sql, code in [
        ("SELEC 1", "42601"),
        ("SELECT * FROM missing", "42P01"),
        ("SELECT missing FROM t", "42703"),
        ("SELECT missing(1)", "42883"),
        ("SELECT 1 / (value - 9000) FROM generate_series(1, 9000)", "22012"),
        ("SELECT 'x'::int", "22P02"),
        ("INSERT INTO t VALUES (NULL)", "23502"),
        ("CREATE TABLE t (n INT)", "42P07"),
        ("SET DateStyle = 'German'", "0A000"),
        ("SHOW missing", "42704"),
        ("FETCH missing", "34000"),
    ]:
        assert refusal(pg, sql)[0] == code, sql
    assert pg.execute("/* nothing */ ;").pgresult.status == psycopg.pq.ExecStatus.EMPTY_QUERY


def test_inserts_that_come_together_are_one_commit_or_none(pg, db):
    pg.execute("CREATE TABLE a (n INT); CREATE TABLE b (n INT)")
    before = db.head()
    pg.cursor().executemany("INSERT INTO a VALUES (%s)", [(number,) for number in range(500)])
    assert db.head() == before + 1
    with pytest.raises(psycopg.Error):
        pg.cursor().executemany("INSERT INTO a VALUES (%s)", [("1",), ("x",), ("3",)])
    refusal(pg, "INSERT INTO b VALUES (1); INSERT INTO a VALUES ('x')")
    assert db.head() == before + 1
    cursor = pg.execute("INSERT INTO b VALUES (1); INSERT INTO a VALUES (1), (2); SELECT count(*) FROM a")
    assert [(cursor.statusmessage, cursor.nextset()) for _ in range(2)] == [("INSERT 0 1", True), ("INSERT 0 2", True)]
    assert (cursor.fetchall(), db.head()) == ([(502,)], before + 2)


def test_a_cursor_streams_from_its_own_commit(server, pg):
    pg.execute("CREATE TABLE t AS SELECT value AS n FROM generate_series(1, 5)")
    with connect(server, autocommit=False) as own, own.cursor("some") as some, own.cursor("endless") as endless:
        some.execute("SELECT n FROM t WHERE n > %s ORDER BY n", [1])
        endless.execute("SELECT * FROM generate_series(1, 1000000000000)")
        pg.execute("INSERT INTO t VALUES (6)")
        assert endless.fetchmany(2) == [(1,), (2,)]
        some.scroll(1)
        assert (some.fetchone(), some.fetchall(), some.fetchall()) == ((3,), [(4,), (5,)], [])
        own.commit()
        wait_until(lambda: value(pg, "SELECT count(*) FROM system.queries") == 1, "the cursor's query has ended")


def test_a_statement_ends_when_it_is_cancelled_timed_out_or_left(server, pg):
    def is_running() -> bool:
        return value(pg, "SELECT count(*) FROM system.queries WHERE sql LIKE '%%% 7 = 9'") > 0

    pg.execute("CREATE TABLE t (n BIGINT)")
    with connect(server) as own:
        for sql in [ENDLESS, f"INSERT INTO t {ENDLESS}"]:
            own.pgconn.send_query(sql.encode())
            wait_until(is_running, "it runs")
            own.cancel_safe()
            wait_until(lambda: own.pgconn.consume_input() or not own.pgconn.is_busy(), "it is answered")
            assert own.pgconn.get_result().error_field(psycopg.pq.DiagnosticField.SQLSTATE) == b"57014"
            assert own.pgconn.get_result() is None
            wait_until(lambda: not is_running(), "it has ended")
        own.cancel_safe()
        own.execute("SET statement_timeout = '50ms'")
        assert "statement_timeout" in refusal(own, ENDLESS)[1]
        assert "statement_timeout" in refusal(own, f"INSERT INTO t {ENDLESS}")[1]
    left = connect(server)
    left.pgconn.send_query(ENDLESS.encode())
    wait_until(is_running, "it runs")
    left.close()
    wait_until(lambda: not is_running(), "it has ended")
    assert value(pg, "SELECT count(*) FROM t") == 0


def test_a_subscription_gives_rows_as_they_come(server, pg):
    pg.execute("CREATE TABLE t (n INT); INSERT INTO t VALUES (1)")
    subscribe = "SUBSCRIBE SELECT n FROM changes('t', 0)"
    with connect(server) as one, connect(server) as other:
        stream = one.cursor().stream(subscribe)
        other.execute(f"DECLARE news CURSOR FOR {subscribe}")
        assert (next(stream), rows(other, "FETCH ALL news")) == ((1,), [(1,)])
        pg.execute("INSERT INTO t VALUES (2), (3)")
        assert ([next(stream), next(stream)], rows(other, "FETCH ALL news")) == ([(2,), (3,)], [(2,), (3,)])
        stream.close()


@pytest.mark.parametrize("login", [{"dbname": "asofdb@q3"}, {"options": "-c as_of=q3"}])
def test_a_connection_to_the_past_stays_there(server, pg, login):
    pg.execute("CREATE TABLE t (n INT); CALL system.create_tag('q3'); INSERT INTO t VALUES (1); CREATE TABLE u (n INT)")
    with connect(server, **login) as past:
        for reset in ["SELECT 1", "RESET as_of", "RESET ALL", "DISCARD ALL"]:
            past.execute(reset)
            assert value(past, "SELECT count(*) FROM t") == 0
        assert rows(past, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("t",)]
        assert refusal(past, "INSERT INTO t VALUES (2)")[0] == "25006"


def test_the_catalog_and_the_rows_are_within_the_readers_rights(server, pg, db):
    pg.execute(
        """CREATE SCHEMA hr; CREATE TABLE hr.salaries (n INT); CREATE TABLE sales (n INT); INSERT INTO sales VALUES (1);
           CREATE VIEW paid AS SELECT count(*) AS n FROM hr.salaries; COMMENT ON TABLE hr.salaries IS 'secret';
           CREATE PERSON hidden"""
    )
    token, oid = db.value("CREATE AGENT scout"), value(pg, "SELECT 'hr.salaries'::regclass::oid")
    db.run("GRANT SELECT ON sales, paid TO scout")
    with connect(server, "scout", token) as own:
        everything = [
            rows(own, f"FROM {table}") for (table,) in rows(own, "SELECT relname FROM pg_class WHERE relnamespace = 11")
        ]
        assert not any(word in str(everything) for word in ["salaries", "secret", "hidden", "'hr'"])
        functions = f"{oid}::regclass, obj_description({oid}), pg_get_viewdef('paid'), to_regclass('hr.salaries')"
        assert rows(own, f"SELECT {functions}") == [(str(oid), None, None, None)]
        assert refusal(own, "COPY sales FROM STDIN")[0] == "42501"
        assert value(own, "SELECT n FROM sales") == 1
        proposal = value(own, "CALL system.propose('fix', 'sales')")
        assert db.rows(f"SELECT sql FROM evidence({proposal})") == [("SELECT n FROM sales",)]
        db.run("ALTER AGENT scout ROTATE TOKEN")
        assert "token has ended" in refusal(own, "SELECT 1")[1]
        assert own.closed


@pytest.mark.parametrize(
    ("change", "code"),
    [("CALL system.erase('t', 'n > 0', 'asked')", "40001"), ("REVOKE SELECT ON t FROM reader", "42501")],
)
@pytest.mark.parametrize("kind", ["PERSON", "AGENT"])
def test_rows_that_wait_in_a_cursor_go_with_an_erasure_or_a_right(server, pg, kind, change, code):
    token = value(pg, f"CREATE {kind} reader")
    pg.execute("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2), (3); GRANT SELECT ON t TO reader")
    with connect(server, "reader", token) as own:
        own.execute("DECLARE some CURSOR WITH HOLD FOR SELECT n FROM t ORDER BY n")
        assert rows(own, "FETCH 1 some") == [(1,)]
        pg.execute(change)
        assert refusal(own, "FETCH 1 some")[0] == code


def test_text_is_read_as_postgresql_reads_it(pg):
    pg.execute("SET TIME ZONE 'Europe/Oslo'; CREATE TABLE t (n INT, b BYTEA, at TIMESTAMP)")
    fields = [" 1 ", r"a\000\\b", "2026-01-01T10:00:00Z"]
    pg.execute("INSERT INTO t VALUES (%s, %s, %s)", fields)
    with pg.cursor().copy("COPY t FROM STDIN CSV") as copy:
        copy.write(",".join(fields))
    assert rows(pg, "SELECT n, b, at FROM t") == [(1, b"a\0\\b", dt.datetime(2026, 1, 1, 10))] * 2
    assert rows(pg, "SELECT %s, jsonb_build_array(%s)", [Jsonb({"a": 1}), Jsonb([1])]) == [({"a": 1}, [[1]])]


def test_a_rollback_takes_back_the_inserts_that_came_with_it(pg):
    pg.execute("CREATE TABLE t (n INT)")
    with pg.pipeline():
        pg.execute("INSERT INTO t VALUES (1)")
        pg.execute("ROLLBACK")
    assert rows(pg, "SELECT n FROM t") == []


def test_a_timeout_ends_a_statement_that_is_still_being_planned(pg):
    pg.execute("CREATE TABLE t (n INT); SET statement_timeout = 200")
    steps = ", ".join(f"s{step + 1} AS (SELECT n + n AS n FROM s{step})" for step in range(40))
    insert = f"INSERT INTO t WITH s0 AS (SELECT n FROM t), {steps} SELECT n FROM s40 WHERE n > 0"
    assert refusal(pg, insert)[0] == "57014"


def test_the_catalog_hides_a_column_that_was_dropped_before_the_grant(server, pg):
    pg.execute("CREATE TABLE t (secret TEXT, n INT); CALL system.create_tag('then'); ALTER TABLE t DROP secret")
    token = value(pg, "CREATE PERSON reader")
    pg.execute("GRANT SELECT ON t TO reader")
    names = "SELECT attname FROM pg_attribute WHERE attrelid = 't'::regclass AND attname !~ '^_' ORDER BY attnum"
    with connect(server, "reader", token, dbname="asofdb@then") as own, connect(server, dbname="asofdb@then") as admin:
        assert (rows(own, names), rows(admin, names)) == ([("n",)], [("secret",), ("n",)])
        assert refusal(own, "SHOW CREATE TABLE t")[0] == "42501"
