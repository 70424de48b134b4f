"""A real server on a temporary folder, and an ADBC client of it."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from adbc_driver_flightsql import dbapi

# The driver refuses to send a batch of more than 16 MiB.
BATCH_ROWS = 65_536


def clean_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith("ASOFDB_")}
    return kept | {"ASOFDB_LOG": "error"}


class Client:
    def __init__(self, url: str, token: str) -> None:
        largest = {"adbc.flight.sql.client_option.with_max_msg_size": str(64 << 20)}
        self.connection = dbapi.connect(
            url, db_kwargs={"username": "bench", "password": token} | largest, autocommit=True
        )

    def query(self, sql: str, parameters: pa.RecordBatch | None = None) -> pa.Table:
        """Takes a new cursor, so that each run is prepared afresh."""
        with self.connection.cursor() as cursor:
            cursor.execute(sql, parameters)
            return cursor.fetch_arrow_table()

    def timed_query(self, sql: str) -> tuple[float, pa.Table]:
        """Leaves out closing the cursor, where the driver forces a garbage collection that outlasts a small read."""
        start = time.perf_counter()
        with self.connection.cursor() as cursor:
            answer = cursor.execute(sql).fetch_arrow_table()
            return time.perf_counter() - start, answer

    def number(self, sql: str) -> int:
        return int(self.query(sql)[0][0].as_py())

    def send(self, table: str, rows: pa.Table | pa.RecordBatchReader) -> None:
        """A bulk ingest, which is one commit."""
        reader = rows.to_reader(max_chunksize=BATCH_ROWS) if isinstance(rows, pa.Table) else rows
        with self.connection.cursor() as cursor:
            cursor.adbc_ingest(table, reader, mode="create_append")

    def ingest(self, table: str, rows: pa.Table | pa.RecordBatchReader) -> int:
        """Returns the commit."""
        self.send(table, rows)
        return self.number("SELECT current_commit()")

    def publish(self) -> None:
        self.query("CALL system.publish()")

    def location(self, table: str) -> str:
        return str(self.query(f"SELECT location FROM system.tables WHERE table_name = '{table}'")[0][0].as_py())


class Server:
    def __init__(self, binary: Path, folder: Path, flags: Sequence[str]) -> None:
        self.folder = folder
        self.command = [str(binary), "serve", "--data", str(folder), "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        self.command += ["--pg", "127.0.0.1:0"]
        self.command += flags
        self.start()

    def start(self) -> None:
        addresses = self.folder / "server.json"
        addresses.unlink(missing_ok=True)
        self.process = subprocess.Popen(self.command, env=clean_environment())
        while not addresses.exists():
            if self.process.poll() is not None:
                raise RuntimeError("the server did not start")
            time.sleep(0.001)
        listening = json.loads(addresses.read_text())
        self.url = listening["url"]
        self.postgres_url = f"postgresql://admin@127.0.0.1:{listening['postgres'].rpartition(':')[2]}/asofdb"
        self.token = (self.folder / "admin.token").read_text().strip()
        self.client = self.connect(self.token)

    def connect(self, token: str) -> Client:
        return Client(self.url, token)

    def create(self, principal: str, *grants: str) -> str:
        """Takes such as `AGENT scout` and `SELECT ON stock`, and returns the token."""
        token = str(self.client.query(f"CREATE {principal}")[0][0].as_py())
        for grant in grants:
            self.client.query(f"GRANT {grant} TO {principal.split()[1]}")
        return token

    def stop(self) -> None:
        self.client.connection.close()
        self.process.terminate()
        if self.process.wait():
            raise RuntimeError("the server did not stop cleanly")

    def kill(self) -> None:
        try:
            self.client.connection.close()
        finally:
            self.process.kill()
            self.process.wait()

    def counter(self, file: str, name: str) -> int:
        """A figure that Linux keeps about the process."""
        lines = Path(f"/proc/{self.process.pid}/{file}").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))

    def cpu_seconds(self) -> float:
        """By the clock that `clock_getcpuclockid` gives on Linux. The ticks in /proc are too coarse for idling."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def peak_mib(self) -> float:
        return self.counter("status", "VmHWM") / 1024


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="asofdb-bench-") as folder:
        yield Path(folder)


@contextmanager
def server_on(folder: Path, binary: Path, *flags: str) -> Iterator[Server]:
    server = Server(binary, folder, flags)
    try:
        yield server
    finally:
        server.kill()


@contextmanager
def running_server(binary: Path, *flags: str) -> Iterator[Server]:
    with temporary_folder() as folder, server_on(folder, binary, *flags) as server:
        yield server
