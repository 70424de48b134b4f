"""A server that has TPC-H less its last orders, which then arrive a few to a commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from adbc_driver_flightsql import dbapi

import tpch_data
from measure import seconds
from peers import Duck, ask, open_duckdb, quoted
from server import BATCH_ROWS, Client, running_server
from tpch import ORDER_KEYS

ORDERS_PER_COMMIT = 200


@dataclass(frozen=True)
class Refresh:
    committing: float
    reading: float
    added: dict[str, pa.Table]
    answer: pa.Table

    @property
    def seconds(self) -> float:
        return self.committing + self.reading


def script(tables: dict[str, pa.Table]) -> tuple[str, pa.RecordBatch]:
    """An ingest writes one table, so two need a script. That takes one row of parameters: here, a list for a column."""
    inserts, lists = [], {}
    for table, rows in tables.items():
        inserts.append(f"INSERT INTO {table} SELECT {', '.join(f'unnest(?) AS {name}' for name in rows.column_names)};")
        for name in rows.column_names:
            lists[name] = pa.ListArray.from_arrays([0, len(rows)], rows[name].combine_chunks())
    return f"BEGIN; {' '.join(inserts)} COMMIT", pa.record_batch(lists)


class Orders:
    def __init__(self, client: Client, cursor: dbapi.Cursor, duck: Duck, scale: float, commits: int, most: int) -> None:
        self.client, self.cursor, self.duck = client, cursor, duck
        self.sources = tpch_data.generated(scale)
        orders = quoted(self.sources["orders"])
        count: int = ask(duck, f"SELECT count(*) FROM {orders}")[0][0].as_py()
        # A small scale has too few orders for full commits.
        self.per_commit = min(most, count // 2 // commits)
        if not self.per_commit:
            raise SystemExit(f"Scale {scale:g} has too few orders for {commits:,} commits. Give fewer --repeats.")
        last = f"SELECT o_orderkey FROM {orders} ORDER BY 1 DESC LIMIT {self.per_commit * commits + 1}"
        # The highest key of each commit, in reverse.
        self.ends: list[int] = ask(duck, last)[0].to_pylist()[:: self.per_commit]
        self.last_key = self.ends.pop()
        for table, key in ORDER_KEYS.items():
            duck.execute(
                f"CREATE TABLE held_{table} AS FROM {quoted(self.sources[table])} WHERE {key} > {self.last_key}"
            )

    def committed(self, table: str) -> str:
        """DuckDB's query for the rows that the server has by now."""
        condition = f" WHERE {ORDER_KEYS[table]} <= {self.last_key}" if table in ORDER_KEYS else ""
        return f"FROM {quoted(self.sources[table])}{condition}"

    def load(self) -> None:
        for table in tpch_data.TABLES:
            self.client.send(table, self.duck.execute(self.committed(table)).to_arrow_reader(BATCH_ROWS))
        self.client.publish()

    def refresh(self, view: str) -> Refresh:
        """Commits the next orders with their lines, and reads the view. Making the Arrow rows is not timed."""
        after, self.last_key = self.last_key, self.ends.pop()
        added = {
            table: ask(self.duck, f"FROM held_{table} WHERE {key} > {after} AND {key} <= {self.last_key}")
            for table, key in ORDER_KEYS.items()
        }
        sql, parameters = script(added)
        committing = seconds(lambda: self.cursor.executemany(sql, parameters))
        reading, answer = self.client.timed_query(f"SELECT * FROM {view}")
        return Refresh(committing, reading, added, answer)


@contextmanager
def loaded(binary: Path, scale: float, commits: int, most: int = ORDERS_PER_COMMIT) -> Iterator[Orders]:
    """Holds back enough orders for that many commits, each of at most so many orders."""
    with running_server(binary) as server, server.client.connection.cursor() as cursor, open_duckdb() as duck:
        orders = Orders(server.client, cursor, duck, scale, commits, most)
        orders.load()
        yield orders
