"""Flink reads through Iceberg's and Paimon's own libraries, in batch and as streams."""

import json

import pytest

from engines import EngineError, Flink, running
from harness import wait_until
from life import follow

PUBLISH = "CALL system.publish()"
EXPIRE = "CALL system.expire_snapshots(older_than => now())"
ERASE = "CALL system.erase('t', 'id = 0', 'asked')"
STATE = """CREATE OR REPLACE STATE TABLE s PRIMARY KEY (id)
    WITH ('snapshot.num-retained.min' = '1', 'snapshot.time-retained' = '{}') AS SELECT {} FROM t"""
CONSUMER = {"consumer-id": "job", "consumer.expiration-time": "1 d"}


@pytest.fixture(scope="module")
def flink(tmp_path_factory):
    with running(Flink, tmp_path_factory.mktemp("flink"), ["flink", "flink-iceberg", "flink-paimon"]) as flink:
        yield flink


def selecting(catalog: str, defaults: dict):
    def select(table: str, options: dict | None = None, columns: str = "*") -> str:
        hints = ", ".join(f"'{key}' = '{value}'" for key, value in (defaults | (options or {})).items())
        return f"SELECT {columns} FROM {catalog}.`public`.`{table}` /*+ OPTIONS({hints}) */"

    return select


@pytest.fixture
def iceberg(flink, server):
    """Gives the query of a table with some options."""
    settings = {"catalog-type": "rest", "uri": f"{server.http}/iceberg", "token": server.token}
    catalog = flink.catalog({"type": "iceberg", "cache-enabled": "false", **settings})
    return selecting(catalog, {"monitor-interval": "100 ms"})


@pytest.fixture
def paimon(flink, server, data):
    """Gives the query of a table with some options."""
    warehouse = (data / "warehouse/state").as_uri()
    catalog = flink.catalog({"type": "paimon", "warehouse": warehouse, "cache-enabled": "false"})
    return selecting(catalog, {"continuous.discovery-interval": "100 ms", "scan.infer-parallelism": "false"})


@pytest.fixture
def events(db):
    db.run("CREATE TABLE t (id INT, n INT)")


def publish_each(db, keys: range) -> None:
    for key in keys:
        db.run(f"INSERT INTO t VALUES ({key}, {key * 10})", PUBLISH)


def inserts(keys: range) -> list[tuple]:
    return [("+I", (key, key * 10)) for key in keys]


def next_snapshot(data) -> int | None:
    """Of the consumer, as Flink last noted it."""
    path = data / "warehouse/state/public.db/s/consumer/consumer-job"
    return json.loads(path.read_text() or "{}").get("nextSnapshot") if path.exists() else None


def snapshots(data) -> list[int]:
    paths = data.glob("warehouse/state/public.db/s/snapshot/snapshot-*")
    return sorted(int(path.name.removeprefix("snapshot-")) for path in paths)


def catch_up(data) -> None:
    wait_until(lambda: next_snapshot(data) == snapshots(data)[-1] + 1, "the consumer's checkpoint")


def reading(flink, db, select, option: str):
    """Flink plans with a table's present columns even at a tag, so this asks for those that the tag had."""

    def read(table, tag):
        if not tag:
            return flink.rows(select(table))
        names = db.arrow(f"FROM {table} VERSION AS OF '{tag}' LIMIT 0").column_names
        return flink.rows(select(table, {option: tag}, ", ".join(f"`{name}`" for name in names)))

    return read


def test_iceberg_follows_a_register_and_state_through_their_life(flink, iceberg, db):
    follow(db, reading(flink, db, iceberg, "tag"), ["events", "latest"])


@pytest.mark.usefixtures("events")
def test_an_iceberg_stream_gets_every_row_after_an_expiry_and_goes_on(flink, iceberg, db):
    publish_each(db, range(40))
    db.run(EXPIRE)
    options = {"streaming": "true", "starting-strategy": "INCREMENTAL_FROM_EARLIEST_SNAPSHOT"}
    with flink.stream(iceberg("t", options, "id, n")) as take:
        assert sorted(take(40)) == inserts(range(40))
        db.run("CALL system.compact()")
        publish_each(db, range(40, 43))
        assert sorted(take(3)) == inserts(range(40, 43))


