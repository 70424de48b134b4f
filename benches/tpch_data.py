"""TPC-H's tables, from tpchgen-cli, and its queries, from DuckDB's extension."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from answers import check_ordered, check_rows, rows_of
from peers import open_duckdb
from server import BATCH_ROWS

TABLES = ("region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem")
QUERY_NUMBERS = range(1, 23)
# In query 11. The specification divides it by the scale, and DuckDB's text is for scale 1.
FRACTION = "0.0001000000"


@dataclass(frozen=True)
class Query:
    number: int
    sql: str

    def check(self, engine: str, found: pa.Table, expected: pa.Table) -> None:
        what = f"query {self.number} in {engine}"
        if ending := re.search(r"ORDER BY\s+([\w\s,]+?)(?:\s+LIMIT (\d+))?$", self.sql):
            order = [term.split()[0] for term in ending[1].split(",")]
            check_ordered(what, found, expected, order, int(ending[2]) if ending[2] else None)
        else:
            check_rows(what, rows_of(found), rows_of(expected))


def queries(scale: float) -> list[Query]:
    with open_duckdb("tpch") as duck:
        texts = duck.execute("SELECT query_nr, query FROM tpch_queries() ORDER BY 1").fetchall()
    fraction = f"{float(FRACTION) / scale:.10f}"
    return [Query(number, sql.strip().removesuffix(";").replace(FRACTION, fraction)) for number, sql in texts]


def generated(scale: float) -> dict[str, Path]:
    """Each table's Parquet file, which is kept for later runs."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asofdb"
    folder = cache / f"tpch-{scale:g}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Renamed when whole, so that an interrupted run leaves nothing to be taken for the data.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            output = Path(scratch) / "tables"
            program = Path(sys.executable).with_name("tpchgen-cli")
            subprocess.run([program, "parquet", "--quiet", "-s", str(scale), "-o", output], check=True)
            output.rename(folder)
    return {table: folder / f"{table}.parquet" for table in TABLES}


def stream(path: Path) -> pa.RecordBatchReader:
    file = pq.ParquetFile(path)
    return pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches(BATCH_ROWS))
