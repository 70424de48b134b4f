"""What an erasure costs, and how long it holds up a writer."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import keyed
import memory
from answers import check_rows, rows_of
from growth import FLAT, Cost, expect, imported
from keyed import Writer, keyed_server
from measure import seconds
from server import Client, server_on
from settings import Settings

TAGGED_KEYS = 100_000
EVENTS_PER_KEY = 5


def erase(client: Client, register: str, key: int, rows: int) -> None:
    found = client.query(f"CALL system.erase('{register}', 'k = {key}', 'a request')")
    check_rows("the erasure", rows_of(found.select(["row_count"])), [(rows,)])


def load(client: Client, keys: int) -> None:
    for first in range(0, keys * EVENTS_PER_KEY, keys):
        client.send("events", memory.events(range(first, first + keys), keys))


def erase_people(settings: Settings, client: Client, keys: int) -> float:
    """The median for one key, until the state is readable and published again."""

    def erase_one(key: int) -> None:
        erase(client, "events", key, EVENTS_PER_KEY)
        expect(client, "SELECT count(*) FROM latest WHERE k >= 0", (keys - key - 1,))
        client.publish()

    client.publish()
    return statistics.median(seconds(partial(erase_one, key)) for key in range(settings.long_repeats))


def with_tags(settings: Settings, count: int) -> list[Cost]:
    keys = settings.shrunk(TAGGED_KEYS)
    with keyed_server(settings.binary) as server:
        client = server.client
        load(client, keys)
        for tag in range(count):
            client.query(f"INSERT INTO events VALUES (-1, {tag})")
            client.query(f"CALL system.create_tag('tag_{tag}')")
        taken = erase_people(settings, client, keys)
        expect(client, "SELECT k, v FROM latest VERSION AS OF 'tag_0' WHERE k <= 0", (-1, 0))
    return [Cost(f"Erasing one of {keys:,} keys of state", taken, FLAT)]


def person(settings: Settings, events: int) -> list[Cost]:
    keys = events // EVENTS_PER_KEY
    with keyed_server(settings.binary) as server:
        load(server.client, keys)
        return [Cost("Erasing one person from keyed state", erase_people(settings, server.client, keys))]


def stall(settings: Settings, commits: int) -> list[Cost]:
    with imported(settings, commits) as data, server_on(data, settings.binary) as server:
        client, other = server.client, server.connect(server.token)
        client.query("CREATE TABLE events (k BIGINT NOT NULL, v BIGINT)")
        client.query("CREATE STATE TABLE latest PRIMARY KEY (k) AS SELECT * FROM events")
        client.query("CREATE TABLE people (k BIGINT)")
        longest, written = [], 0
        with other.connection, closing(Writer(client)) as writer, ThreadPoolExecutor(1) as pool:
            for key in range(settings.long_repeats):
                other.query(f"INSERT INTO people VALUES ({key})")
                other.publish()
                times = [writer.commit(written)]
                erasure = pool.submit(erase, other, "people", key, 1)
                while not erasure.done():
                    times.append(writer.commit(written + len(times)))
                erasure.result()
                longest.append(max(times))
                written += len(times)
        keyed.check_state(client, written)
    return [Cost("A writer's longest commit while a table of one row is erased", statistics.median(longest), FLAT)]
