"""Business time: what was true at a time, as known now or at any earlier point."""

import re
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from random import Random
from typing import NamedTuple

import pyarrow as pa
import pytest
from adbc_driver_flightsql import ConnectionOptions
from adbc_driver_manager import Error

import postgres_client as postgres
from browsing import send
from harness import Server, asofdb
from producers import SHRUNK, assert_refused, post_json
from test_erase import SUM, cite, new_agent
from test_mcp import model_of

JUNE = "VALID AS OF '2026-06-30'"
BALANCES = "SELECT * FROM balance ORDER BY customer"
ACME = "SELECT amount FROM balance WHERE customer = 'acme'"
AT_CLOSE = [("acme", 100), ("birch", 30)]
IN_JUNE = [("acme", 120), ("birch", 30)]
TODAY = [("acme", 127), ("birch", 30), ("cedar", 9)]
BOOKS = [
    "CREATE TABLE invoices (customer VARCHAR, amount INT, dated DATE) WITH ('valid-time' = 'dated')",
    f"CREATE STATE TABLE balance PRIMARY KEY (customer) WITH ({SUM}) AS SELECT customer, amount FROM invoices",
    "CREATE TABLE moves (customer VARCHAR, country VARCHAR)",
    "CREATE STATE TABLE home PRIMARY KEY (customer) AS SELECT * FROM moves",
    "CREATE VIEW large AS SELECT customer, amount FROM balance WHERE amount > 50",
    "CREATE MATERIALIZED VIEW revenue AS SELECT country, sum(amount) AS amount FROM balance JOIN home USING (customer) "
    "GROUP BY country",
    "CREATE MATERIALIZED VIEW least AS SELECT customer, min(amount) AS amount FROM invoices GROUP BY customer",
    "CREATE TABLE prices (sku VARCHAR, price INT, since DATE) WITH ('valid-time' = 'since')",
    "CREATE STATE TABLE price PRIMARY KEY (sku) AS SELECT sku, price FROM prices",
    "CREATE TABLE orders (id INT, sku VARCHAR, ordered_on DATE)",
    "INSERT INTO moves VALUES ('acme', 'NO'), ('birch', 'NO'), ('cedar', 'SE')",
    "INSERT INTO invoices VALUES ('acme', 100, '2026-06-10'), ('birch', 30, '2026-06-30'), ('acme', 7, '2026-07-01')",
    "INSERT INTO prices VALUES ('bolt', 10, '2026-01-01'), ('bolt', 12, '2026-06-01'), ('bolt', 99, '2999-01-01')",
    "INSERT INTO orders VALUES (1, 'bolt', '2025-12-31'), (2, 'bolt', '2026-03-01'), (3, 'bolt', '2026-05-31'), "
    "(4, 'bolt', '2026-06-01'), (5, 'bolt', NULL), (6, 'nut', '2026-06-01'), (7, NULL, '2026-06-01')",
    "CALL system.create_tag('june_close')",
    "INSERT INTO invoices VALUES ('cedar', 9, '2026-07-02'), ('acme', 20, '2026-06-28')",
    "INSERT INTO prices VALUES ('bolt', 11, '2026-03-01')",
]


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    """June is closed, and then a June invoice and a price from March arrive. Tests leave these tables as they are."""
    with Server(tmp_path_factory.mktemp("office") / "data") as server:
        server.start().connect().run(*BOOKS)
        yield server


@pytest.fixture
def books(office):
    return office.connect()


@pytest.fixture(params=["flight", "postgres"])
def ask(request, office):
    if request.param == "flight":
        yield office.connect().rows
    else:
        with postgres.connect(office) as pg:
            yield lambda sql, parameters=None: postgres.rows(pg, sql.replace("?", "%s"), parameters)


def test_a_late_invoice_counts_in_june_and_the_close_stands(ask):
    assert ask(BALANCES) == TODAY
    assert ask(f"{JUNE} {BALANCES}") == IN_JUNE
    assert ask(f"AS OF VERSION 'june_close' {JUNE} {BALANCES}") == AT_CLOSE
    assert ask(f"{JUNE} AS OF VERSION 'june_close' {BALANCES}") == AT_CLOSE
    assert ask(f"VALID AS OF '2026-06-29' {BALANCES}") == [("acme", 120)]
    assert ask(f"VALID AS OF '1900-01-01' {BALANCES}") == []
    assert ask(f"{JUNE} SELECT amount FROM invoices ORDER BY 1") == [(20,), (30,), (100,)]
    assert ask(f"{JUNE} SELECT count(*), max(dated) FROM invoices") == [(3, date(2026, 6, 30))]


