"""TPC-H's queries as views, one at a time: creating each, and then from a commit of orders until it has been read.

Creating is set beside our own plain query. A commit and a read are set beside DuckDB's query on the same rows in
memory, whose inserts are not timed.
"""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median

import tpch_data
import tpch_orders
from measure import timed
from peers import Duck, ask, open_duckdb
from report import Report, ms
from settings import Settings
from tpch_data import Query
from tpch_orders import Orders
from views import created

REFRESH_BOUND = 0.25
CREATE_BOUND = 40.0


@dataclass(frozen=True)
class Times:
    plain: float
    creating: float
    committing: float
    refreshing: float
    duckdb: float


@dataclass(frozen=True)
class Figures:
    scale: float
    orders_per_commit: int
    by_query: dict[int, Times]


def measure_query(settings: Settings, orders: Orders, duck: Duck, query: Query) -> Times:
    client, expected = orders.client, ask(duck, query.sql)
    query.check("asofdb", client.query(query.sql), expected)
    plain = median(client.timed_query(query.sql)[0] for _ in range(settings.repeats))
    rounds = []
    with created(client, query.sql) as view:
        query.check_view(view.first_rows, expected)
        # Otherwise the new view's first publishing would fall among the commits.
        client.publish()
        for _ in range(settings.repeats):
            refresh = orders.refresh(view.name)
            for table, rows in refresh.added.items():
                duck.from_arrow(rows).insert_into(table)
            theirs, expected = timed(partial(ask, duck, query.sql))
            query.check_view(refresh.answer, expected)
            rounds.append((refresh.committing, refresh.seconds, theirs))
    return Times(plain, view.seconds, *map(median, zip(*rounds, strict=True)))


def measure(settings: Settings, numbers: Collection[int]) -> Figures:
    queries = [query for query in tpch_data.queries(settings.scale) if query.number in numbers]
    commits, by_query = len(queries) * settings.repeats, {}
    with tpch_orders.loaded(settings.binary, settings.scale, commits) as orders, open_duckdb() as duck:
        for table in tpch_data.TABLES:
            duck.execute(f"CREATE TABLE {table} AS {orders.committed(table)}")
        for query in queries:
            times = by_query[query.number] = measure_query(settings, orders, duck, query)
            print(
                f"query {query.number}: created in {ms(times.creating)} ms, plain {ms(times.plain)};"
                f" committed in {ms(times.committing)}, read by {ms(times.refreshing)}, DuckDB {ms(times.duckdb)}",
                file=sys.stderr,
                flush=True,
            )
    return Figures(settings.scale, orders.per_commit, by_query)


def report_refresh(report: Report, figures: Figures) -> None:
    rows = {str(number): [each.committing, each.refreshing, each.duckdb] for number, each in figures.by_query.items()}
    means = [geometric_mean(times) for times in zip(*rows.values(), strict=True)]
    report.table("Query", "The commit alone, ms", "Until the view is read, ms", "DuckDB, ms", "Ratio")
    for name, (committing, ours, theirs) in (rows | {"Geometric mean": means}).items():
        report.row(name, ms(committing), ms(ours), ms(theirs), f"{ours / theirs:.2f}")
    workload = (
        f"TPC-H SF{figures.scale:g}, from a commit of {figures.orders_per_commit} orders and their lines"
        f" until the view is read, geometric mean of {len(rows)}"
    )
    report.compare(workload, "DuckDB running the query, in memory", means[1], means[2], REFRESH_BOUND)


def report_create(report: Report, figures: Figures) -> None:
    rows = {str(number): [each.creating, each.plain] for number, each in figures.by_query.items()}
    totals = [sum(times) for times in zip(*rows.values(), strict=True)]
    report.table("Query", "Creating the view, until it is read, ms", "The plain query, ms", "Ratio")
    for name, (ours, theirs) in (rows | {"In all": totals}).items():
        report.row(name, ms(ours), ms(theirs), f"{ours / theirs:.2f}")
    workload = f"TPC-H SF{figures.scale:g}, creating {len(rows)} views, in all"
    report.compare(workload, "our own plain queries", totals[0], totals[1], CREATE_BOUND)
