"""Other engines over the files of asofdb's published registers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
from datafusion import SessionContext
from pyiceberg.table import StaticTable

from peers import ask, data_files, open_duckdb, quoted
from server import temporary_folder

Engine = Callable[[str], pa.Table]


@contextmanager
def duckdb_on_iceberg(locations: Mapping[str, str]) -> Iterator[Engine]:
    with open_duckdb("avro", "iceberg") as duck:
        for table, location in locations.items():
            duck.execute(f"CREATE VIEW {table} AS SELECT * FROM iceberg_scan({quoted(location)})")
        yield partial(ask, duck)


@contextmanager
def duckdb_on_parquet(files: Mapping[str, list[str]]) -> Iterator[Engine]:
    with open_duckdb() as duck:
        for table, paths in files.items():
            duck.execute(f"CREATE VIEW {table} AS SELECT * FROM read_parquet([{', '.join(map(quoted, paths))}])")
        yield partial(ask, duck)


@contextmanager
def datafusion_on_parquet(files: Mapping[str, list[str]]) -> Iterator[Engine]:
    context = SessionContext()
    with temporary_folder() as links:
        # DataFusion takes a folder, and the register's own may hold replaced files.
        for table, paths in files.items():
            (links / table).mkdir()
            for number, path in enumerate(paths):
                (links / table / f"{number}.parquet").symlink_to(path)
            context.register_parquet(table, links / table)
        yield lambda sql: context.sql(sql).to_arrow_table()


def datafusion_on_iceberg(locations: Mapping[str, str]) -> Engine:
    """pyiceberg-core holds the iceberg-datafusion crate, which takes only URLs."""
    context = SessionContext()
    for table, location in locations.items():
        context.register_table(table, StaticTable.from_metadata(f"file://{location}"))
    return lambda sql: context.sql(sql).to_arrow_table()


@contextmanager
def unbounded(locations: Mapping[str, str]) -> Iterator[dict[str, Engine]]:
    """The peers that are reported with no bound."""
    files = {table: data_files(location) for table, location in locations.items()}
    with duckdb_on_parquet(files) as duck, datafusion_on_parquet(files) as fusion:
        yield {
            "DuckDB `read_parquet`": duck,
            "Stock DataFusion": fusion,
            "iceberg-datafusion": datafusion_on_iceberg(locations),
        }