def test_each_table_can_have_its_own_two_times_and_the_innermost_wins(ask):
    june, close = "FOR VALID_TIME AS OF DATE '2026-06-30'", "VERSION AS OF 'june_close'"
    [(closed_at,)] = ask("SELECT CAST(committed_at AS VARCHAR) FROM system.tags")
    for clauses in (f"{close} {june}", f"{june} {close}", f"FOR SYSTEM_TIME AS OF '{closed_at}' {june}"):
        sides = f"balance {clauses} AS was JOIN balance {june} AS known USING (customer) JOIN balance USING (customer)"
        query = f"SELECT was.amount, known.amount, balance.amount FROM {sides} WHERE customer = 'acme'"
        assert ask(query) == [(100, 120, 127)], clauses
        assert ask(f"VALID AS OF '2026-06-10' {query}") == [(100, 120, 100)], clauses


def test_views_and_subqueries_pass_the_time_on(ask):
    for front, acme, least in ((JUNE, 120, 20), (f"AS OF VERSION 'june_close' {JUNE}", 100, 100)):
        assert ask(f"{front} SELECT * FROM large") == [("acme", acme)]
        assert ask(f"{front} SELECT * FROM revenue") == [("NO", acme + 30)]
        assert ask(f"{front} SELECT amount FROM least WHERE customer = 'acme'") == [(least,)]
        assert ask(f"{front} WITH own AS ({ACME}) SELECT (SELECT * FROM own), count(*) FROM home") == [(acme, 3)]
    for view, expected in (("large", ("acme", 120)), ("revenue", ("NO", 150))):
        assert ask(f"SELECT * FROM {view} FOR VALID_TIME AS OF '2026-06-30'") == [expected]


def test_a_backdated_price_and_a_future_one_take_their_places(ask):
    days = {"'2026-02-28'": 10, "'2026-03-01'": 11, "'2026-06-01'": 12, "now()": 12, "DATE '2998-12-31' + 1": 99}
    assert {day: ask(f"VALID AS OF {day} SELECT price FROM price")[0][0] for day in days} == days
    assert ask("SELECT price FROM price") == [(11,)]
    assert ask("AS OF VERSION 'june_close' SELECT price FROM price") == [(99,)]
    assert ask(f"{JUNE} SELECT now() >= max(_recorded_at) FROM prices") == [(True,)]
    starts = [date(2026, 1, 1), date(2026, 3, 1), date(2026, 6, 1), date(2999, 1, 1)]
    versions = list(zip(["bolt"] * 4, [10, 11, 12, 99], starts, [*starts[1:], None], strict=True))
    assert ask("SELECT * FROM price FOR VALID_TIME ALL ORDER BY _valid_from") == versions
    known = "SELECT _valid_to FROM price VERSION AS OF 'june_close' FOR VALID_TIME ALL WHERE price = 10"
    assert ask(known) == [(starts[2],)]


def test_each_order_meets_the_price_of_its_own_day(ask):
    def prices(join: str, more: str = "", front: str = "") -> dict:
        lookup = f"{join} price FOR VALID_TIME AS OF o.ordered_on AS p ON p.sku = o.sku {more}"
        found = ask(f"{front} SELECT id, price FROM orders o {lookup}")
        assert len(found) == len(dict(found))
        return dict(found)

    unmatched = dict.fromkeys(range(1, 8))
    assert prices("JOIN") == {2: 11, 3: 11, 4: 12}
    assert prices("LEFT JOIN") == unmatched | {2: 11, 3: 11, 4: 12}
    assert prices("JOIN", front="AS OF VERSION 'june_close'") == {2: 10, 3: 10, 4: 12}
    # The rest of ON must not make an older version match.
    assert prices("JOIN", "AND p.price < 12") == {2: 11, 3: 11}
    assert prices("LEFT JOIN", "AND p.price < 12") == unmatched | {2: 11, 3: 11}


def test_the_time_can_be_a_parameter(ask):
    for day, amount in (("2026-06-10", 100), (date(2026, 6, 30), 120), (datetime(2026, 7, 1, tzinfo=UTC), 127)):
        assert ask("VALID AS OF ? SELECT amount FROM balance WHERE customer = ?", (day, "acme")) == [(amount,)]
        assert ask("SELECT amount FROM large FOR VALID_TIME AS OF ?", (day,)) == [(amount,)]


