"""Materialized views of everyday queries, and of TPC-H's, give DuckDB's answers at each commit."""

import math
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from harness import Server, rows
from readers import open_duckdb
from samples import every_type

EVERYDAY = [
    "SELECT item, -sum(qty) AS on_hand, max(day) AS moved, min(day) AS since FROM lines GROUP BY item",
    "SELECT count(*) AS n, sum(qty) AS total, avg(qty) AS mean, min(item) AS least FROM lines WHERE qty > 3",
    "SELECT item, var_samp(qty) AS a, stddev_pop(qty / 3.0) AS b, sum(qty::DOUBLE / 7) AS c FROM lines GROUP BY item",
    "SELECT item, bool_and(qty > 0) AS a, bool_or(qty > 4) AS b FROM lines GROUP BY item HAVING count(*) > 1",
    "SELECT day, count(DISTINCT item) AS a, sum(DISTINCT qty) AS b, count(*) FILTER (WHERE qty > 2) AS c"
    " FROM lines GROUP BY day",
    "SELECT item, string_agg(id::VARCHAR, '+' ORDER BY qty, id) AS a, array_agg(qty ORDER BY id DESC) AS b"
    " FROM lines GROUP BY item",
    "SELECT item, last_value(id ORDER BY day, id) AS a, first_value(qty ORDER BY day, id) AS b FROM lines GROUP BY 1",
    "SELECT item, median(qty::DOUBLE) AS a FROM lines GROUP BY item",
    "SELECT item, day, sum(qty) AS total FROM lines GROUP BY ROLLUP (item, day)",
    "SELECT l.id, i.shelf FROM lines l JOIN items i ON i.item = l.item",
    "SELECT i.item, count(l.id) AS n, coalesce(sum(qty), 0) AS total FROM items i LEFT JOIN lines l USING (item)"
    " GROUP BY i.item",
    "SELECT l.id, i.item FROM lines l FULL JOIN items i ON i.item = l.item AND l.qty > i.shelf",
    "SELECT a.id, b.id AS later FROM lines a JOIN lines b ON a.item = b.item AND a.day < b.day",
    "SELECT item FROM items WHERE item NOT IN (SELECT item FROM lines WHERE qty = 5)",
    "SELECT id FROM lines a WHERE NOT EXISTS (SELECT 1 FROM lines b WHERE b.item = a.item AND b.qty > a.qty)",
    "SELECT id FROM lines a WHERE qty > (SELECT avg(qty) FROM lines b WHERE b.item = a.item)",
    "SELECT item FROM lines EXCEPT ALL SELECT item FROM items",
    "SELECT qty FROM lines INTERSECT SELECT shelf FROM items",
    "SELECT item FROM lines UNION SELECT item FROM items",
    "SELECT qty FROM lines UNION ALL SELECT shelf FROM items",
    "SELECT DISTINCT item, day FROM lines",
    "SELECT id, unnest([qty, day]) AS part FROM lines",
    "SELECT part, count(*) AS n FROM lines, unnest(string_to_array(item, 'b')) AS u (part) GROUP BY part",
    "SELECT item, id FROM lines QUALIFY row_number() OVER (PARTITION BY item ORDER BY day DESC, id) = 1",
    "SELECT item, id FROM lines QUALIFY row_number() OVER (PARTITION BY item ORDER BY qty, id) <= 2",
    "SELECT id, rank() OVER w AS a, sum(qty) OVER w AS b, lag(id) OVER (PARTITION BY day ORDER BY id) AS c"
    " FROM lines WINDOW w AS (PARTITION BY item ORDER BY day)",
    "SELECT id, qty FROM lines ORDER BY qty DESC, id LIMIT 3 OFFSET 1",
    "WITH t AS (SELECT item, sum(qty) AS total FROM lines GROUP BY item)"
    " SELECT item FROM t WHERE total = (SELECT max(total) FROM t)",
    "SELECT shelf, sum(qty) AS total FROM big_lines JOIN items USING (item) GROUP BY shelf",
    "SELECT on_hand, count(*) AS n FROM v0 GROUP BY on_hand",
]
BIG_LINES = "CREATE VIEW big_lines AS SELECT * FROM lines WHERE qty > 1"
TPCH_KEYS = {
    "region": "r_regionkey",
    "nation": "n_nationkey",
    "supplier": "s_suppkey",
    "customer": "c_custkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey, ps_suppkey",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey, l_linenumber",
}


def rounded(found: list[tuple]) -> list[tuple]:
    """DuckDB's quotients are floats, and ours are decimals."""

    def plain(value):
        return float(f"{float(value):.7g}") if hasattr(value, "as_integer_ratio") and math.isfinite(value) else value

    return sorted((tuple(map(plain, row)) for row in found), key=repr)


@pytest.fixture
def duck():
    with open_duckdb("tpch") as duck:
        duck.execute("SET default_null_order = 'nulls_last_on_asc_first_on_desc'")
        yield duck


def state_over(db, table: str, key: str) -> None:
    db.run(
        f"CREATE STATE TABLE {table} PRIMARY KEY ({key}) WITH ('rowkind.field' = '_kind')"
        f" AS SELECT * FROM {table}_events"
    )


