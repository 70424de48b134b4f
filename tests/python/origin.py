"""A PostgreSQL of a test's own to follow as a source, and a comparison of its tables with ours."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from adbc_driver_manager import Error

from harness import Certificate, Client, wait_until
from peers import POSTGRES_VERSIONS, need

PASSWORD = "s3cret/hunter?2"
IN_URL = "s3cret%2Fhunter%3F2"
# The machine's own is 15 on Debian 12.
VERSIONS = ["postgresql", *(f"postgresql-{version}" for version in POSTGRES_VERSIONS)]
SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": 100,
    "max_wal_senders": 20,
    "TimeZone": "Europe/Oslo",
    "DateStyle": "German",
    "bytea_output": "escape",
    "extra_float_digits": -3,
}


class Cluster(ExitStack):
    """Its settings write values in unusual ways, which a follower must not depend on."""

    def __init__(self, peer: str = VERSIONS[-1], certificate: Certificate | None = None, **settings):
        super().__init__()
        self.programs = need(peer)[0].resolve().parent
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="asofdb-origin-")))
        # It refuses to run as root.
        self.user = {"user": "nobody"} if os.geteuid() == 0 else {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.settings, self.process = SETTINGS | {"port": self.port} | settings, None
        if certificate:
            for name, path in [("ssl_cert_file", certificate.chain), ("ssl_key_file", certificate.key)]:
                self.settings |= {"ssl": "on", name: shutil.copy(path, self.folder)}
                os.chmod(self.settings[name], 0o600)
        for path in [self.folder, *self.folder.iterdir()] if self.user else []:
            shutil.chown(path, **self.user)
        create = ["--no-sync", "--auth=trust", "--username=root", "--encoding=UTF8", "--locale=C", "data"]
        subprocess.run(
            [self.programs / "initdb", *create], check=True, capture_output=True, cwd=self.folder, **self.user
        )
        kind = "hostssl" if certificate else "host"
        rules = f"host all root 127.0.0.1/32 trust\n{kind} all all 127.0.0.1/32 scram-sha-256\n"
        (self.folder / "data/pg_hba.conf").write_text(rules)
        self.callback(self.stop, signal.SIGQUIT)
        self.start()
        with self.connect("postgres") as connection:
            connection.execute(f"CREATE ROLE erp LOGIN REPLICATION PASSWORD '{PASSWORD}'")
            self.version = connection.info.server_version // 10_000

    def start(self) -> None:
        command = [
            self.programs / "postgres",
            "-D",
            "data",
            *(f"--{name}={value}" for name, value in self.settings.items()),
        ]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **self.user)
        ask = [self.programs / "pg_isready", "--quiet", "--host=127.0.0.1", f"--port={self.port}", "--username=root"]
        wait_until(lambda: subprocess.run(ask).returncode == 0 or self.process.poll() is not None, "PostgreSQL listens")
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGQUIT is a crash, from which it recovers at its next start."""
        if self.process:
            self.process.send_signal(how)
            self.process.wait(120)
            self.process = None

    def connect(self, database: str) -> psycopg.Connection:
        plain = "-c DateStyle=ISO -c TimeZone=UTC -c bytea_output=hex -c extra_float_digits=3"
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="root", dbname=database, options=plain, autocommit=True
        )


class Origin:
    """A new database, which the user `erp` owns."""

    def __init__(self, cluster: Cluster):
        self.cluster, self.database = cluster, f"erp_{uuid.uuid4().hex}"
        with cluster.connect("postgres") as connection:
            connection.execute(f"CREATE DATABASE {self.database} OWNER erp")

    def url(self, password: str | None = IN_URL, port: int | None = None) -> str:
        login = f"erp:{password}" if password else "erp"
        return f"postgresql://{login}@127.0.0.1:{port or self.cluster.port}/{self.database}"

    def connect(self, role: str = "erp") -> psycopg.Connection:
        connection = self.cluster.connect(self.database)
        connection.execute(f"SET ROLE {role}")
        return connection

    def run(self, *scripts: str, role: str = "erp") -> None:
        """Each is one transaction."""
        with self.connect(role) as connection:
            for sql in scripts:
                connection.execute(sql)

    def rows(self, sql: str) -> list[tuple]:
        with self.connect("root") as connection:
            return connection.execute(sql).fetchall()

    def slots(self) -> list[str]:
        return [
            name
            for (name,) in self.rows("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")
        ]

    def follow(self, db: Client, rest: str = "") -> dict[str, tuple]:
        """Creates the source `erp`, and waits for it. Gives what the statement said of each table."""
        said = db.rows(f"CREATE SOURCE erp FROM POSTGRES '{self.url()}' {rest}")
        catch_up(db)
        return {name: tuple(about) for name, *about in said}

    def assert_followed(self, db: Client, *tables: str) -> None:
        """Each table has the same columns and rows on both sides."""
        catch_up(db)
        for table in tables:
            with self.connect("root") as connection:
                cursor = connection.execute(f"SELECT * FROM {table}")
                names, theirs = [column.name for column in cursor.description], cursor.fetchall()
            ours = db.arrow(f"FROM erp.{table.replace('.', '_')}")
            assert ours.column_names == names
            assert in_order(tuple(row.values()) for row in ours.to_pylist()) == in_order(theirs), table


def in_order(rows) -> list[tuple]:
    return sorted(rows, key=lambda row: [(value is None, type(value).__name__, value) for value in row[:2]])


def catch_up(db: Client) -> int:
    return db.value("CALL system.await_source('erp')")


def catch_up_in_the_end(db: Client) -> None:
    """After a failure, the source may keep the slot for a while for a connection that is gone."""

    def is_current() -> bool:
        try:
            return catch_up(db) > 0
        except Error as error:
            print(error)
            return False

    wait_until(is_current, "the source is followed again")


def refusal(db: Client, sql: str) -> str:
    with pytest.raises(Error) as caught:
        db.rows(sql)
    return str(caught.value)


def rows_if_known(db: Client, sql: str) -> list[tuple] | None:
    try:
        return db.rows(sql)
    except Error as error:
        if "is not known" not in str(error):
            raise
        return None


def copied_again(db: Client, table: str) -> list[tuple]:
    """The rows that copies after the first have recorded."""
    first = f"(SELECT min(_commit) FROM erp_events.{table})"
    return db.rows(
        f"SELECT _op, id FROM erp_events.{table} WHERE _op = 'copy' AND _commit > {first} ORDER BY _commit, id"
    )
