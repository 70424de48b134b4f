"""Pruning, dictionaries, the order of joins and every other shortcut must leave a query's answer as DuckDB has it.

ASOFDB_TEST_SEEDS=20 tries twenty seeds, and ASOFDB_TEST_SEEDS=7:8 only seed 7.
"""

import os
from contextlib import ExitStack
from decimal import Decimal
from random import Random

import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from deployment import fallbacks, start_with_workers
from harness import INLINE_BYTES_MAX, Server
from random_joins import ALL, Joins, keyed_rows
from random_scans import NESTED, ORDERS, SCALARS, Shape, scan_queries, typed_rows
from twins import UNPUBLISHED, Twins, comparable

SEEDS = range(*map(int, os.environ.get("ASOFDB_TEST_SEEDS", "1").split(":")))
JOIN_QUERIES = 100
GROUP_ROWS = 131_072
# A commit each, and a file each but for the last two.
SHAPES = [
    Shape(40, 7, 1),
    Shape(40, 9, 1, extreme_share=0.1),
    Shape(100, -1, 2, is_sorted=True),
    Shape(203, 2, 3, null_share=0.3),
    Shape(30, 0, 1, null_share=1),
    Shape(600, -400, 255, null_share=0.01),
    Shape(600, 100, 257, is_sorted=True, extreme_share=0.02),
    Shape(2100, -4000, 2100, null_share=0.1, extreme_share=0.02),
    Shape(4500, 1000, 2000, null_share=0.05),
    Shape(50, -20, 40, null_share=0.2),
    Shape(10, 4000, 3, is_sorted=True),
]
# In the first row group, `brim` has as many values as 16 bits can tell from NULL, and `beyond` has more.
LARGE = f"""
    SELECT n AS id, (n // 1000)::INT AS run, nullif(hash(n) % 4, 3)::INT AS few,
        CASE WHEN n % {GROUP_ROWS} < 65535 THEN n % {GROUP_ROWS} WHEN n % 5 > 0 THEN 0 END::INT AS brim,
        CASE WHEN n % {GROUP_ROWS} < 65537 THEN n ELSE 0 END::INT AS beyond,
        'n' || hash(n, 1) % 9000 AS label,
        CASE WHEN n % 11 > 0 THEN (hash(n, 2) % 10000000)::BIGINT * 0.01 END::DECIMAL(15,2) AS amount,
        CASE WHEN n > 200000 THEN n END::INT AS late
    FROM range(?, ?) AS numbers (n)"""


@pytest.fixture(scope="module", params=["alone", "with_workers"])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("queries")
    with ExitStack() as stack:
        if request.param == "alone":
            yield stack.enter_context(Server(folder / "data")).start()
        else:
            server, _ = start_with_workers(stack, folder)
            yield server
            assert fallbacks(server) == 0


def twins_in(server: Server, schema: str) -> Twins:
    db = server.connect()
    db.run(f"CREATE SCHEMA {schema}", f"SET schema = '{schema}'")
    return Twins(db)


@pytest.fixture
def twins(db):
    return Twins(db)


@pytest.fixture(scope="module", params=["written", "compacted"])
def typed(request, shared):
    twins, random, first_id = twins_in(shared, f"typed_{request.param}"), Random(0), 0
    for place, shape in enumerate(SHAPES):
        if place == len(SHAPES) - 2 and request.param == "compacted":
            twins.db.run("CALL system.compact('typed')")
        twins.append("typed", typed_rows(random, first_id, shape), publish=place < len(SHAPES) - 2)
        first_id += shape.rows
    return twins


@pytest.fixture(scope="module", params=["staged", "compacted"])
def large(request, shared):
    twins = twins_in(shared, f"large_{request.param}")
    for start, end in [(0, 140_000), (140_000, 210_000), (210_000, 280_000), (280_000, 280_500)]:
        if start == 280_000 and request.param == "compacted":
            twins.db.run("CALL system.compact('large')")
        events = twins.duck.execute(LARGE, [start, end]).to_arrow_table()
        assert (events.nbytes > INLINE_BYTES_MAX) == (start < 280_000)
        twins.append("large", events)
    twins.append("probes", pa.table({"id": [0, 65_534, 131_071, 131_072, 262_144, 280_499, None], "run": range(7)}))
    return twins