def test_a_connection_can_stay_at_a_business_time(office, books):
    by_set, by_option = office.connect(), office.connect()
    by_set.run("SET valid_as_of = '2026-06-30'")
    option = ConnectionOptions.OPTION_SESSION_OPTION_PREFIX.value + "valid_as_of"
    by_option.adbc.adbc_connection.set_options(**{option: "2026-06-30"})
    for db in (by_set, by_option, office.connect(valid_as_of="2026-06-30")):
        assert db.rows(BALANCES) == IN_JUNE
        assert db.rows(f"AS OF VERSION 'june_close' {BALANCES}") == AT_CLOSE
        assert db.value(f"VALID AS OF '2026-06-10' {ACME}") == 100
        for listing in ("SHOW TABLES", "DESCRIBE home", "SELECT name FROM system.tags", "SELECT 1"):
            assert db.rows(listing) == books.rows(listing)
        for sql in ("INSERT INTO moves VALUES ('a', 'b')", "SUBSCRIBE FROM changes('moves', 0, 1)", "FROM home"):
            assert_refused(db, sql, "valid_as_of")
    assert by_set.value("SHOW valid_as_of").startswith("2026-06-30")
    with pytest.raises(Error, match="soon"):
        by_set.run("SET valid_as_of = 'soon'")
    assert by_set.rows(BALANCES) == IN_JUNE
    by_set.run("RESET valid_as_of")
    assert by_set.rows(BALANCES) == TODAY
    for header in ({"valid_as_of": ""}, {"valid_as_of": "soon"}, {"valid-as-of": "2026-06-30"}):
        with pytest.raises(Error, match=r"valid_as_of|soon"):
            office.connect(**header).rows(BALANCES)


def test_a_prepared_statement_follows_the_setting_over_postgres(office):
    with postgres.connect(office, options="-c valid_as_of=2026-06-30 -c as_of=june_close") as pg:
        assert postgres.rows(pg, BALANCES) == AT_CLOSE
    with postgres.connect(office) as pg:
        for setting, amount in (("'2026-06-10'", 100), ("'2026-06-30'", 120), ("DEFAULT", 127)):
            pg.execute(f"SET valid_as_of = {setting}")
            assert postgres.value(pg, ACME, prepare=True) == amount
        for sql in ("BEGIN", "SET valid_as_of = '2026-06-30'"):
            pg.execute(sql)
        assert postgres.value(pg, ACME) == 120
        assert postgres.value(pg, "SELECT count(*) FROM pg_catalog.pg_class WHERE relname = 'balance'") == 1
        assert "valid_as_of" in postgres.refusal(pg, "INSERT INTO moves VALUES ('a', 'b')")[1]
        pg.execute("ROLLBACK")
        assert postgres.value(pg, ACME) == 127


def test_mcp_and_the_sql_page_take_a_business_time(office):
    with model_of(office, "http", "legacy", office.token) as model:
        assert model.call("query", sql=ACME, valid_as_of="2026-06-30")["rows"] == [[120]]
        assert model.call("query", sql=ACME, valid_as_of="2026-06-30", as_of="june_close")["rows"] == [[100]]
        assert model.call("query", sql=ACME)["rows"] == [[127]]
        assert "business time" in model.refusal("query", sql="FROM home", valid_as_of="2026-06-30")
        assert "soon" in model.refusal("query", sql=ACME, valid_as_of="soon")

    def page(**form: str) -> str:
        return send(office, "/sql", form, authorization=f"Bearer {office.token}").text

    for valid, version, amount in (("2026-06-30", "", "120"), ("2026-06-30", "june_close", "100"), ("", "", "127")):
        shown = page(sql=ACME, valid=valid, version=version)
        assert re.findall(r"<td[^>]*><bdi>(.*?)</bdi></td>", shown) == [amount]
        assert f'name="valid" value="{valid}"' in shown
    assert "no table of this query has a business time" in page(sql="FROM home", valid="2026-06-30")


