"""Questions in business time about events that arrive out of order, beside DuckDB on the same Parquet files."""

from datetime import datetime, timedelta
from functools import partial

from answers import check
from measure import medians, short_medians, timed
from peers import Duck, ask, data_files, open_duckdb, quoted
from report import Report
from server import Client, running_server
from settings import Settings

KEYS = 1_000_000
COMMITS = 10
EVENTS_PER_COMMIT = 1_000_000
ORDERS = 1_000_000
READS = 50
STATE_BOUND = 1.0
JOIN_BOUND = 1.0
READ_BOUND = 0.2
START = datetime(2026, 1, 1)
SECONDS = 365 * 24 * 60 * 60
# It has no factor in common with SECONDS, so no two events of a year's worth share a time and no tie needs breaking.
STRIDE = 19_490_321
LATE = f"TIMESTAMP '{START + timedelta(seconds=SECONDS * 3 // 4)}'"
PEER = "DuckDB {}, on the same files"


def load(settings: Settings, client: Client, duck: Duck) -> None:
    """Each commit has times from the whole year, in no order."""
    size, keys = settings.scaled(EVENTS_PER_COMMIT), settings.scaled(KEYS)

    def made_up(first: int, count: int) -> str:
        return f"""SELECT (hash(n) % {keys})::BIGINT AS k, (hash(-n - 1) % 1000000)::BIGINT AS v,
                          TIMESTAMP '{START}' + to_seconds(n * {STRIDE} % {SECONDS})
                                              + to_microseconds(n // {SECONDS}) AS since
                   FROM range({first}, {first + count}) AS numbers(n)"""

    client.query("CREATE TABLE events (k BIGINT NOT NULL, v BIGINT, since TIMESTAMP) WITH ('valid-time' = 'since')")
    client.query("CREATE STATE TABLE latest PRIMARY KEY (k) AS SELECT k, v FROM events")
    for commit in range(COMMITS):
        client.send("events", ask(duck, made_up(commit * size, size)))
    orders = made_up(COMMITS * size, settings.scaled(ORDERS))
    client.send("orders", ask(duck, f"SELECT k, since AS ordered_at FROM ({orders})"))
    # This leaves upkeep nothing to replace while DuckDB reads the files.
    client.query("CALL system.compact()")
    for name in "events", "orders":
        files = ", ".join(map(quoted, data_files(client.location(name))))
        duck.execute(f"CREATE VIEW {name} AS FROM read_parquet([{files}])")


def compare(settings: Settings, report: Report, client: Client, duck: Duck) -> None:
    events, orders = COMMITS * settings.scaled(EVENTS_PER_COMMIT), settings.scaled(ORDERS)
    state = f"(SELECT k, arg_max(v, since) AS v FROM events WHERE since <= {LATE} GROUP BY k)"
    joined = "orders o ASOF LEFT JOIN events e ON e.k = o.k AND o.ordered_at >= e.since"
    questions = [
        (
            f"The whole state at a business time, from {events / 1e6:g}M events out of order",
            "`arg_max`",
            f"latest FOR VALID_TIME AS OF {LATE} AS e",
            f"{state} AS e",
            STATE_BOUND,
        ),
        (
            f"`ASOF JOIN` of {orders / 1e6:g}M rows to those events",
            "`ASOF JOIN`",
            "orders o ASOF JOIN events e MATCH_CONDITION (o.ordered_at >= e.since) ON e.k = o.k",
            joined,
            JOIN_BOUND,
        ),
        (
            "Lookup of those rows in that state, each at its own business time",
            "`ASOF JOIN`",
            "orders o LEFT JOIN latest FOR VALID_TIME AS OF o.ordered_at AS e ON e.k = o.k",
            joined,
            None,
        ),
    ]
    for workload, peer, our_rows, their_rows, bound in questions:
        every, totals = "SELECT e.k, e.v FROM", "SELECT count(*), count(e.v), sum(e.v) FROM"
        check(workload, client.query(f"{every} {our_rows}"), ask(duck, f"{every} {their_rows}"))
        ours, theirs = partial(client.query, f"{totals} {our_rows}"), partial(ask, duck, f"{totals} {their_rows}")
        our_time, their_time = medians(settings.repeats, ours, theirs)
        report.compare(workload, PEER.format(peer), our_time, their_time, bound)


def key_reads(settings: Settings, report: Report, client: Client, duck: Duck) -> None:
    """Each read has its own key."""
    keys, answers = [number * 7919 % settings.scaled(KEYS) for number in range(READS)], {}

    def ours(number: int) -> float:
        taken, answers[number] = client.timed_query(f"VALID AS OF {LATE} SELECT v FROM latest WHERE k = {keys[number]}")
        return taken

    def theirs(number: int) -> float:
        sql = f"SELECT arg_max(v, since) AS v FROM events WHERE k = {keys[number]} AND since <= {LATE}"
        taken, answer = timed(partial(ask, duck, sql))
        check(f"the key {keys[number]}", answers[number], answer.drop_null())
        return taken

    our_time, their_time = short_medians(READS, ours, theirs)
    workload = "One key of that state at a business time"
    report.compare(workload, PEER.format("`arg_max`"), our_time, their_time, READ_BOUND)


def run(settings: Settings, report: Report) -> None:
    with open_duckdb() as duck, running_server(settings.binary) as server:
        load(settings, server.client, duck)
        compare(settings, report, server.client, duck)
        key_reads(settings, report, server.client, duck)