@pytest.fixture(scope="module")
def keyed(shared):
    twins, random = twins_in(shared, "keyed"), Random(0)
    # `d` has enough rows to be shared among cores.
    registers = {
        "a": (18, pa.int32()),
        "b": (60, pa.int64()),
        "c": (300, pa.decimal128(12, 2)),
        "d": (8400, pa.int32()),
    }
    for third in range(3):
        for name, (size, key_type) in registers.items():
            twins.append(name, keyed_rows(random, range(third * size // 3, (third + 1) * size // 3), key_type))
        if third == 0:
            twins.create_state("by_k", "k", ALL, "b")
            twins.create_state("by_k_s", "k, s", ALL, "c")
            twins.create_view("chosen", f"SELECT {ALL} FROM c WHERE v > 0")
            twins.create_view("paired", "SELECT a.id, b.k, a.j, b.s, a.v FROM a LEFT JOIN b ON a.k = b.j")
        if third < 2:
            twins.db.run("CALL system.publish()")
    return twins


def sometimes(random: Random, commits: list[int]) -> int | None:
    return random.choice(commits) if random.random() < 0.35 else None


def test_every_value_comes_back(typed):
    typed.duck.register("found", typed.db.arrow(f"SELECT id, {', '.join(SCALARS | NESTED)}, _commit FROM typed"))
    for more, fewer in [("found", "stored.typed"), ("stored.typed", "found")]:
        assert typed.duck.execute(f"SELECT id FROM (FROM {more} EXCEPT ALL FROM {fewer})").fetchall() == []


@pytest.mark.parametrize("name", SCALARS)
def test_random_scans(typed, name):
    for seed in SEEDS:
        random = Random(f"{seed} {name} {typed.commits}")
        typed.agree(*((sql, sometimes(random, typed.commits["typed"])) for sql in scan_queries(random, name, SHAPES)))


@pytest.mark.parametrize(
    "condition",
    [
        "wide > 1e6",
        "wide = CAST('NaN' AS DOUBLE)",
        "single <> 2.25",
        "CAST(wall AS TIME) BETWEEN TIME '10:00:00' AND TIME '11:00:00'",
        "CAST(small AS BOOLEAN) < true",
        "CAST(small AS VARCHAR) > '8'",
        "TRY_CAST(code AS INT) < 4700",
        "-d5 > 1",
        "code LIKE '050%'",
        "code NOT LIKE '05%'",
        f"prose LIKE '{'é' * 33}05%'",
        "NOT flag",
        "small < d5",
        "pair.x > 100",
        "pair IS NULL",
        "numbers[1] < 0",
        "labels['a'] = 7",
        "_commit % 2 = 0",
    ],
)
def test_conditions_that_bounds_could_mislead(typed, condition):
    typed.agree(f"SELECT count(*), sum(id) FROM typed WHERE {condition}")


def test_several_row_groups(large):
    first, second, *_ = large.commits["large"]
    totals = "count(*), sum(id), sum(run), sum(few), count(brim), sum(brim), sum(beyond), max(label), sum(amount)"
    large.agree(
        f"SELECT {totals}, sum(late) FROM large",
        (f"SELECT {totals} FROM large WHERE few = 1", second),
        *(("SELECT count(*), count(late), min(amount), max(id) FROM large", at) for at in [None, first, second]),
        "SELECT count(*), sum(id) FROM large WHERE brim IS NULL",
        "SELECT id FROM large WHERE brim = 65534 OR beyond = 65536",
        "SELECT id, amount, late FROM large WHERE beyond = 65536",
        "SELECT count(*) FROM (SELECT id FROM large WHERE few = 2 LIMIT 50000) AS some_rows",
        "SELECT count(*) FROM (SELECT id FROM large LIMIT 100 OFFSET 280450) AS some_rows",
        "SELECT l.id, l.label, l.amount FROM large l JOIN probes p ON p.id = l.id",
        "SELECT p.id, count(l.id) FROM large l RIGHT JOIN probes p ON p.run = l.run AND l.few = 0 GROUP BY p.id",
        "SELECT l.id FROM large l JOIN probes p ON p.run = l.few ORDER BY l.id DESC LIMIT 5",
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_scans_of_several_row_groups(large, seed):
    random, queries = Random(f"{seed} {large.commits}"), []
    for _ in range(3):
        start = random.choice([GROUP_ROWS, 140_000, 2 * GROUP_ROWS, random.randrange(280_000)]) - random.randrange(3)
        rare = random.choice([f"label = 'n{start % 9000}'", f"brim = {start % 65535}", "amount < 50", "late < 200100"])
        key, order = random.choice(["id", "run", "amount", "late", "label", "brim"]), random.choice(ORDERS)
        queries += [
            f"SELECT * FROM large WHERE id BETWEEN {start} AND {start + random.choice([0, 300])} AND few < 2",
            f"SELECT id, few, amount, late, _commit FROM large WHERE {rare}",
            f"SELECT id, {key} AS sorted FROM large ORDER BY {key} {order}, id DESC LIMIT 9",
        ]
    queries = [sql.replace("*", "id, run, few, brim, beyond, label, amount, late") for sql in queries]
    large.agree(*((sql, sometimes(random, large.commits["large"])) for sql in queries))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_joins(keyed, seed):
    random = Random(seed)
    keyed.agree(*((Joins(random).query(), sometimes(random, keyed.commits["d"])) for _ in range(JOIN_QUERIES)))


JOINS = {
    "a cycle": "SELECT a.id, b.id AS b, c.id AS c FROM c, b, a WHERE a.k = b.j AND b.k = c.j AND c.k = a.j",
    "two keys of one table made equal": "SELECT d.id FROM d, b, a WHERE d.k = b.j AND d.j = b.j AND a.j = b.j",
    "a key whose name is on both sides": """
        SELECT x.id, y.id AS y FROM a JOIN (b x JOIN d y ON x.j = y.id) ON a.j = y.j""",
    "a sort key whose name is on both sides": """
        SELECT y.j FROM d x JOIN d y ON x.id = 8399 - y.id ORDER BY y.j DESC NULLS LAST LIMIT 3""",
    "not in with nulls out of range": "SELECT id FROM a WHERE j NOT IN (SELECT j FROM d WHERE id > 8000)",
    "not in of nothing": "SELECT id FROM d WHERE id < 99 AND j NOT IN (SELECT j FROM a WHERE id < 0)",
    "intersect keeps null": "SELECT j FROM a INTERSECT SELECT j FROM d WHERE id > 1000",
    "except drops null": "SELECT j FROM a EXCEPT SELECT j FROM d WHERE id > 1000",
    "null meets null": "SELECT count(*) FROM a JOIN d ON (a.j IS NOT DISTINCT FROM d.j)",
    "null meets null only in the later join": """
        SELECT a.id, b.id AS b FROM a JOIN b ON a.j = b.j JOIN c ON (b.id IS NOT DISTINCT FROM c.id)""",
    "null meets null only in the earlier join": """
        SELECT a.id, b.id AS b FROM a JOIN b ON (a.j IS NOT DISTINCT FROM b.j) JOIN c ON b.id = c.id""",
    "null meets null only in one key": """
        SELECT x.id FROM b x JOIN b y ON (x.id IS NOT DISTINCT FROM y.id) WHERE x.j = y.j""",
    "not in a null under or": "SELECT id FROM b WHERE id NOT IN (SELECT j FROM b) OR id = 9",
    "null not in under or": "SELECT id FROM b WHERE j NOT IN (SELECT id FROM a) OR id = 9",
    "a constant not in a null": "SELECT id FROM a WHERE -5 NOT IN (SELECT j FROM b)",
    "a correlated not in": "SELECT id FROM b WHERE j NOT IN (SELECT c.j FROM c WHERE c.id = b.id)",
    "a filter above a join with a name on both sides": """
        SELECT c.id FROM c JOIN b ON b.k = c.j JOIN a ON a.j = b.j AND a.id + c.id > (SELECT min(id) + 12 FROM a)""",
    "a sum of both sides against a subquery": """
        SELECT x.j, x.s, a.k FROM by_k_s x JOIN a ON x.k = a.id WHERE x.k + a.j <= (SELECT max(id) FROM a)""",
    "a filter on the side that a join fills with nulls": """
        SELECT x.k, x.s FROM paired p RIGHT JOIN by_k_s x ON x.k = p.k LEFT JOIN paired q ON q.k = x.id AND x.k = q.k
        WHERE p.s LIKE 's1%'""",
    "a filter on one name with two types": """
        SELECT c.j FROM by_k_s x LEFT JOIN a ON x.k = a.k AND a.k = x.j JOIN c ON x.id = c.k AND x.k = c.k
        WHERE a.k IN (1, 2, 3, 5, 8, 21) OR c.k < 25""",
    "a recursive join": """
        WITH RECURSIVE walk (n, steps) AS (
            SELECT id, 0 FROM a WHERE id IN (3, 11)
            UNION ALL SELECT d.id + 7, steps + 1 FROM walk JOIN d ON d.j = walk.n WHERE steps < 5)
        SELECT * FROM walk""",
    "a recursive join of three": """
        WITH RECURSIVE walk (n) AS (
            SELECT CAST(1 AS BIGINT)
            UNION ALL SELECT y.id + 1 FROM c x, walk, by_k z, b y WHERE x.id = n AND y.id = x.id AND z.k = 4 AND n < 25)
        SELECT n, b.s FROM walk JOIN b ON b.id = n""",
    "a scalar subquery in a join": """
        SELECT c.id, (SELECT count(*) FROM a JOIN b USING (j)) FROM c JOIN b ON b.k = c.j JOIN a ON a.j = b.j
        AND a.id + c.id > (SELECT min(d.id) FROM d JOIN b ON d.k = b.id WHERE b.id > 5)""",
    "using": "SELECT j, a.id, c.id AS c FROM c FULL JOIN b USING (j) JOIN a USING (j)",
    "one alias twice": """
        SELECT x.id FROM c x JOIN (SELECT x.j FROM b x JOIN a y ON x.k = y.j) y ON x.j = y.j JOIN a ON a.k = x.k""",
}


@pytest.mark.parametrize("name", JOINS)
def test_joins(keyed, name):
    keyed.agree(JOINS[name])


def in_each_place(db, register="t"):
    """Yields with the rows in the tail, published and compacted."""
    yield
    for procedure in ["publish", "compact"]:
        db.run(f"CALL system.{procedure}('{register}')")
        yield


def test_a_filter_fails_only_on_rows_that_it_is_asked_about(db):
    db.run(f"CREATE TABLE t (id INT, n INT, digits VARCHAR) WITH ({UNPUBLISHED})")
    db.run("INSERT INTO t SELECT value, 1 + value % 2, CAST(value % 2 AS VARCHAR) FROM range(20)")
    clean = db.head()
    db.run("INSERT INTO t VALUES (20, 0, 'x')", "CREATE VIEW sound AS SELECT * FROM t WHERE id < 20")
    for _ in in_each_place(db):
        for risky in ["2 / n = 1", "CAST(digits AS INT) = 1"]:
            assert db.value(f"SELECT count(*) FROM t VERSION AS OF {clean} WHERE {risky}") == 10
            for guard in ["id < 20", "n <> 0", "id + n <> 20 OR n = 2", "digits <> 'x'"]:
                assert db.value(f"SELECT count(*) FROM t WHERE ({guard}) AND {risky}") == 10, (guard, risky)
            assert db.value(f"SELECT count(*) FROM sound WHERE {risky}") == 10
            with pytest.raises(Error, match=r"(?i)zero|cast"):
                db.rows(f"SELECT count(*) FROM t WHERE {risky}")
        assert db.value("SELECT count(*) FROM (VALUES (1)) v (x) JOIN sound ON x = 2 / n") == 10
        assert db.value("SELECT 2 / n FROM sound ORDER BY 2 / n LIMIT 1") == 1


def test_altered_columns(db):
    db.run(f"CREATE TABLE t (id INT NOT NULL, a INT, b INT, d DECIMAL(5,2), r REAL, note TEXT) WITH ({UNPUBLISHED})")
    db.run("INSERT INTO t SELECT value, value % 2, 7, value % 3, 0.5, 'old' FROM range(12)")
    db.run("CALL system.publish('t')", "INSERT INTO t VALUES (12, 1, 7, 2, 0.5, 'old')")
    before = db.head()
    db.run(
        """ALTER TABLE t RENAME a TO c, RENAME b TO a, RENAME c TO b, ALTER b TYPE BIGINT, ALTER d TYPE DECIMAL(20,2),
            ALTER r TYPE DOUBLE, DROP note, ADD note TEXT, ALTER id DROP NOT NULL""",
        "INSERT INTO t VALUES (NULL, 5000000000, 8, 123456789012345678.25, 0.1, 'new')",
    )
    now = {"a = 7": 13, "b = 1": 7, "b > 4000000000": 1, "b < 4000000000": 13, "d = 2": 5, "d < 99999999": 13}
    now |= {"r = 0.5": 13, "note IS NULL": 13, "note = 'old'": 0, "id IS NULL": 1, "coalesce(note, '') = ''": 13}
    then = {"a = 1": 7, "b = 7": 13, "d > 1": 5, "note = 'old'": 13, "id IS NULL": 0}
    for _ in in_each_place(db):
        for table, counts in [("t", now), (f"t VERSION AS OF {before}", then)]:
            assert {test: db.value(f"SELECT count(*) FROM {table} WHERE {test}") for test in counts} == counts
        assert db.rows("SELECT min(b), max(b), min(a), count(note), count(id), min(d) FROM t") == [
            (0, 5_000_000_000, 7, 1, 13, 0)
        ]
        assert db.rows("SELECT b, d, r, note FROM t ORDER BY id DESC NULLS LAST LIMIT 1") == [(1, 2, 0.5, None)]
        assert db.rows(f"SELECT max(a), max(d), count(*) FROM t VERSION AS OF {before}") == [(1, 2, 13)]


def test_nan_is_among_the_greatest(db):
    db.run(f"CREATE TABLE t (id INT, x DOUBLE) WITH ({UNPUBLISHED})")
    db.run("CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT * FROM t")
    for values in ["(1, '5')", "(2, '1'), (3, 'NaN')", "(4, '6')"]:
        db.run(f"INSERT INTO t VALUES {values}", "CALL system.publish()")
    for table in "ts":
        assert db.rows(f"SELECT id FROM {table} WHERE x > 9") == [(3,)]
        assert comparable(db.rows(f"SELECT x FROM {table} ORDER BY x DESC NULLS LAST LIMIT 1")) == (("NaN",),)


def test_a_key_of_each_type(twins):
    random, keys = Random(0), [name for name, kind in SCALARS.items() if not pa.types.is_floating(kind.arrow)]
    shape = Shape(40, -5, 10, null_share=0.1, extreme_share=0.2)
    twins.append("typed", typed_rows(random, 0, shape))
    for key in keys:
        twins.create_state(f"by_{key}", key, f"id, {key}, wide, numbers, pair", "typed")
    twins.db.run("CALL system.publish()")
    twins.append("typed", typed_rows(random, 40, shape._replace(least=0)))
    for key in keys:
        kind, select = SCALARS[key], f"SELECT pair, {key}, id, numbers, wide FROM by_{key} WHERE {key} ="
        twins.agree(
            f"{select} {kind.literal(kind.value(2))}",
            (f"{select} ?", None, (kind.value(-3),)),
            (f"{select} ?", twins.commits["typed"][0], (kind.value(3),)),
            (f"{select} ?", None, (kind.extremes[-1],)),
        )


def test_reads_that_look_like_one_key(keyed):
    first = keyed.commits["d"][0]
    one = ["k = 4", "4 = k", "k = 4.0", "k = 4.5", "k = '4'", "k = NULL", "k = -1", "k = 18446744073709551615", "j = 4"]
    one += ["k = 4 AND k = 4", "k = 4 AND k = 5", "k = 4 AND v = 9", "k = 4 OR k = 5", "k = j", "k = 4 AND false"]
    two = ["k = 6 AND s = 's6'", "s = 's6' AND k = 6.00", "k = 6", "k = 6 AND k = 6", "k = 6.001 AND s = 's6'"]
    keyed.create_state("by_j_s", "j, s", ALL, "c")
    keyed.agree(
        *(f"SELECT * FROM by_k WHERE {condition}" for condition in one),
        *(f"SELECT * FROM by_k_s WHERE {condition}" for condition in two),
        *(f"SELECT * FROM by_j_s WHERE s = 's{j % 2**32}' AND j = {j}" for j in [5, 6, 2**32 + 5, 2**32 + 6]),
        "SELECT * FROM by_j_s WHERE j = 6 AND s = NULL",
        "SELECT x.j AS k, x.k AS j, s, s FROM by_k AS x WHERE x.k = 4",
        "SELECT * FROM by_k AS x (k, id, s, j, v) WHERE k = 9",
        "SELECT * FROM (SELECT j AS k, k AS j FROM by_k) AS x WHERE k = 4",
        "WITH x AS (SELECT * FROM by_k WHERE v = 9) SELECT * FROM x WHERE k = 4",
        "SELECT k + 1, 7 FROM by_k WHERE k = 4",
        *((f"SELECT * FROM by_k WHERE k = {k}", first) for k in [4, 9, 10, 20]),
        *(("SELECT * FROM by_k WHERE k = ?", None, (k,)) for k in [4, None, 4.5, Decimal(4), "4"]),
        ("SELECT * FROM by_j_s WHERE s = ? AND j = ?", None, ("s6", 6)),
    )


@pytest.mark.parametrize(("order", "limit"), [("", ""), ("DESC", ""), ("DESC", "LIMIT 90000 OFFSET 5")])
def test_a_long_sorted_result_keeps_its_order_through_what_is_computed_from_it(db, order, limit):
    db.run("CREATE TABLE numbers AS SELECT value FROM generate_series(1, 100000)")
    expected = sorted(range(2, 200_001, 2), reverse=bool(order))[slice(5, 90_005) if limit else slice(None)]
    for source in "numbers", "generate_series(1, 100000)":
        sql = f"SELECT value * 2 AS twice FROM {source} ORDER BY value {order} {limit}"
        for _ in range(5):
            assert db.arrow(sql)["twice"].to_pylist() == expected
