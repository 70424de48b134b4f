"""Files to load, and a server that many small loads share."""

import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import fastavro
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import flight

from harness import ROOT, Server, asofdb, protobuf_field, rows, wait_until


def shared_file(name: str) -> Path:
    path = Path(os.environ.get("ASOFDB_TEST_DATA") or ROOT.parent / "shared/data") / name
    if not path.is_file():
        missing = f"{path} is absent. Set ASOFDB_TEST_DATA to the folder that holds it."
        pytest.skip(missing)
    return path


def parquet(table: pa.Table, **options) -> bytes:
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def avro(fields: dict, records, **options) -> bytes:
    schema = {"type": "record", "name": "row", "fields": [{"name": k, "type": v} for k, v in fields.items()]}
    fastavro.writer(sink := io.BytesIO(), schema, records, sync_marker=b"0123456789abcdef", **options)
    return sink.getvalue()


def workbook(lines, change=None) -> bytes:
    """`change` gets the sheet before it is saved."""
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    if change:
        change(book.active)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


def start_ingest(server: Server, table: str, data: pa.Table, origin: dict, running: int = 0) -> Callable[[], None]:
    """Sends rows as `load` does, and waits until so many uploads are `running`. What it gives completes this one."""
    option = protobuf_field(1, b"asofdb.load") + protobuf_field(2, json.dumps(origin).encode())
    command = protobuf_field(2, table.encode()) + protobuf_field(1000, option)
    command = protobuf_field(
        1, b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementIngest"
    ) + protobuf_field(2, command)
    client = flight.connect(server.url)
    options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {server.token}".encode())])
    writer, _ = client.do_put(flight.FlightDescriptor.for_command(command), data.schema, options)
    writer.write_table(data)
    db, sql = server.connect(), "SELECT count(*) FROM system.queries WHERE kind = 'ingest' AND state = 'running'"
    wait_until(lambda: db.value(sql) >= running, "the upload has begun")

    def complete():
        with client:
            writer.close()

    return complete


def save(path: Path, content: str | bytes | pa.Table) -> Path:
    content = parquet(content) if isinstance(content, pa.Table) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_says(message: str, *parts: str):
    assert [part for part in parts if part not in message] == [], message


class Loader:
    """Gives each load a register of its own."""

    def __init__(self, server: Server):
        self.server, self.db, self.count = server, server.connect(), 0

    @classmethod
    def start(cls, folder: Path) -> Iterator["Loader"]:
        with Server(folder / "data") as server:
            yield cls(server.start())

    def register(self, columns: str | None = None) -> str:
        """With no columns, it is only a free name."""
        self.count += 1
        if columns:
            self.db.run(f"CREATE TABLE t{self.count} ({columns}) WITH ('freshness' = '1 day')")
        return f"t{self.count}"

    def run(self, table: str, content, *flags, name="file.csv", status=0):
        file = save(self.server.data.with_name(name), content)
        return asofdb("load", "--data", self.server.data, table, file, *flags, status=status)

    def read(self, table: str) -> pa.Table:
        found = self.db.arrow(f"SELECT * FROM {table} ORDER BY _commit, _seq")
        return found.drop_columns(["_commit", "_seq", "_recorded_at"])

    def table(self, content, *flags, into: str | None = None, name="file.csv") -> pa.Table:
        self.run(table := self.register(into), content, *flags, name=name)
        return self.read(table)

    def rows(self, content, *flags, **options) -> list[tuple]:
        return rows(self.table(content, *flags, **options))

    def refused(self, content, *flags, into: str | None = None, name="file.csv") -> str:
        """The message of a load that must name its file and leave no commit."""
        table, head = self.register(into), self.db.head()
        done = self.run(table, content, *flags, name=name, status=1)
        assert (done.stdout, self.db.head()) == ("", head)
        assert name in done.stderr
        return done.stderr
