"""Every row and value of a followed PostgreSQL arrives, and each of its transactions is one commit."""

import datetime as dt
import math
import random
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from harness import Server
from origin import VERSIONS, catch_up, copied_again, refusal, rows_if_known
from traces import traces

on_each_version = pytest.mark.parametrize("origin", VERSIONS, indirect=True)
# It does not compress, so it is stored apart from its row.
LARGE = "(SELECT string_agg(md5(n::text || {}), '') FROM generate_series(1, 200) n)"


def source_commits(db, after):
    return db.rows(f"SELECT commit FROM system.commits WHERE commit > {after} AND row_count > 0 ORDER BY 1")


@on_each_version
def test_each_transaction_is_one_commit_and_a_point_to_read(origin, db):
    origin.run(
        """CREATE TABLE orders (id INT PRIMARY KEY, amount NUMERIC(10,2)); CREATE SCHEMA sales;
           CREATE TABLE sales.lines (id INT, line INT, item TEXT, PRIMARY KEY (id, line));
           INSERT INTO orders VALUES (1, 10), (2, 20); INSERT INTO sales.lines VALUES (1, 1, 'bolt')"""
    )
    said = origin.follow(db)
    assert {name: about[0] for name, about in said.items()} == {
        "orders": "erp.orders",
        "sales.lines": "erp.sales_lines",
    }
    both = """SELECT 'o' || id || ' ' || amount FROM {}orders UNION ALL SELECT 'l' || id || line || item
        FROM {}lines ORDER BY 1"""
    start, states = db.head(), []
    for sql in [
        "INSERT INTO orders VALUES (3, 30); INSERT INTO sales.lines VALUES (3, 1, 'nut'), (3, 2, 'gear')",
        "UPDATE orders SET amount = amount + 1",
        "UPDATE orders SET id = id + 10 WHERE id = 3; UPDATE sales.lines SET id = 13 WHERE id = 3",
        "DELETE FROM orders WHERE id = 1; SAVEPOINT s; DELETE FROM orders; ROLLBACK TO s",
        "INSERT INTO orders VALUES (7, 7); TRUNCATE orders, sales.lines; INSERT INTO orders VALUES (2, 5)",
    ]:
        origin.run(f"BEGIN; {sql}; COMMIT", "BEGIN; DELETE FROM orders; ROLLBACK")
        states.append(origin.rows(both.format("", "sales.")))
    origin.assert_followed(db, "orders", "sales.lines")
    ours = both.format("erp.", "erp.sales_")
    assert [db.rows(f"AS OF VERSION {commit} {ours}") for (commit,) in source_commits(db, start)] == states
    assert db.rows("SELECT _op, id FROM erp_events.orders WHERE id IN (3, 13) ORDER BY _commit, _seq") == [
        ("insert", 3),
        ("update", 3),
        ("delete", 3),
        ("insert", 13),
        ("truncate", 13),
    ]
    assert db.value(
        """SELECT bool_and(_source_time BETWEEN _recorded_at - INTERVAL '3 minutes' AND _recorded_at)
            FROM erp_events.orders"""
    )
    db.rows("CALL system.verify()")