@pytest.mark.usefixtures("events")
def test_iceberg_reads_what_was_added_between_two_tags(flink, iceberg, db):
    for first, tag in [(0, "a"), (5, "b")]:
        publish_each(db, range(first, first + 5))
        db.run(f"CALL system.create_tag('{tag}')")
    publish_each(db, range(10, 12))
    between = iceberg("t", {"start-tag": "a", "end-tag": "b"}, "id")
    for step in ["SELECT 1", "CALL system.compact()", EXPIRE]:
        db.run(step)
        assert sorted(flink.rows(between)) == [(key,) for key in range(5, 10)], step


def test_paimon_follows_state_through_its_life(flink, paimon, db):
    follow(db, reading(flink, db, paimon, "scan.tag-name"), ["latest"])


@pytest.mark.usefixtures("events")
def test_a_paimon_stream_sees_each_kind_of_change_and_a_widening(flink, paimon, db):
    db.run(STATE.format("1 hour", "id, n"))
    publish_each(db, range(1, 2))
    with flink.stream(paimon("s")) as take:
        assert take(1) == [("+I", (1, 10))]
        db.run("INSERT INTO t VALUES (1, 11)", "INSERT INTO t VALUES (2, 20)", PUBLISH)
        assert take(3) == [("-U", (1, 10)), ("+U", (1, 11)), ("+I", (2, 20))]
        db.run(f"CALL system.revert({db.value('SELECT _commit FROM t WHERE id = 2')}, 'wrong')", PUBLISH)
        assert take(1) == [("-D", (2, 20))]

        db.run(STATE.format("1 hour", "id, n::BIGINT AS n"), "INSERT INTO t VALUES (3, 30)", PUBLISH)
        # The new definition may restate the rows, which must keep their values.
        while (change := take(1)[0]) != ("+I", (3, 30)):
            assert change[1] == (1, 11)


def consume_and_stop(flink, paimon, db, data, retained: str) -> None:
    db.run(STATE.format(retained, "id, n"))
    publish_each(db, range(2))
    with flink.stream(paimon("s", CONSUMER)) as take:
        assert take(2) == inserts(range(2))
        catch_up(data)


@pytest.mark.usefixtures("events")
def test_a_consumer_holds_its_snapshots_until_it_has_read_them(flink, paimon, db, data):
    consume_and_stop(flink, paimon, db, data, "1 ms")
    publish_each(db, range(2, 21))
    db.run("CALL system.expire_snapshots()")
    assert snapshots(data)[0] == next_snapshot(data)
    with flink.stream(paimon("s", CONSUMER)) as take:
        assert take(19) == inserts(range(2, 21))
        catch_up(data)
    db.run("CALL system.expire_snapshots()")
    assert len(snapshots(data)) == 1


@pytest.mark.usefixtures("events")
def test_a_running_paimon_stream_fails_at_an_erasure(flink, paimon, db):
    db.run(STATE.format("1 hour", "id, n"))
    publish_each(db, range(2))
    with flink.stream(paimon("s")) as take:
        assert take(2) == inserts(range(2))
        db.run(ERASE, PUBLISH)
        with pytest.raises(EngineError, match="has expired"):
            take(1)


@pytest.mark.usefixtures("events")
def test_a_stopped_consumer_fails_after_an_erasure(flink, paimon, db, data):
    consume_and_stop(flink, paimon, db, data, "1 hour")
    db.run(ERASE, PUBLISH)
    # If it went on, it would get the other rows again and never learn of the erased one.
    with pytest.raises(EngineError, match="OutOfRangeException"), flink.stream(paimon("s", CONSUMER)) as take:
        take(1)
