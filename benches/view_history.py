"""Creating a grouped join over a year of real commits, with all its history, beside the same rows in one commit.

The sales lines are split into invoices and their lines, and each time of sale is a commit.

Data: UCI Online Retail, Daqing Chen (2015), doi:10.24432/C5BW33, CC BY 4.0.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from answers import check
from importing import asofdb
from peers import Duck, ask, open_duckdb, quoted
from report import Report
from server import Client, server_on, temporary_folder
from settings import Settings
from views import created

BOUND = 5.0
CHECKED_MOMENTS = 10
TABLES = ("invoices", "lines")
QUERY = """SELECT {0}, count(*) AS lines, sum(quantity * price) AS revenue
           FROM lines AS l JOIN invoices AS i ON i.invoice = l.invoice GROUP BY {0}"""
# The first has about a version for each commit, and the second about one for each line.
GROUPS = ("country", "country, product")


def split(settings: Settings, duck: Duck, sales: Path) -> None:
    duck.read_parquet(str(sales)).create_view("file")
    count = settings.shrunk(ask(duck, "SELECT count(*) FROM file")[0][0].as_py())
    duck.execute(
        f"""CREATE TABLE source AS FROM file ORDER BY InvoiceDate, line LIMIT {count};
            CREATE TABLE all_invoices AS
            SELECT InvoiceNo AS invoice, min(Country) AS country, min(InvoiceDate) AS sold_at FROM source GROUP BY 1;
            CREATE TABLE all_lines AS
            SELECT InvoiceNo AS invoice, StockCode AS product, Quantity AS quantity, UnitPrice AS price,
                   InvoiceDate AS sold_at FROM source"""
    )


@contextmanager
def imported(binary: Path, duck: Duck, stamp: str) -> Iterator[Client]:
    """A database with a commit for each value of the stamp."""
    with temporary_folder() as folder:
        for table in TABLES:
            file = quoted(folder / f"{table}.parquet")
            duck.execute(f"COPY (SELECT *, {stamp} AS stamp FROM all_{table} ORDER BY sold_at) TO {file}")
        asofdb(binary, folder / "data", "import", *(f"{table}:stamp={folder / table}.parquet" for table in TABLES))
        with server_on(folder / "data", binary) as server:
            server.client.publish()
            yield server.client


def answers(duck: Duck, sql: str, moments: list[str]) -> dict[str, pa.Table]:
    def until(moment: str) -> str:
        return ", ".join(f"{table} AS (FROM all_{table} WHERE sold_at <= '{moment}')" for table in TABLES)

    return {moment: ask(duck, f"WITH {until(moment)} {sql}") for moment in moments}


def create(client: Client, sql: str, expected: dict[str, pa.Table]) -> float:
    with created(client, sql) as view:
        for moment, answer in expected.items():
            check(f"the view as of {moment}", client.query(f"AS OF '{moment}' SELECT * FROM {view.name}"), answer)
    return view.seconds


def run(settings: Settings, report: Report, sales: Path) -> None:
    with open_duckdb() as duck:
        split(settings, duck, sales)
        times = ask(duck, "SELECT DISTINCT sold_at::VARCHAR FROM all_lines ORDER BY 1")[0].to_pylist()
        last, moments = times[-1], times[:: -max(1, len(times) // CHECKED_MOMENTS)]
        with (
            imported(settings.binary, duck, "sold_at") as many,
            imported(settings.binary, duck, f"TIMESTAMP '{last}'") as one,
        ):
            for group in GROUPS:
                sql = QUERY.format(group)
                expected = answers(duck, sql, moments)
                rounds = [
                    (create(many, sql, expected), create(one, sql, {last: expected[last]}))
                    for _ in range(settings.long_repeats)
                ]
                ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                workload = f"Creating a join grouped by `{group}` over {len(times):,} commits, with all its history"
                report.compare(workload, "our own, over the same rows in one commit", ours, theirs, BOUND)
