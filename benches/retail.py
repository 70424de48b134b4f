"""A year of real sales lines, loaded a month to a commit.

Data: UCI Online Retail, Daqing Chen (2015), doi:10.24432/C5BW33, CC BY 4.0.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from answers import check
from measure import medians
from peers import Duck, ask, data_files, open_duckdb
from report import Report
from server import Client, running_server
from settings import Settings

TOTALS_BOUND = 1.0
STATE_TABLES = [
    "CREATE STATE TABLE price PRIMARY KEY (product) AS SELECT product, price FROM sales",
    """CREATE STATE TABLE spent PRIMARY KEY (customer)
       WITH ('merge-engine' = 'aggregation', 'fields.total.aggregate-function' = 'sum') AS
       SELECT customer, quantity * price AS total FROM sales WHERE customer IS NOT NULL""",
]
TOTALS = """SELECT count(*) AS lines, count(DISTINCT invoice) AS invoices, count(DISTINCT customer) AS customers,
                   count(DISTINCT product) AS products, sum(quantity) AS units, sum(quantity * price) AS revenue
            FROM {}"""


def load(client: Client, duck: Duck, sales: Path) -> list[int]:
    """Returns the commits."""
    duck.execute(
        """CREATE TABLE source AS
           SELECT line, InvoiceNo AS invoice, StockCode AS product, Description AS description, Quantity AS quantity,
                  InvoiceDate AS sold_at, UnitPrice AS price, CustomerID AS customer, Country AS country
           FROM read_parquet(?)""",
        [str(sales)],
    )
    months = duck.execute("SELECT DISTINCT date_trunc('month', sold_at) FROM source ORDER BY 1").fetchall()
    of_month = "SELECT * FROM source WHERE date_trunc('month', sold_at) = ? ORDER BY line"
    commits = [client.ingest("sales", duck.execute(of_month, month).to_arrow_table()) for month in months]
    for definition in STATE_TABLES:
        client.query(definition)
    client.publish()
    duck.read_parquet(data_files(client.location("sales"))).create_view("files")
    duck.execute("CREATE TABLE sales AS SELECT * FROM files")
    duck.execute(
        "CREATE TABLE prices AS SELECT product, _commit, arg_max(price, line) AS price FROM sales GROUP BY ALL"
    )
    return commits


def questions(commits: list[int]) -> Iterator[tuple[str, str, list[str], list[str], float | None]]:
    """The workload, the peer, our queries, DuckDB's, and the bound."""
    yield (
        "control totals",
        "on the same Parquet files",
        [TOTALS.format("sales")],
        [TOTALS.format("files")],
        TOTALS_BOUND,
    )
    latest = "SELECT product, arg_max(price, line) AS price FROM sales WHERE _commit <= {} GROUP BY product"
    yield (
        f"each product's price, as of each of {len(commits)} commits",
        "`arg_max` over the lines, in memory",
        [f"SELECT * FROM price VERSION AS OF {commit}" for commit in commits],
        [latest.format(commit) for commit in commits],
        None,
    )
    spent = """SELECT customer, sum(quantity * price) AS total FROM sales
               WHERE customer IS NOT NULL AND _commit <= {} GROUP BY customer"""
    yield (
        f"each customer's total, as of each of {len(commits)} commits",
        "`sum` over the lines, in memory",
        [f"SELECT * FROM spent VERSION AS OF {commit}" for commit in commits],
        [spent.format(commit) for commit in commits],
        TOTALS_BOUND,
    )
    yield (
        "every line, with its price at the commit before",
        "`ASOF JOIN` to ready monthly prices, in memory",
        ["SELECT line, p.price FROM sales s LEFT JOIN price VERSION AS OF s._commit - 1 p USING (product)"],
        [
            "SELECT line, p.price FROM sales s"
            " ASOF LEFT JOIN prices p ON p.product = s.product AND p._commit < s._commit",
        ],
        None,
    )


def ask_all(engine: Callable[[str], pa.Table], queries: list[str]) -> list[pa.Table]:
    return [engine(sql) for sql in queries]


def run(settings: Settings, report: Report, sales: Path) -> None:
    with running_server(settings.binary) as server, open_duckdb() as duck, server.client.connection.cursor() as cursor:
        for workload, peer, our_queries, their_queries, bound in questions(load(server.client, duck, sales)):
            ours = partial(ask_all, server.client.query, our_queries)
            on_one_cursor = partial(ask_all, lambda sql: cursor.execute(sql).fetch_arrow_table(), our_queries)
            theirs = partial(ask_all, partial(ask, duck), their_queries)
            for *answers, expected in zip(ours(), on_one_cursor(), theirs(), strict=True):
                for found in answers:
                    check(workload, found, expected)
            our_time, open_time, their_time = medians(settings.repeats, ours, on_one_cursor, theirs)
            report.compare(f"Retail: {workload}", f"DuckDB {peer}", our_time, their_time, bound)
            report.compare("Retail: the same, on a cursor that stays open", f"DuckDB {peer}", open_time, their_time)
