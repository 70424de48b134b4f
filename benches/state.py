"""Questions about a large state: its totals in the past, a lookup join, key reads, and one more commit."""

import statistics
from contextlib import closing
from functools import partial

import keyed
import state_load
from answers import check, rows_of
from keyed import Writer, keyed_server
from measure import medians, p99, short_calls, short_medians, timed
from peers import Duck, ask, open_duckdb
from report import Report, ms
from server import Client, Server
from settings import Settings
from state_load import COMMITS, FIRST_COMMIT, KEYS, LAST_COMMIT, TOTALS

PROBES = 10_000
READS = 1_000
SMALL_COMMITS = 300
# With the events as Arrow, this keeps the process near 10 GiB at ten times the size.
DUCKDB_MEMORY = "8GiB"
TOTALS_BOUND = 0.5
JOIN_BOUND = 0.2
FIRST_JOIN_BOUND = 4
READ_BOUND = 1.5
READ_PAST = "SELECT v FROM latest VERSION AS OF ? WHERE k = ?"
NO_TABLE = "SELECT CAST(? AS BIGINT)"
LOOKUP_JOIN = "SELECT n, v FROM probes p LEFT JOIN latest VERSION AS OF p.at_commit USING (k)"
ASOF_JOIN = "{} p ASOF LEFT JOIN versions s ON s.k = p.k AND s._commit <= p.at_commit"


class Questions:
    def __init__(self, settings: Settings, report: Report, server: Server, duck: Duck) -> None:
        self.settings, self.report, self.server, self.duck = settings, report, server, duck
        self.details: list[tuple[str, float]] = []

    @property
    def client(self) -> Client:
        return self.server.client

    def compare(self, workload: str, peer: str, our_sql: str, their_sql: str, bound: float | None) -> None:
        ours, theirs = partial(self.client.query, our_sql), partial(ask, self.duck, their_sql)
        first, found = timed(ours)
        check(workload, found, theirs())
        our_time, their_time = medians(self.settings.repeats, ours, theirs)
        self.report.compare(workload, peer, our_time, their_time, bound)
        self.details.append((f"{workload}: the first run", first))

    def totals(self) -> None:
        self.duck.execute("CREATE TABLE events AS FROM made_up")
        old = FIRST_COMMIT + COMMITS // 2
        for name, commit, bound in ("an old commit", old, TOTALS_BOUND), ("the last commit", LAST_COMMIT, None):
            self.compare(
                f"Count and sum of that state as of {name}",
                "DuckDB `arg_max` over the events, in memory",
                TOTALS.format(f"latest VERSION AS OF {commit}"),
                TOTALS.format(f"(SELECT arg_max(v, n) AS v FROM events WHERE _commit <= {commit} GROUP BY k)"),
                bound,
            )
        self.duck.execute("DROP TABLE events")

    def make_versions(self) -> None:
        """DuckDB joins to each key's ready versions, and making them is not timed."""
        self.duck.execute("CREATE TABLE versions (k BIGINT, _commit BIGINT, v BIGINT)")
        for commit in range(FIRST_COMMIT, LAST_COMMIT + 1):
            self.duck.execute(
                f"INSERT INTO versions SELECT k, _commit, arg_max(v, n) FROM events_of({commit}) GROUP BY ALL"
            )

    def random_points(self, first: int, count: int) -> str:
        return f"""(SELECT n, (hash(hash(n) // 3) % {self.settings.scaled(KEYS)})::BIGINT AS k,
                           {FIRST_COMMIT} + (hash(hash(n) // 5) % {COMMITS})::BIGINT AS at_commit
                    FROM range({first}, {first + count}) AS numbers(n))"""

    def lookup_join(self) -> None:
        self.duck.execute(f"CREATE TABLE probes AS FROM {self.random_points(0, PROBES)}")
        self.client.send("probes", ask(self.duck, "FROM probes"))
        self.client.publish()
        self.compare(
            f"Lookup join of {PROBES:,} rows, each at its own commit, into that state",
            "DuckDB `ASOF JOIN`, in memory",
            LOOKUP_JOIN,
            f"SELECT n, v FROM {ASOF_JOIN.format('probes')}",
            JOIN_BOUND,
        )

    def first_lookup_join(self) -> None:
        """The files stay in the system's cache."""
        expected, rounds = self.client.query(LOOKUP_JOIN), []
        for _ in range(self.settings.long_repeats):
            self.server.stop()
            self.server.start()
            first, found = self.client.timed_query(LOOKUP_JOIN)
            check("the first lookup join", found, expected)
            later = [self.client.timed_query(LOOKUP_JOIN)[0] for _ in range(self.settings.repeats)]
            rounds.append((first, statistics.median(later)))
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        self.report.compare("The first such join after a start", "our own later ones", ours, theirs, FIRST_JOIN_BOUND)

    def key_reads(self) -> None:
        """Each read draws its own key, and a past one its own commit, which is a parameter too."""
        points = f"""(FROM {self.random_points(PROBES, READS)} UNION ALL
                      SELECT n, k, {LAST_COMMIT} FROM {self.random_points(PROBES + READS, READS)})"""
        rows = rows_of(ask(self.duck, f"SELECT p.at_commit, p.k, v FROM {ASOF_JOIN.format(points)} ORDER BY n"))
        past, present = rows[:READS], rows[READS:]
        *reads, plain = short_calls(
            READS,
            lambda number: keyed.read(self.client, keyed.READ, present[number][1:2], present[number][2]),
            lambda number: keyed.read(self.client, READ_PAST, past[number][:2], past[number][2]),
            lambda number: keyed.read(self.client, NO_TABLE, (number,), number),
        )
        for name, times in zip(("present", "past"), reads, strict=True):
            workload, ours = f"One key read from that state, {name}", statistics.median(times)
            self.report.compare(workload, f"our own `{NO_TABLE}`", ours, statistics.median(plain), READ_BOUND)
            self.details.append((f"{workload}: p99", p99(times)))

    def commits(self) -> None:
        with (
            keyed_server(self.settings.binary) as new,
            closing(Writer(self.client)) as large,
            closing(Writer(new.client)) as small,
        ):
            ours, theirs = short_medians(SMALL_COMMITS, large.commit, small.commit)
        for value in range(SMALL_COMMITS):
            keyed.read(self.client, keyed.READ, (keyed.key_of(value),), value)
        self.report.compare("A one-row commit into that register", "our own, in a new database", ours, theirs)


def run(settings: Settings, report: Report) -> None:
    with open_duckdb() as duck:
        duck.execute(f"SET memory_limit = '{DUCKDB_MEMORY}'")
        with state_load.loaded(settings, report, duck) as server:
            server.client.publish()
            questions = Questions(settings, report, server, duck)
            questions.totals()
            questions.make_versions()
            questions.lookup_join()
            questions.first_lookup_join()
            questions.key_reads()
            questions.commits()
    report.table("Beyond the medians", "Ours, ms")
    for name, taken in questions.details:
        report.row(name, ms(taken))
