"""A mistake in a query gets a message in SQL's words, never Rust's debug text or a report of a bug."""

import itertools
import re

import pytest
from adbc_driver_flightsql.dbapi import Error

LEAK = re.compile(
    r"INTERNAL|Internal error|\bbug\b|DataFusion|Utf8|Int(8|16|32|64)\b|Float(32|64)|Decimal128|Date32|Timestamp\(|"
    r"Some\(|Ident \{|Field \{|\w#\d"
)
COLUMNS = {
    "i": "INT",
    "n": "DECIMAL(8,2)",
    "f": "DOUBLE",
    "s": "VARCHAR",
    "b": "BOOLEAN",
    "d": "DATE",
    "z": "TIMESTAMPTZ",
    "l": "INT[]",
}
ROW = "(2, 1.5, 2.5, 'a', true, '2026-01-02', '2026-01-02 03:04', [1, 2])"
VALUES = [*COLUMNS, "NULL", "INTERVAL '1 day'"]
UNARY = """
    abs sum avg min count median stddev bool_and bit_or array_agg approx_distinct mode round floor sqrt sign upper
    length md5 chr to_hex year date to_timestamp to_unixtime make_array cardinality array_sort flatten unnest
    factorial
"""
BINARY = """
    round power mod gcd left repeat lpad strpos concat coalesce nullif greatest date_trunc date_part to_char age
    to_date string_agg corr max_by array_append array_has array_position array_to_string map encode range
"""


@pytest.fixture
def table(db):
    db.run(f"CREATE TABLE t ({', '.join(map(' '.join, COLUMNS.items()))})", f"INSERT INTO t VALUES {ROW}, {ROW}")
    return db


def refusal(db, sql):
    try:
        db.rows(sql)
    except Error as error:
        return str(error)
    return None


def assert_no_leaks(db, expressions):
    refusals = {expression: refusal(db, f"SELECT {expression} FROM t") for expression in expressions}
    assert 0 < sum(map(bool, refusals.values())) < len(refusals)
    assert not {expression: text for expression, text in refusals.items() if text and LEAK.search(text)}


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT sum(s) FROM t", "There is no function sum(VARCHAR)"),
        ("SELECT round(s, 2) FROM t", "There is no function round(VARCHAR, BIGINT)"),
        ("SELECT * FROM t PIVOT (sum(i) FOR s IN ('a'))", "PIVOT is not supported"),
        ("SELECT TOP 10 i FROM t", "Write LIMIT"),
        ("SELECT i, count(*) FROM t", "The column i must be in GROUP BY"),
        ("SELECT i FROM t WHERE count(*) > 1", "Use HAVING"),
        ("SELECT i FROM t a, t b", "The name i is ambiguous"),
        ("SELECT (SELECT i FROM t)", "gave more than one row"),
        ("SELECT d + z FROM t", "There is no operator DATE + TIMESTAMPTZ"),
        ("SELECT i FROM t UNION SELECT d FROM t", "has both INTEGER and DATE"),
        ("SELECT rank() FROM t", "needs OVER"),
        ("SELECT s::INT FROM t", "Cannot cast 'a' to INTEGER"),
        ("CREATE TABLE u AS SELECT z - z AS span FROM t", "has the type INTERVAL, which cannot be stored"),
        ("CREATE VIEW v AS SELECT * FROM t a JOIN t b USING (i, n, f, s, b, d, z, l)", "write * EXCLUDE (_commit"),
        (
            "WITH RECURSIVE r (k) AS (SELECT 1 UNION SELECT (SELECT max(i) FROM t WHERE i > k) FROM r) SELECT * FROM r",
            "can read the last one only once",
        ),
    ],
)
def test_the_message_names_the_cause(table, sql, message):
    text = refusal(table, sql)
    assert message in text
    assert not LEAK.search(text)


def test_parameters_take_their_types_from_a_list_or_a_recursion(table):
    assert table.value("SELECT count(*) FROM t WHERE i = ANY (?)", ([2, 3],)) == 2
    assert table.value("SELECT count(*) FROM t WHERE i = ANY (?::INT[])", ("{2,3}",)) == 2
    counted = "WITH RECURSIVE r (k) AS (SELECT ? UNION ALL SELECT k + 1 FROM r WHERE k < 5) SELECT sum(k) FROM r"
    assert table.value(counted, (3,)) == 12


def test_functions_of_any_one_value(table):
    assert_no_leaks(table, (f"{name}({value})" for name in UNARY.split() for value in VALUES))


def test_functions_of_any_two_values(table):
    pairs = [("i", "s"), ("s", "i"), ("s", "s"), ("d", "n"), ("l", "s"), ("l", "i"), ("f", "b"), ("NULL", "z")]
    assert_no_leaks(table, (f"{name}({a}, {b})" for name in BINARY.split() for a, b in pairs))


def test_operators_and_casts(table):
    pairs = list(itertools.combinations(VALUES, 2))[::2]
    operations = (f"{a} {operator} {b}" for a, b in pairs for operator in ["+", "/", "<", "||", "LIKE"])
    casts = (f"CAST({value} AS {kind})" for value in VALUES for kind in COLUMNS.values())
    assert_no_leaks(table, itertools.chain(operations, casts))
