"""Opens the other engines, with their default settings and no network."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files

import duckdb
import pyarrow as pa
from pyiceberg.table import StaticTable

from server import temporary_folder

Duck = duckdb.DuckDBPyConnection


@contextmanager
def open_duckdb(*extensions: str) -> Iterator[Duck]:
    """Extensions come from their Python packages, so nothing is downloaded."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with temporary_folder() as spill, duckdb.connect(config={**offline, "temp_directory": str(spill)}) as duck:
        duck.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        for name in extensions:
            folder = files(f"duckdb_extension_{name}") / "extensions" / f"v{duckdb.__version__}"
            duck.load_extension(str(folder / f"{name}.duckdb_extension"))
        yield duck


@contextmanager
def open_ducklake() -> Iterator[Duck]:
    """A new lake named `lake`, whose catalog is a DuckDB file."""
    with temporary_folder() as folder, open_duckdb("ducklake") as duck:
        duck.execute(f"ATTACH {quoted(f'ducklake:{folder}/lake.ducklake')} AS lake")
        yield duck


def quoted(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def ask(duck: Duck, sql: str) -> pa.Table:
    return duck.execute(sql).to_arrow_table()


def data_files(location: str) -> list[str]:
    """Those of an Iceberg table's current snapshot. Its folder may also hold files that were replaced."""
    tasks = StaticTable.from_metadata(location).scan().plan_files()
    return sorted(task.file.file_path.removeprefix("file://") for task in tasks)
