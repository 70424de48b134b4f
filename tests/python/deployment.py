"""PostgreSQL, object storage and workers for a test, and a way to cut a server off from them."""

import re
import socket
import subprocess
import threading
import uuid
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psycopg2

from harness import BINARY, Server, environment, wait_until
from stores import STORES, service

TOKEN = "test-admin-token"
SECRET = "a-secret-for-the-tests"


class Relay:
    """Passes connections on to a port of this machine. While it is stopped, they break and new ones are refused."""

    def __init__(self, port: int):
        self.target, self.port, self.sockets, self.requests = ("127.0.0.1", port), 0, [], []
        self.silent = set()
        # Called with all that passes, before it does.
        self.watch = lambda _: None
        self.start()

    def start(self) -> None:
        self.listener = socket.create_server(("127.0.0.1", self.port))
        self.port = self.listener.getsockname()[1]
        self.accepting = threading.Thread(target=self._accept, daemon=True)
        self.accepting.start()

    def stop(self) -> None:
        self._break(self.listener)
        self.accepting.join()
        while self.sockets:
            self._break(self.sockets.pop())

    def silence(self) -> None:
        """The connections that are open stay so, and pass nothing more on. New ones work."""
        self.silent = set(self.sockets)

    @staticmethod
    def _break(end: socket.socket) -> None:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                ends = [self.listener.accept()[0], socket.create_connection(self.target)]
                self.sockets += ends
                for source, sink in [ends, ends[::-1]]:
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=(source, sink), daemon=True).start()

    def _pass_on(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 18):
                self.watch(data)
                if re.match(rb"(GET|PUT|POST|HEAD|DELETE) /", data):
                    self.requests.append(data.partition(b"\r\n\r\n")[0].decode())
                if source not in self.silent:
                    sink.sendall(data)
        with suppress(OSError):
            if source not in self.silent:
                sink.shutdown(socket.SHUT_RDWR)


class Deployment(ExitStack):
    """An empty catalog and an empty warehouse. Servers reach both through relays, and the test directly."""

    def __init__(self, folder: Path, kind: str = "s3"):
        super().__init__()
        postgres, name = service("ASOFDB_TEST_POSTGRES", "PostgreSQL"), f"test_{uuid.uuid4().hex}"
        self.folder, self.kind, self.store = folder, kind, self.enter_context(STORES[kind](name))
        self.database = f"{postgres}/postgres"
        self.sql(f"CREATE DATABASE {name}")
        self.callback(self.sql, f"DROP DATABASE {name} (FORCE)", self.database)
        self.database, self.warehouse = f"{postgres}/{name}", self.store.warehouse
        self.postgres, self.storage = (Relay(int(url.rpartition(":")[2])) for url in [postgres, self.store.endpoint])
        self.callback(self.postgres.stop)
        self.callback(self.storage.stop)
        self.catalog = f"postgres://asofdb:hunter2@127.0.0.1:{self.postgres.port}/{name}"
        self.env = {
            "ASOFDB_ADMIN_TOKEN": TOKEN,
            "ASOFDB_CATALOG": self.catalog,
            "ASOFDB_WAREHOUSE": self.warehouse,
        } | self.store.env(f"http://127.0.0.1:{self.storage.port}")

    def sql(self, sql: str, database: str | None = None) -> list[tuple]:
        with closing(psycopg2.connect(database or self.database)) as connection:
            connection.autocommit = True
            with connection.cursor() as cursor:
                cursor.execute(sql)
                return cursor.fetchall() if cursor.description else []

    def server(self, name: str) -> Server:
        return self.enter_context(Server(self.folder / name))

    def start(self, name: str, *flags: str, **env: str) -> Server:
        return self.server(name).start("serve", *flags, env=self.env | env)

    def objects(self, under: str = "") -> list[str]:
        return sorted(self.store.objects(under))

    def download(self) -> Path:
        """All that the warehouse has now, in a new folder."""
        copy = self.folder / f"copy-{uuid.uuid4().hex}"
        for name in self.objects():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (copy / name).write_bytes(self.store.read(name))
        return copy


class Worker:
    def __init__(self, folder: Path, warehouse: str | Path, *flags: str, **env: str):
        self.scratch, self.log, self.address = folder, folder.with_suffix(".log"), "127.0.0.1:0"
        self.command = [BINARY, "worker", "--warehouse", warehouse, "--scratch", folder, *flags]
        self.env = environment({"ASOFDB_WORKER_SECRET": SECRET} | env)

    def __enter__(self):
        """It keeps its port when it is started again."""
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*self.command, "--listen", self.address], env=self.env, stderr=log)
        wait_until(
            lambda: "working on" in self.log.read_text() or self.process.poll() is not None, "the worker listens"
        )
        assert self.process.poll() is None, self.log.read_text()
        self.url, self.address = re.search(r"working on (\S+://(\S+))", self.log.read_text()).groups()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log.read_text(), self.log.read_text()


def start_with_workers(stack: ExitStack, folder: Path, **env: str) -> tuple[Server, list[Worker]]:
    """A server with two workers, which get every scan of more than a batch."""
    warehouse = env.get("ASOFDB_WAREHOUSE") or folder / "warehouse"
    if isinstance(warehouse, Path):
        warehouse.mkdir()
    workers = [stack.enter_context(Worker(folder / name, warehouse, **env)) for name in ["worker1", "worker2"]]
    flags = [
        "--warehouse",
        warehouse,
        "--workers",
        ",".join(worker.url for worker in workers),
        "--limit",
        "spread-rows=10",
    ]
    server = stack.enter_context(Server(folder / "data"))
    return server.start("serve", *flags, env={"ASOFDB_WORKER_SECRET": SECRET} | env), workers


def fallbacks(server: Server) -> int:
    """How many queries it has run itself after its workers failed."""
    return server.log.read_text().count("failed on its workers")
