"""A word that PostgreSQL does not reserve can name a column."""

import os

import psycopg
import pytest

from peers import skip

# Other dialects give them a meaning, and PostgreSQL does not know them at all.
FOREIGN_WORDS = """
    top sort minus distribute qualify prewhere settings format sample pivot unpivot anti semi asof global struct map
    xor div regexp rlike member connect output open apply tablet final try_cast safe_cast fulltext spatial lambda
    match_recognize match_condition convert ceil floor substr datetime string tinyint blob
"""


def assert_can_be_columns(db, words):
    db.run(f"CREATE TABLE t (k INT, {', '.join(f'{word} INT' for word in words)})")
    db.run(f"INSERT INTO t (k, {', '.join(words)}) VALUES (0, {', '.join(map(str, range(len(words))))})")
    wrong = []
    for value, word in enumerate(words):
        sql = (
            f"SELECT {word}, k, {word} + 0 AS a, t.{word} AS b, max({word}) AS c, {word} FROM t "
            f"WHERE {word} = {value} AND k <= {word} GROUP BY {word}, k ORDER BY {word} DESC"
        )
        try:
            assert db.rows(sql) == [(value, 0, value, value, value, value)]
        except Exception as error:
            wrong.append(f"{word}: {error}")
    assert not wrong


def test_words_of_other_dialects(db):
    assert_can_be_columns(db, FOREIGN_WORDS.split())


def test_the_keywords_that_postgres_leaves_free(db):
    if not (url := os.environ.get("ASOFDB_TEST_POSTGRES")):
        skip("This needs PostgreSQL, which tests/run fetches and starts.")
    with psycopg.connect(f"{url}/postgres") as postgres:
        words = [word for (word,) in postgres.execute("SELECT word FROM pg_get_keywords() WHERE catcode IN ('U', 'C')")]
    assert {"view", "cluster", "exclude", "interval", "values"} <= set(words)
    assert_can_be_columns(db, words)


@pytest.mark.parametrize("word", ["top", "view", "sort", "cluster", "exclude", "minus", "format"])
def test_they_can_be_aliases_without_as(db, word):
    assert db.rows(f"SELECT {word}.x {word} FROM (SELECT 1 AS x) {word} ORDER BY {word}") == [(1,)]
