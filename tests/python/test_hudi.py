"""A register as a Hudi table, read by Spark and by hudi-rs."""

import shutil

import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from engines import Spark, published, running
from harness import Server, asofdb, rows, wait_until
from life import follow
from readers import read_with_deltalake, read_with_hudi, read_with_pyiceberg, register_folder
from traces import traces

SETTINGS = {
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with running(Spark, tmp_path_factory.mktemp("spark"), ["spark", "spark-hudi"], SETTINGS) as spark:
        yield spark


def numbers(data) -> list[int]:
    return sorted(read_with_hudi(register_folder(data, "t"))["n"].to_pylist())


def test_spark_follows_a_register_through_its_life(spark, db, data):
    def read(table, _):
        return spark.rows(f"SELECT * FROM {spark.view('hudi', register_folder(data, table))}")

    follow(db, read, ["events"], has_tags=False, expose="hudi", renames=False)


def test_spark_reads_old_dates_with_no_setting(spark, db, data):
    old = "DATE '0001-01-01' AS day, TIMESTAMPTZ '1899-12-30 00:00:00Z' AS at"
    db.run(f"CREATE TABLE t WITH ('expose' = 'hudi') AS SELECT {old}", "CALL system.publish()")
    found = spark.rows(f"SELECT string(day), unix_seconds(at) FROM {spark.view('hudi', register_folder(data, 't'))}")
    assert [tuple(row) for row in found] == [("0001-01-01", -2209161600)]


def test_hudi_rs_follows_a_register_through_its_life(db, data):
    def read(table, _):
        return published(rows(read_with_hudi(register_folder(data, table))))

    # It has no TIMESTAMP without a zone.
    follow(db, read, ["events"], has_tags=False, expose="delta,hudi", renames=False, without="wall")


def test_files_from_before_get_new_names_and_all_formats_share_them(spark, db, data):
    db.run("CREATE TABLE t WITH ('expose' = 'delta') AS SELECT 1 AS n", "CALL system.create_tag('one')")
    db.run("INSERT INTO t VALUES (2)", "CALL system.publish()", "COMMENT ON COLUMN t.n IS 'How many'")
    db.run("ALTER TABLE t SET ('expose' = 'hudi, delta')", "INSERT INTO t VALUES (3)", "CALL system.publish()")
    folder, location = register_folder(data, "t"), db.about("t", "location")
    assert "'expose' = 'delta,hudi'" in db.rows("SHOW CREATE TABLE t")[0][-1]
    assert numbers(data) == sorted(read_with_deltalake(folder)["n"].to_pylist()) == [1, 2, 3]
    assert read_with_pyiceberg(location).num_rows == 3
    assert spark.rows(f"DESCRIBE {spark.view('hudi', folder)}")[0] == ("n", "bigint", "How many")
    assert len({path.stat().st_ino for path in folder.rglob("*.parquet") if "_delta_log" not in path.parts}) == 3
    asofdb("verify", "--data", data)

    db.run("ALTER TABLE t SET ('expose' = 'none')", "INSERT INTO t VALUES (4)", "CALL system.publish()")
    assert not list(folder.glob(".hoodie*"))
    db.run("CALL system.compact()", "ALTER TABLE t SET ('expose' = 'hudi')", "CALL system.publish()")
    assert numbers(data) == [1, 2, 3, 4]


def test_old_files_and_commits_go_and_an_erasure_leaves_nothing(data):
    with Server(data) as server:
        db = server.start("serve", "--limit", "grace-period=1s").connect()
        db.run("CREATE TABLE t (n INT, who VARCHAR) WITH ('expose' = 'hudi')")
        for number in range(12):
            db.run(f"INSERT INTO t VALUES ({number}, 'person-{number}-here')", "CALL system.publish()")
        db.run("CALL system.compact()", f"CALL system.revert({db.head() - 1}, 'wrong')")
        folder, expected = register_folder(data, "t"), [*range(10), 11]
        wait_until(lambda: len(list(folder.glob("*.parquet"))) == 3, "the replaced files are gone")
        assert numbers(data) == expected
        db.run("CALL system.erase('t', 'n IN (3, 10)', 'asked')", "CALL system.publish()")
        assert traces(data, "person-3-here") == traces(data, "person-10-here") == []
        assert numbers(data) == [number for number in expected if number != 3]
        assert len(list(folder.glob(".hoodie/*commit"))) <= 4


@pytest.mark.parametrize("loss", ["all", "newest", "damaged"])
def test_a_timeline_that_a_crash_left_behind_or_that_is_damaged_is_made_good(server, db, data, loss):
    db.run("CREATE TABLE t WITH ('expose' = 'hudi') AS SELECT 1 AS n", "CALL system.publish()")
    db.run("INSERT INTO t VALUES (2)", "CALL system.compact()")
    server.kill()
    timeline = register_folder(data, "t") / ".hoodie"
    newest = max(timeline.glob("*commit"))
    {"all": lambda: shutil.rmtree(timeline), "newest": newest.unlink, "damaged": lambda: newest.write_text("{")}[loss]()
    server.start()
    assert numbers(data) == [1, 2]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("RENAME n TO m", "is renamed or converted"),
        ("ALTER n TYPE VARCHAR", "is renamed or converted"),
        ("DROP spare, ADD spare INT", "used before"),
        ("ALTER n TYPE BIGINT", "is widened"),
        ('ADD "a b" INT', "not all letters"),
        ("ADD _hoodie_record_key INT", "Hudi's own names"),
        ("ADD sizes MAP(INT, INT)", "keys are not text"),
    ],
)
def test_a_change_that_hudi_cannot_show_is_refused(db, change, why):
    db.run("CREATE TABLE t (n INT, spare INT) WITH ('expose' = 'hudi')")
    with pytest.raises(Error, match=f"{why}.*Hudi cannot show"):
        db.run(f"ALTER TABLE t {change}")
    db.run("ALTER TABLE t SET ('expose' = 'none')", f"ALTER TABLE t {change}")
    with pytest.raises(Error, match=why):
        db.run("ALTER TABLE t SET ('expose' = 'hudi')")


def test_a_large_load_is_read(spark, db, data):
    db.run("CREATE TABLE t (n BIGINT) WITH ('expose' = 'hudi')")
    db.ingest("t", pa.table({"n": range(300_000)}), "append")
    db.run("CALL system.publish()")
    view = spark.view("hudi", register_folder(data, "t"))
    assert spark.rows(f"SELECT count(*), sum(n), max(_seq) FROM {view} WHERE n >= 100") == db.rows(
        "SELECT count(*), sum(n), max(_seq) FROM t WHERE n >= 100"
    )
    assert numbers(data) == list(range(300_000))