LOOKUP = "price FOR VALID_TIME AS OF o.ordered_on p"
AT_A_DAY = "invoices FOR VALID_TIME AS OF '2026-06-30'"
REFUSED = {
    f"{JUNE} SELECT 1": "business time",
    f"{JUNE} SELECT * FROM moves JOIN home USING (customer)": "business time",
    f"{JUNE} SELECT * FROM system.commits": "business time",
    f"{JUNE} SELECT * FROM changes('invoices')": "business time",
    f"{JUNE} SELECT * FROM changes('balance')": "business time",
    f"{JUNE} SELECT * FROM changes('revenue'), invoices": "business time",
    f"{JUNE} SELECT * FROM balance FOR SYSTEM_TIME ALL": "business time",
    f"{JUNE} SELECT * FROM orders o JOIN price VERSION AS OF o._commit p ON p.sku = o.sku": "business time",
    f"{JUNE} INSERT INTO moves SELECT customer, 'NO' FROM balance": "",
    f"{JUNE} SUBSCRIBE SELECT * FROM changes('invoices', 0, 1)": "",
    f"{JUNE} {JUNE} {BALANCES}": "",
    f"VALID AS OF 'soon' {BALANCES}": "soon",
    f"VALID AS OF 'june_close' {BALANCES}": "june_close",
    f"VALID AS OF 3 {BALANCES}": "time",
    f"VALID AS OF NULL {BALANCES}": "NULL",
    "SELECT * FROM moves FOR VALID_TIME AS OF '2026-06-30', invoices": "business time",
    "SELECT * FROM home FOR VALID_TIME AS OF '2026-06-30'": "business time",
    "SELECT * FROM system.commits FOR VALID_TIME AS OF '2026-06-30'": "",
    "WITH own AS (FROM balance) SELECT * FROM own FOR VALID_TIME AS OF '2026-06-30'": "own",
    "SELECT * FROM (FROM balance) FOR VALID_TIME AS OF '2026-06-30'": "",
    "SELECT * FROM generate_series(1, 2) FOR VALID_TIME AS OF '2026-06-30'": "",
    "SELECT * FROM changes('balance') FOR VALID_TIME AS OF '2026-06-30'": "",
    "SELECT * FROM balance FOR SYSTEM_TIME ALL FOR VALID_TIME ALL": "business time",
    f"SELECT * FROM {AT_A_DAY} FOR VALID_TIME AS OF '2026-07-30'": "one",
    "SELECT * FROM balance FOR VALID_TIME FROM '2026-06-01' TO '2026-06-30'": "AS OF",
    "SELECT * FROM home FOR VALID_TIME ALL": "business time",
    "SELECT * FROM invoices FOR VALID_TIME ALL": "state table",
    "SELECT * FROM large FOR VALID_TIME ALL": "state table",
    "SELECT * FROM revenue FOR VALID_TIME ALL": "state table",
    f"SELECT * FROM orders o JOIN {LOOKUP} ON p.price = o.id": "key",
    f"SELECT * FROM orders o RIGHT JOIN {LOOKUP} ON p.sku = o.sku": "LEFT JOIN",
    f"SELECT * FROM orders o, {LOOKUP} WHERE p.sku = o.sku": "JOIN",
    "SELECT * FROM orders o JOIN price FOR VALID_TIME AS OF o.id p ON p.sku = o.sku": "date",
    "SELECT * FROM orders o JOIN home FOR VALID_TIME AS OF o.ordered_on h ON h.customer = o.sku": "business time",
    f"CREATE STATE TABLE made PRIMARY KEY (customer) AS SELECT * FROM {AT_A_DAY}": "VALID_TIME",
    f"CREATE STATE TABLE made PRIMARY KEY (id) AS SELECT id FROM orders o JOIN {LOOKUP} USING (sku)": "VALID_TIME",
    f"CREATE MATERIALIZED VIEW made AS SELECT count(*) AS n FROM {AT_A_DAY}": "VALID_TIME",
    f"SUBSCRIBE SELECT id FROM changes('orders', 0, 1) o JOIN {LOOKUP} ON p.sku = o.sku": "VALID_TIME",
    f"INSERT INTO {AT_A_DAY} VALUES ('acme', 1, '2026-06-30')": "",
    "CREATE TABLE made (day VARCHAR) WITH ('valid-time' = 'day')": "a date",
    "CREATE TABLE made (day DATE) WITH ('valid-time' = 'dated')": "dated",
    "CREATE STATE TABLE made PRIMARY KEY (sku) WITH ('valid-time' = 'since') AS FROM prices": "valid-time",
    "INSERT INTO invoices VALUES ('acme', 1, '2026-06-01'), ('acme', 1, NULL)": "valid-time",
    "INSERT INTO invoices (customer, amount) VALUES ('acme', 1)": "valid-time",
    "ALTER TABLE orders SET ('valid-time' = 'ordered_on')": "NULL",
    "ALTER TABLE invoices DROP dated": "valid-time",
    "ALTER TABLE invoices ALTER dated TYPE VARCHAR": "a date",
    "CALL system.erase('invoices', 'amount = 7', 'asked', columns => 'dated')": "valid-time",
}


@pytest.mark.parametrize("sql", REFUSED)
def test_a_clause_is_never_ignored(books, sql):
    assert_refused(books, sql, REFUSED[sql])


def test_no_way_in_takes_an_event_without_its_time(office, books):
    post_json(office, "invoices", [{"customer": "acme", "amount": 1}]).assert_refused(400, "dated")
    with pytest.raises(Error, match="dated"):
        books.ingest("invoices", pa.table({"customer": ["acme"], "amount": [1]}), "append")
    assert books.rows(BALANCES) == TODAY


def test_a_right_on_the_table_suffices(office, books):
    reader = office.connect(office.bearer(books.value("CREATE PERSON reader")))
    books.run("GRANT SELECT ON balance TO reader", "GRANT SELECT ON revenue TO reader")
    assert reader.rows(f"{JUNE} {BALANCES}") == IN_JUNE
    assert reader.rows(f"{JUNE} SELECT * FROM revenue") == [("NO", 150)]
    assert reader.value("SELECT count(*) FROM balance FOR VALID_TIME ALL WHERE customer = 'acme'") == 3
    assert books.rows(f"{JUNE} EXPLAIN {BALANCES}")
    for sql in (f"{JUNE} EXPLAIN {BALANCES}", f"{JUNE} EXPLAIN SELECT * FROM revenue"):
        assert_refused(reader, sql, "EXPLAIN")
    for sql in (f"{JUNE} FROM invoices", f"{JUNE} FROM price", "FROM price FOR VALID_TIME ALL", f"{JUNE} FROM least"):
        assert_refused(reader, sql)


