"""What a module does to publish events: Avro schemas and framings, and requests over HTTP."""

import io
import json
import os
from collections.abc import Iterable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
import pytest
from adbc_driver_manager import Error
from fastavro.schema import fingerprint, to_parsing_canonical_form

from harness import DEADLINE_SECONDS, ROOT, Client, Server

AVRO = {"Content-Type": "application/avro"}
SHRUNK = {"ASOFDB_TEST_SHRINK_LIMITS": "1"}


def avro_sample(name: str) -> Path:
    """One of the Avro project's own test files."""
    path = Path(os.environ.get("ASOFDB_TEST_DATA") or ROOT.parent / "shared/data") / "avro" / name
    if not path.is_file():
        missing = f"{path} is absent. Set ASOFDB_TEST_DATA to the folder that holds avro/."
        pytest.skip(missing)
    return path


def field(name: str, kind, **attributes) -> dict:
    return {"name": name, "type": kind, **attributes}


def record(*fields: dict, name="event", **attributes) -> dict:
    return {"type": "record", "name": name, "fields": list(fields), **attributes}


def enum(*symbols: str, name="colour", **attributes) -> dict:
    return {"type": "enum", "name": name, "symbols": list(symbols), **attributes}


def logical(name: str, kind: str) -> dict:
    return {"type": kind, "logicalType": name}


def decimal(precision: int, scale: int) -> dict:
    return logical("decimal", "bytes") | {"precision": precision, "scale": scale}


def fixed(size: int, name="digest", **attributes) -> dict:
    return {"type": "fixed", "name": name, "size": size, **attributes}


def array(items) -> dict:
    return {"type": "array", "items": items}


def mapping(values) -> dict:
    return {"type": "map", "values": values}


def register(db: Client, name: str, schema, compatibility: str | None = None, id: int | None = None) -> int:
    call = "CALL system.register_contract(name => ?, avro => ?, id => ?, compatibility => ?)"
    return db.value(call, (name, json.dumps(schema), id, compatibility))


def follow(db: Client, name: str, schema: dict, options="", **arguments) -> None:
    """A new contract, and a register of the same name."""
    register(db, name, schema, **arguments)
    db.run(f"CREATE REGISTER TABLE {name} WITH ('contract' = '{name}', 'freshness' = '1 day'{options})")


def container(schema: dict, events: Iterable[dict], **options) -> bytes:
    fastavro.writer(file := io.BytesIO(), schema, events, **options)
    return file.getvalue()


def messages(header: bytes, schema: dict, events: Iterable[dict]) -> bytes:
    file, parsed = io.BytesIO(), fastavro.parse_schema(schema)
    for event in events:
        file.write(header)
        fastavro.schemaless_writer(file, parsed, event)
    return file.getvalue()


def single_objects(schema: dict, events: Iterable[dict]) -> bytes:
    header = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))
    return messages(header, schema, events)


def confluent(id: int, schema: dict, events: Iterable[dict]) -> bytes:
    return messages(b"\0" + id.to_bytes(4), schema, events)


def json_lines(events: Iterable[dict]) -> bytes:
    return "".join(json.dumps(event, default=str) + "\n" for event in events).encode()


class Answer(NamedTuple):
    status: int
    json: Any

    def counts(self) -> tuple[int, int]:
        """The rows and the duplicates of a request that must have succeeded."""
        assert self.status == 200, self
        return self.json["rows"], self.json["duplicates"]

    def assert_refused(self, status: int, *words: str) -> None:
        assert self.status == status, self
        assert all(word in self.json["error"] for word in words), (words, self)


def request(server: Server, method: str, path: str, body=None, headers=None, token: str | None = None) -> Answer:
    """As the admin, unless there is a token. An empty one sends none."""
    login = {} if token == "" else {"Authorization": f"Bearer {token or server.token}"}
    with closing(HTTPConnection(server.http.partition("://")[2], timeout=DEADLINE_SECONDS)) as connection:
        connection.request(method, path, body, login | (headers or {}))
        reply = connection.getresponse()
        return Answer(reply.status, json.loads(reply.read()))


def post_avro(server: Server, table: str, body: bytes, token: str | None = None) -> Answer:
    return request(server, "POST", f"/v1/events/{table}", body, AVRO, token)


def post_json(server: Server, table: str | None, events: bytes | Iterable[dict], token: str | None = None) -> Answer:
    body = events if isinstance(events, bytes) else json_lines(events)
    return request(server, "POST", f"/v1/events/{table}" if table else "/v1/events", body, token=token)


def assert_refused(db: Client, sql: str, *words: str, parameters=None) -> None:
    """With each of the words in its message, and with no commit."""
    head = db.head()
    with pytest.raises(Error) as refusal:
        db.arrow(sql, parameters)
    assert all(word in str(refusal.value) for word in words), (words, str(refusal.value))
    # The receipts of earlier reads may be written meanwhile.
    for commit in range(head + 1, db.head() + 1):
        assert db.rows("SELECT tables FROM system.commits WHERE commit = ?", (commit,)) == [(["system.reads"],)]


def events_of(db: Client, table: str) -> list[dict]:
    """In their order, without the server's columns."""
    found = db.arrow(f"SELECT * FROM {table} ORDER BY _commit, _seq")
    return found.drop_columns(["_commit", "_seq", "_recorded_at"]).to_pylist()


def columns_of(db: Client, table: str) -> dict[str, str]:
    """The user's, each with its type as CREATE TABLE has it."""
    described = db.rows(f"DESCRIBE {table}")
    return {name: kind + " NOT NULL" * (null == "NO") for name, kind, null, *_ in described if name[0] != "_"}
