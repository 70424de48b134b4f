"""The large state's events as a stream of small commits, until readable, beside Flink writing only the state to Paimon.

Both sides read one Parquet file. We make a durable commit of each thousand events. Flink cannot commit by count, and
does so at a checkpoint each second and at the end. It is timed by its own clock, after a run that warms the compiler.
"""

import statistics
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pypaimon import CatalogFactory

import flink
import maven
import state_load
from answers import check
from keyed import keyed_server
from measure import seconds
from peers import ask, open_duckdb, quoted
from report import Report
from server import temporary_folder
from settings import Settings

COMMIT_EVENTS = 1_000
BOUND = 0.33
CHECKPOINTS = {"execution.checkpointing.interval": "1s"}
COLUMNS = "k BIGINT NOT NULL, v BIGINT"


def through_asofdb(settings: Settings, file: Path, expected: pa.Table) -> float:
    with keyed_server(settings.binary) as server, server.client.connection.cursor() as cursor:

        def feed() -> None:
            for batch in pq.ParquetFile(file).iter_batches(COMMIT_EVENTS):
                cursor.adbc_ingest("events", batch, mode="append")
            cursor.execute(state_load.TOTALS.format("latest")).fetch_arrow_table()

        taken = seconds(feed)
        check("the state", server.client.query("SELECT k, v FROM latest"), expected)
    return taken


def through_flink(peer: flink.Flink, warehouse: Path, name: str, expected: pa.Table) -> float:
    """A bucket for each core. One file has one reader, which keeps each key's events in order."""
    table = f"paimon.`default`.{name}"
    peer.define(
        f"CREATE TABLE {table} ({COLUMNS}, PRIMARY KEY (k) NOT ENFORCED) WITH ('bucket' = '{flink.PARALLELISM}')"
    )
    taken = peer.insert(f"INSERT INTO {table} SELECT k, v FROM events")
    written = CatalogFactory.create({"warehouse": str(warehouse)}).get_table(f"default.{name}")
    reader = written.copy({"read.native.enabled": "true"}).new_read_builder()
    check("Flink's state", reader.new_read().to_arrow(reader.new_scan().plan().splits()), expected)
    return taken


def run(settings: Settings, report: Report) -> None:
    with temporary_folder() as folder:
        file, warehouse = folder / "events.parquet", folder / "paimon"
        with open_duckdb() as duck:
            state_load.define_events(settings, duck)
            duck.execute(f"COPY (SELECT k, v FROM made_up ORDER BY n) TO {quoted(file)}")
            expected = ask(duck, "SELECT k, arg_max(v, n) AS v FROM made_up GROUP BY k")
        events = pq.read_metadata(file).num_rows
        with flink.running_flink(CHECKPOINTS, "flink-paimon") as peer:
            source = f"'connector' = 'filesystem', 'format' = 'parquet', 'path' = {quoted(file)}"
            peer.define(f"CREATE TABLE events ({COLUMNS}) WITH ({source})")
            peer.define(f"CREATE CATALOG paimon WITH ('type' = 'paimon', 'warehouse' = {quoted(warehouse)})")
            through_flink(peer, warehouse, "warming", expected)
            rounds = [
                (through_asofdb(settings, file, expected), through_flink(peer, warehouse, f"latest_{turn}", expected))
                for turn in range(settings.long_repeats)
            ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    workload = f"{events / 1e6:g}M events into state in commits of {COMMIT_EVENTS:,}, until readable"
    peer_name = f"Flink {maven.version('flink', 'flink-clients')} writing Paimon, with a commit each second"
    report.compare(workload, peer_name, ours, theirs, BOUND)