def test_a_view_whose_past_is_closed_has_no_business_past_either(server, db):
    reader = server.connect(server.bearer(db.value("CREATE PERSON reader")))
    db.run(
        *BOOKS[:2],
        "CREATE TABLE duties (person VARCHAR, customer VARCHAR, since DATE) WITH ('valid-time' = 'since')",
        "CREATE STATE TABLE duty PRIMARY KEY (person) AS SELECT person, customer FROM duties",
        "CREATE VIEW mine AS SELECT * FROM balance WHERE customer IN (SELECT customer FROM duty)",
        "INSERT INTO invoices VALUES ('acme', 1, '2026-01-01'), ('birch', 2, '2026-01-01')",
        "INSERT INTO duties VALUES ('reader', 'acme', '2026-01-01'), ('reader', 'birch', '2026-07-01')",
        "GRANT SELECT ON mine TO reader",
    )
    assert reader.rows("FROM mine") == [("birch", 2)]
    assert_refused(reader, f"{JUNE} FROM mine", "past")
    assert_refused(reader, "FROM mine FOR VALID_TIME AS OF '2026-06-30'", "past")
    assert_refused(server.connect(server.bearer(db.value("CREATE PERSON other"))), f"{JUNE} FROM mine")
    db.run("ALTER VIEW mine SET ('past' = 'open')")
    assert reader.rows(f"{JUNE} FROM mine") == [("acme", 1)]


def test_evidence_is_read_again_at_its_business_time(server, db):
    db.run(*BOOKS[:2], "INSERT INTO invoices VALUES ('acme', 100, '2026-06-10'), ('acme', 7, '2026-07-01')")
    agent = new_agent(server, db)
    proposals = [cite(agent, f"{JUNE} {ACME}")]
    agent.run("SET valid_as_of = '2026-06-30'")
    agent.rows(ACME)
    agent.run("RESET valid_as_of")
    proposals.append(agent.value("CALL system.propose(kind => 'remind', subject => 'acme')"))
    for day, now in (("2026-07-02", 100), ("2026-06-28", 120)):
        db.run(f"INSERT INTO invoices VALUES ('acme', 20, '{day}')")
        for proposal in proposals:
            [(sql, *verdict)] = db.rows(f"SELECT sql, reproduced, changed_since FROM evidence({proposal})")
            assert re.fullmatch(rf"VALID AS OF '2026-06-30.*'\s{ACME}", sql)
            assert verdict == [True, now != 100]
            assert db.value(f"FROM evidence_rows({proposal}, 1)") == 100
            assert db.value(f"FROM evidence_rows_now({proposal}, 1)") == db.value(sql) == now


@pytest.mark.parametrize(
    ("kind", "start", "first"),
    [
        ("DATE", "2026-07-01", date(2026, 7, 1)),
        ("TIMESTAMP", "2026-07-01 00:00", datetime(2026, 7, 1)),
        ("TIMESTAMPTZ", "2026-06-30 22:00Z", datetime(2026, 6, 30, 22, tzinfo=UTC)),
    ],
)
def test_a_date_is_the_midnight_that_starts_it_in_the_statements_zone(books, kind, start, first):
    books.run(
        f"CREATE SCHEMA in_{kind}",
        f"SET schema = 'in_{kind.lower()}'",
        f"CREATE TABLE t (k INT, since {kind}) WITH ('valid-time' = 'since')",
        "CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT k, 1 AS v FROM t",
        "CREATE VIEW v AS SELECT k FROM s",
        "CREATE MATERIALIZED VIEW m AS SELECT DISTINCT k FROM t",
        f"INSERT INTO t VALUES (1, '{start}')",
        "SET TIME ZONE 'Europe/Oslo'",
    )
    times = {
        "DATE '2026-06-30'": 0,
        "DATE '2026-07-01'": 1,
        "TIMESTAMP '2026-06-30 23:59:59.999999'": 0,
        "TIMESTAMP '2026-07-01 00:00'": 1,
        "TIMESTAMPTZ '2026-06-30 21:59:59.999999Z'": 0,
        "TIMESTAMPTZ '2026-06-30 22:00Z'": 1,
    }
    counts = ", ".join(f"(SELECT count(*) FROM {table})" for table in "tsvm")
    for time, count in times.items():
        assert books.rows(f"VALID AS OF {time} SELECT {counts}") == [(count,) * 4], time
        lookup = f"(SELECT 1 AS k, {time} AS day) o JOIN s FOR VALID_TIME AS OF o.day ON s.k = o.k"
        assert books.value(f"SELECT count(*) FROM {lookup}") == count, time
    assert books.rows("SELECT _valid_from, _valid_to FROM s FOR VALID_TIME ALL") == [(first, None)]
    books.run("SET TIME ZONE 'Asia/Tokyo'")
    assert books.value("VALID AS OF '2026-07-01' SELECT count(*) FROM s") == (kind != "TIMESTAMPTZ")