def test_a_backlog_is_stored_together_and_each_of_its_transactions_stays_a_point(origin, server, db):
    origin.run("CREATE TABLE a (id INT PRIMARY KEY, n NUMERIC); CREATE TABLE b (id INT PRIMARY KEY, who TEXT)")
    origin.follow(db, "WITH ('register-only' = 'b')")
    db.run(*(f"ALTER TABLE erp_events.{table} SET ('freshness' = '1 day')" for table in "ab"))

    def backlog(*scripts: str) -> list[int]:
        db.run("ALTER SOURCE erp PAUSE")
        origin.run(*scripts)
        start = db.head()
        db.run("ALTER SOURCE erp RESUME")
        catch_up(db)
        return [commit for (commit,) in source_commits(db, start)]

    both = "INSERT INTO b VALUES ({0}, 'person {0}'); INSERT INTO a VALUES ({0}, 1); INSERT INTO b VALUES (-{0})"
    commits = backlog(*(both.format(number) for number in range(1, 41)))
    db.run(f"CALL system.create_tag('middle', {commits[19]})")
    counts = "SELECT (SELECT count(*) FROM erp.a), count(*) FROM erp_events.b"
    for _ in range(2):
        assert [db.rows(f"AS OF VERSION {commit} {counts}") for commit in commits] == [
            [(n, 2 * n)] for n in range(1, 41)
        ]
        db.rows("CALL system.verify()")
        server.kill()
        db = server.start().connect()

    commits = backlog(*(both.format(number) for number in range(41, 51)))
    with closing(sqlite3.connect(server.data / "catalog.db")) as catalog:
        assert catalog.execute("SELECT count(*) FROM tail WHERE first_commit < commit_id").fetchone()[0] >= 2
    db.run("CALL system.erase('erp_events.b', 'id = 45', 'asked')")
    assert traces(server.data, "person 45") == []
    # One in the middle does not fit.
    backlog(*(f"INSERT INTO a VALUES ({n}, {'1 / 3.0' if n == 65 else 1})" for n in range(60, 70)))
    origin.assert_followed(db, "a")
    assert db.value("SELECT count(DISTINCT _commit) FROM erp_events.a WHERE id >= 60 AND _op = 'insert'") == 5
    db.rows("CALL system.verify()")


