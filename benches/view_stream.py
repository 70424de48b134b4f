"""A stream of auctions and bids through a view that keeps every version, beside Flink SQL, which keeps none.

Both sides read the same events from Parquet, and run one query at a time. We have a small file for each commit. Flink
has one of each table for each core, since it is slow to open a file.

We are timed from reading the first file, through a durable commit for each, until the view has caught up and its rows
have been counted. Starting the server and defining the empty view are not timed.

Flink is timed by its own clock, from the start of the job to its end. Starting Java, planning and starting the cluster
are not timed, nor is a first run, which gives the answer to check and warms the compiler. It has its state on the heap,
takes no checkpoints, and throws its output away. It runs with mini-batches and without, and the faster counts.
"""

import statistics
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import flink
import maven
import nexmark
from answers import check
from measure import seconds
from peers import Duck, open_duckdb, quoted
from report import Report, ms
from server import BATCH_ROWS, running_server, temporary_folder
from settings import Settings

EVENTS = 5_000_000
SLICES = 100
BOUND = 1.0
# The mini-batches are those of Nexmark's own settings for Flink.
FLINK_MODES = {
    "row by row": {},
    "in mini-batches": {
        "table.exec.mini-batch.enabled": "true",
        "table.exec.mini-batch.allow-latency": "2s",
        "table.exec.mini-batch.size": "50000",
    },
}


class Stream:
    def __init__(self, settings: Settings, duck: Duck, folder: Path) -> None:
        self.settings, self.duck, self.for_flink = settings, duck, folder / "flink"
        self.events = settings.scaled(EVENTS)
        nexmark.make(duck, self.events)
        self.files = nexmark.write(duck, folder / "asofdb", self.events, SLICES)
        nexmark.write(duck, self.for_flink, self.events, flink.PARALLELISM)

    def through_asofdb(self, sql: str, expected: pa.Table) -> float:
        with running_server(self.settings.binary) as server, server.client.connection.cursor() as cursor:
            client = server.client
            for table, columns in nexmark.COLUMNS.items():
                client.query(f"CREATE TABLE {table} ({columns.replace('STRING', 'VARCHAR')})")
            client.query(f"CREATE MATERIALIZED VIEW answer AS {sql}")
            halfway = client.number("SELECT current_commit()") + len(self.files) // 2

            def feed() -> None:
                for table, file in self.files:
                    cursor.adbc_ingest(table, pq.read_table(file).to_reader(BATCH_ROWS), mode="append")
                cursor.execute("SELECT count(*) FROM answer").fetch_arrow_table()

            taken = seconds(feed)
            check("the view", client.query("SELECT * FROM answer"), expected)
            past = client.query(f"SELECT * FROM answer VERSION AS OF {halfway}")
            check("the view halfway", past, nexmark.answer(self.duck, sql, self.events // 2))
        return taken

    def rounds(self, sql: str, mode: str, expected: pa.Table) -> list[tuple[float, float]]:
        """Our time and Flink's. No server runs during Flink's turn, since its upkeep would take a core."""
        with flink.running_flink(FLINK_MODES[mode]) as peer:
            for table, columns in nexmark.COLUMNS.items():
                source = f"'connector' = 'filesystem', 'format' = 'parquet', 'path' = {quoted(self.for_flink / table)}"
                peer.define(f"CREATE TABLE {table} ({columns}) WITH ({source})")
            check(f"Flink {mode}", peer.answer(sql), expected)
            turns = range(self.settings.long_repeats)
            return [(self.through_asofdb(sql, expected), peer.seconds(sql)) for _ in turns]

    def times(self, sql: str) -> tuple[float, list[float]]:
        """Our median, and Flink's in each mode."""
        expected = nexmark.answer(self.duck, sql, self.events)
        modes = [self.rounds(sql, mode, expected) for mode in FLINK_MODES]
        ours = statistics.median(time for rounds in modes for time, _ in rounds)
        return ours, [statistics.median(time for _, time in rounds) for rounds in modes]


def run(settings: Settings, report: Report) -> None:
    peer = f"Flink SQL {maven.version('flink', 'flink-clients')}, keeping none"
    our_total = their_total = 0.0
    with temporary_folder() as folder, open_duckdb() as duck:
        stream = Stream(settings, duck, folder)
        report.table("Query", "asofdb, ms", *(f"Flink {mode}, ms" for mode in FLINK_MODES), "Ratio to the faster")
        for name, sql in nexmark.QUERIES.items():
            ours, theirs = stream.times(sql)
            report.row(name, ms(ours), *map(ms, theirs), f"{ours / min(theirs):.2f}")
            our_total += ours
            their_total += min(theirs)
    workload = f"{stream.events / 1e6:g}M events in {len(stream.files)} commits through each of those views, in all"
    report.compare(f"{workload}, keeping every version", peer, our_total, their_total, BOUND)
