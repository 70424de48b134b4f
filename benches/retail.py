"""A year of real sales lines, loaded a month to a commit.

Data: UCI Online Retail, Daqing Chen (2015), doi:10.24432/C5BW33, CC BY 4.0.
"""

from pathlib import Path

import duckdb

from measure import Report, ours, theirs
from server import Client

STATE_TABLES = [
    "CREATE STATE TABLE price PRIMARY KEY (product) AS SELECT product, price FROM sales",
    """CREATE STATE TABLE spent PRIMARY KEY (customer)
       WITH ('merge-engine' = 'aggregation', 'fields.total.aggregate-function' = 'sum') AS
       SELECT customer, quantity * price AS total FROM sales WHERE customer IS NOT NULL""",
]
TOTALS = """SELECT count(*) AS lines, count(DISTINCT invoice) AS invoices, count(DISTINCT customer) AS customers,
                   count(DISTINCT product) AS products, sum(quantity) AS units, sum(quantity * price) AS revenue
            FROM {}"""


def run(client: Client, report: Report, sales: Path) -> None:
    duck = duckdb.connect()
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
    duck.read_parquet(client.published_files("sales")).create_view("files")
    duck.execute("CREATE TABLE sales AS SELECT * FROM files")
    duck.execute(
        "CREATE TABLE prices AS SELECT product, _commit, arg_max(price, line) AS price FROM sales GROUP BY ALL"
    )

    report.compare(
        "Retail: control totals",
        "the same Parquet files",
        ours(client, TOTALS.format("sales")),
        theirs(duck, TOTALS.format("files")),
    )
    latest = "SELECT product, arg_max(price, line) AS price FROM sales WHERE _commit <= {} GROUP BY product"
    report.compare(
        f"Retail: each product's price, as of each of {len(commits)} commits",
        "`arg_max` over the lines, in memory",
        ours(client, *(f"SELECT * FROM price VERSION AS OF {commit}" for commit in commits)),
        theirs(duck, *(latest.format(commit) for commit in commits)),
    )
    spent = """SELECT customer, sum(quantity * price) AS total FROM sales
               WHERE customer IS NOT NULL AND _commit <= {} GROUP BY customer"""
    report.compare(
        f"Retail: each customer's total, as of each of {len(commits)} commits",
        "`sum` over the lines, in memory",
        ours(client, *(f"SELECT * FROM spent VERSION AS OF {commit}" for commit in commits)),
        theirs(duck, *(spent.format(commit) for commit in commits)),
    )
    report.compare(
        "Retail: all 541,909 lines, each with its price at the commit before",
        "`ASOF JOIN` to ready monthly prices, in memory",
        ours(client, "SELECT line, p.price FROM sales s LEFT JOIN price VERSION AS OF s._commit - 1 p USING (product)"),
        theirs(
            duck,
            """SELECT line, p.price FROM sales s
               ASOF LEFT JOIN prices p ON p.product = s.product AND p._commit < s._commit""",
        ),
    )
