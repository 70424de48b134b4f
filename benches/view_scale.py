"""From a commit of orders until a TPC-H view has been read, at ten times the data, beside our own at the usual size."""

from collections.abc import Collection
from contextlib import ExitStack
from statistics import geometric_mean, median

import tpch_data
import tpch_orders
from peers import ask
from report import Report, ms
from settings import Settings
from tpch_data import Query
from tpch_orders import Orders
from views import created

QUERY_NUMBERS = (1, 3, 5, 10)
FACTOR = 10
BOUND = 2.0


def time_query(settings: Settings, sides: list[tuple[Orders, Query]]) -> list[float]:
    with ExitStack() as stack:
        views = []
        for orders, query in sides:
            views.append((orders, stack.enter_context(created(orders.client, query.sql))))
            orders.client.publish()
        rounds = [[orders.refresh(view.name) for orders, view in views] for _ in range(settings.repeats)]
    # DuckDB only checks the last answers, from the files, since the large tables would take too much memory.
    for (orders, query), last in zip(sides, rounds[-1], strict=True):
        for table in tpch_data.TABLES:
            orders.duck.execute(f"CREATE OR REPLACE VIEW {table} AS {orders.committed(table)}")
        query.check_view(last.answer, ask(orders.duck, query.sql))
    return [median(refresh.seconds for refresh in side) for side in zip(*rounds, strict=True)]


def run(settings: Settings, report: Report, numbers: Collection[int]) -> None:
    scales, chosen = (settings.scale * FACTOR, settings.scale), sorted(set(numbers))
    commits = len(chosen) * settings.repeats

    def show(name: str, large: float, small: float) -> None:
        report.row(name, ms(large), ms(small), f"{large / small:.2f}")

    with (
        tpch_orders.loaded(settings.binary, scales[1], commits) as small,
        tpch_orders.loaded(settings.binary, scales[0], commits, small.per_commit) as large,
    ):
        queries = [{query.number: query for query in tpch_data.queries(scale)} for scale in scales]
        report.table("Query", *(f"SF{scale:g}, ms" for scale in scales), "Ratio")
        rows = []
        for number in chosen:
            rows.append(time_query(settings, [(large, queries[0][number]), (small, queries[1][number])]))
            show(str(number), *rows[-1])
    ours, theirs = (geometric_mean(times) for times in zip(*rows, strict=True))
    show("Geometric mean", ours, theirs)
    workload = (
        f"TPC-H SF{scales[0]:g}, from a commit of {small.per_commit} orders and their lines"
        f" until the view is read, geometric mean of {len(rows)}"
    )
    report.compare(workload, f"our own at SF{scales[1]:g}", ours, theirs, BOUND)
