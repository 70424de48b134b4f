"""The machine's newest PostgreSQL on a temporary folder, with its default settings but for logical replication."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

from server import temporary_folder

# It refuses to run as root.
USER = "nobody" if os.geteuid() == 0 else None


def programs() -> Path:
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    if not (initdb := shutil.which("initdb") or next(iter(installed), None)):
        sys.exit("PostgreSQL is needed. Put its initdb on PATH, or choose others with --only.")
    return Path(initdb).resolve().parent


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.02)


class Postgres:
    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"postgresql://bench@127.0.0.1:{port}/postgres"
        self.connection = psycopg.connect(self.url, autocommit=True)
        self.name = f"PostgreSQL {self.connection.info.server_version // 10_000}"

    def run(self, sql: str) -> None:
        self.connection.execute(sql)

    def value(self, sql: str) -> object:
        [(value,)] = self.connection.execute(sql).fetchall()
        return value

    def pgbench(self, *arguments: str) -> None:
        # The load is not timed, so it need not wait for the disk.
        quick = os.environ | {"PGOPTIONS": "-c synchronous_commit=off"}
        subprocess.run([programs() / "pgbench", *arguments, self.url], check=True, capture_output=True, env=quick)


@contextmanager
def running_postgres() -> Iterator[Postgres]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with temporary_folder() as folder:
        if USER:
            shutil.chown(folder, USER)
        create = ["--auth=trust", "--username=bench", "--encoding=UTF8", "--locale=C", "data"]
        subprocess.run([programs() / "initdb", *create], check=True, capture_output=True, cwd=folder, user=USER)
        settings = ["listen_addresses=127.0.0.1", f"port={port}", "unix_socket_directories=", "wal_level=logical"]
        serve = [str(programs() / "postgres"), "-D", "data", *(f"--{setting}" for setting in settings)]
        with subprocess.Popen(serve, cwd=folder, user=USER, stderr=subprocess.DEVNULL) as process:
            try:
                ask = [str(programs() / "pg_isready"), "--quiet", "--host=127.0.0.1", f"--port={port}"]
                wait_until(lambda: subprocess.run(ask).returncode == 0 or process.poll() is not None)
                yield Postgres(port)
            finally:
                process.send_signal(signal.SIGQUIT)
