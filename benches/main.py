"""Runs each workload on asofdb and on DuckDB, checks that the answers agree, and prints a Markdown table."""

import argparse
import os
import platform
import sys
from pathlib import Path

import duckdb

import retail
import state
from measure import Report
from server import running_server

DEFAULT_DATA = Path(__file__).resolve().parents[1] / "../shared/data"


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", choices=["retail", "state"], help="run one workload")
    parser.add_argument("--repeats", type=int, default=9, help="timed runs of each query (default 9)")
    options = parser.parse_args()
    sales = Path(os.environ.get("ASOFDB_TEST_DATA", DEFAULT_DATA)) / "online_retail.parquet"
    if options.only != "state" and not sales.exists():
        sys.exit(f"{sales} is missing. Set ASOFDB_TEST_DATA to its folder, or give --only state.")

    print(f"{os.cpu_count()} cores, {platform.machine()}, DuckDB {duckdb.__version__}, medians of {options.repeats}\n")
    report = Report(options.repeats)
    if options.only != "state":
        with running_server(options.binary) as client:
            retail.run(client, report, sales)
    if options.only != "retail":
        with running_server(options.binary) as client:
            state.run(client, report)


if __name__ == "__main__":
    main()
