"""One-row commits in other engines. Each yields a call that times one, and checks its table at the end."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

from answers import check_rows, rows_of
from keyed import key_of
from measure import seconds
from peers import open_ducklake
from server import temporary_folder

Commit = Callable[[int], float]
COLUMNS = "(k BIGINT NOT NULL, v BIGINT)"


def rows_after(commits: int) -> list[tuple[int, int]]:
    return sorted((key_of(value), value) for value in range(commits))


@contextmanager
def ducklake(commits: int) -> Iterator[Commit]:
    with open_ducklake() as duck:
        duck.execute(f"CREATE TABLE lake.events {COLUMNS}")
        # DuckDB's Python interface keeps no prepared handle, but its SQL does.
        duck.execute("PREPARE add_event AS INSERT INTO lake.events VALUES ($1, $2)")
        yield lambda value: seconds(lambda: duck.execute(f"EXECUTE add_event({key_of(value)}, {value})"))
        check_rows("DuckLake", duck.execute("FROM lake.events ORDER BY k, v").fetchall(), rows_after(commits))


@contextmanager
def sqlite(commits: int) -> Iterator[Commit]:
    with temporary_folder() as folder, closing(sqlite3.connect(folder / "floor.db", isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE events {COLUMNS}")
        yield lambda value: seconds(lambda: db.execute("INSERT INTO events VALUES (?, ?)", (key_of(value), value)))
        check_rows("SQLite", db.execute("SELECT * FROM events ORDER BY k, v").fetchall(), rows_after(commits))


@contextmanager
def pyiceberg(commits: int) -> Iterator[Commit]:
    schema = pa.schema([pa.field("k", pa.int64(), nullable=False), pa.field("v", pa.int64())])
    with temporary_folder() as folder:
        catalog = SqlCatalog("peer", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder.as_uri())
        catalog.create_namespace("public")
        table = catalog.create_table("public.events", schema)

        def commit(value: int) -> float:
            row = pa.table([[key_of(value)], [value]], schema=schema)
            return seconds(lambda: table.append(row))

        yield commit
        check_rows("pyiceberg", sorted(rows_of(table.scan().to_arrow())), rows_after(commits))
        catalog.close()
