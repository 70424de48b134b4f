"""asofdb and DuckDB, holding the same rows and asked the same questions."""

from collections import Counter

import pyarrow as pa
from adbc_driver_manager import Error

from harness import Client, rows
from readers import open_duckdb

UNPUBLISHED = "'freshness' = '1 day'"


def comparable(value):
    """Hashable, and equal to itself even if it is NaN."""
    if isinstance(value, dict):
        return comparable(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(comparable, value))
    return "NaN" if value != value else value


class Twins:
    def __init__(self, db: Client):
        self.db, self.duck = db, open_duckdb()
        # Its pruning and join filters are no more to be trusted than those under test.
        self.duck.execute("SET threads = 1; SET disabled_optimizers = 'statistics_propagation,join_filter_pushdown'")
        self.duck.execute("CREATE SCHEMA stored")
        self.commits: dict[str, list[int]] = {}

    def append(self, register: str, events: pa.Table, publish=False) -> None:
        """One commit. The first makes the register."""
        self.duck.register("events", events)
        if register not in self.commits:
            self.db.ingest(register, pa.RecordBatch.from_pylist([], events.schema))
            self.db.run(f"ALTER TABLE {register} SET ({UNPUBLISHED})")
            self.duck.execute(f"""
                CREATE TABLE stored.{register} AS SELECT *, 0::BIGINT AS _commit FROM events LIMIT 0;
                CREATE VIEW {register} AS FROM stored.{register} WHERE _commit <= getvariable('point')""")
        self.db.ingest(register, events, "append")
        self.commits.setdefault(register, []).append(commit := self.db.head())
        self.duck.execute(f"INSERT INTO stored.{register} SELECT *, {commit} FROM events")
        if publish:
            self.db.run(f"CALL system.publish('{register}')")

    def create_state(self, name: str, key: str, columns: str, register: str) -> None:
        """The register's `id` must grow from row to row."""
        feed = f"SELECT {columns} FROM {register} WHERE " + " AND ".join(f"{k} IS NOT NULL" for k in key.split(", "))
        self.db.run(f"CREATE STATE TABLE {name} PRIMARY KEY ({key}) WITH ({UNPUBLISHED}) AS {feed}")
        self.duck.execute(f"CREATE VIEW {name} AS {feed} QUALIFY id = max(id) OVER (PARTITION BY {key})")

    def create_view(self, name: str, query: str) -> None:
        self.db.run(f"CREATE VIEW {name} AS {query}")
        self.duck.execute(f"CREATE VIEW {name} AS {query}")

    def difference(self, sql: str, at: int | None = None, parameters=None) -> str | None:
        """Order counts if the query ends in a LIMIT, whose ORDER BY must then leave no choice."""
        self.duck.execute(f"SET VARIABLE point = {at or 2**62}")
        expected = comparable(rows(self.duck.execute(sql, parameters).to_arrow_table()))
        sql = f"AS OF VERSION {at} {sql}" if at else sql
        try:
            found = comparable(self.db.rows(sql, parameters))
        except (Error, pa.ArrowException, OSError) as error:
            return f"{sql}\n  failed: {str(error)[:400]}"
        missing, extra = Counter(expected) - Counter(found), Counter(found) - Counter(expected)
        if missing or extra:
            return f"{sql}\n  lacks {missing.total()}: {[*missing][:3]}\n  adds {extra.total()}: {[*extra][:3]}"
        return f"{sql}\n  is out of order" if sql.split()[-2] == "LIMIT" and found != expected else None

    def agree(self, *queries: str | tuple) -> None:
        """Each is SQL, or the arguments of `difference`."""
        differences = (self.difference(*([query] if isinstance(query, str) else query)) for query in queries)
        faults = [fault for fault in differences if fault]
        assert not faults, f"{len(faults)} of {len(queries)} answers differ:\n" + "\n".join(faults)
