"""Made-up events over many keys, loaded until their state is readable, beside pypaimon writing only the state."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa
from pypaimon import CatalogFactory, Schema
from pypaimon.write.native_write import NativeTableWrite

from answers import check, check_rows, rows_of
from keyed import keyed_server
from measure import seconds, timed
from peers import Duck, ask
from report import Report
from server import Client, Server, temporary_folder
from settings import Settings

KEYS = 2_000_000
COMMITS = 10
EVENTS_PER_COMMIT = 1_000_000
# The two definitions come before it.
FIRST_COMMIT = 3
LAST_COMMIT = FIRST_COMMIT + COMMITS - 1
BOUND = 0.6
# One bucket, as ours has. The Rust paths are pypaimon's fastest: its default ones take a row at a time in Python.
PAIMON_OPTIONS = {"bucket": "1", "write.native.enabled": "true", "read.native.enabled": "true"}
SCHEMA = pa.schema([pa.field("k", pa.int64(), nullable=False), pa.field("v", pa.int64())])
TOTALS = "SELECT count(*) AS keys, sum(v) AS total FROM {}"


def define_events(settings: Settings, duck: Duck) -> None:
    """Defines `events_of(commit)` and the view `made_up`, which take no memory."""
    size, keys = settings.scaled(EVENTS_PER_COMMIT), settings.scaled(KEYS)
    duck.execute(
        f"""CREATE MACRO events_of(c) AS TABLE
            SELECT n, c::BIGINT AS _commit, (hash(n) % {keys})::BIGINT AS k, (hash(-n - 1) % 1000000)::BIGINT AS v
            FROM range((c - {FIRST_COMMIT}) * {size}, (c - {FIRST_COMMIT} + 1) * {size}) AS numbers(n)"""
    )
    commits = (f"FROM events_of({commit})" for commit in range(FIRST_COMMIT, LAST_COMMIT + 1))
    duck.execute(f"CREATE VIEW made_up AS {' UNION ALL '.join(commits)}")


def into_asofdb(client: Client, batches: list[pa.Table]) -> tuple[float, pa.Table]:
    def load() -> pa.Table:
        for batch in batches:
            client.send("events", batch)
        return client.query(TOTALS.format("latest"))

    return timed(load)


def into_pypaimon(batches: list[pa.Table], expected: pa.Table | None) -> float:
    with temporary_folder() as folder:
        catalog = CatalogFactory.create({"warehouse": str(folder)})
        catalog.create_database("public", False)
        schema = Schema.from_pyarrow_schema(SCHEMA, primary_keys=["k"], options=PAIMON_OPTIONS)
        catalog.create_table("public.latest", schema, False)
        table = catalog.get_table("public.latest")

        def load() -> None:
            for batch in batches:
                builder = table.new_batch_write_builder()
                write, commit = builder.new_write(), builder.new_commit()
                if not isinstance(write, NativeTableWrite):
                    raise RuntimeError("pypaimon fell back to its Python writer. Install benches/requirements.txt.")
                write.write_arrow(batch)
                commit.commit(write.prepare_commit())
                write.close()
                commit.close()

        taken = seconds(load)
        if expected is not None:
            reader = table.new_read_builder()
            check("pypaimon's state", reader.new_read().to_arrow(reader.new_scan().plan().splits()), expected)
        return taken


def compare(settings: Settings, report: Report, duck: Duck, servers: ExitStack) -> Server:
    """Leaves the last server running."""
    of_commit = "SELECT k, v FROM events_of({}) ORDER BY n"
    commits = range(FIRST_COMMIT, LAST_COMMIT + 1)
    batches = [ask(duck, of_commit.format(commit)).cast(SCHEMA).combine_chunks() for commit in commits]
    state = ask(duck, "SELECT k, arg_max(v, n) AS v FROM made_up GROUP BY k")
    totals = duck.from_arrow(state).query("state", TOTALS.format("state")).to_arrow_table()
    rounds = []
    for number in range(settings.long_repeats):
        # No server runs during pypaimon's turn, since its upkeep would take a core.
        servers.close()
        theirs = into_pypaimon(batches, None if number else state)
        server = servers.enter_context(keyed_server(settings.binary))
        client = server.client
        ours, found = into_asofdb(client, batches)
        check("the state's totals", found, totals)
        rounds.append((ours, theirs))
    check("the state", client.query("SELECT k, v FROM latest"), state)
    check_rows("the last commit", rows_of(client.query("SELECT current_commit()")), [(LAST_COMMIT,)])
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    events, keys = sum(map(len, batches)), settings.scaled(KEYS)
    workload = f"{events / 1e6:g}M events into {keys / 1e6:g}M keys of state, until readable"
    report.compare(workload, "pypaimon's Rust writer, writing only the state", ours, theirs, BOUND)
    return server


@contextmanager
def loaded(settings: Settings, report: Report, duck: Duck) -> Iterator[Server]:
    define_events(settings, duck)
    with ExitStack() as servers:
        yield compare(settings, report, duck, servers)
