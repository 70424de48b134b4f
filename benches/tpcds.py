"""TPC-DS's 99 queries beside DuckDB on the same Iceberg files. Its extension has the queries, and makes the data."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

import tpch
import tpch_peers
from answers import Row, is_same, rows_of
from cache import cached_folder
from peers import open_duckdb, quoted
from report import Report
from server import running_server
from settings import Settings
from tpch_data import Query
from tpch_peers import Engine

BOUND = 1.0
WORST = 5
# So that a query means what it does here and in PostgreSQL.
DIALECT = "SET default_null_order = 'nulls_last_on_asc_first_on_desc'; SET integer_division = true"


def queries() -> list[Query]:
    with open_duckdb("tpcds") as duck:
        texts = duck.execute("SELECT query_nr, query FROM tpcds_queries() ORDER BY 1").fetchall()
    return [Query(number, sql.strip().removesuffix(";")) for number, sql in texts]


def generated(scale: float) -> dict[str, Path]:
    """Each table's Parquet file, which is kept for later runs."""

    def generate(output: Path) -> None:
        output.mkdir()
        with open_duckdb("tpcds") as duck:
            duck.execute(f"CALL dsdgen(sf = {scale})")
            for (table,) in duck.execute("SHOW TABLES").fetchall():
                duck.execute(f"COPY {table} TO {quoted(output / f'{table}.parquet')}")

    return {file.stem: file for file in sorted(cached_folder(f"tpcds-{scale:g}", generate).iterdir())}


def ties(duck: Engine, sql: str, columns: int) -> list[list[Row]]:
    """All rows, even those past the LIMIT, in runs whose order the query leaves open.

    With ties broken one way and then the other, a run ends where both answers have had the same rows.
    """
    ordered = re.sub(r"(?i)LIMIT\s+100\s*$", "", sql)
    breakers = ("".join(f", {place + 1} {way}" for place in range(columns)) for way in ("ASC", "DESC"))
    rising, falling = (rows_of(duck(ordered + breaker)) for breaker in breakers)
    runs: list[list[Row]] = []
    lead: Counter[Row] = Counter()
    for up, down in zip(rising, falling, strict=True):
        if not lead:
            runs.append([])
        runs[-1].append(up)
        for row, step in (up, 1), (down, -1):
            lead[row] += step
            if not lead[row]:
                del lead[row]
    return runs


def check(query: Query, found: list[Row], duck: Engine) -> None:
    answer = duck(query.sql)
    if len(found) != len(answer):
        raise RuntimeError(f"the answers differ: query {query.number} has {len(found)} rows, and not {len(answer)}")
    rows = iter(found)
    for tie in ties(duck, query.sql, answer.num_columns) if len(answer) > 1 else [rows_of(answer)]:
        for row in islice(rows, len(tie)):
            same = next((other for other in tie if len(other) == len(row) and all(map(is_same, row, other))), None)
            if same is None:
                raise RuntimeError(f"the answers differ: query {query.number} has {row}, and not one of {tie[:5]}")
            tie.remove(same)


def run(settings: Settings, report: Report) -> None:
    sources, chosen = generated(settings.scale), queries()
    with running_server(settings.binary) as server:
        client = server.client
        tpch.load(client, sources)
        with tpch_peers.duckdb_on_iceberg({table: client.location(table) for table in sources}) as duck:
            # With one thread, a sum of floats is the same each time.
            duck(f"{DIALECT}; SET threads = 1")
            for query in chosen:
                check(query, rows_of(client.query(query.sql)), duck)
            duck("RESET threads")
            times = tpch.time_each(settings, report, chosen, {"asofdb": client.query, tpch.PEER: duck})
    title, peer = f"TPC-DS SF{settings.scale:g}", f"{tpch.PEER} on the same files"
    ours, theirs = tpch.means(times)
    report.compare(f"{title}, geometric mean of {len(chosen)} queries", peer, ours, theirs, BOUND)
    for number in tpch.worst_first(times)[:WORST]:
        report.compare(f"{title}, query {number}", peer, times[number][0], times[number][1])
