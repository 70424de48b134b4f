"""Prepared key reads and durable commits from pgbench's clients, over the PostgreSQL port, beside PostgreSQL itself."""

import os
import re
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psycopg
import pyarrow as pa

import keyed
from answers import check_rows
from keyed import keyed_server
from postgres import Postgres, programs, running_postgres
from report import Report
from server import Server
from settings import Settings

CLIENTS = 16
KEYS = 1_000_000
CHECKED_KEYS = 20
# For each client, in each turn.
READS = 5_000
COMMITS = 1_000
READ_BOUND = 2.0
COMMIT_BOUND = 1.5
VIEW = "CREATE VIEW shown AS SELECT k, v FROM latest"
KEY_READS = {
    "A key read": "SELECT v FROM latest WHERE k = :k",
    "A key read with an expression": "SELECT v * 2 + 1 FROM latest WHERE k = :k",
    "A key read with a `LIMIT`": "SELECT v FROM latest WHERE k = :k LIMIT 1",
    "A key read through a view": "SELECT v FROM shown WHERE k = :k",
}


class Side(NamedTuple):
    url: str
    password: str = ""

    def seconds(self, script: str, each: int) -> float:
        """The mean time of a statement, as a client sees it."""
        command = [str(programs() / "pgbench"), "--no-vacuum", "--protocol=prepared", "--file=-"]
        command += [f"--client={CLIENTS}", f"--transactions={each}", self.url]
        kept = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        done = subprocess.run(
            command, input=script, capture_output=True, text=True, env=kept | {"PGPASSWORD": self.password}
        )
        rate = re.search(r"^tps = ([\d.]+)", done.stdout, re.MULTILINE)
        if done.returncode or not rate or f"processed: {CLIENTS * each}/" not in done.stdout:
            raise RuntimeError(f"pgbench failed: {done.stderr}")
        return CLIENTS / float(rate[1])

    def answers(self, sql: str, keys: range) -> list[tuple[object, ...]]:
        with psycopg.connect(self.url, password=self.password, autocommit=True) as connection:
            return [row for key in keys for row in connection.execute(sql.replace(":k", "%s"), [key], prepare=True)]


class Pair:
    def __init__(self, settings: Settings, report: Report, sides: list[Side], peer: str) -> None:
        self.settings, self.report, self.sides, self.peer = settings, report, sides, peer

    def compare(self, workload: str, how: str, sql: str, each: int, bound: float) -> int:
        """After a short turn that is not timed. Returns how many statements each side ran."""
        script = f"\\set k random(0, {self.settings.scaled(KEYS) - 1})\n{sql};\n"
        turns = [max(1, each // 10), *[each] * self.settings.long_repeats]
        _, *rounds = [[side.seconds(script, turn) for side in self.sides] for turn in turns]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        self.report.compare(f"{workload}, from {CLIENTS} clients", f"{self.peer}, {how}", ours, theirs, bound)
        return CLIENTS * sum(turns)


@contextmanager
def both(settings: Settings, report: Report) -> Iterator[tuple[Pair, Server, Postgres]]:
    with keyed_server(settings.binary) as server, running_postgres() as postgres:
        sides = [Side(server.postgres_url, server.token), Side(postgres.url)]
        yield Pair(settings, report, sides, postgres.name), server, postgres


def reads(settings: Settings, report: Report) -> None:
    keys = np.arange(settings.scaled(KEYS))
    with both(settings, report) as (pair, server, postgres):
        server.client.send("events", pa.table({"k": keys, "v": keys * 7}))
        server.client.query(VIEW)
        server.client.publish()
        postgres.run("CREATE TABLE latest (k BIGINT PRIMARY KEY, v BIGINT)")
        postgres.run(f"INSERT INTO latest SELECT k, k * 7 FROM generate_series(0, {len(keys) - 1}) AS k")
        for sql in VIEW, "VACUUM ANALYZE", "CHECKPOINT":
            postgres.run(sql)
        for workload, sql in KEY_READS.items():
            found, expected = (side.answers(sql, range(0, len(keys), len(keys) // CHECKED_KEYS)) for side in pair.sides)
            check_rows(workload, found, expected)
            pair.compare(workload, "by primary key", sql, settings.shrunk(READS), READ_BOUND)


def commits(settings: Settings, report: Report) -> None:
    with both(settings, report) as (pair, server, postgres):
        postgres.run("CREATE TABLE events (k BIGINT NOT NULL, v BIGINT)")
        workload, sql = "One durable row that feeds a state table", "INSERT INTO events VALUES (:k, :client_id)"
        count = pair.compare(workload, "a plain durable insert", sql, settings.shrunk(COMMITS), COMMIT_BOUND)
        keyed.check_state(server.client, count)
        check_rows("PostgreSQL's count", [(postgres.value("SELECT count(*) FROM events"),)], [(count,)])