def test_the_option_holds_from_its_commit_on_and_follows_its_column(server, db):
    db.run(
        "CREATE TABLE invoices (customer VARCHAR, amount INT, dated DATE, due DATE)",
        BOOKS[1],
        "INSERT INTO invoices VALUES ('acme', 1, '2026-06-01', '2026-07-01'), ('acme', 2, '2026-07-01', '2026-06-01')",
        "ALTER TABLE invoices SET ('valid-time' = 'dated')",
        "ALTER TABLE invoices RENAME dated TO day",
        "ALTER TABLE invoices SET ('valid-time' = 'due')",
        "ALTER TABLE invoices SET ('valid-time' = 'none')",
        "INSERT INTO invoices VALUES ('acme', 4, NULL, NULL)",
    )
    server.kill()
    db = server.start().connect()
    assert [db.value(f"AS OF VERSION {commit} {JUNE} {ACME}") for commit in (4, 5, 6)] == [1, 1, 2]
    for commit in (3, 7, 8):
        assert_refused(db, f"AS OF VERSION {commit} {JUNE} {ACME}", "business time")
    asofdb("verify", "--data", server.data)


def test_a_lookup_keeps_the_row_that_it_saw_and_what_cannot_be_merged_again_is_refused(db):
    billed = "SELECT i.customer, i.amount * p.price AS amount FROM invoices i "
    billed += "JOIN price VERSION AS OF i._commit p ON p.sku = 'bolt'"
    db.run(
        *BOOKS[:2],
        *BOOKS[7:9],
        f"CREATE STATE TABLE fed PRIMARY KEY (customer) WITH ({SUM}) AS {billed}",
        f"CREATE MATERIALIZED VIEW kept AS SELECT sum(amount) AS amount FROM ({billed})",
        f"CREATE STATE TABLE total PRIMARY KEY (k) WITH ({SUM}) AS SELECT 1 AS k, amount FROM changes('balance')",
        "INSERT INTO prices VALUES ('bolt', 10, '2026-12-01')",
        "INSERT INTO invoices VALUES ('acme', 1, '2026-06-01'), ('acme', 2, '2026-07-01')",
        "INSERT INTO prices VALUES ('bolt', 7, '2026-01-01')",
    )
    assert db.rows(f"{JUNE} SELECT fed.amount, kept.amount, price FROM fed, kept, price") == [(10, 10, 7)]
    for sql in (f"{JUNE} FROM total, invoices", "FROM total FOR VALID_TIME ALL"):
        assert_refused(db, sql, "total", "changes")
    db.run("DROP TABLE total", "DROP MATERIALIZED VIEW kept", "CALL system.retire_history('invoices', now())")
    for sql in (f"{JUNE} {BALANCES}", "FROM balance FOR VALID_TIME ALL"):
        assert_refused(db, sql, "balance", "retired")


def test_a_skipped_event_fails_the_read_until_it_is_accepted(db):
    db.run(*BOOKS[:2], "INSERT INTO invoices VALUES ('acme', 1, '2026-06-01'), (NULL, 2, '2026-06-01')")
    assert_refused(db, f"{JUNE} {BALANCES}", "system.skipped")
    db.run("CALL system.accept_skipped('balance')")
    assert db.rows(f"{JUNE} {BALANCES}") == [("acme", 1)]


class Event(NamedTuple):
    register: str
    k: int
    v: int | None
    s: int
    kind: str
    day: date


DAYS = [date(2026, 6, 1) + timedelta(days) for days in range(9)]
KEYS = 12
KINDS = "'rowkind.field' = '_kind'"
EVERY = "(SELECT * FROM a UNION ALL SELECT * FROM b UNION ALL SELECT * FROM timeless)"


def combined(function, *values):
    known = [value for value in values if value is not None]
    return function(known) if known else None


def first_known(*values):
    return combined(lambda known: known[0], *values)


def functions(**columns: str) -> str:
    return ", ".join(f"'fields.{column}.aggregate-function' = '{name}'" for column, name in columns.items())


# Each of these takes the events of one key in order, and gives its row or None.


def latest(events):
    values = [
        value
        for e in events
        for value in ([e.v, e.s][: 1 + (e.s > 2)] if e.register == "a" else [e.s * 10] * (e.register == "b"))
    ]
    return (values[-1],) if values else None


def queue(events):
    return (events[-1].v,) if events[-1].kind[0] == "+" else None


def ordered(events):
    last = max(reversed(events), key=lambda e: e.s)
    return (last.v, last.s) if last.kind[0] == "+" else None


def earliest(events):
    return next(((e.v,) for e in events if e.kind[0] == "+"), None)


