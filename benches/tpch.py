"""TPC-H's 22 queries beside DuckDB on the same Iceberg files, and then as of an older commit."""

import json
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import pyarrow as pa

import tpch_data
import tpch_peers
from measure import medians
from peers import open_duckdb, quoted
from report import Report, ms
from server import BATCH_ROWS, Client, server_on, temporary_folder
from settings import Settings
from tpch_data import Query
from tpch_peers import Engine

PRESENT_BOUND = 0.7
WORST_BOUND = 1.3
PAST_BOUND = 1.1
PEER = "DuckDB `iceberg_scan`"
ORDER_KEYS = {"orders": "o_orderkey", "lineitem": "l_orderkey"}
# For each query's number, each engine's seconds.
Times = dict[int, list[float]]


def load(client: Client, sources: Mapping[str, Path]) -> int:
    """Returns the last commit."""
    commits = [client.ingest(table, tpch_data.stream(path)) for table, path in sources.items()]
    client.publish()
    return commits[-1]


def append_orders(client: Client, sources: Mapping[str, Path]) -> None:
    """The first hundredth of the orders again, with their lines, under new keys."""
    last = client.number("SELECT max(o_orderkey) FROM orders")
    with open_duckdb() as duck:
        for table, key in ORDER_KEYS.items():
            sql = (
                f"SELECT * REPLACE ({key} + {last} AS {key}) FROM {quoted(sources[table])} WHERE {key} <= {last // 100}"
            )
            client.send(table, duck.execute(sql).to_arrow_reader(BATCH_ROWS))
    client.publish()


def locations(client: Client) -> dict[str, str]:
    return {table: client.location(table) for table in tpch_data.TABLES}


def means(times: Times) -> list[float]:
    return [geometric_mean(engine) for engine in zip(*times.values(), strict=True)]


def worst_first(times: Times) -> list[int]:
    """By the first engine's ratio to the second."""
    return sorted(times, key=lambda number: times[number][1] / times[number][0])


def time_each(settings: Settings, report: Report, queries: list[Query], engines: dict[str, Engine]) -> Times:
    """Prints the first engine's times beside the others'."""
    first, *others = engines
    report.table("Query", f"{first}, ms", *(cell for name in others for cell in (f"{name}, ms", "Ratio")))

    def show(name: str, times: list[float]) -> None:
        report.row(name, ms(times[0]), *(cell for time in times[1:] for cell in (ms(time), f"{times[0] / time:.2f}")))

    rows: Times = {}
    for query in queries:
        rows[query.number] = medians(settings.repeats, *(partial(engine, query.sql) for engine in engines.values()))
        show(str(query.number), rows[query.number])
    show("Geometric mean", means(rows))
    return rows


def time_queries(settings: Settings, report: Report, queries: list[Query], engines: dict[str, Engine]) -> list[float]:
    """Returns each engine's geometric mean."""
    return means(time_each(settings, report, queries, engines))


def present(settings: Settings, report: Report, client: Client, queries: list[Query]) -> list[pa.Table]:
    """Returns DuckDB's answers, with which ours agreed."""
    with ExitStack() as stack:
        peers = {PEER: stack.enter_context(tpch_peers.duckdb_on_iceberg(locations(client)))}
        if settings.has_extras:
            peers |= stack.enter_context(tpch_peers.unbounded(locations(client)))
        engines: dict[str, Engine] = {"asofdb": client.query, **peers}
        answers = []
        for query in queries:
            found = {name: engine(query.sql) for name, engine in engines.items()}
            answers.append(found.pop(PEER))
            for name, answer in found.items():
                query.check(name, answer, answers[-1])
        times = time_each(settings, report, queries, engines)
    ours, *theirs = means(times)
    workload = f"TPC-H SF{settings.scale:g}, geometric mean of {len(queries)} queries"
    for name, time in zip(peers, theirs, strict=True):
        report.compare(workload, f"{name} on the same files", ours, time, PRESENT_BOUND if name == PEER else None)
    worst = worst_first(times)[0]
    workload = f"TPC-H SF{settings.scale:g}, the worst query, which is {worst}"
    report.compare(workload, f"{PEER} on the same files", times[worst][0], times[worst][1], WORST_BOUND)
    return answers


def past(
    settings: Settings, report: Report, client: Client, queries: list[Query], commit: int, answers: list[pa.Table]
) -> None:
    def then(sql: str) -> pa.Table:
        return client.query(f"AS OF VERSION {commit} {sql}")

    with tpch_peers.duckdb_on_iceberg(locations(client)) as duck:
        for query, answer in zip(queries, answers, strict=True):
            query.check(f"asofdb as of commit {commit}", then(query.sql), answer)
            query.check("asofdb after more orders", client.query(query.sql), duck(query.sql))
    older, newer = time_queries(settings, report, queries, {"As of an older commit": then, "Present": client.query})
    report.compare(f"TPC-H SF{settings.scale:g} as of an older commit", "our own present", older, newer, PAST_BOUND)


def run(settings: Settings, report: Report, numbers: Collection[int], keep: Path | None) -> None:
    """A folder to keep is loaded once. In later runs its present has the further orders from the start."""
    sources = tpch_data.generated(settings.scale)
    queries = [query for query in tpch_data.queries(settings.scale) if query.number in numbers]
    with ExitStack() as stack:
        folder = keep.resolve() if keep else stack.enter_context(temporary_folder())
        note, data = folder / "loaded.json", folder / "data"
        if data.exists() and not note.exists():
            raise SystemExit(f"{data} was not loaded to the end. Remove it, or keep another folder.")
        data.mkdir(parents=True, exist_ok=True)
        client = stack.enter_context(server_on(data, settings.binary)).client
        if not note.exists():
            note.write_text(json.dumps({"scale": settings.scale, "commit": load(client, sources)}))
        loaded = json.loads(note.read_text())
        if loaded["scale"] != settings.scale:
            raise SystemExit(f"{folder} holds scale {loaded['scale']:g}. Give that scale, or keep another folder.")

        answers = present(settings, report, client, queries)
        if client.number("SELECT current_commit()") == loaded["commit"]:
            append_orders(client, sources)
        else:
            with tpch_peers.duckdb_on_parquet({table: [str(path)] for table, path in sources.items()}) as duck:
                answers = [duck(query.sql) for query in queries]
        past(settings, report, client, queries, loaded["commit"], answers)
