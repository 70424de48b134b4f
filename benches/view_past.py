"""Reading a grouped join of made-up events as of an old commit, beside DuckDB running the query on the events."""

from functools import partial

from answers import check
from measure import short_medians, timed
from peers import Duck, ask, open_duckdb
from report import Report, ms
from server import Client, running_server
from settings import Settings

EVENTS = 10_000_000
CUSTOMERS = 200_000
TOWNS = 1_000
COMMITS = 100
BOUND = 0.1
QUERY = """SELECT town, count(*) AS sales, sum(amount) AS amount
           FROM {} AS s JOIN customers AS c ON c.customer = s.customer GROUP BY town"""


def load(settings: Settings, client: Client, duck: Duck) -> list[int]:
    """The view is there from the start, so that it has grown commit by commit. Returns the commits of sales."""
    size, customers = settings.scaled(EVENTS // COMMITS), settings.scaled(CUSTOMERS)
    duck.execute(
        f"""CREATE TABLE customers AS
            SELECT n AS customer, (hash(n) % {TOWNS})::BIGINT AS town FROM range({customers}) AS numbers(n)"""
    )
    duck.execute("CREATE TABLE sales (customer BIGINT, amount BIGINT, _commit BIGINT)")
    client.send("customers", ask(duck, "FROM customers"))
    client.query("CREATE TABLE sales (customer BIGINT, amount BIGINT)")
    client.query(f"CREATE MATERIALIZED VIEW by_town AS {QUERY.format('sales')}")
    commits = []
    for first in range(0, size * COMMITS, size):
        sales = f"""SELECT (hash(n) % {customers})::BIGINT AS customer, (hash(-n - 1) % 10000)::BIGINT AS amount
                    FROM range({first}, {first + size}) AS numbers(n)"""
        commits.append(client.ingest("sales", ask(duck, sales)))
        duck.execute(f"INSERT INTO sales SELECT *, {commits[-1]} FROM ({sales})")
    client.query("SELECT count(*) FROM by_town")
    client.publish()
    return commits


def compare(settings: Settings, client: Client, duck: Duck, commit: int) -> tuple[float, float, float]:
    """Returns our first time, our median and DuckDB's."""
    ours = partial(client.timed_query, f"SELECT * FROM by_town VERSION AS OF {commit}")
    theirs = partial(timed, partial(ask, duck, QUERY.format(f"(FROM sales WHERE _commit <= {commit})")))
    first, found = ours()
    check(f"the view as of commit {commit}", found, theirs()[1])
    our_time, their_time = short_medians(settings.repeats, lambda _: ours()[0], lambda _: theirs()[0])
    return first, our_time, their_time


def run(settings: Settings, report: Report) -> None:
    with running_server(settings.binary) as server, open_duckdb() as duck:
        commits = load(settings, server.client, duck)
        report.table("As of", "asofdb's first read, ms", "asofdb, ms", "DuckDB, ms", "Ratio")
        figures = {}
        for count in (COMMITS // 2, COMMITS // 10, COMMITS * 9 // 10):
            first, ours, theirs = compare(settings, server.client, duck, commits[count - 1])
            report.row(f"Commit {count} of {COMMITS}", ms(first), ms(ours), ms(theirs), f"{ours / theirs:.2f}")
            figures[count] = ours, theirs
    workload = f"Reading a grouped join of {settings.scaled(EVENTS) / 1e6:g}M events as of the middle commit"
    report.compare(workload, "DuckDB running the query on the events, in memory", *figures[COMMITS // 2], BOUND)
