"""From a commit at the source until its row is readable here, beside Debezium, which only delivers the event.

Each is timed from the source's acknowledgement. Ours ends when a subscriber has the state table's change, which is
after that is durable and can be queried. Each side follows a table of its own, and has been warmed up.
"""

import json
import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import maven
from measure import short_medians
from postgres import Postgres, running_postgres
from report import Report
from server import Client, running_server
from settings import Settings

PROGRAM = Path(__file__).resolve().with_name("DebeziumEvents.java")
WARM_UP_ROWS = 20_000
COMMITS = 300
# So that each commit finds its reader waiting.
PAUSE_SECONDS = 0.007
BOUND = 1.0
# Its default is 500.
POLL_MS = 1


@contextmanager
def debezium(source: Postgres) -> Iterator[Iterator[int]]:
    settings = {
        "name": "bench",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "database.hostname": "127.0.0.1",
        "database.port": source.port,
        "database.user": "bench",
        "database.dbname": "postgres",
        "topic.prefix": "bench",
        "table.include.list": "public.theirs",
        "publication.autocreate.mode": "filtered",
        "converter.schemas.enable": "false",
        "poll.interval.ms": POLL_MS,
    }
    command = ["java", "-cp", f"{maven.jars('debezium')}/*", str(PROGRAM)]
    command += [f"{key}={value}" for key, value in settings.items()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield (json.loads(line)["after"]["id"] for line in process.stdout or [])
        finally:
            process.kill()


def subscriber(client: Client) -> Generator[int, None, None]:
    with client.connection.cursor() as cursor:
        for batch in cursor.execute("SUBSCRIBE SELECT id FROM changes('erp.ours')").fetch_record_batch():
            yield from batch["id"].to_pylist()


def warmed(source: Postgres, table: str, arrivals: Iterator[int]) -> Callable[[int], float]:
    def wait_for(wanted: int) -> None:
        if wanted not in arrivals:
            raise RuntimeError(f"the row {wanted} of {table} never came")

    def delay(number: int) -> float:
        time.sleep(PAUSE_SECONDS)
        source.run(f"INSERT INTO {table} VALUES ({WARM_UP_ROWS + 1 + number}, 'paid')")
        acknowledged = time.perf_counter()
        wait_for(WARM_UP_ROWS + 1 + number)
        return time.perf_counter() - acknowledged

    wait_for(0)
    for number in range(1, WARM_UP_ROWS + 1):
        source.run(f"INSERT INTO {table} VALUES ({number}, 'open')")
    wait_for(WARM_UP_ROWS)
    return delay


def run(settings: Settings, report: Report) -> None:
    with running_postgres() as source, running_server(settings.binary) as server:
        for table in ["ours", "theirs"]:
            source.run(
                f"CREATE TABLE {table} (id INT PRIMARY KEY, status TEXT); INSERT INTO {table} VALUES (0, 'open')"
            )
        server.client.query(f"CREATE SOURCE erp FROM POSTGRES '{source.url}' FOR TABLES (ours)")
        server.client.query("CALL system.await_source('erp')")
        with debezium(source) as events, closing(subscriber(server.connect(server.token))) as changes:
            ours, theirs = short_medians(COMMITS, warmed(source, "ours", changes), warmed(source, "theirs", events))
    peer = f"Debezium {maven.version('debezium', 'debezium-embedded')} embedded, only delivering the event"
    report.compare("From a commit at the source until it is readable here", peer, ours, theirs, BOUND)
