"""Spark reads registers and exposed state through Delta's own library."""

import pytest

from engines import EngineError, Spark, running
from harness import asofdb
from life import follow
from readers import exposed_folder, register_folder

SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",
}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with running(Spark, tmp_path_factory.mktemp("spark"), ["spark", "spark-delta"], SETTINGS) as spark:
        yield spark


def test_it_follows_a_register_and_state_through_their_life(spark, db, data):
    def read(table, _):
        folder = (register_folder if table == "events" else exposed_folder)(data, table)
        return spark.rows(f"SELECT * FROM delta.`{folder}`")

    follow(db, read, ["events", "latest"], has_tags=False, expose="delta")


def test_a_stream_gets_every_row_across_compactions_and_checkpoints(spark, db, data, tmp_path):
    db.run("CREATE TABLE t WITH ('expose' = 'delta') AS SELECT 0 AS n", "CALL system.publish()")

    def stream(name):
        return sorted(row[0] for row in spark.stream(tmp_path / name, "delta", register_folder(data, "t")))

    assert stream("old") == [0]
    for number in range(1, 25):
        db.run(f"INSERT INTO t VALUES ({number})", "CALL system.compact()")
    assert (stream("old"), stream("new")) == (list(range(1, 25)), list(range(25)))
    db.run("CALL system.erase('t', 'n = 7', 'asked')")
    with pytest.raises(EngineError, match="Detected a data update"):
        stream("old")


def test_it_reads_comments_and_refuses_to_write(spark, db, data):
    db.run(
        "CREATE TABLE t WITH ('expose' = 'delta') AS SELECT 1 AS n",
        "COMMENT ON TABLE t IS 'What it is'",
        "COMMENT ON COLUMN t.n IS 'How many'",
        "CALL system.publish()",
    )
    table = f"delta.`{register_folder(data, 't')}`"
    assert spark.rows(f"DESCRIBE {table}")[0][2] == "How many"
    assert spark.rows(f"DESCRIBE DETAIL {table}")[0][3] == "What it is"
    for write in [
        f"VACUUM {table} RETAIN 0 HOURS",
        f"DELETE FROM {table}",
        f"INSERT INTO {table} SELECT * FROM {table}",
    ]:
        with pytest.raises(EngineError, match=r"(?i)asofdbWritesOnly"):
            spark.rows(write)
    asofdb("verify", "--data", data)


def test_it_reads_old_dates_with_no_setting(spark, db, data):
    old = "DATE '0001-01-01' AS day, TIMESTAMPTZ '1899-12-30 00:00:00Z' AS at"
    db.run(f"CREATE TABLE t WITH ('expose' = 'delta') AS SELECT {old}", "CALL system.publish()")
    found = spark.rows(f"SELECT string(day), unix_seconds(at) FROM delta.`{register_folder(data, 't')}`")
    assert [tuple(row) for row in found] == [("0001-01-01", -2209161600)]
