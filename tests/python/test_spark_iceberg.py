"""Spark reads registers and exposed state through Iceberg's own library, in batch and as streams."""

import pyarrow as pa
import pytest

from engines import EngineError, Spark, running
from life import follow

EXPIRE = "CALL system.expire_snapshots(older_than => now())"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with running(Spark, tmp_path_factory.mktemp("spark"), ["spark", "spark-iceberg"]) as spark:
        yield spark


def attach(spark, server) -> str:
    settings = {"type": "rest", "uri": f"{server.http}/iceberg", "token": server.token, "cache-enabled": "false"}
    return spark.catalog("org.apache.iceberg.spark.SparkCatalog", settings) + ".public"


@pytest.fixture
def lake(spark, server):
    return attach(spark, server)


@pytest.fixture
def stream(spark, lake, db, tmp_path):
    """Gives the numbers that have come to the stream of some name since it last ran."""
    db.run("CREATE TABLE t (n INT)")
    return lambda name, **options: sorted(
        row[0]
        for row in spark.stream(
            tmp_path / name, "iceberg", f"{lake}.t", {key.replace("_", "-"): value for key, value in options.items()}
        )
    )


def publish_each(db, numbers: range) -> None:
    for number in numbers:
        db.run(f"INSERT INTO t VALUES ({number})", "CALL system.publish()")


def test_it_follows_a_register_and_state_through_their_life(spark, lake, db):
    def read(table, tag):
        return spark.rows(f"SELECT * FROM {lake}.{table}" + (f" VERSION AS OF '{tag}'" if tag else ""))

    follow(db, read, ["events", "latest"])


def test_a_stream_gets_every_row_or_an_error(db, stream):
    publish_each(db, range(1))
    assert stream("old") == stream("forgotten") == [0]
    publish_each(db, range(1, 40))
    assert stream("old") == list(range(1, 40))
    assert stream("new") == list(range(40))

    db.run("CALL system.create_tag('forty')", "INSERT INTO t VALUES (40)", "CALL system.compact()")
    assert stream("old") == [40]
    db.run(EXPIRE)
    assert stream("after expiry") == list(range(41))
    publish_each(db, range(41, 42))
    assert stream("after expiry") == [41]
    with pytest.raises(EngineError, match="expired"):
        stream("forgotten")

    db.run("CALL system.erase('t', 'n = 7', 'asked')")
    assert stream("after erasure") == [number for number in range(42) if number != 7]
    with pytest.raises(EngineError, match="expired"):
        stream("after expiry")


def test_a_stream_can_pass_over_a_retirement(spark, lake, db, stream):
    db.run("INSERT INTO t VALUES (0)")
    before = db.value("SELECT now()")
    publish_each(db, range(1, 2))
    assert stream("strict") == stream("lenient") == [0, 1]
    db.run(f"CALL system.retire_history('t', '{before.isoformat()}')")
    publish_each(db, range(2, 3))
    history = f"SELECT operation, parent_id IS NOT NULL FROM {lake}.t.snapshots ORDER BY committed_at"
    assert spark.rows(history)[-2:] == [("delete", True), ("append", True)]
    assert stream("lenient", streaming_skip_delete_snapshots=True) == [2]
    with pytest.raises(EngineError, match="Cannot process delete snapshot"):
        stream("strict")
    db.run(EXPIRE)
    assert stream("new") == [1, 2]


@pytest.mark.usefixtures("stream")
def test_it_reads_what_was_added_between_two_tags(spark, lake, db):
    def between(first: str, last: str) -> list[int]:
        ids = dict(spark.rows(f"SELECT name, snapshot_id FROM {lake}.t.refs"))
        view = spark.view("iceberg", f"{lake}.t", {"start-snapshot-id": ids[first], "end-snapshot-id": ids[last]})
        return [number for (number,) in spark.rows(f"SELECT n FROM {view} ORDER BY n")]

    for first, tag in [(0, "a"), (5, "c"), (10, "d")]:
        publish_each(db, range(first, first + 5))
        db.run(f"CALL system.create_tag('{tag}')")
    publish_each(db, range(15, 17))
    for step in ["SELECT 1", "CALL system.compact()", EXPIRE]:
        db.run(step)
        assert between("a", "c") == [5, 6, 7, 8, 9]
        assert between("a", "d") == list(range(5, 15))
        assert between("d", "main") == [15, 16]

    db.run(f"CALL system.create_tag('b', {db.value('SELECT _commit FROM t WHERE n = 6')})")
    assert (between("a", "b"), between("b", "c")) == ([5, 6], [7, 8, 9])
    db.run("CALL system.erase('t', 'n = 8', 'asked')")
    assert between("b", "d") == [7, 9, 10, 11, 12, 13, 14]
    db.run(
        f"CALL system.revert({db.value('SELECT _commit FROM t WHERE n = 5')}, 'wrong')", "CALL system.create_tag('e')"
    )
    assert between("a", "b") == [5, 6]
    with pytest.raises(EngineError, match="not a parent ancestor"):
        between("d", "e")


def test_a_stream_of_state_fails_where_rows_were_replaced(spark, lake, db, stream, tmp_path):
    db.run("CREATE MATERIALIZED VIEW total WITH ('expose' = 'iceberg') AS SELECT sum(n) AS n FROM t")
    publish_each(db, range(1, 3))
    with pytest.raises(EngineError, match="Cannot process overwrite snapshot"):
        spark.stream(tmp_path / "state", "iceberg", f"{lake}.total")
    assert stream("events") == [1, 2]


def test_names_and_comments_arrive(spark, lake, db):
    names = ["_file", "_partition", "_deleted", "_deleted_", "_pos", "_spec_id", "_row_id", "_FILE_"]
    columns = ", ".join(f'{place} AS "{name}"' for place, name in enumerate(names))
    db.run(
        f'CREATE TABLE "a+b c" AS SELECT {columns}',
        "CALL system.publish()",
        """COMMENT ON TABLE "a+b c" IS 'What it is'""",
        """COMMENT ON COLUMN "a+b c"._file IS 'Which file'""",
        "CALL system.publish()",
    )
    assert spark.rows(f"SELECT * FROM {lake}.`a+b c`")[0][:8] == tuple(range(8))
    described = spark.rows(f"DESCRIBE EXTENDED {lake}.`a+b c`")
    assert [row[0] for row in described[:4]] == ["_file__", "_partition_", "_deleted__", "_deleted_"]
    assert described[0][2] == "Which file"
    assert ("Comment", "What it is", "") in described


def test_an_older_iceberg_reads_every_encoding_with_no_setting(server, db, tmp_path):
    db.ingest("t", pa.table({"n": range(0, 600_000, 3)}))
    db.run("CALL system.publish()")
    with running(Spark, tmp_path, ["spark", "spark-iceberg-old"]) as spark:
        total = f"SELECT sum(n), sum(_seq) FROM {attach(spark, server)}.t"
        assert spark.rows(total) == db.rows("SELECT sum(n), sum(_seq) FROM t")
