"""Other engines, which read a register's Iceberg files with no help from asofdb."""

from importlib.resources import files
from pathlib import Path

import duckdb
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable


def open_duckdb(*extensions: str) -> duckdb.DuckDBPyConnection:
    """Extensions come from their Python packages, so nothing is downloaded or installed."""
    duck = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    duck.execute("SET TimeZone = 'UTC'")
    for name in extensions:
        folder = files(f"duckdb_extension_{name}") / "extensions" / f"v{duckdb.__version__}"
        duck.load_extension(str(folder / f"{name}.duckdb_extension"))
    return duck


def read_with_duckdb(location: str, condition: str = "true") -> pa.Table:
    with open_duckdb("avro", "iceberg") as duck:
        return duck.execute(f"SELECT * FROM iceberg_scan(?) WHERE {condition}", [location]).to_arrow_table()


def read_with_pyiceberg(location: str, condition="true") -> pa.Table:
    return StaticTable.from_metadata(location).scan(row_filter=condition).to_arrow()


def open_catalog(data: Path) -> SqlCatalog:
    return SqlCatalog("asofdb", uri=f"sqlite:///{data / 'catalog.db'}")


READERS = {"pyiceberg": read_with_pyiceberg, "duckdb": read_with_duckdb}
