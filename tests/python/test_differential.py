"""Random queries must get PostgreSQL's answers. `python -m differential` makes longer runs."""

import os

import pytest

from differential.report import report
from differential.run import Plan, run
from peers import skip

POSTGRES = os.environ.get("ASOFDB_TEST_POSTGRES")
QUERIES = 400


def check(plan: Plan, folder):
    if not POSTGRES:
        skip("This needs PostgreSQL, which tests/run fetches and starts.")
    results = run(POSTGRES, plan)
    assert not results.failures, report(results, plan, folder)
    assert results.totals["compared"] > 0.95 * len(plan.numbers)
    assert results.totals["with rows"] > 0.65 * len(plan.numbers)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_answers_are_those_of_postgres(seed, tmp_path):
    check(Plan(seed, range(QUERIES), shrunk_max=5), tmp_path)


def test_generated_queries_have_one_right_answer(tmp_path):
    check(Plan(1, range(1200), shrunk_max=5, has_server=False), tmp_path)
