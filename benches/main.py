"""Runs each workload beside its peer, checks that the answers agree, and prints Markdown tables."""

import argparse
import math
import os
import platform
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import ageing
import clients
import commits
import growth
import growth_parts
import importing
import large
import maven
import memory
import pgbench
import receipts
import retail
import size
import soak
import source_backlog
import source_delay
import spread
import state
import state_stream
import tpcds
import tpch
import tpch_load
import valid_time
import view_history
import view_past
import view_scale
import view_stream
import view_tpch
from report import Report
from server import Server, running_server
from settings import Settings
from tpch_data import QUERY_NUMBERS

DEFAULT = ["tpch", "commits", "state", "valid-time", "retail"]
LONG = ["memory", "ageing", "large", "soak", "receipts", "size", "import", "workers", "views", "sources"]
LONG += ["growth", "pgbench", "tpcds", "state-stream"]
PARTS = {
    "tpch": ["tpch-load", "tpch-queries"],
    "commits": ["commits-peers", "commits-subscriber", "commits-age", "commits-clients"],
    "views": ["views-refresh", "views-scale", "views-create", "views-history", "views-past", "views-stream"],
    "sources": ["sources-backlog", "sources-delay"],
    "growth": list(growth_parts.PARTS),
    "pgbench": ["pgbench-reads", "pgbench-commits"],
}
PEERS = ["duckdb", "datafusion", "pypaimon", "pypaimon-rust", "pyiceberg", "pyiceberg-core"]
DEFAULT_DATA = Path(__file__).resolve().parents[1] / "../shared/data"


def query_numbers(text: str) -> list[int]:
    numbers = [int(number) for number in text.split(",")]
    if not set(numbers) <= set(QUERY_NUMBERS):
        raise argparse.ArgumentTypeError("the queries are numbered from 1 to 22")
    return numbers


def parse() -> argparse.Namespace:
    parts = [part for names in PARTS.values() for part in names]
    parser = argparse.ArgumentParser(
        prog="benches/run",
        description=__doc__,
        epilog=f"By default: {', '.join(DEFAULT)}. Only when named: {', '.join(LONG)}. Parts: {', '.join(parts)}.",
    )
    add = parser.add_argument
    add("--binary", type=Path, required=True, help=argparse.SUPPRESS)
    add("--only", nargs="+", choices=[*DEFAULT, *LONG, *parts, "all"], metavar="NAME", help="workloads, parts or all")
    add(
        "--scale",
        type=float,
        default=1.0,
        help="times the size of tpch, tpcds, state, state-stream, valid-time, views, sources, growth, pgbench"
        " and memory; below 1, of commits too",
    )
    add("--repeats", type=int, default=9, help="timed runs of each query (default 9), and of each load up to 3")
    add("--no-extras", action="store_true", help="leave out the peers with no bound, start-up and many clients")
    add("--queries", type=query_numbers, metavar="1,6,9", help="for tpch and views: only these, and not the loading")
    add("--keep", type=Path, metavar="DIR", help="for tpch: load into this folder once, and time only the queries")
    add("--commits", type=int, default=size.COMMITS, help="for size (default %(default)s)")
    options = parser.parse_args()
    if not 0.01 <= options.scale < math.inf or options.repeats < 1:
        parser.error("--scale must be at least 0.01, and --repeats at least 1")
    return options


def chosen_parts(options: argparse.Namespace) -> dict[str, list[str]]:
    names = options.only or DEFAULT
    left_out = {"tpch-load": options.queries or options.keep, "commits-clients": options.no_extras}
    return {
        name: [part for part in PARTS[name] if not left_out.get(part)] if name in PARTS else [name]
        for name in (DEFAULT + LONG if "all" in names else names)
    }


def workloads(options: argparse.Namespace, report: Report, sales: Path) -> dict[str, Callable[[], None]]:
    settings = Settings(options.binary, options.scale, options.repeats, has_extras=not options.no_extras)

    def on_server(run: Callable[[Server], None], *flags: str) -> None:
        with running_server(options.binary, *flags) as server:
            run(server)

    grace = f"grace-period={size.GRACE_SECONDS}s"
    # Two parts report on one pass, so that each view is created once.
    tpch_views = cache(partial(view_tpch.measure, settings, options.queries or QUERY_NUMBERS))
    return {
        "tpch-load": partial(tpch_load.run, settings, report),
        "tpch-queries": partial(tpch.run, settings, report, options.queries or QUERY_NUMBERS, options.keep),
        "commits-peers": partial(commits.with_peers, settings, report),
        "commits-subscriber": partial(commits.to_subscriber, settings, report),
        "commits-age": partial(commits.with_age, settings, report),
        "commits-clients": partial(clients.run, settings, report),
        "state": partial(state.run, settings, report),
        "state-stream": partial(state_stream.run, settings, report),
        "tpcds": partial(tpcds.run, settings, report),
        "pgbench-reads": partial(pgbench.reads, settings, report),
        "pgbench-commits": partial(pgbench.commits, settings, report),
        "valid-time": partial(valid_time.run, settings, report),
        "retail": partial(retail.run, settings, report, sales),
        "memory": partial(memory.run, settings, report),
        "ageing": partial(on_server, ageing.run),
        "large": partial(on_server, large.run, "--memory", f"{large.MEMORY_MIB}MiB"),
        "soak": partial(on_server, soak.run),
        "receipts": partial(on_server, receipts.run),
        "size": partial(on_server, partial(size.run, commits=options.commits), "--limit", grace),
        "workers": partial(spread.run, settings, report),
        "import": partial(importing.run, options.binary, sales),
        "views-refresh": lambda: view_tpch.report_refresh(report, tpch_views()),
        "views-scale": partial(view_scale.run, settings, report, options.queries or view_scale.QUERY_NUMBERS),
        "views-create": lambda: view_tpch.report_create(report, tpch_views()),
        "views-history": partial(view_history.run, settings, report, sales),
        "views-past": partial(view_past.run, settings, report),
        "views-stream": partial(view_stream.run, settings, report),
        "sources-backlog": partial(source_backlog.run, settings, report),
        "sources-delay": partial(source_delay.run, settings, report),
        **{name: partial(growth.run, settings, report, part) for name, part in growth_parts.PARTS.items()},
    }


def main() -> None:
    options, report = parse(), Report()
    chosen = chosen_parts(options)
    sales = Path(os.environ.get("ASOFDB_TEST_DATA", DEFAULT_DATA)) / "online_retail.parquet"
    all_parts = {part for parts in chosen.values() for part in parts}
    if {"retail", "import", "views-history"} & all_parts and not sales.exists():
        sys.exit(f"{sales} is missing. Set ASOFDB_TEST_DATA to its folder, or choose others with --only.")
    if {"state-stream", "views-stream", "sources-delay"} & all_parts:
        maven.require_tools()

    print(f"{os.cpu_count()} cores, {platform.machine()}, scale {options.scale:g}, medians of {options.repeats}")
    print(", ".join(f"{name} {version(name)}" for name in PEERS))
    runs = workloads(options, report, sales)
    for name, parts in chosen.items():
        report.section(name)
        for part in parts:
            runs[part]()
    if len(chosen) > 1:
        report.summary()


if __name__ == "__main__":
    main()