UTC = dt.UTC
# PostgreSQL's type and a value of it, our type and that value here.
VALUES = [
    ("boolean", "true", "BOOLEAN", True),
    ("smallint", "-32768", "INTEGER", -32768),
    ("bigint", "9223372036854775807", "BIGINT", 2**63 - 1),
    ("real", "0.5", "REAL", 0.5),
    ("float8", "0.1234567890123457", "DOUBLE", 0.1234567890123457),
    ("float8", "'-Infinity'", "DOUBLE", -math.inf),
    ("numeric(12,2)", "-0.05", "DECIMAL(12,2)", Decimal("-0.05")),
    ("numeric(3,-2)", "12300", "DECIMAL(5,0)", Decimal(12300)),
    ("numeric(2,4)", "0.0012", "DECIMAL(4,4)", Decimal("0.0012")),
    ("numeric", "19.99", "DECIMAL(38,6)", Decimal("19.99")),
    ("numeric", "1 / 3.0", "DECIMAL(38,20)", Decimal("0.33333333333333333333")),
    ("numeric", "1e40", "VARCHAR", "1" + "0" * 40),
    ("numeric(5,2)", "'NaN'", "VARCHAR", "NaN"),
    ("text", r"E'tab\t \\N new\nline \'Łódź\' 🦀'", "VARCHAR", "tab\t \\N new\nline 'Łódź' 🦀"),
    ("text", "''", "VARCHAR", ""),
    ("char(5)", "'ab'", "VARCHAR", "ab"),
    ("bytea", r"'\x00ff5c'", "VARBINARY", b"\x00\xff\\"),
    ("date", "'0001-01-01'", "DATE", dt.date(1, 1, 1)),
    ("date", "'0044-03-15 BC'", "VARCHAR", "0044-03-15 BC"),
    ("time", "'23:59:59.999999'", "TIME", dt.time(23, 59, 59, 999999)),
    ("time", "'24:00'", "VARCHAR", "24:00:00"),
    ("timestamp", "'9999-12-31 23:59:59.5'", "TIMESTAMP", dt.datetime(9999, 12, 31, 23, 59, 59, 500000)),
    ("timestamptz", "'2026-06-30 02:00+02'", "TIMESTAMPTZ", dt.datetime(2026, 6, 30, tzinfo=UTC)),
    ("timestamptz", "'infinity'", "VARCHAR", "infinity"),
    ("interval", "'1 month 2 hours'", "VARCHAR", "1 mon 02:00:00"),
    ("uuid", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "UUID", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("jsonb", """'{"a":[1.50,null]}'""", "JSON", '{"a": [1.50, null]}'),
    ("json", """'{"b":1e2,  "a":"\\u00e9"}'""", "JSON", '{"a": "é", "b": 100}'),
    ("json", """'{"a":1,"a":2}'""", "VARCHAR", '{"a":1,"a":2}'),
    ("jsonb[]", """ARRAY['[1,2]'::jsonb]""", "JSON[]", ["[1, 2]"]),
    ("mood", "'so so'", "VARCHAR", "so so"),
    ("price", "3.5", "DECIMAL(8,3)", Decimal("3.5")),
    ("price[]", "'{1,NULL}'", "DECIMAL(8,3)[]", [Decimal(1), None]),
    ("mood[]", """'{"so so",ok}'""", "VARCHAR[]", ["so so", "ok"]),
    ("text[]", r"""ARRAY['a,b', 'NULL', NULL, '', '"\']""", "VARCHAR[]", ["a,b", "NULL", None, "", '"\\']),
    ("int[]", "'{}'", "INTEGER[]", []),
    ("int[]", "'{{1,2},{3,4}}'", "VARCHAR", "{{1,2},{3,4}}"),
    ("timestamptz[]", "'{2026-01-01 00:00Z}'", "TIMESTAMPTZ[]", [dt.datetime(2026, 1, 1, tzinfo=UTC)]),
    ("int4range", "'[1,3]'", "VARCHAR", "[1,4)"),
    ("box[]", "ARRAY[box '(1,1),(0,0)', box '(2,2),(1,1)']", "VARCHAR", "{(1,1),(0,0);(2,2),(1,1)}"),
]


@on_each_version
@pytest.mark.parametrize("is_streamed", [False, True])
def test_values_arrive_exactly_and_a_column_widens_for_one_that_does_not_fit(origin, db, is_streamed):
    columns = ", ".join(f"c{place} {kind}" for place, (kind, *_) in enumerate(VALUES))
    origin.run(
        "CREATE TYPE mood AS ENUM ('ok', 'so so'); CREATE DOMAIN amount AS NUMERIC(8,3); CREATE DOMAIN price AS amount",
        f"CREATE TABLE t (id INT PRIMARY KEY, {columns}); INSERT INTO t (id) VALUES (0)",
    )
    row = ", ".join(value for _, value, *_ in VALUES)
    if is_streamed:
        origin.follow(db)
    origin.run(f"INSERT INTO t VALUES (1, {row})")
    catch_up(db) if is_streamed else origin.follow(db)
    origin.run(f"INSERT INTO t VALUES (2, {row})")
    catch_up(db)
    assert [kind for _, kind, *_ in db.rows("DESCRIBE erp.t")][1:] == [kind for _, _, kind, _ in VALUES]
    wanted = tuple(value for *_, value in VALUES)
    assert db.rows("FROM erp.t ORDER BY id") == [(0, *[None] * len(VALUES)), (1, *wanted), (2, *wanted)]
    assert db.value("SELECT _op FROM erp_events.t WHERE id = 2") == "insert"


@on_each_version
def test_a_large_value_that_an_update_leaves_alone_is_kept(origin, db):
    origin.run(
        f"""CREATE TABLE docs (id INT PRIMARY KEY, n INT, body TEXT, scan BYTEA);
            INSERT INTO docs SELECT id, 0, {LARGE.format("id")}, {LARGE.format("-id")}::bytea
            FROM generate_series(1, 3) id;
            CREATE TABLE named (name TEXT PRIMARY KEY, n INT); ALTER TABLE named ALTER name SET STORAGE EXTERNAL;
            INSERT INTO named VALUES (repeat('k', 2500), 0)"""
    )
    origin.follow(db)
    origin.run(
        "UPDATE docs SET n = 1; UPDATE named SET n = 1",
        "UPDATE docs SET id = 11 WHERE id = 1",
        f"""INSERT INTO docs VALUES (4, 0, {LARGE.format(4)}); UPDATE docs SET id = 14 WHERE id = 4;
            UPDATE docs SET n = 2""",
        "UPDATE docs SET id = 0 WHERE id = 2; UPDATE docs SET id = 2 WHERE id = 3; UPDATE docs SET id = 3 WHERE id = 0",
        f"UPDATE docs SET body = {LARGE.format(9)} WHERE id = 2; UPDATE docs SET n = 3",
    )
    origin.assert_followed(db, "docs", "named")
    assert db.value("SELECT count(*) FROM erp_events.docs WHERE _op <> 'delete' AND body IS NULL") == 0
    assert copied_again(db, "docs") == []


def test_any_identity_and_any_name_will_do(origin, db):
    origin.run(
        """CREATE TABLE whole (id INT PRIMARY KEY, v TEXT); ALTER TABLE whole REPLICA IDENTITY FULL;
           CREATE TABLE coded (code TEXT NOT NULL, v TEXT); CREATE UNIQUE INDEX by_code ON coded (code) INCLUDE (v);
           ALTER TABLE coded REPLICA IDENTITY USING INDEX by_code;
           CREATE TABLE pairs (a INT, b INT, PRIMARY KEY (b, a));
           CREATE TABLE "it's ""odd""; --" (x FLOAT8 PRIMARY KEY, "_op" INT, "_commit" INT, "A" INT, a INT, "q""'" INT);
           CREATE SCHEMA s; CREATE TABLE s_t (id INT PRIMARY KEY); CREATE TABLE s.t (id INT PRIMARY KEY)"""
    )
    said = origin.follow(db)
    assert (said["s_t"][0], said["s.t"][0]) == ("erp.s_t", "erp.s_t_1")
    origin.run(
        "INSERT INTO whole VALUES (1, 'a'), (2, 'b'); INSERT INTO coded VALUES ('x', 'a'), ('y', 'b')",
        "UPDATE whole SET id = 3 WHERE id = 1; UPDATE whole SET v = 'c'; DELETE FROM whole WHERE id = 2",
        "UPDATE coded SET code = 'z' WHERE code = 'x'; DELETE FROM coded WHERE code = 'y'",
        "INSERT INTO pairs VALUES (1, 2), (2, 1)",
        "DELETE FROM pairs WHERE a = 1",
        """INSERT INTO "it's ""odd""; --" VALUES (0.5, 1, 2, 3, 4, 5)""",
    )
    origin.assert_followed(db, "whole", "coded", "pairs")
    assert db.arrow('''FROM erp."it's ""odd""; --"''').to_pylist() == [
        {"x": "0.5", "source_op": 1, "source_commit": 2, "A": 3, "a_1": 4, "q\"'": 5}
    ]


def test_a_table_that_only_grows_goes_into_a_register_alone(origin, db):
    origin.run("CREATE TABLE outbox (topic TEXT, at TIMESTAMP); INSERT INTO outbox VALUES ('a'), ('a')")
    assert origin.follow(db, "WITH ('register-only' = 'outbox')")["outbox"][0] == "erp_events.outbox"
    origin.run(
        "INSERT INTO outbox VALUES ('b'); DELETE FROM outbox WHERE topic = 'b'",
        "INSERT INTO outbox VALUES ('c', 'infinity')",
        "ALTER TABLE outbox ADD n INT; INSERT INTO outbox VALUES ('d', NULL, 1)",
        "UPDATE outbox SET n = 2 WHERE false; TRUNCATE outbox",
        "INSERT INTO outbox VALUES ('e'), ('e')",
    )
    catch_up(db)
    db.run("ALTER SOURCE erp COPY AGAIN outbox")
    catch_up(db)
    assert db.rows("SELECT topic, at_2, n FROM erp_events.outbox ORDER BY 1") == [
        *[("a", None, None)] * 2,
        ("b", None, None),
        ("c", "infinity", None),
        ("d", None, 1),
        *[("e", None, None)] * 2,
    ]
    assert "no table" in refusal(db, "FROM erp.outbox")


def test_its_column_keeps_its_name_if_the_first_copy_widens_it(origin, db):
    origin.run("CREATE TABLE outbox (at TIMESTAMP); INSERT INTO outbox VALUES ('infinity')")
    origin.follow(db, "WITH ('register-only' = 'outbox')")
    origin.run("ALTER TABLE outbox ADD n INT; INSERT INTO outbox VALUES ('-infinity', 1)")
    catch_up(db)
    assert db.rows("SELECT at, n FROM erp_events.outbox ORDER BY 1") == [("-infinity", 1), ("infinity", None)]


def test_a_transaction_larger_than_memory_is_one_commit(origin, data):
    origin.run("CREATE TABLE a (id INT PRIMARY KEY, body TEXT); CREATE TABLE b (id INT PRIMARY KEY, n INT)")
    with Server(data) as server:
        db = server.start("serve", "--memory", "64MiB").connect()
        origin.follow(db)
        start = db.head()
        origin.run(
            """INSERT INTO b VALUES (0, 0); INSERT INTO a SELECT n, repeat(md5(n::text), 1000)
                FROM generate_series(1, 4000) n;
               UPDATE b SET n = 1"""
        )
        catch_up(db)
        assert len(source_commits(db, start)) == 1
        assert db.rows("SELECT count(*), sum(length(body)) FROM erp.a") == [(4000, 128_000_000)]
        assert db.rows("FROM erp.b") == [(0, 1)]


@pytest.mark.parametrize("seed", [1, 2])
def test_random_transactions_under_shrunken_limits(origin, data, seed):
    """A table may be copied again here, so each point is either a state that the source was in, or refused."""
    choose = random.Random(seed)
    origin.run(
        """CREATE TABLE a (id INT PRIMARY KEY, n INT, body TEXT); CREATE TABLE b (LIKE a INCLUDING ALL);
            CREATE TABLE steps (id INT PRIMARY KEY)"""
    )

    def statement() -> str:
        table, low = choose.choice("ab"), choose.randrange(30)
        some, body = (
            f"id BETWEEN {low} AND {low + choose.randrange(8)}",
            choose.choice(["'x'", "NULL", LARGE.format(low)]),
        )
        return choose.choices(
            [
                f"""INSERT INTO {table} SELECT id, 0, {body} FROM generate_series(0, 40) id
                    WHERE {some} ON CONFLICT DO NOTHING""",
                f"UPDATE {table} SET n = n + 1 WHERE {some}",
                f"UPDATE {table} SET body = {body} WHERE {some}",
                f"UPDATE {table} SET id = -id - 1 WHERE {some} AND -id - 1 NOT IN (SELECT id FROM {table})",
                f"DELETE FROM {table} WHERE {some}",
                f"TRUNCATE {table}",
            ],
            [8, 6, 3, 3, 3, 1],
        )[0]

    state, states = "SELECT id, n, md5(body) FROM {} ORDER BY id", [{"a": [], "b": []}]
    with Server(data) as server:
        db = server.start(env={"ASOFDB_TEST_SHRINK_LIMITS": "1"}).connect()
        origin.follow(db)
        start = db.head()
        for step in range(1, 31):
            origin.run(
                "; ".join([*(statement() for _ in range(choose.randint(1, 3))), f"INSERT INTO steps VALUES ({step})"])
            )
            states.append({table: origin.rows(state.format(table)) for table in "ab"})
            if step % 2 == 0:
                catch_up(db)
        origin.assert_followed(db, "a", "b")
        compared = 0
        for commit in range(start, db.head() + 1):
            step = db.value(f"SELECT count(*) FROM erp.steps VERSION AS OF {commit}")
            for table in "ab":
                rows = rows_if_known(db, f"AS OF VERSION {commit} {state.format(f'erp.{table}')}")
                assert rows in (None, states[step][table])
                compared += rows is not None
        assert compared > 40
        db.rows("CALL system.verify()")
