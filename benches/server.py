"""A real server on a temporary folder, and an ADBC client of it."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from adbc_driver_flightsql import dbapi

# The driver refuses to send a batch of more than 16 MiB.
BATCH_ROWS = 65_536


class Client:
    def __init__(self, connection: dbapi.Connection) -> None:
        self.connection = connection

    def query(self, sql: str) -> pa.Table:
        """Takes a new cursor, so that each run is prepared and planned afresh."""
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetch_arrow_table()

    def ingest(self, table: str, rows: pa.Table) -> int:
        """Returns the commit."""
        with self.connection.cursor() as cursor:
            cursor.adbc_ingest(table, rows.to_reader(max_chunksize=BATCH_ROWS), mode="create_append")
        return int(self.query("SELECT current_commit()")[0][0].as_py())

    def published_files(self, table: str) -> list[str]:
        """Publishes everything, and returns a register's Parquet files."""
        self.query("CALL system.publish()")
        location = self.query(f"SELECT location FROM system.tables WHERE table_name = '{table}'")[0][0].as_py()
        return [str(path) for path in sorted((Path(location).parents[1] / "data").glob("*.parquet"))]


@contextmanager
def running_server(binary: Path) -> Iterator[Client]:
    with tempfile.TemporaryDirectory(prefix="asofdb-bench-") as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ASOFDB_")}
        command = [str(binary), "serve", "--data", folder, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        with subprocess.Popen(command, env=environment | {"ASOFDB_LOG": "warn"}) as process:
            try:
                addresses = Path(folder, "server.json")
                while not addresses.exists():
                    if process.poll() is not None:
                        raise RuntimeError("the server did not start")
                    time.sleep(0.02)
                login = {"username": "admin", "password": Path(folder, "admin.token").read_text().strip()}
                url = json.loads(addresses.read_text())["url"]
                with dbapi.connect(url, db_kwargs=login, autocommit=True) as connection:
                    yield Client(connection)
            finally:
                process.terminate()
