"""A register of keys and values that feeds a state table, and the timed one-row statements on them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from measure import seconds
from server import Client, Server, running_server

KEYS = 1_000
INSERT = "INSERT INTO events VALUES (?, ?)"
READ = "SELECT v FROM latest WHERE k = ?"


def key_of(value: int) -> int:
    return value * 7919 % KEYS


def bound(*values: int) -> pa.RecordBatch:
    return pa.record_batch({str(place): pa.array([value], pa.int64()) for place, value in enumerate(values)})


@contextmanager
def keyed_server(binary: Path, *flags: str) -> Iterator[Server]:
    with running_server(binary, *flags) as server:
        server.client.query("CREATE TABLE events (k BIGINT NOT NULL, v BIGINT)")
        server.client.query("CREATE STATE TABLE latest PRIMARY KEY (k) AS SELECT * FROM events")
        yield server


class Writer:
    """Commits a row at a time, through one cursor and one prepared handle.

    `executemany` with one row is ADBC's `ExecuteUpdate`: one `DoPut` carries the row and returns the acknowledgement.
    `execute` would take three calls. Making the Arrow row is not timed.
    """

    def __init__(self, client: Client) -> None:
        self.cursor = client.connection.cursor()
        self.cursor.adbc_prepare(INSERT)

    def commit(self, value: int) -> float:
        row = bound(key_of(value), value)
        return seconds(lambda: self.cursor.executemany(INSERT, row))

    def close(self) -> None:
        self.cursor.close()


def read(client: Client, sql: str, parameters: tuple[int, ...], expected: int | None) -> float:
    """Times a query of one value or none, from opening a new cursor until the answer has arrived.

    Closing it is left out. The driver then forces a garbage collection, whose fixed cost would pull ratios towards 1.
    """
    row = bound(*parameters)
    start = time.perf_counter()
    with client.connection.cursor() as cursor:
        answer = cursor.execute(sql, row).fetch_arrow_table()
        taken = time.perf_counter() - start
    if (found := answer[0].to_pylist()) != ([] if expected is None else [expected]):
        raise RuntimeError(f"the answer is wrong: {sql} with {parameters} gives {found}, and not {expected}")
    return taken


def check_state(client: Client, commits: int) -> dict[int, int]:
    """Checks that there is an event for each commit and that the state has each key's last. Returns the state."""
    events, state = client.query("SELECT k, v FROM events ORDER BY _commit"), client.query("SELECT k, v FROM latest")
    expected = dict(zip(events["k"].to_pylist(), events["v"].to_pylist(), strict=True))
    if events.num_rows != commits:
        raise RuntimeError(f"{commits} commits were acknowledged, and the register has {events.num_rows} rows")
    if sorted(zip(state["k"].to_pylist(), state["v"].to_pylist(), strict=True)) != sorted(expected.items()):
        raise RuntimeError("the state does not have each key's last event")
    return expected
