"""Spark, Flink, Trino and Paimon's readers, each in a process of its own that listens only on loopback."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time
from decimal import Decimal
from itertools import count
from pathlib import Path
from urllib.parse import quote

from peers import need

SOURCES = Path(__file__).resolve().parent
LOOPBACK = "127.0.0.1"
OPENED = "lang lang.invoke lang.reflect io net nio util util.concurrent util.concurrent.atomic time"
# The data is small, so starting quickly counts for more than running quickly.
JAVA_OPTIONS = [
    "-Xmx2g",
    "-XX:TieredStopAtLevel=1",
    "-XX:ReservedCodeCacheSize=256m",
    "-XX:+UseSerialGC",
    "-Duser.timezone=UTC",
    "-Dfile.encoding=UTF-8",
    *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPENED.split()),
    *(f"--add-opens=java.base/sun.{package}=ALL-UNNAMED" for package in ["nio.ch", "util.calendar"]),
]
SPARK = {
    "spark.master": "local[1]",
    "spark.driver.host": LOOPBACK,
    "spark.driver.bindAddress": LOOPBACK,
    "spark.log.level": "WARN",
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.datetime.java8API.enabled": "true",
    "spark.sql.session.timeZone": "UTC",
    "spark.databricks.delta.snapshotPartitions": "1",
}
FLINK = {
    "parallelism.default": "1",
    "table.exec.iceberg.infer-source-parallelism": "false",
    "restart-strategy.type": "none",
    "jobmanager.bind-host": LOOPBACK,
    "jobmanager.rpc.address": LOOPBACK,
    "taskmanager.bind-host": LOOPBACK,
    "taskmanager.host": LOOPBACK,
    "rest.bind-address": LOOPBACK,
    "rest.address": LOOPBACK,
    "rest.bind-port": "0",
    "table.local-time-zone": "UTC",
    "classloader.check-leaked-classloader": "false",
}
TYPES = {
    "decimal": Decimal,
    "bytes": bytes.fromhex,
    "date": date.fromisoformat,
    "timestamp": datetime.fromisoformat,
    "fields": tuple,
    # Arrow gives a map as a list of pairs, so an empty one cannot be told from an empty list.
    "map": lambda pairs: dict(pairs) or [],
}
NAMES = (f"name_{number}" for number in count())


class EngineError(Exception):
    """With the messages of all its causes."""


def typed(value: dict):
    [(kind, contents)] = value.items()
    if kind == "error":
        raise EngineError(contents)
    return TYPES[kind](contents)


def pairs(settings: dict | None) -> list[str]:
    return [f"{key}={value}" for key, value in (settings or {}).items()]


def as_published(value):
    if isinstance(value, time):
        return value.isoformat("microseconds" if value.microsecond % 1000 else "milliseconds").removesuffix(".000")
    if isinstance(value, dict):
        return tuple(map(as_published, value.values()))
    if isinstance(value, list) and value and all(isinstance(item, tuple) for item in value):
        return {as_published(key): as_published(item) for key, item in value}
    return list(map(as_published, value)) if isinstance(value, list) else value


def published(rows: list[tuple]) -> list[tuple]:
    """Rows from Arrow, as the engines give them."""
    return [tuple(map(as_published, row)) for row in rows]


class Engine:
    def __init__(self, process: subprocess.Popen, log: Path):
        self.process, self.log = process, log

    def ask(self, *words):
        print(*(quote(str(word), safe="") for word in words), sep="\t", file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.log.read_text()[-6000:]
        return json.loads(answer, object_hook=typed)

    def rows(self, sql: str) -> list[tuple]:
        return self.ask("sql", sql)


class Spark(Engine):
    def view(self, kind: str, source, options: dict | None = None) -> str:
        name = next(NAMES)
        self.ask("view", name, kind, source, *pairs(options))
        return name

    def stream(self, checkpoint: Path, kind: str, source, options: dict | None = None) -> list[tuple]:
        """The rows that come until it has caught up."""
        return self.ask("stream", checkpoint, kind, source, *pairs(options))

    def catalog(self, plugin: str, settings: dict) -> str:
        name = next(NAMES)
        for key, value in {"": plugin, **{f".{key}": value for key, value in settings.items()}}.items():
            self.rows(f"SET `spark.sql.catalog.{name}{key}`=`{value}`")
        return name


class Flink(Engine):
    def catalog(self, settings: dict) -> str:
        name, options = next(NAMES), ", ".join(f"'{key}' = '{value}'" for key, value in settings.items())
        self.ask("define", f"CREATE CATALOG {name} WITH ({options})")
        return name

    @contextmanager
    def stream(self, sql: str):
        """Gives a function that waits for so many changes, each of which is its kind and its row."""
        name = next(NAMES)
        self.ask("open", name, sql)
        try:
            yield lambda wanted: self.ask("take", name, wanted)
        finally:
            self.ask("close", name)


class Trino(Engine):
    def catalog(self, settings: dict) -> str:
        name = next(NAMES)
        self.ask("catalog", name, *pairs(settings))
        return name


class Paimon(Engine):
    def open(self, warehouse: Path, table: str):
        """Gives a function that reads the table, and then its columns' names, their comments, and its own comment.

        The function takes Paimon's options, and `key`, which is a value that the first column must have.
        """
        name = next(NAMES)
        about = self.ask("open", name, warehouse, table)
        return lambda options=None: self.ask("read", name, *pairs(options)), *about


class Hive(Engine):
    def read(self, folder: Path, settings: dict | None = None) -> list[tuple]:
        return self.ask("read", folder, *pairs(settings))


@contextmanager
def running(kind: type[Engine], folder: Path, profiles: list[str], settings: dict | None = None) -> Iterator:
    """`profiles` are the peers whose jars it has."""
    java, javac = need("jdk-25" if kind is Trino else "jdk")
    classpath = ":".join([str(folder), *(f"{need(profile)[0].parent}/*" for profile in profiles)])
    sources = [SOURCES / "Shell.java", SOURCES / f"{kind.__name__}.java"]
    subprocess.run([javac, "-proc:none", "-nowarn", "-cp", classpath, "-d", folder, *sources], check=True)
    options = [*JAVA_OPTIONS, f"-Djava.io.tmpdir={folder}"]
    options += ["--add-modules=jdk.incubator.vector", "--enable-native-access=ALL-UNNAMED"] if kind is Trino else []
    settings = {Spark: SPARK, Flink: FLINK}.get(kind, {}) | (settings or {})
    command, log = [java, *options, "-cp", classpath, "Shell", kind.__name__, *pairs(settings)], folder / "log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, cwd=folder, stderr=errors, **pipes) as process:
        try:
            yield kind(process, log)
        finally:
            process.kill()