@pytest.mark.parametrize("env", [{}, {"ASOFDB_TEST_SHRINK_LIMITS": "1"}], ids=["plain", "shrunk"])
def test_everyday_queries(data, duck, env):
    random, answers = Random(7), {}

    def some(*values):
        return random.choice([*values, "NULL"])

    def item():
        return some("'a'", "'b'", "'abc'", "'d'")

    with Server(data) as server:
        db = server.start(env=env).connect()
        for table, columns in [
            ("lines", "id INT, item VARCHAR, qty INT, day INT"),
            ("items", "item VARCHAR, shelf INT"),
        ]:
            key = columns.split()[0]
            duck.execute(f"CREATE TABLE {table} ({columns}, PRIMARY KEY ({key}))")
            db.run(f"CREATE TABLE {table}_events ({columns}, _kind VARCHAR)")
            state_over(db, table, key)
        db.run(BIG_LINES, *(f"CREATE MATERIALIZED VIEW v{number} AS {sql}" for number, sql in enumerate(EVERYDAY)))
        duck.execute(f"{BIG_LINES}; CREATE VIEW v0 AS {EVERYDAY[0]}")
        for step in range(10):
            lines = [(random.randrange(14), item(), some(*range(6)), some(1, 2, 3)) for _ in range(6)]
            items = [(f"'{random.choice('abde')}'", some(1, 2, 3)) for _ in range(2)]
            script = []
            for table, key, changed in [("lines", "id", lines), ("items", "item", items)]:
                for row in changed:
                    values, is_delete = ", ".join(map(str, row)), random.random() < step / 14
                    duck.execute(f"DELETE FROM {table} WHERE {key} = {row[0]}")
                    duck.execute(f"INSERT INTO {table} SELECT {values} WHERE NOT {is_delete}")
                    script.append(f"INSERT INTO {table}_events VALUES ({values}, '{'-D' if is_delete else '+U'}')")
            db.run("; ".join(["BEGIN", *script, "COMMIT"]))
            theirs = (sql.replace("last_value(", "last(").replace("first_value(", "first(") for sql in EVERYDAY)
            answers[db.head()] = [rounded(duck.execute(sql).fetchall()) for sql in theirs]
            for number in random.sample(range(len(EVERYDAY)), 15):
                db.rows(f"FROM v{number}")
            if step == 5:
                server.kill()
                db = server.start(env=env).connect()
        for commit, expected in answers.items():
            for number, sql in enumerate(EVERYDAY):
                assert rounded(db.rows(f"FROM v{number} VERSION AS OF {commit}")) == expected[number], (commit, sql)
        assert db.rows("CALL system.verify()")[0][4] == []


def test_all_of_tpch_follows_inserts_and_deletes(db, duck, tmp_path):
    program = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.run([program, "parquet", "--quiet", "-s", "0.01", "-o", tmp_path / "tpch"], check=True)
    queries = [sql.strip("; \n") for (sql,) in duck.execute("SELECT query FROM tpch_queries()").fetchall()]

    def change(table: str, condition: str, kind: str) -> None:
        chosen = f"FROM '{tmp_path}/tpch/{table}.parquet' WHERE {condition}"
        duck.execute(f"CREATE TABLE IF NOT EXISTS {table} AS {chosen} LIMIT 0")
        duck.execute(f"INSERT INTO {table} {chosen}" if kind == "+I" else f"DELETE FROM {table} WHERE {condition}")
        db.ingest(f"{table}_events", duck.execute(f"SELECT *, '{kind}' AS _kind {chosen}").to_arrow_table())

    firsts = {table: key.split(",")[0] for table, key in TPCH_KEYS.items() if table not in ("region", "nation")}
    for table, key in TPCH_KEYS.items():
        change(table, f"{firsts[table]} % 5 > 0" if table in firsts else "true", "+I")
        state_over(db, table, key)
    db.run(*(f"CREATE MATERIALIZED VIEW q{number} AS {sql}" for number, sql in enumerate(queries, 1)))
    answers = {}
    for condition, kind in [("% 5 = 0", "+I"), ("% 7 = 3", "-D"), ("% 21 = 3", "+I")]:
        for table, key in firsts.items():
            change(table, f"{key} {condition}", kind)
        answers[db.head()] = [rounded(rows(duck.execute(sql).to_arrow_table())) for sql in queries]
    assert sum(map(bool, next(iter(answers.values())))) == len(queries)
    for commit, expected in answers.items():
        for number, answer in enumerate(expected, 1):
            assert rounded(db.rows(f"FROM q{number} VERSION AS OF {commit}")) == answer, (commit, number)


def test_every_type_passes_through_steps_unchanged(db):
    db.ingest("things", every_type(9))
    pairs = "SELECT a.* FROM things a JOIN things b ON a.id = b.id + 1"
    db.run(f"CREATE MATERIALIZED VIEW latest AS {pairs} ORDER BY a.id DESC LIMIT 6")
    db.ingest("things", every_type(11).slice(9))
    assert db.arrow("FROM latest ORDER BY id").to_pylist() == every_type(11).slice(5).to_pylist()
