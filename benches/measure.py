"""Times two ways to the same answer."""

import statistics
import time
from collections.abc import Callable

import duckdb
import pyarrow as pa

from server import Client

Work = Callable[[], list[pa.Table]]


def sorted_rows(table: pa.Table) -> list[tuple[object, ...]]:
    ordered = table.sort_by([(name, "ascending") for name in table.column_names])
    return list(zip(*(column.to_pylist() for column in ordered.columns), strict=True))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ours(client: Client, *queries: str) -> Work:
    return lambda: [client.query(sql) for sql in queries]


def theirs(duck: duckdb.DuckDBPyConnection, *queries: str) -> Work:
    return lambda: [duck.execute(sql).to_arrow_table() for sql in queries]


class Report:
    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        print("| Workload | DuckDB's way | asofdb, ms | DuckDB, ms | Ratio | asofdb's first run, ms |")
        print("|---|---|--:|--:|--:|--:|")

    def compare(self, workload: str, peer: str, our_work: Work, their_work: Work) -> None:
        """The runs take turns, so that a change in the machine's speed falls on both."""
        first = seconds(our_work)
        for our_answer, their_answer in zip(our_work(), their_work(), strict=True):
            if sorted_rows(our_answer) != sorted_rows(their_answer):
                raise RuntimeError(f"the answers differ: {workload}")
        pairs = [(seconds(our_work), seconds(their_work)) for _ in range(self.repeats)]
        our_time, their_time = (statistics.median(times) for times in zip(*pairs, strict=True))
        self.row(workload, peer, our_time, their_time, first)

    def row(self, workload: str, peer: str, our_time: float, their_time: float, first: float) -> None:
        figures = f"{our_time * 1e3:.1f} | {their_time * 1e3:.1f} | {our_time / their_time:.2f} | {first * 1e3:.1f}"
        print(f"| {workload} | {peer} | {figures} |", flush=True)
