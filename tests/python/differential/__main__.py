"""Compares asofdb's answers with PostgreSQL's. It starts its own servers, from ASOFDB_BINARY or the debug build."""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

from differential.data import Way
from differential.queries import generate
from differential.report import report
from differential.run import Plan, Results, run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m differential", description=__doc__)
    add = parser.add_argument
    add("--postgres", default=os.environ.get("ASOFDB_TEST_POSTGRES"), help="default: ASOFDB_TEST_POSTGRES")
    add("--seed", type=int, default=1)
    add("--start", type=int, default=0, help="the number of the first query")
    add("--count", type=int, default=1000)
    add("--seconds", type=float, default=math.inf, help="stop after this long, and shrink what has failed")
    add("--only", type=int, metavar="NUMBER", help="show and run this query alone")
    add("--matching", default="", metavar="REGEX", help="run only queries whose text matches")
    add("--way", choices=[way.value for way in Way], help="run each query in this way only")
    add("--jobs", type=int, default=1)
    add("--shrink", type=int, default=30, metavar="COUNT", help="how many failures to shrink, at most")
    add("--focus", default="", metavar="REGEX", help="shrink only failures whose kind or message matches")
    add("--out", type=Path, default=Path(tempfile.gettempdir(), "asofdb-differential"), help="for reproductions")
    add("--time-as-text", action="store_true", help="also cast timestamps and intervals to VARCHAR")
    add("--check-generator", action="store_true", help="compare PostgreSQL with itself, with its rows reversed")
    arguments = parser.parse_args()
    if not arguments.postgres:
        parser.error("there is no PostgreSQL: give --postgres, or run this under tests/services.py")
    return arguments


def show_progress(results: Results) -> None:
    if sys.stderr.isatty():
        print(f"{results.totals['queries']} queries, {len(results.failures)} failures", end="\r", file=sys.stderr)


def main() -> int:
    arguments = parse_arguments()
    numbers = range(arguments.start, arguments.start + arguments.count)
    if arguments.only is not None:
        numbers = range(arguments.only, arguments.only + 1)
        query = generate(arguments.seed, arguments.only, arguments.time_as_text)
        print(f"In {query.zone}: {query.tree.sql()}\n")
    plan = Plan(
        arguments.seed,
        numbers,
        jobs=arguments.jobs,
        deadline=time.time() + arguments.seconds,
        shrunk_max=arguments.shrink,
        focus=arguments.focus,
        matching=arguments.matching,
        ways=(Way(arguments.way),) if arguments.way else tuple(Way),
        with_time_as_text=arguments.time_as_text,
        has_server=not arguments.check_generator,
    )
    results = run(arguments.postgres, plan, show_progress)
    print(report(results, plan, arguments.out))
    return int(bool(results.failures))


if __name__ == "__main__":
    sys.exit(main())
