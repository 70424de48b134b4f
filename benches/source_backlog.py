"""A first copy of pgbench's tables and a backlog of its transactions, beside PostgreSQL's own subscription.

Each side works while the other is paused. Both are timed until a query gives the source's totals. The subscriber has
its tables and their keys beforehand, and as by default does not wait for its disk.
"""

import statistics

from measure import seconds
from postgres import Postgres, running_postgres, wait_until
from report import Report
from server import Client, running_server
from settings import Settings

# pgbench makes 100,000 accounts for each.
BRANCHES = 50
TRANSACTIONS = 200_000
CLIENTS = 2
BOUND = 1.0
TOTALS = """SELECT concat_ws(' ', (SELECT count(*) FROM {0}pgbench_accounts),
    (SELECT sum(abalance) FROM {0}pgbench_accounts),
    (SELECT sum(tbalance) FROM {0}pgbench_tellers), (SELECT sum(bbalance) FROM {0}pgbench_branches),
    (SELECT count(*) FROM {1}pgbench_history))"""


def through_asofdb(client: Client, statement: str, expected: object) -> None:
    client.query(statement)
    client.query("CALL system.await_source('erp')")
    if client.query(TOTALS.format("erp.", "erp_events."))[0][0].as_py() != expected:
        raise RuntimeError("asofdb's totals differ from the source's")


def through_subscription(peer: Postgres, statement: str, is_done: str, expected: object) -> None:
    peer.run(statement)
    wait_until(lambda: peer.value(is_done))
    if peer.value(TOTALS.format("", "")) != expected:
        raise RuntimeError("the subscriber's totals differ from the source's")


def one_round(settings: Settings) -> tuple[str, list[float]]:
    """Our times and the peer's, for the copy and then for the backlog."""
    with running_postgres() as source, running_postgres() as peer, running_server(settings.binary) as server:
        source.pgbench("--initialize", f"--scale={settings.scaled(BRANCHES)}")
        peer.pgbench("--initialize", "--init-steps=tp")
        source.run("CREATE PUBLICATION everything FOR ALL TABLES")
        source.run("CHECKPOINT")
        expected, client = source.value(TOTALS.format("", "")), server.client
        subscribe = f"CREATE SUBSCRIPTION erp CONNECTION '{source.url}' PUBLICATION everything"
        is_copied = "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel"
        their_copy = seconds(lambda: through_subscription(peer, subscribe, is_copied, expected))
        wait_until(lambda: peer.value("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"))
        for sql in ["ALTER SUBSCRIPTION erp DISABLE", "VACUUM ANALYZE", "CHECKPOINT"]:
            peer.run(sql)
        create = f"CREATE SOURCE erp FROM POSTGRES '{source.url}' WITH ('register-only' = 'pgbench_history')"
        our_copy = seconds(lambda: through_asofdb(client, create, expected))
        client.query("ALTER SOURCE erp PAUSE")
        client.publish()

        each = settings.scaled(TRANSACTIONS) // CLIENTS
        source.pgbench("--no-vacuum", "--protocol=prepared", f"--client={CLIENTS}", f"--transactions={each}")
        end = source.value("SELECT pg_current_wal_insert_lsn()::text")
        for sql in ["VACUUM ANALYZE", "CHECKPOINT"]:
            source.run(sql)
        expected = source.value(TOTALS.format("", ""))
        has_arrived = f"SELECT bool_or(received_lsn >= '{end}') FROM pg_stat_subscription"
        resume = "ALTER SUBSCRIPTION erp ENABLE"
        their_backlog = seconds(lambda: through_subscription(peer, resume, has_arrived, expected))
        peer.run("CHECKPOINT")
        our_backlog = seconds(lambda: through_asofdb(client, "ALTER SOURCE erp RESUME", expected))
        return source.name, [our_copy, their_copy, our_backlog, their_backlog]


def run(settings: Settings, report: Report) -> None:
    names, rounds = zip(*(one_round(settings) for _ in range(settings.long_repeats)), strict=True)
    our_copy, their_copy, our_backlog, their_backlog = map(statistics.median, zip(*rounds, strict=True))
    peer, rows = f"{names[0]}'s subscription", settings.scaled(BRANCHES) / 10
    report.compare(f"The first copy of {rows:g}M rows, until readable", peer, our_copy, their_copy, BOUND)
    backlog = f"Catching up on {settings.scaled(TRANSACTIONS):,} pgbench transactions"
    report.compare(backlog, peer, our_backlog, their_backlog, BOUND)
