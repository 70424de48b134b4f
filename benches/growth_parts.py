"""The costs that grow with columns, tags, tables, keys in a condition and commits, and the list of all the parts."""

import math
import statistics
from functools import partial

import numpy as np
import pyarrow as pa

import growth_erase
from answers import check, check_rows, rows_of
from growth import FLAT, Cost, Part, expect, free_pages, idle, imported, read, warehouse_files
from measure import seconds
from server import Client, running_server, server_on
from settings import Settings

WIDE_KEYS = 10_000
WIDE_COMMITS = 3
TAGGED_PAIRS = 10
PAIR_KEYS = 200_000


def define_pair(client: Client, number: int) -> None:
    """A register of one row, and its state table."""
    client.query(f"CREATE TABLE events_{number} (k BIGINT NOT NULL, v BIGINT)")
    client.query(f"CREATE STATE TABLE latest_{number} PRIMARY KEY (k) AS SELECT * FROM events_{number}")
    client.query(f"INSERT INTO events_{number} VALUES (0, 0)")


def columns(settings: Settings, count: int) -> list[Cost]:
    keys = np.arange(settings.shrunk(WIDE_KEYS))
    versions = [
        pa.table({"k": keys} | {f"c{place}": keys * place + version for place in range(count)})
        for version in range(WIDE_COMMITS)
    ]
    names = ", ".join(versions[0].column_names)
    with running_server(settings.binary) as server:
        client = server.client
        values = ", ".join(f"c{place} BIGINT" for place in range(count))
        client.query(f"CREATE TABLE events (k BIGINT NOT NULL, {values})")
        for version in versions:
            client.send("events", version)
        client.publish()

        def build(table: str) -> None:
            client.query(f"CREATE STATE TABLE {table} PRIMARY KEY (k) AS SELECT * FROM events")
            expect(client, f"SELECT count(*) FROM {table}", (len(keys),))

        def scan(table: str, expected: pa.Table) -> float:
            return read(settings, client, f"SELECT {names} FROM {table}", partial(check, table, expected=expected))

        builds = []
        for table in ["latest", *(f"again_{turn}" for turn in range(1, settings.long_repeats))]:
            builds.append(seconds(partial(build, table)))
            client.publish()
        return [
            Cost("Building state", statistics.median(builds)),
            Cost("Reading its history", scan("latest FOR SYSTEM_TIME ALL", pa.concat_tables(versions))),
            Cost("Scanning it", scan("latest", versions[-1])),
        ]


def tags(settings: Settings, count: int) -> list[Cost]:
    with running_server(settings.binary) as server:
        client = server.client
        for number in range(TAGGED_PAIRS):
            define_pair(client, number)
        client.publish()
        before = server.counter("io", "wchar")
        for tag in range(count):
            client.query(f"INSERT INTO events_{tag % TAGGED_PAIRS} VALUES (0, {tag + 1})")
            client.query(f"CALL system.create_tag('tag_{tag}')")
        client.publish()
        written, files = server.counter("io", "wchar") - before, len(warehouse_files(server))
        for tag in 0, count - 1:
            expect(client, f"SELECT v FROM latest_{tag % TAGGED_PAIRS} VERSION AS OF 'tag_{tag}'", (tag + 1,))
        return [
            Cost(f"Bytes written to tag {TAGGED_PAIRS * 2} tables", written, is_count=True),
            Cost("Files in the warehouse", files, is_count=True),
            idle(settings, server),
        ]


def tables(settings: Settings, count: int) -> list[Cost]:
    """Half are registers, and half are their state tables."""
    pairs = math.ceil(count / 2)
    with running_server(settings.binary) as server:
        for number in range(pairs):
            define_pair(server.client, number)
        server.client.publish()
        names = pa.table({"table_name": [f"{kind}_{n}" for kind in ("events", "latest") for n in range(pairs)]})
        sql = "SELECT * FROM system.tables"
        listing = read(settings, server.client, sql, lambda found: check(sql, found.select(["table_name"]), names))
        return [Cost(f"`{sql}`", listing), idle(settings, server)]


def key_pairs(settings: Settings, count: int) -> list[Cost]:
    values = np.arange(max(count, settings.shrunk(PAIR_KEYS)))
    wanted = values[:: len(values) // count][:count]
    with running_server(settings.binary) as server:
        client = server.client
        client.query("CREATE TABLE events (a BIGINT NOT NULL, b BIGINT NOT NULL, v BIGINT)")
        client.query("CREATE STATE TABLE latest PRIMARY KEY (a, b) AS SELECT * FROM events")
        client.send("events", pa.table({"a": values // 97, "b": values % 97, "v": values}))
        client.publish()
        sql = "SELECT v FROM latest WHERE " + " OR ".join(f"(a = {v // 97} AND b = {v % 97})" for v in wanted)
        taken = read(settings, client, sql, partial(check, "the key pairs", expected=pa.table({"v": wanted})))
        return [Cost("Reading state by a key of two columns", taken)]


def commits(settings: Settings, count: int) -> list[Cost]:
    with imported(settings, count) as data:
        free = free_pages(data)
        with server_on(data, settings.binary) as server:
            client = server.client
            client.publish()
            last = client.number("SELECT current_commit()")
            sql = "SELECT * FROM system.commits ORDER BY commit DESC LIMIT 10"
            ten = [(last - back,) for back in range(10)]
            taken = read(settings, client, sql, lambda found: check_rows(sql, rows_of(found.select(["commit"])), ten))
            define_pair(client, 0)
            client.publish()
            before = warehouse_files(server)
            client.query("INSERT INTO events_0 VALUES (0, 1)")
            client.publish()
            made = len(warehouse_files(server) - before)
    return [
        Cost("The last ten of `system.commits`", taken, FLAT),
        free,
        Cost("Files made by publishing one row, of a register and its state", made, None, is_count=True),
    ]


PARTS = {
    "growth-columns": Part(50, "columns", columns),
    "growth-tags": Part(20, "tags", tags),
    "growth-erase-tags": Part(5, "tags", growth_erase.with_tags),
    "growth-tables": Part(100, "tables", tables),
    "growth-keys": Part(100, "pairs joined by `OR`", key_pairs),
    "growth-commits": Part(10_000, "commits", commits),
    "growth-stall": Part(50_000, "commits", growth_erase.stall),
    "growth-erase-person": Part(100_000, "events", growth_erase.person),
}
