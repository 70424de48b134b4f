"""Flink SQL in a Java process of its own, which listens only on loopback."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

import maven
from server import temporary_folder

PROGRAM = Path(__file__).resolve().with_name("FlinkSql.java")
PARALLELISM = 2
LOOPBACK = "127.0.0.1"
# All state is on the heap, which is Flink's fastest. It gets the collector with the best throughput, and ample room.
JAVA_OPTIONS = [
    "-Xms8g",
    "-Xmx8g",
    "-XX:+UseParallelGC",
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
    "--add-opens=java.base/java.util=ALL-UNNAMED",
]
SETTINGS = {
    "parallelism.default": str(PARALLELISM),
    "pipeline.object-reuse": "true",
    "state.backend.type": "hashmap",
    "restart-strategy.type": "none",
    "jobmanager.bind-host": LOOPBACK,
    "jobmanager.rpc.address": LOOPBACK,
    "taskmanager.bind-host": LOOPBACK,
    "taskmanager.host": LOOPBACK,
    "rest.bind-address": LOOPBACK,
    "rest.address": LOOPBACK,
    "rest.bind-port": "0",
    "web.submit.enable": "false",
    # Flink has no telemetry but its reporters, and these lists allow none that exists.
    "metrics.reporters": "none",
    "traces.reporters": "none",
    # Only for fetching an answer to check, which is slow in the default's small steps.
    "collect-sink.batch-size.max": "8mb",
}


class Flink:
    def __init__(self, process: subprocess.Popen[str], scratch: Path) -> None:
        self.process, self.scratch = process, scratch

    def command(self, name: str, sql: str, *more: str) -> str:
        assert self.process.stdin
        assert self.process.stdout
        print(name, " ".join(sql.split()), *more, sep="\t", file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError(f"Flink failed at: {sql}")
        return str(answer)

    def define(self, sql: str) -> None:
        self.command("define", sql)

    def seconds(self, sql: str) -> float:
        """Runs the query to the end of its input, and throws its changes away."""
        return int(self.command("time", sql)) / 1e3

    def insert(self, sql: str) -> float:
        """Runs an INSERT to the end of its input, and returns its seconds."""
        return int(self.command("insert", sql)) / 1e3

    def answer(self, sql: str) -> pa.Table:
        """The rows that the query's changes add up to."""
        file = self.scratch / "answer.csv"
        self.command("save", sql, str(file))
        return pyarrow.csv.read_csv(file)


@contextmanager
def running_flink(settings: Mapping[str, str], *profiles: str) -> Iterator[Flink]:
    """The profiles of pom.xml add their jars to Flink's own."""
    with temporary_folder() as scratch:
        command = [
            "java",
            *JAVA_OPTIONS,
            f"-Djava.io.tmpdir={scratch}",
            "-cp",
            ":".join(f"{maven.jars(profile)}/*" for profile in ("flink", *profiles)),
            str(PROGRAM),
        ]
        command += [f"{key}={value}" for key, value in {**SETTINGS, **settings}.items()]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield Flink(process, scratch)
            finally:
                process.kill()
