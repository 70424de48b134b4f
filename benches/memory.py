"""Peak memory while loading, building state for, scanning and looking up far more events than `--memory` holds."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from answers import check_rows, rows_of
from keyed import keyed_server
from measure import seconds
from report import Report, verdict
from server import BATCH_ROWS, Client
from settings import Settings

MEMORY_MIB = 1024
BOUND_MIB = 1536
KEYS = 20_000_000
COMMITS = 10
EVENTS_PER_KEY = 5
PROBES = 10_000
# At a billion events, the wait for the state may outlast the default.
RUN_TIME = "run-time=360min"
SCHEMA = pa.schema({"k": pa.int64(), "v": pa.int64()})


def stride(keys: int) -> int:
    """Scatters neighbours widely, and reaches each key once in any `keys` events in a row."""
    return next(step for step in range(keys * 5 // 13, keys + 2) if math.gcd(step, keys) == 1)


def events(numbers: range, keys: int) -> pa.RecordBatchReader:
    """An event's value is its number, so that arithmetic gives every answer."""
    step = stride(keys)

    def batch(start: int) -> pa.RecordBatch:
        values = np.arange(start, min(start + BATCH_ROWS, numbers.stop))
        return pa.record_batch([values * step % keys, values], SCHEMA)

    return pa.RecordBatchReader.from_batches(SCHEMA, map(batch, numbers[::BATCH_ROWS]))


def scan(client: Client, table: str, numbers: range, keys: int) -> None:
    """Checks that the table holds those events, each under its key."""
    sql = f"SELECT count(*), sum(v), min(v), count(*) FILTER (WHERE k <> v * {stride(keys)} % {keys}) FROM {table}"
    total = (numbers[0] + numbers[-1]) * len(numbers) // 2
    check_rows(table, rows_of(client.query(sql)), [(len(numbers), total, numbers[0], 0)])


def run(settings: Settings, report: Report) -> None:
    keys = settings.scaled(KEYS)
    count = keys * EVENTS_PER_KEY
    parts = max(COMMITS, settings.scaled(COMMITS))
    ends = [count * number // parts for number in range(parts + 1)]
    with keyed_server(settings.binary, "--memory", f"{MEMORY_MIB}MiB", "--limit", RUN_TIME) as server:
        client = server.client
        commits: list[int] = []

        def load() -> None:
            commits.extend(client.ingest("events", events(part, keys)) for part in map(range, ends, ends[1:]))

        def held(place: int) -> range:
            return range(max(0, ends[place + 1] - keys), ends[place + 1])

        def scan_state(place: int) -> None:
            scan(client, f"latest VERSION AS OF {commits[place]}", held(place), keys)

        def look_up() -> None:
            for place in parts // 2, parts - 1:
                values = np.random.default_rng(place).integers(held(place).start, held(place).stop, PROBES)
                at_commit = np.full(PROBES, commits[place])
                client.send(
                    "probes", pa.table({"k": values * stride(keys) % keys, "wanted": values, "at_commit": at_commit})
                )
            sql = "SELECT count(*) FROM probes p JOIN latest VERSION AS OF p.at_commit USING (k) WHERE v = wanted"
            check_rows("the lookups", rows_of(client.query(sql)), [(2 * PROBES,)])

        scan_present = partial(scan, client, "latest", range(count - keys, count), keys)
        steps: dict[str, Callable[[], None]] = {
            "Loading, until acknowledged": load,
            "Then until the state is readable": scan_present,
            "Publishing to Iceberg and Paimon": client.publish,
            "Scanning the register": partial(scan, client, "events", range(count), keys),
            "Scanning the state": scan_present,
            "Scanning it as of an old commit": partial(scan_state, parts // 2),
            f"Looking up {PROBES:,} keys as of that commit, and as of the last": look_up,
        }
        title = f"{count / 1e6:g}M events into {keys / 1e6:g}M keys, `--memory {MEMORY_MIB}MiB`"
        report.table(title, "Seconds", "Peak resident memory so far, MiB", "Bound, MiB", "Holds")
        for name, step in steps.items():
            taken, peak = seconds(step), server.peak_mib()
            report.row(name, f"{taken:.1f}", f"{peak:,.0f}", f"{BOUND_MIB:,}", verdict(peak, BOUND_MIB))
