"""Both databases with one dataset, to which queries are put."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from differential.compare import Fault, fault, gist
from differential.data import Dataset, Way, our_name, postgres_name
from differential.engines import Answer, Asofdb, Postgres, Refusal
from differential.queries import Query

QUERIES_PER_DATASET = 400
TIMED_OUT = "57014"


class Outcome(NamedTuple):
    query: Query
    way: Way
    sql: str
    postgres_sql: str
    expected: Answer | Refusal
    actual: Answer | Refusal
    fault: Fault | None

    def symptom(self) -> tuple[Fault | None, str]:
        return self.fault, gist(self.actual.message) if isinstance(self.actual, Refusal) else ""


class Trial(ExitStack):
    """Without a server, PostgreSQL with its rows reversed stands in for asofdb, which tests the generator."""

    def __init__(self, database: str, seed: int, dataset_number: int, has_server=True):
        super().__init__()
        self.dataset = Dataset(seed, dataset_number)
        with ExitStack() as stack:
            self.postgres = stack.enter_context(closing(Postgres(database, self.dataset)))
            self.reversed = stack.enter_context(closing(Postgres(database, self.dataset, is_reversed=True)))
            self.asofdb = None
            if has_server:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="asofdb-differential-")))
                self.asofdb = stack.enter_context(closing(Asofdb(folder / "data", self.dataset.our_statements())))
            self.push(stack.pop_all())
        self.last_asked, self.last_answer = None, None

    def expected(self, query: Query, way: Way) -> tuple[str, Answer | Refusal]:
        sql = query.tree.sql(lambda table: postgres_name(table, way))
        if (sql, query.zone) != self.last_asked:
            self.last_asked, self.last_answer = (sql, query.zone), self.postgres.ask(sql, query.zone)
        return sql, self.last_answer

    def run(self, query: Query, way: Way) -> Outcome:
        postgres_sql, expected = self.expected(query, way)
        if not self.asofdb:
            sql, actual = postgres_sql, self.reversed.ask(postgres_sql, query.zone)
        else:
            sql = query.tree.sql(lambda table: our_name(table, way, self.asofdb.commits))
            # Without a code, the answer was too large or beyond Python's years.
            is_hopeless = isinstance(expected, Refusal) and expected.code in ("", TIMED_OUT)
            actual = expected if is_hopeless else self.asofdb.ask(sql, query.zone)
        found = fault(query, expected, actual)
        is_wrong = found in (Fault.WRONG, Fault.MISORDERED)
        if is_wrong and fault(query, expected, self.reversed.ask(postgres_sql, query.zone)):
            found = Fault.UNDETERMINED
        return Outcome(query, way, sql, postgres_sql, expected, actual, found)
