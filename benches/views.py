"""A materialized view that lasts for one measurement."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import pyarrow as pa

from server import Client

# Only the first view to bear a name reaches back, so no name is used twice.
NAMES = (f"view_{number}" for number in count(1))


@dataclass(frozen=True)
class View:
    name: str
    # From the start of creating it until its first rows were fetched.
    seconds: float
    first_rows: pa.Table


@contextmanager
def created(client: Client, sql: str) -> Iterator[View]:
    name = next(NAMES)
    creating, _ = client.timed_query(f"CREATE MATERIALIZED VIEW {name} AS {sql}")
    reading, rows = client.timed_query(f"SELECT * FROM {name}")
    yield View(name, creating + reading, rows)
    client.query(f"DROP MATERIALIZED VIEW {name}")
