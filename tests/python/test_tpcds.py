"""The 99 TPC-DS queries give DuckDB's answers. DuckDB's extension has the queries, and makes the data.

At this scale, about a fifth of the queries find nothing. ASOFDB_TEST_TPCDS_SCALE=1 gives them more data.
"""

import math
import os
import re
from collections import Counter
from typing import NamedTuple

import pytest

from harness import Server, rows
from readers import open_duckdb

SCALE = float(os.environ.get("ASOFDB_TEST_TPCDS_SCALE", "0.2"))
NUMBERS = range(1, 100)
# Answers with no rows, or with only zeros and NULLs.
EMPTY_MAX = 22
# DuckDB's quotients and averages are floats. Ours are decimals, which end sooner.
TOLERANCE = {"rel_tol": 1e-9, "abs_tol": 1e-6}


class Expected(NamedTuple):
    sql: str
    count: int
    # All rows, even those past the LIMIT, in runs whose order the query leaves open.
    ties: list[list[tuple]]


def expect(duck, sql: str) -> Expected:
    answer = duck.execute(sql).to_arrow_table()
    if answer.num_rows <= 1:
        return Expected(sql, answer.num_rows, [rows(answer)])
    # With ties broken one way and then the other, a run ends where both answers have had the same rows.
    ordered = re.sub(r"(?i)(LIMIT\s+100)?\s*;\s*$", "", sql)
    breakers = ("".join(f", {place + 1} {way}" for place in range(answer.num_columns)) for way in ["ASC", "DESC"])
    rising, falling = (rows(duck.execute(ordered + breaker).to_arrow_table()) for breaker in breakers)
    ties, lead = [], Counter()
    for up, down in zip(rising, falling, strict=True):
        if not lead:
            ties.append([])
        ties[-1].append(up)
        for row, step in [(up, 1), (down, -1)]:
            lead[row] += step
            if lead[row] == 0:
                del lead[row]
    assert not lead
    return Expected(sql, answer.num_rows, ties)


def is_same(found, expected) -> bool:
    if isinstance(expected, float) and found is not None:
        return math.isclose(found, expected, **TOLERANCE)
    return found == expected


def check(found: list[tuple], expected: Expected) -> None:
    assert len(found) == expected.count
    start = 0
    for tie in expected.ties:
        left = list(tie)
        for place, row in enumerate(found[start : start + len(tie)], start + 1):
            same = [other for other in left if len(other) == len(row) and all(map(is_same, row, other))]
            assert same, f"Row {place} is {row}, and should be one of {left[:5]}\n{expected.sql}"
            left.remove(same[0])
        start += len(tie)


@pytest.fixture(scope="module")
def duck():
    with open_duckdb("tpcds") as duck:
        # As in PostgreSQL.
        duck.execute("SET default_null_order = 'nulls_last_on_asc_first_on_desc'; SET integer_division = true")
        # A sum of floats is then the same each time.
        duck.execute("SET threads = 1")
        duck.execute(f"CALL dsdgen(sf = {SCALE})")
        yield duck


@pytest.fixture(scope="module")
def answers(duck) -> dict[int, Expected]:
    queries = duck.execute("SELECT query_nr, query FROM tpcds_queries()").fetchall()
    return {number: expect(duck, sql) for number, sql in queries}


@pytest.fixture(scope="module")
def db(duck, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("tpcds") / "data") as server:
        db = server.start().connect()
        for (table,) in duck.execute("SHOW TABLES").fetchall():
            db.ingest(table, duck.execute(f"FROM {table}").to_arrow_table().to_reader(10_000))
        yield db


@pytest.mark.parametrize("number", NUMBERS)
def test_query(db, answers, number):
    check(db.rows(answers[number].sql), answers[number])


def test_most_queries_find_something(answers):
    """Two empty answers agree, and prove little."""
    assert sorted(answers) == list(NUMBERS)
    empty = [number for number, answer in answers.items() if not any(any(row) for tie in answer.ties for row in tie)]
    assert len(empty) <= EMPTY_MAX, empty


def test_only_ties_may_come_in_another_order(duck):
    """Of 102 rows, the first two tie, and so do the last three, across the LIMIT."""
    expected = expect(duck, "SELECT n FROM range(102) AS t (n) ORDER BY greatest(1, least(n, 99)) LIMIT 100;")
    middle = list(range(2, 99))
    for right in [[0, 1, *middle, 99], [1, 0, *middle, 101]]:
        check([(n,) for n in right], expected)
    for wrong in [[0, 0, *middle, 99], [0, 1, *middle[::-1], 99], [0, 1, *middle, 102], [0, 1, *middle]]:
        with pytest.raises(AssertionError):
            check([(n,) for n in wrong], expected)
