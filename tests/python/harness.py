"""Runs the real binary, and talks to it through the real ADBC driver."""

import json
import os
import re
import ssl
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import trustme
from adbc_driver_flightsql import DatabaseOptions, dbapi

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("ASOFDB_BINARY") or ROOT / "target/debug/asofdb").resolve()
ANY_PORTS = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--pg", "127.0.0.1:0")
# Only ends a hang: no test depends on speed.
DEADLINE_SECONDS = 180
# A write of more than this is staged as Parquet instead of stored in the catalog.
INLINE_BYTES_MAX = 1 << 20


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


def environment(extra: dict[str, str] | None) -> dict[str, str]:
    """A developer's own settings must not point a test at their database."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ASOFDB_")} | (extra or {})


def asofdb(*arguments, status=0, stdin="", env=None, cwd=None) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end, and checks its exit status."""
    done = subprocess.run(
        [BINARY, *arguments],
        input=stdin,
        env=environment(env),
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=DEADLINE_SECONDS,
    )
    assert done.returncode == status, f"{arguments} exited with {done.returncode}:\n{done.stdout}\n{done.stderr}"
    assert "panicked" not in done.stderr
    return done


def rows(table: pa.Table) -> list[tuple]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def blocks(page: str, language: str) -> list[str]:
    """A page's fenced blocks in one language."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


class Certificate:
    """The PEM files of a new authority, and of a server's certificate that it signed through an intermediate one."""

    def __init__(self, folder: Path, *hosts: str):
        folder.mkdir(exist_ok=True)
        self.ca, self.chain, self.key = folder / "ca.pem", folder / "chain.pem", folder / "key.pem"
        authority = trustme.CA()
        issued = authority.create_child_ca().issue_cert(*hosts)
        authority.cert_pem.write_to_path(self.ca)
        self.chain.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        issued.private_key_pem.write_to_path(self.key)


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    text: str


class Client:
    """One ADBC connection."""

    def __init__(self, url: str, options: dict[str, str]):
        self.adbc = dbapi.connect(url, db_kwargs=options, autocommit=True)

    def arrow(self, sql: str, parameters=None) -> pa.Table:
        with self.adbc.cursor() as cursor:
            cursor.execute(sql, parameters)
            return cursor.fetch_arrow_table()

    def rows(self, sql: str, parameters=None) -> list[tuple]:
        return rows(self.arrow(sql, parameters))

    def value(self, sql: str, parameters=None):
        [(value,)] = self.rows(sql, parameters)
        return value

    def run(self, *statements: str) -> None:
        """Executes without fetching, as most programs do for a write."""
        for sql in statements:
            with self.adbc.cursor() as cursor:
                cursor.execute(sql)

    def ingest(self, table: str, data, mode="create_append", **options) -> int:
        with self.adbc.cursor() as cursor:
            return cursor.adbc_ingest(table, data, mode, **options)

    def head(self) -> int:
        return self.value("SELECT current_commit()")

    def last_write(self) -> int:
        """Unlike the head, it does not move when the receipts of agents' reads are written, which takes a moment."""
        return self.value("SELECT max(commit) FROM system.commits WHERE tables <> ['system.reads']")

    def about(self, table: str, column: str):
        """One value of a table's row in system.tables."""
        return self.value(f"SELECT {column} FROM system.tables WHERE table_name = ?", (table,))


class Server:
    """A server on one data folder, which may be stopped and started again."""

    def __init__(self, data: Path, certificate: Certificate | None = None):
        self.data = data
        self.certificate = certificate
        self.log = data.with_suffix(".log")
        self.process: subprocess.Popen | None = None
        self.clients: list[Client] = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.kill()
        if self.log.exists():
            print(self.log.read_text())
            assert "panicked" not in self.log.read_text()

    def start(self, *command, env=None):
        return self.launch(*command, env=env).listening()

    def launch(self, *command, env=None):
        # A killed server leaves its addresses behind.
        (self.data / "server.json").unlink(missing_ok=True)
        self.token = (env or {}).get("ASOFDB_ADMIN_TOKEN")
        tls = ["--tls-cert", self.certificate.chain, "--tls-key", self.certificate.key] if self.certificate else []
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [BINARY, *(command or ["serve"]), "--data", self.data, *ANY_PORTS, *tls],
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def listening(self):
        addresses = self.data / "server.json"
        wait_until(lambda: addresses.exists() or self.process.poll() is not None, "the server listens")
        assert self.process.poll() is None, self.log.read_text()
        listening = json.loads(addresses.read_text())
        self.url, self.http = listening["url"], listening["http"]
        self.postgres_port = int((listening.get("postgres") or ":0").rpartition(":")[2])
        self.token = self.token or (self.data / "admin.token").read_text().strip()
        return self

    def connect(self, login: dict[str, str] | None = None, **headers: str) -> Client:
        options = self.bearer() if login is None else login
        if self.certificate:
            options = {DatabaseOptions.TLS_ROOT_CERTS.value: self.certificate.ca.read_text()} | options
        prefix = DatabaseOptions.RPC_CALL_HEADER_PREFIX.value
        self.clients.append(Client(self.url, options | {prefix + name: value for name, value in headers.items()}))
        return self.clients[-1]

    def request(self, method: str, path: str, body: str | None, headers: dict[str, str]) -> Reply:
        """Redirects are not followed."""
        address = self.http.partition("://")[2]
        if self.certificate:
            trust = ssl.create_default_context(cafile=self.certificate.ca)
            connection = HTTPSConnection(address, timeout=DEADLINE_SECONDS, context=trust)
        else:
            connection = HTTPConnection(address, timeout=DEADLINE_SECONDS)
        with closing(connection):
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return Reply(reply.status, dict(reply.getheaders()), reply.read().decode())

    def get(self, path: str, token: str | None = None) -> Reply:
        return self.request("GET", path, None, {"Authorization": f"Bearer {token}"} if token else {})

    def bearer(self, token: str | None = None) -> dict[str, str]:
        return {DatabaseOptions.AUTHORIZATION_HEADER.value: f"Bearer {token or self.token}"}

    def password(self, token: str | None = None) -> dict[str, str]:
        return {"username": "anyone", "password": token or self.token}

    def stop(self) -> None:
        """Sends SIGTERM, which must end in a clean exit."""
        assert self._end(self.process.terminate) == 0, self.log.read_text()

    def kill(self) -> None:
        self._end(self.process.kill)

    def _end(self, send_signal: Callable[[], None]) -> int:
        try:
            while self.clients:
                self.clients.pop().adbc.close()
        finally:
            send_signal()
        status = self.process.wait(DEADLINE_SECONDS)
        self.process = None
        return status


def protobuf_field(number: int, value: bytes) -> bytes:
    def varint(rest: int) -> bytes:
        return bytes([rest]) if rest < 128 else bytes([rest & 127 | 128]) + varint(rest >> 7)

    return varint(number << 3 | 2) + varint(len(value)) + value


def statement_command(sql: str) -> bytes:
    """Flight SQL's CommandStatementQuery, in protobuf. For a test that needs a plainer client than ADBC."""
    kind = b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementQuery"
    return protobuf_field(1, kind) + protobuf_field(2, protobuf_field(1, sql.encode()))
