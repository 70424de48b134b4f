"""The two databases, which give their answers in one form."""

import re
import struct
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from subprocess import TimeoutExpired
from typing import NamedTuple

import psycopg
import pyarrow as pa
from psycopg.adapt import Loader
from pyarrow import flight

from differential.data import STAGES, Dataset, stage_tag
from harness import DEADLINE_SECONDS, Server

ROWS_MAX = 3000
MICROSECOND = timedelta(microseconds=1)
DAY_MICROSECONDS = 86_400_000_000


class Answer(NamedTuple):
    names: list[str]
    rows: list[tuple]


class Refusal(NamedTuple):
    message: str
    # PostgreSQL's SQLSTATE.
    code: str = ""


@dataclass(frozen=True)
class Special:
    """A value that Python would compare otherwise than SQL does."""

    text: str = field(compare=False)
    identity: object

    def __str__(self):
        return self.text


NAN, TRUE, FALSE = (Special(text, text) for text in ("NaN", "true", "false"))


def interval(months: int, days: int, microseconds: float) -> Special:
    length = (months * 30 + days) * DAY_MICROSECONDS + microseconds
    return Special(f"{months} months {days} days {microseconds / 1e6} s", length)


def comparable(value):
    match value:
        case None | str():
            return value
        case bool():
            return TRUE if value else FALSE
        case float() | Decimal() if value != value:
            return NAN
        case float():
            # By its shortest digits, so that it can equal a decimal. In the range of BIGINT, a whole number is exact.
            return Decimal(value if value.is_integer() and abs(value) <= 2**63 else repr(value))
        case datetime(tzinfo=zone) if zone:
            return value.astimezone(UTC)
        case timedelta():
            return interval(0, 0, value // MICROSECOND)
        case pa.MonthDayNano(months, days, nanoseconds):
            return interval(months, days, nanoseconds / 1000 if nanoseconds % 1000 else nanoseconds // 1000)
        case list():
            return tuple(map(comparable, value))
    return value


class IntervalLoader(Loader):
    """The driver's own turns months into days."""

    format = psycopg.pq.Format.BINARY

    def load(self, data):
        microseconds, days, months = struct.unpack("!qii", data)
        return interval(months, days, microseconds)


@contextmanager
def scratch_database(url: str) -> Iterator[str]:
    """Its text sorts by bytes, and its letters have Unicode's cases, as ours do."""
    name = f"differential_{uuid.uuid4().hex}"
    with psycopg.connect(url, dbname="postgres", autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'UTF8' LC_COLLATE 'C' LC_CTYPE 'C.UTF-8'")
        try:
            yield psycopg.conninfo.make_conninfo(url, dbname=name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Postgres:
    """Its tables are temporary, so each connection has its own."""

    def __init__(self, database: str, dataset: Dataset, is_reversed=False):
        self.connection = psycopg.connect(database, autocommit=True, prepare_threshold=None)
        self.connection.adapters.register_loader("interval", IntervalLoader)
        self.connection.execute("SET jit = off; SET statement_timeout = '2s'; SET synchronous_commit = off")
        self.connection.execute("; ".join(dataset.postgres_statements(is_reversed)))
        self.cursor = self.connection.cursor(binary=True)
        self.zone = None

    def close(self):
        self.connection.close()

    def ask(self, sql: str, zone: str) -> Answer | Refusal:
        if zone != self.zone:
            self.connection.execute(f"SET TIME ZONE '{zone}'")
            self.zone = zone
        try:
            self.cursor.execute(sql)
            if self.cursor.rowcount > ROWS_MAX:
                return Refusal("too many rows to compare")
            rows = [tuple(map(comparable, row)) for row in self.cursor.fetchall()]
        except psycopg.Error as error:
            if self.connection.closed:
                raise
            return Refusal(error.diag.message_primary or str(error), error.sqlstate or "")
        return Answer([column.name for column in self.cursor.description], rows)


def column_values(column: pa.ChunkedArray) -> list:
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us", column.type.tz and "UTC"))
    elif pa.types.is_duration(column.type):
        column = column.cast(pa.duration("us"))
    return [comparable(value) for value in column.to_pylist()]


def protobuf_field(number: int, content: bytes) -> bytes:
    head, length = [number << 3 | 2], len(content)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + content


def statement_descriptor(sql: str) -> flight.FlightDescriptor:
    kind = protobuf_field(1, b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementQuery")
    return flight.FlightDescriptor.for_command(kind + protobuf_field(2, protobuf_field(1, sql.encode())))


class Asofdb:
    """A server of its own, so that the same statements make the same commits anywhere."""

    def __init__(self, data: Path, statements: Iterable[str], env: dict[str, str] | None = None):
        self.server, self.env = Server(data), env
        try:
            self.start()
            db = self.server.connect()
            db.run(*statements)
            tags = dict(db.rows("SELECT name, commit FROM system.tags"))
        except BaseException:
            self.close()
            raise
        self.commits = {stage: tags.get(stage_tag(stage)) for stage in STAGES}

    def start(self):
        self.server.start("serve", "--limit", "run-time=30s", env=self.env)
        # ADBC would take several times as long over each query.
        self.client = flight.connect(self.server.url)
        self.log_read = self.server.log.stat().st_size

    def close(self):
        if self.server.process:
            self.server.kill()

    def ask(self, sql: str, zone: str) -> Answer | Refusal:
        headers = [(b"authorization", f"Bearer {self.server.token}".encode()), (b"time_zone", zone.encode())]
        options = flight.FlightCallOptions(headers=headers, timeout=DEADLINE_SECONDS)
        try:
            info = self.client.get_flight_info(statement_descriptor(sql), options)
            table = pa.concat_tables(self.client.do_get(end.ticket, options).read_all() for end in info.endpoints)
        except pa.ArrowException as error:
            if isinstance(error, flight.FlightUnavailableError):
                # Its socket closes a moment before it has exited.
                with suppress(TimeoutExpired):
                    self.server.process.wait(5)
            return Refusal(self.crash() or plain_message(str(error)))
        try:
            return Answer(table.column_names, list(zip(*map(column_values, table.columns), strict=True)))
        except (OverflowError, ValueError) as error:
            return Answer(table.column_names, [(f"unreadable: {error}",) * table.num_columns])

    def crash(self) -> str | None:
        """The panic or the exit that the last statement caused."""
        with self.server.log.open("rb") as log:
            log.seek(self.log_read)
            panic = re.search(r"panicked.*\n?.*", log.read().decode(errors="replace"))
            self.log_read = log.tell()
        if (status := self.server.process.poll()) is not None:
            self.close()
            self.start()
            return f"the server crashed with status {status}"
        return panic and panic[0]


def plain_message(message: str) -> str:
    """Without what the client puts around it."""
    message = message.partition(" with message: ")[2] or message
    return re.split(r"\.? (gRPC client debug context|Client context|Detail):", message)[0]
