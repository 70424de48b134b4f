"""State that is ten times as large as the server's memory."""

import re
import time

import numpy as np
import pyarrow as pa

from measure import seconds
from server import Server

MEMORY_MIB = 256
KEYS = 11_000_000
COMMITS = 11
# Random, so that the files are as large as the rows.
PAYLOAD_BYTES = 240
BATCH_ROWS = 10_000
PROBES = 100
UNITS = {"": 1.0, "K": 1e3, "M": 1e6, "B": 1e9}


def key_of(number: int) -> int:
    return number * 7919 % KEYS


def events(first: int, count: int) -> pa.RecordBatchReader:
    schema = pa.schema({"k": pa.int64(), "n": pa.int64(), "payload": pa.binary(PAYLOAD_BYTES)})
    random = np.random.default_rng(first)

    def batch(start: int) -> pa.RecordBatch:
        numbers = np.arange(start, start + BATCH_ROWS)
        buffers = [None, pa.py_buffer(random.bytes(BATCH_ROWS * PAYLOAD_BYTES))]
        payload = pa.Array.from_buffers(schema.field("payload").type, BATCH_ROWS, buffers)
        return pa.record_batch([numbers * 7919 % KEYS, numbers, payload], schema)

    return pa.RecordBatchReader.from_batches(schema, map(batch, range(first, first + count, BATCH_ROWS)))


def metric(plan: str, name: str) -> float:
    [(number, unit)] = re.findall(rf"\b{name}=([\d.]+) ?([KMB]?)", plan)
    return float(number) * UNITS[unit]


def run(server: Server) -> None:
    def show(what: str, figure: str) -> None:
        print(f"| {what} | {figure} |", flush=True)

    def show_peak() -> None:
        show("Peak resident memory so far", f"{server.peak_mib():.0f} MiB")

    print(f"\n| {KEYS:,} scattered keys, `--memory {MEMORY_MIB}MiB` | |\n|---|--:|")
    client = server.client
    client.query("CREATE TABLE events (k BIGINT, n BIGINT, payload VARBINARY) WITH ('freshness' = '1 day')")
    client.query("CREATE STATE TABLE big PRIMARY KEY (k) WITH ('freshness' = '1 day') AS SELECT * FROM events")
    start = time.perf_counter()
    for commit in range(COMMITS):
        client.send("events", events(commit * KEYS // COMMITS, KEYS // COMMITS))
    if client.query("SELECT count(*), sum(n) FROM big").to_pylist()[0].popitem()[1] != KEYS * (KEYS - 1) // 2:
        raise RuntimeError("the state is wrong")
    show("Loading, until the state is readable", f"{time.perf_counter() - start:.0f} s")
    show("Publishing to Iceberg and Paimon", f"{seconds(client.publish):.0f} s")
    show_peak()

    server.kill()
    start = time.perf_counter()
    server.start()
    client = server.client
    numbers = [probe * (KEYS // PROBES) + probe for probe in range(PROBES)]
    keys = ", ".join(f"({key_of(number)})" for number in numbers)
    lookup = f"SELECT n, payload FROM (VALUES {keys}) AS wanted(k) JOIN big USING (k)"
    plan = str(client.query(f"EXPLAIN ANALYZE {lookup}")["plan"][0])
    show(f"From a start after `kill -9` to the end of a {PROBES}-key lookup", f"{time.perf_counter() - start:.2f} s")
    show("All that the server has read by then", f"{server.counter('io', 'rchar') / 2**20:.0f} MiB")
    if sorted(client.query(lookup)["n"].to_pylist()) != numbers:
        raise RuntimeError("the lookup is wrong")
    read, history = metric(plan, "bytes_read"), metric(plan, "history_bytes")
    show("The history's files", f"{history / 2**20:.0f} MiB")
    show("The share of them that the lookup read", f"{read / history:.2%}")
