"""ASOF JOIN, beside DuckDB. It searches small tables row by row, as its own ASOF JOIN mistakes some NULLs."""

from collections import Counter
from random import Random

import pyarrow as pa
import pytest

import postgres_client as postgres
from harness import Server
from producers import assert_refused
from readers import open_duckdb

OPERATORS = {">=": "<=", ">": "<", "<=": ">=", "<": ">"}
# Without this, DuckDB 1.5 finds a match for some left rows whose time is NULL.
TIMED = "(l.t IS NULL)::INT * 2 = (r.t IS NULL)::INT"
# Each keeps the order of the whole numbers that it is made of.
TYPES = {
    "integer": "CAST(t AS INT)",
    "double": "CAST(t AS DOUBLE) / 4",
    "decimal": "CAST(t * 0.01 AS DECIMAL(20,2))",
    "text": "'at ' || CAST(t + 500000 AS VARCHAR)",
    "date": "DATE '1970-01-01' + CAST(t AS INT)",
    "timestamp": "CAST(DATE '1970-01-01' + CAST(t AS INT) AS TIMESTAMP)",
    "timestamptz": "CAST(DATE '1970-01-01' + CAST(t AS INT) AS TIMESTAMPTZ)",
}


class Pair:
    """`rates` has each time once, and `tied` has few times. Their `n` grows with (_commit, _seq)."""

    def __init__(self, server: Server):
        self.server, self.db, self.duck, chance = server, server.connect(), open_duckdb(), Random(1)

        def some(values) -> list:
            return [None if chance.random() < 0.05 else value for value in values]

        def add(name: str, times: list[int], keys: int) -> None:
            count = len(times)
            k, word = some(chance.choices(range(keys), k=count)), some(chance.choices(["", "é", "x" * 40], k=count))
            table = pa.table({"n": range(count), "k": k, "word": word, "t": some(times)})
            self.duck.from_arrow(table).create(name)
            for number, part in enumerate(table.to_batches(count // 3 + 1)):
                self.db.ingest(name, part)
                if number < 2:
                    self.db.run(f"CALL system.publish('{name}')")

        add("orders", chance.choices(range(-220, 220), k=400), 6)
        add("rates", chance.sample(range(-200, 200), 150), 5)
        add("tied", chance.choices(range(-200, 200, 50), k=300), 5)
        add("many_orders", chance.choices(range(-30_000, 30_000), k=40_000), 300)
        add("many_rates", chance.sample(range(-30_000, 30_000), 30_000), 290)

    def agree(self, left: str, right: str, match: str, *equal: str, select="l.n, r.n", rest="") -> list[tuple]:
        on = f"ON {' AND '.join(equal)}" if equal else ""
        found = self.db.rows(f"SELECT {select} FROM {left} l ASOF JOIN {right} r MATCH_CONDITION ({match}) {on} {rest}")
        order = "DESC" if match.startswith(("l.t >", "r.t <")) else "ASC"
        nearest = f"FROM {right} r WHERE {' AND '.join([*equal, match])} ORDER BY r.t {order} LIMIT 1"
        theirs = f"SELECT {select} FROM {left} l LEFT JOIN LATERAL ({nearest}) r ON true {rest}"
        if left == "many_orders":
            on = " AND ".join([*equal, TIMED, match])
            theirs = f"SELECT {select} FROM {left} l ASOF LEFT JOIN {right} r ON {on}"
        assert Counter(found) == Counter(self.duck.execute(theirs).fetchall()), theirs
        return found


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("pair") / "data") as server:
        yield Pair(server.start())


@pytest.mark.parametrize("operator", OPERATORS)
def test_each_operator_with_no_key_one_and_two(pair, operator):
    for equal in ([], ["l.k = r.k"], ["r.k = l.k", "l.word = r.word"], ["l.k % 2 = r.k % 2"], ["l.k * 0 + 3 = r.k"]):
        found = pair.agree("orders", "rates", f"l.t {operator} r.t", *equal)
        assert len(found) == 400
        assert {match is None for _, match in found} == {True, False}
    pair.agree("orders", "rates", f"r.t {OPERATORS[operator]} l.t - 3", "l.k = r.k")


@pytest.mark.parametrize("operator", OPERATORS)
def test_sides_of_several_partitions(pair, operator):
    for equal in ([], ["l.k = r.k"]):
        pair.agree("many_orders", "many_rates", f"l.t {operator} r.t", *equal, select="l.n, r.n, r.word")


@pytest.mark.parametrize("operator", OPERATORS)
def test_of_rows_with_one_time_the_latest_wins(pair, operator):
    pair.duck.execute("CREATE OR REPLACE VIEW last_tied AS SELECT k, t, max(n) AS n FROM tied GROUP BY ALL")
    theirs = f"SELECT l.n, r.n FROM orders l ASOF LEFT JOIN last_tied r ON l.k = r.k AND {TIMED} AND l.t {operator} r.t"
    for right in ("tied", "(SELECT * FROM tied ORDER BY n DESC LIMIT 1000)"):
        ours = f"SELECT l.n, r.n FROM orders l ASOF JOIN {right} r MATCH_CONDITION (l.t {operator} r.t) USING (k)"
        assert Counter(pair.db.rows(ours)) == Counter(pair.duck.execute(theirs).fetchall())
    pair.agree("orders", "(SELECT k, t FROM tied)", f"l.t {operator} r.t", "l.k = r.k", select="l.n, r.t")


@pytest.mark.parametrize(
    ("left", "right"),
    [*zip(TYPES, TYPES, strict=True), ("date", "timestamp"), ("timestamptz", "date"), ("integer", "decimal")],
)
def test_times_and_keys_of_each_type(pair, left, right):
    sides = [
        f"(SELECT n, {TYPES[kind]} AS t, {TYPES[kind].replace('(t ', '(k ')} AS k FROM {table})"
        for kind, table in ((left, "orders"), (right, "rates"))
    ]
    for operator in (">=", "<"):
        assert any(match is not None for _, match in pair.agree(*sides, f"l.t {operator} r.t", "l.k = r.k"))


@pytest.mark.parametrize("nothing", ["false", "n < 0", "t IS NULL"])
def test_a_side_with_nothing_to_match(pair, nothing):
    for equal in ([], ["l.k = r.k"]):
        pair.agree(f"(SELECT * FROM orders WHERE {nothing})", "rates", "l.t >= r.t", *equal)
        on = f"ON {equal[0]}" if equal else ""
        join = f"orders l ASOF JOIN (SELECT * FROM rates WHERE {nothing}) r MATCH_CONDITION (l.t >= r.t) {on}"
        assert pair.db.rows(f"SELECT count(*), count(r.n), count(r._commit) FROM {join}") == [(400, 0, 0)]


@pytest.mark.parametrize(
    "rest",
    [
        "WHERE r.n % 2 = 0",
        "WHERE r.t < 0",
        "WHERE r.n IS NULL",
        "WHERE l.k = 2 AND l.t > 0",
        "WHERE l.t - r.t < 5",
        "JOIN rates other ON other.n = r.n + 1 AND other.k = 1",
        "ORDER BY r.t DESC NULLS LAST, l.n LIMIT 7",
    ],
)
def test_what_follows_the_join_does_not_change_its_matches(pair, rest):
    assert pair.agree("orders", "rates", "l.t >= r.t", "l.k = r.k", rest=rest)


def test_it_works_in_a_view_at_a_point_and_over_postgres(pair):
    expected = pair.agree("orders", "rates", "l.t >= r.t", "l.k = r.k")
    pair.db.run(
        "CREATE TABLE copied AS SELECT * FROM rates",
        "CREATE VIEW rated AS SELECT l.n, r.n AS rate FROM orders l ASOF JOIN copied r "
        "MATCH_CONDITION (l.t >= r.t) USING (k)",
        "INSERT INTO copied SELECT -1, k, word, t FROM rates",
    )
    with postgres.connect(pair.server) as pg:
        assert Counter(postgres.rows(pg, f"FROM rated VERSION AS OF {pair.db.head() - 1}")) == Counter(expected)
        assert set(postgres.rows(pg, "SELECT rate FROM rated WHERE n >= %s", (0,))) == {(-1,), (None,)}


def test_what_it_cannot_mean_is_refused(pair):
    join = "SELECT l.n FROM orders l ASOF JOIN rates r"
    for match in ("l.t = r.t", "l.t <> r.t", "l.t >= l.n", "l.t >= 3", "l.t >= r.t AND l.k = r.k", "l.t + r.t >= r.n"):
        assert_refused(pair.db, f"{join} MATCH_CONDITION ({match})", "MATCH_CONDITION")
    for on in ("l.k > r.k", "l.k = r.k OR l.n = r.n", "l.k = r.k AND r.n > 3"):
        assert_refused(pair.db, f"{join} MATCH_CONDITION (l.t >= r.t) ON {on}", "equalities")
    assert_refused(pair.db, f"{join} ON l.t >= r.t", "MATCH_CONDITION")
    join += " MATCH_CONDITION (l.t >= r.t)"
    for sql in (
        f"CREATE MATERIALIZED VIEW made AS {join}",
        f"CREATE STATE TABLE made PRIMARY KEY (n) WITH ('merge-engine' = 'first-row') AS {join}",
        "SUBSCRIBE " + join.replace("orders", "changes('orders', 0, 1)").replace("rates", "(SELECT 1 AS t)"),
    ):
        assert_refused(pair.db, sql, "ASOF")