def parts(events):
    row = None
    for e in events:
        from_a, other = row or (None, None)
        if e.kind == "-D":
            row = None
        elif e.kind != "-U":
            row = (first_known(e.v, from_a), other) if e.register == "a" else (from_a, first_known(e.v, other))
    return row


def grouped(events):
    row, is_there = [None] * 4, False
    for e in events:
        adds = e.kind[0] == "+"
        if e.register == "a" and e.s >= (row[0] or 0):
            row[:2] = e.s, e.v if adds else None
        elif e.register == "b":
            row[2:] = combined(max, row[2], e.s), combined(sum, row[3], e.v and (e.v if adds else -e.v))
        is_there |= adds and e.register != "timeless"
    return tuple(row) if is_there else None


def totals(events):
    values = [e.v for e in events]
    listed = combined(lambda known: ",".join(map(str, known)), *values)
    return (*(combined(function, *values) for function in (sum, min, max)), values[0], values[-1], listed)


def ledger(events):
    row = None
    for e in events:
        signed = e.v and (-e.v if e.kind == "-U" else e.v)
        row = None if e.kind == "-D" else (combined(sum, row and row[0], signed),)
    return row


MERGES = {
    latest: "AS SELECT k, v FROM a UNION ALL SELECT k, s * 10 FROM b UNION ALL SELECT k, s FROM a WHERE s > 2",
    queue: f"WITH ({KINDS}) AS SELECT k, v, kind AS _kind FROM {EVERY}",
    ordered: f"WITH ({KINDS}, 'sequence.field' = 's') AS SELECT k, v, s, kind AS _kind FROM {EVERY}",
    earliest: f"WITH ('merge-engine' = 'first-row', {KINDS}, 'ignore-delete' = 'true') AS "
    f"SELECT k, v, kind AS _kind FROM {EVERY}",
    parts: f"WITH ('merge-engine' = 'partial-update', {KINDS}, 'partial-update.remove-record-on-delete' = 'true') AS "
    "SELECT k, v AS from_a, kind AS _kind FROM a UNION ALL BY NAME SELECT k, v AS other, kind AS _kind FROM b "
    "UNION ALL BY NAME SELECT k, v AS other, kind AS _kind FROM timeless",
    grouped: f"WITH ('merge-engine' = 'partial-update', {KINDS}, 'fields.at_a.sequence-group' = 'plain', "
    f"'fields.at_b.sequence-group' = 'total', {functions(total='sum')}) AS "
    "SELECT k, s AS at_a, v AS plain, kind AS _kind FROM a "
    "UNION ALL BY NAME SELECT k, s AS at_b, v AS total, kind AS _kind FROM b",
    totals: "WITH ('merge-engine' = 'aggregation', "
    f"{functions(total='sum', low='min', high='max', head='first_value', tail='last_value', list='listagg')}) AS "
    f"SELECT k, v AS total, v AS low, v AS high, v AS head, v AS tail, CAST(v AS VARCHAR) AS list FROM {EVERY}",
    ledger: f"WITH ({SUM}, {KINDS}, 'aggregation.remove-record-on-delete' = 'true') AS "
    f"SELECT k, v AS amount, kind AS _kind FROM {EVERY}",
}


def modelled(merge, events: list[Event], day: date) -> set[tuple]:
    """The sort is stable, so events of one day stay in the order in which they came."""
    counted = sorted((e for e in events if e.day <= day), key=lambda e: e.day)
    merged = {k: merge([e for e in counted if e.k == k]) for k in {e.k for e in counted}}
    return {(k, *row) for k, row in merged.items() if row}


