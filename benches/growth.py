"""How costs grow: each at ten times a size, divided by the same at that size. Each size has a new database."""

import os
import sqlite3
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from answers import Row, check_rows, rows_of
from importing import asofdb
from peers import open_duckdb, quoted
from report import Report, verdict
from server import Client, Server, temporary_folder
from settings import Settings

TIMES = 10
LINEAR = 12
FLAT = 2
IDLE_MS = 10_000
COUNTS = ("Workload", "At ten times the size", "At the size", "Ratio", "Bound", "Holds")


class Cost(NamedTuple):
    """In seconds, unless it is a count."""

    name: str
    amount: float
    bound: int | None = LINEAR
    is_count: bool = False


class Part(NamedTuple):
    size: int
    unit: str
    costs: Callable[[Settings, int], list[Cost]]


def run(settings: Settings, report: Report, part: Part) -> None:
    size = settings.scaled(part.size)
    for small, large in zip(part.costs(settings, size), part.costs(settings, size * TIMES), strict=True):
        workload = f"{large.name}, with {size * TIMES:,} {part.unit}"
        if not large.is_count:
            report.compare(workload, f"our own, with {size:,}", large.amount, small.amount, large.bound)
            continue
        if report.columns != COUNTS:
            report.table(*COUNTS)
        ratio = large.amount / small.amount if small.amount else None
        judged = ("", "") if ratio is None or large.bound is None else (str(large.bound), verdict(ratio, large.bound))
        amounts = (f"{round(cost.amount, 1):,}" for cost in (large, small))
        report.row(workload, *amounts, "" if ratio is None else f"{ratio:.2f}", *judged)


def expect(client: Client, sql: str, *rows: Row) -> None:
    check_rows(sql[:100], rows_of(client.query(sql)), rows)


def read(settings: Settings, client: Client, sql: str, check: Callable[[pa.Table], None]) -> float:
    """The median, after a first run whose answer is checked."""
    check(client.query(sql))
    return statistics.median(client.timed_query(sql)[0] for _ in range(settings.repeats))


def idle(settings: Settings, server: Server) -> Cost:
    """Measured after a rest of half as long, in which upkeep can end."""
    span = settings.shrunk(IDLE_MS) / 1e3
    time.sleep(span / 2)
    before = server.cpu_seconds()
    time.sleep(span)
    return Cost(f"Processor time in {span:g} idle seconds", server.cpu_seconds() - before, FLAT)


def warehouse_files(server: Server) -> set[Path]:
    return {Path(folder, name) for folder, _, names in os.walk(server.folder / "warehouse") for name in names}


@contextmanager
def imported(settings: Settings, commits: int) -> Iterator[Path]:
    """A data folder whose register `history` has a row in each of so many commits."""
    with temporary_folder() as folder:
        file = folder / "history.parquet"
        rows = f"SELECT n, TIMESTAMP '2020-01-01' + to_seconds(n) AS seen_at FROM range({commits}) AS numbers(n)"
        with open_duckdb() as duck:
            duck.execute(f"COPY ({rows}) TO {quoted(file)}")
        asofdb(settings.binary, folder / "data", "import", f"history:seen_at={file}")
        yield folder / "data"


def free_pages(data: Path) -> Cost:
    """No server may be running."""
    with closing(sqlite3.connect(data / "catalog.db")) as catalog:
        [(free,)], [(pages,)] = catalog.execute("PRAGMA freelist_count"), catalog.execute("PRAGMA page_count")
    return Cost("Free pages in `catalog.db` after the import, %", 100 * free / pages, None, is_count=True)
