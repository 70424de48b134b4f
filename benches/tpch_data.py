"""TPC-H's tables, from tpchgen-cli, and its queries, from DuckDB's extension."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from answers import check_ordered, check_rows, rows_of
from cache import cached_folder
from peers import open_duckdb
from server import BATCH_ROWS

TABLES = ("region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem")
QUERY_NUMBERS = range(1, 23)
# In query 11. The specification divides it by the scale, and DuckDB's text is for scale 1.
FRACTION = "0.0001000000"
ENDING = re.compile(r"ORDER BY\s+([\w\s,]+?)(?:\s+LIMIT (\d+))?$")


@dataclass(frozen=True)
class Query:
    number: int
    sql: str

    def check(self, engine: str, found: pa.Table, expected: pa.Table) -> None:
        what = f"query {self.number} in {engine}"
        if ending := ENDING.search(self.sql):
            order = [term.split()[0] for term in ending[1].split(",")]
            check_ordered(what, found, expected, order, int(ending[2]) if ending[2] else None)
        else:
            check_rows(what, rows_of(found), rows_of(expected))

    def check_view(self, found: pa.Table, expected: pa.Table) -> None:
        """A view's rows come in any order, so they are first put in the query's."""
        if ending := ENDING.search(self.sql):
            terms = [term.split() for term in ending[1].split(",")]
            found = found.sort_by([(term[0], "descending" if "DESC" in term else "ascending") for term in terms])
        self.check("a view", found, expected)


def queries(scale: float) -> list[Query]:
    with open_duckdb("tpch") as duck:
        texts = duck.execute("SELECT query_nr, query FROM tpch_queries() ORDER BY 1").fetchall()
    fraction = f"{float(FRACTION) / scale:.10f}"
    return [Query(number, sql.strip().removesuffix(";").replace(FRACTION, fraction)) for number, sql in texts]


def generated(scale: float) -> dict[str, Path]:
    """Each table's Parquet file, which is kept for later runs."""

    def generate(output: Path) -> None:
        program = Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([program, "parquet", "--quiet", "-s", str(scale), "-o", output], check=True)

    folder = cached_folder(f"tpch-{scale:g}", generate)
    return {table: folder / f"{table}.parquet" for table in TABLES}


def stream(path: Path) -> pa.RecordBatchReader:
    file = pq.ParquetFile(path)
    return pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches(BATCH_ROWS))
