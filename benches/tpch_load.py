"""Loading TPC-H's `lineitem` from Arrow into a new database, beside DuckLake."""

import statistics
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import tpch_data
from answers import check
from measure import seconds
from peers import ask, open_ducklake
from report import Report
from server import running_server
from settings import Settings

BOUND = 1.0
# Above this, both sides read the Parquet file as they load, since the rows would take too much memory.
IN_MEMORY_SCALE_MAX = 2
TOTALS = """SELECT count(*) AS lines, sum(l_orderkey) AS keys, sum(l_extendedprice) AS price,
                   max(l_shipdate) AS shipped, sum(length(l_comment)) AS letters FROM {}"""


def into_asofdb(binary: Path, rows: pa.Table | pa.RecordBatchReader) -> tuple[float, float, pa.Table]:
    """Returns the times until the commit is acknowledged and until it is published, and the totals."""
    with running_server(binary) as server:
        client = server.client
        acknowledged = seconds(lambda: client.send("lineitem", rows))
        return acknowledged, acknowledged + seconds(client.publish), client.query(TOTALS.format("lineitem"))


def into_ducklake(rows: pa.Table | pa.RecordBatchReader) -> tuple[float, pa.Table]:
    with open_ducklake() as duck:
        duck.register("source", rows)
        taken = seconds(lambda: duck.execute("CREATE TABLE lake.lineitem AS SELECT * FROM source"))
        return taken, ask(duck, TOTALS.format("lake.lineitem"))


def run(settings: Settings, report: Report) -> None:
    path = tpch_data.generated(settings.scale)["lineitem"]
    held = pq.read_table(path) if settings.scale <= IN_MEMORY_SCALE_MAX else None

    def rows() -> pa.Table | pa.RecordBatchReader:
        return tpch_data.stream(path) if held is None else held

    rounds = []
    for _ in range(settings.long_repeats):
        acknowledged, published, found = into_asofdb(settings.binary, rows())
        theirs, expected = into_ducklake(rows())
        check("the loaded lineitem", found, expected)
        rounds.append((acknowledged, published, theirs))
    acknowledged, published, theirs = map(statistics.median, zip(*rounds, strict=True))
    report.compare(f"Loading TPC-H SF{settings.scale:g} `lineitem`", "DuckLake", acknowledged, theirs, BOUND)
    report.compare("The same, until it is published to Iceberg too", "DuckLake", published, theirs)