@pytest.mark.parametrize(("seed", "env"), [(1, None), (2, SHRUNK)], ids=["in memory", "spilling"])
def test_every_merge_engine_agrees_with_a_naive_model(data, seed, env):
    chance, events, points = Random(seed), [], []

    def event(register: str) -> Event:
        day = date.min if register == "timeless" else chance.choice(DAYS[1:-1])
        value, kind = chance.choice([None, *range(9)]), chance.choice(["+I", "+I", "+U", "+U", "-U", "-D"])
        return Event(register, chance.randrange(KEYS - 1), value, chance.randrange(5), kind, day)

    with Server(data) as server:
        db = server.start(env=env).connect()
        columns = "k BIGINT, v BIGINT, s BIGINT, kind VARCHAR, day DATE"
        db.run(
            *(f"CREATE TABLE {name} ({columns}) WITH ('valid-time' = 'day')" for name in "ab"),
            f"CREATE TABLE timeless ({columns})",
            *(f"CREATE STATE TABLE {merge.__name__} PRIMARY KEY (k) {sql}" for merge, sql in MERGES.items()),
        )
        db.ingest("probes", pa.Table.from_pylist([{"key": k, "day": day} for k in range(KEYS) for day in DAYS]))
        for step in range(8):
            script = []
            for register in chance.choices(["a", "b", "timeless"], [4, 4, 1], k=3):
                events += (new := [event(register) for _ in range(3 if register == "timeless" else 12)])
                values = str([(*e[1:-1], str(e.day)) for e in new])[1:-1].replace("None", "NULL")
                script.append(f"INSERT INTO {register} VALUES {values};")
            db.run(f"BEGIN; {' '.join(script)} COMMIT")
            points.append((db.head(), events.copy()))
            if step in (2, 5):
                db.run("CALL system.publish()")

        for commit, known in (chance.choice(points[1:4]), points[-1]):
            for merge in MERGES:
                name, front = merge.__name__, f"AS OF VERSION {commit}"
                model = {day: modelled(merge, known, day) for day in DAYS}
                for day in (DAYS[0], *chance.sample(DAYS[1:], 2)):
                    assert Counter(db.rows(f"{front} VALID AS OF '{day}' FROM {name}")) == Counter(model[day]), name
                keys = tuple(chance.sample(range(KEYS), 3))
                found = db.rows(f"{front} SELECT * FROM {name} FOR VALID_TIME AS OF '{day}' WHERE k IN {keys}")
                assert Counter(found) == Counter(row for row in model[day] if row[0] in keys), name

                daily = Counter((day, *row) for day in DAYS for row in model[day])
                versions = db.rows(f"{front} FROM {name} FOR VALID_TIME ALL")
                spans = [(row, since or date.min, until or date.max) for *row, since, until in versions]
                assert all(since < until for _, since, until in spans), name
                held = Counter((day, *row) for row, since, until in spans for day in DAYS if since <= day < until)
                assert held == daily, name
                lookup = f"SELECT p.day, t.* FROM probes p JOIN {name} FOR VALID_TIME AS OF p.day t ON t.k = p.key"
                assert Counter(db.rows(f"{front} {lookup}")) == daily, name


def test_an_outer_time_hides_later_versions_from_all_and_from_a_lookup(books):
    front = "VALID AS OF '2026-04-01'"
    versions = books.rows(f"{front} SELECT price, _valid_to FROM price FOR VALID_TIME ALL ORDER BY 1")
    assert versions == [(10, date(2026, 3, 1)), (11, None)]
    assert books.value(f"{front} SELECT price FROM orders o JOIN {LOOKUP} ON p.sku = o.sku WHERE id = 4") == 11


def test_a_date_that_is_set_follows_the_time_zone(books):
    books.run("SET valid_as_of = '2026-06-30'", "SET TIME ZONE 'America/Los_Angeles'")
    assert books.rows(BALANCES) == IN_JUNE


def test_times_at_which_the_clocks_change(db):
    for name, kind in (("zoned", "TIMESTAMPTZ"), ("plain", "TIMESTAMP")):
        db.run(f"CREATE TABLE {name} (k INT, t {kind}) WITH ('valid-time' = 't')")
    db.run(
        "CREATE STATE TABLE merged PRIMARY KEY (k) AS SELECT k FROM zoned UNION ALL SELECT k FROM plain",
        "INSERT INTO plain VALUES (1, '2026-03-29 02:30'), (2, '2026-10-25 02:30')",
        "SET TIME ZONE 'Europe/Oslo'",
    )
    since = "SELECT CAST(_valid_from AT TIME ZONE 'UTC' AS VARCHAR) FROM merged FOR VALID_TIME ALL ORDER BY k"
    assert [text[11:16] for (text,) in db.rows(since)] == ["01:30", "00:30"]
    db.run("SET TIME ZONE 'America/Santiago'")
    assert db.rows("VALID AS OF DATE '2026-09-06' FROM merged") == [(1,)]


def test_a_materialized_view_settles_its_ties_as_it_does_plainly(db):
    db.run(
        "CREATE TABLE tied (unused INT, k INT, v INT, t DATE) WITH ('valid-time' = 't')",
        "INSERT INTO tied SELECT value, value % 2, value * 7 % 11, '2026-01-01' FROM generate_series(1, 9)",
    )
    newest = "OVER (PARTITION BY k ORDER BY t DESC)"
    queries = [
        f"SELECT k, v FROM tied QUALIFY row_number() {newest} = 1",
        f"SELECT v, rank() {newest} AS r, row_number() {newest} AS n, lag(v) {newest} AS l FROM tied",
        "SELECT k, v FROM tied ORDER BY k LIMIT 2",
        "SELECT v FROM tied LIMIT 3",
        "SELECT DISTINCT ON (k) k, v FROM tied ORDER BY k, t DESC",
        "SELECT k, max_by(v, t) AS m, last_value(v ORDER BY t) AS l FROM tied GROUP BY k",
    ]
    for number, query in enumerate(queries):
        db.run(f"CREATE MATERIALIZED VIEW v{number} AS {query}")
        assert Counter(db.rows(f"{JUNE} FROM v{number}")) == Counter(db.rows(f"FROM v{number}")), query
