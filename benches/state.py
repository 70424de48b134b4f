"""Made-up events over many keys, for what the retail data is too small to show."""

import duckdb

from measure import Report, ours, seconds, theirs
from server import Client

KEYS = 2_000_000
COMMITS = 10
EVENTS_PER_COMMIT = 1_000_000
PROBES = 10_000


def run(client: Client, report: Report) -> None:
    duck = duckdb.connect()
    client.query("CREATE TABLE events (k BIGINT NOT NULL, v BIGINT)")
    client.query("CREATE STATE TABLE latest PRIMARY KEY (k) AS SELECT * FROM events")
    first = 3
    duck.execute(
        f"""CREATE TABLE events AS
            SELECT n, {first} + n // {EVENTS_PER_COMMIT} AS _commit,
                   (hash(n) % {KEYS})::BIGINT AS k, (hash(-n - 1) % 1000000)::BIGINT AS v
            FROM range({COMMITS * EVENTS_PER_COMMIT}) AS numbers(n)"""
    )
    of_commit = "SELECT k, v FROM events WHERE _commit = ? ORDER BY n"
    batches = [duck.execute(of_commit, [commit]).to_arrow_table() for commit in range(first, first + COMMITS)]

    def load() -> None:
        for batch in batches:
            client.ingest("events", batch)
        client.query("SELECT count(*) FROM latest")

    our_time = seconds(load)
    versions = "CREATE TABLE versions AS SELECT k, _commit, arg_max(v, n) AS v FROM events GROUP BY ALL"
    report.row(
        "10M events into 2M keys, durable and readable (one run)",
        "only grouping them by key and commit, in memory",
        our_time,
        seconds(lambda: duck.execute(versions)),
        our_time,
    )

    duck.execute(
        f"""CREATE TABLE probes AS
            SELECT n, (hash(n, 1) % {KEYS})::BIGINT AS k, {first} + (hash(n, 2) % {COMMITS})::BIGINT AS at_commit
            FROM range({PROBES}) AS numbers(n)"""
    )
    client.ingest("probes", duck.table("probes").to_arrow_table())
    client.query("CALL system.publish()")
    for name, commit in [("an old commit", first + COMMITS // 2), ("the last commit", first + COMMITS - 1)]:
        then = f"(SELECT arg_max(v, n) AS v FROM events WHERE _commit <= {commit} GROUP BY k)"
        report.compare(
            f"Count and sum of that state, as of {name}",
            "`arg_max` over the events, in memory",
            ours(client, f"SELECT count(*) AS keys, sum(v) AS total FROM latest VERSION AS OF {commit}"),
            theirs(duck, f"SELECT count(*) AS keys, sum(v) AS total FROM {then}"),
        )
    report.compare(
        "Lookup join of 10,000 rows into it, each at its own commit",
        "`ASOF JOIN` to ready versions, in memory",
        ours(client, "SELECT n, v FROM probes p LEFT JOIN latest VERSION AS OF p.at_commit USING (k)"),
        theirs(duck, "SELECT n, v FROM probes p ASOF LEFT JOIN versions s ON s.k = p.k AND s._commit <= p.at_commit"),
    )
