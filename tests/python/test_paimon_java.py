"""Paimon's own library reads state tables: by itself, in Spark and for Hive."""

from decimal import Decimal
from itertools import combinations

import pytest

from engines import Hive, Paimon, Spark, published, running
from life import follow, in_order

PUBLISH = "CALL system.publish()"
STATE = "CREATE OR REPLACE STATE TABLE s PRIMARY KEY (id) AS SELECT {} FROM t"


@pytest.fixture(scope="module")
def paimon(tmp_path_factory):
    with running(Paimon, tmp_path_factory.mktemp("paimon"), ["paimon"]) as paimon:
        yield paimon


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    extensions = {"spark.sql.extensions": "org.apache.paimon.spark.extensions.PaimonSparkSessionExtensions"}
    with running(Spark, tmp_path_factory.mktemp("spark"), ["spark", "spark-paimon"], extensions) as spark:
        yield spark


@pytest.fixture
def warehouse(data):
    return data / "warehouse/state"


@pytest.fixture
def state(db, warehouse):
    """The folder of the state table `s`, which has two rows."""
    db.run("CREATE TABLE t (id INT, n INT)", "INSERT INTO t VALUES (1, 10), (2, 20)", STATE.format("id, n"), PUBLISH)
    return warehouse / "public.db/s"


def test_it_follows_state_through_its_life(paimon, warehouse, db):
    def read(table, tag):
        return paimon.open(warehouse, f"public.{table}")[0](tag and {"scan.tag-name": tag})

    follow(db, read, ["latest"])


@pytest.mark.usefixtures("state")
def test_an_open_table_reads_values_whose_type_has_changed(paimon, warehouse, db):
    read, *_ = paimon.open(warehouse, "public.s")
    rows = read()
    assert rows == [(1, 10), (2, 20)]
    for key, kind in enumerate(["BIGINT", "DECIMAL(20,0)", "VARCHAR"], 3):
        db.run(STATE.format(f"id, n::{kind} AS n"), f"INSERT INTO t VALUES ({key}, {key}0)", PUBLISH)
        rows.append((key, key * 10))
        assert read() == rows, kind
        assert paimon.open(warehouse, "public.s")[0]() == db.rows("FROM s ORDER BY id")


@pytest.mark.parametrize(
    "ending",
    [["CALL system.erase('t', 'id = 1', 'asked')"], ["DROP TABLE s", STATE.format("id, -n AS n")]],
    ids=["erasure", "drop"],
)
def test_no_snapshot_number_is_used_again(paimon, warehouse, db, state, ending):
    def numbers() -> list[int]:
        return [int(path.name.removeprefix("snapshot-")) for path in state.glob("snapshot/snapshot-*")]

    read, *_ = paimon.open(warehouse, "public.s")
    assert read() == [(1, 10), (2, 20)]
    before = numbers()
    db.run(*ending, PUBLISH)
    assert min(numbers()) > max(before)
    assert read() == db.rows("FROM s ORDER BY id")
    db.run("INSERT INTO t VALUES (2, 21), (3, 30)", PUBLISH)
    assert read() == db.rows("FROM s ORDER BY id")


@pytest.mark.parametrize("key", ["id", 'rowkind, "_LEVEL", "_ROW_ID"'])
def test_names_that_paimon_keeps_for_itself_get_an_underscore(paimon, warehouse, db, key):
    db.run(
        "CREATE TABLE t (id INT, n INT)",
        f"""CREATE STATE TABLE s PRIMARY KEY ({key})
            AS SELECT id, 'kind ' || id AS rowkind, id + 10 AS "_LEVEL", id + 20 AS "_ROW_ID", n FROM t""",
    )
    db.run("INSERT INTO t VALUES (1, 1), (2, 2)", PUBLISH, "INSERT INTO t VALUES (2, 3)", PUBLISH)
    read, names, *_ = paimon.open(warehouse, "public.s")
    assert names == ["id", "rowkind_", "_LEVEL_", "_ROW_ID_", "n"]
    assert read() == [(1, "kind 1", 11, 21, 1), (2, "kind 2", 12, 22, 3)]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("DECIMAL(1,0)", [Decimal(digit) for digit in range(-9, 10, 2)]),
        ("TIME", ["00:00:00", *(f"09:14:00.12345{digit}" for digit in range(9))]),
    ],
)
def test_a_key_of_a_type_that_is_published_as_another_is_found_in_its_bucket(paimon, warehouse, db, kind, keys):
    db.run(f"CREATE TABLE t (id {kind}, n INT)")
    db.run("CREATE STATE TABLE s PRIMARY KEY (id) WITH ('bucket' = '4') AS SELECT id, n FROM t")
    for n in range(2):
        db.run("INSERT INTO t VALUES " + ", ".join(f"('{key}', {n})" for key in keys), PUBLISH)
    assert len(list(warehouse.glob("public.db/s/bucket-*"))) > 1
    read, *_ = paimon.open(warehouse, "public.s")
    assert sorted(read()) == published(db.rows("FROM s ORDER BY id")) == [(key, 1) for key in keys]
    assert [read({"key": key}) for key in keys] == [[(key, 1)] for key in keys]


@pytest.mark.usefixtures("state")
def test_an_incremental_read_works_between_any_two_tags(paimon, warehouse, db):
    db.run("CALL system.create_tag('at_2')")
    commits = {}
    for key in 3, 4, 5:
        db.run(f"INSERT INTO t VALUES ({key}, 0)")
        commits[key] = db.head()
    db.run(PUBLISH, "CALL system.create_tag('at_5')")
    db.run(*[f"CALL system.create_tag('at_{key}', {commits[key]})" for key in (4, 3)])
    for change in PUBLISH, "CALL system.erase('t', 'id = 1', 'asked')":
        db.run(change, PUBLISH)
        read, *_ = paimon.open(warehouse, "public.s")
        for first, last in combinations(range(2, 6), 2):
            found = read({"incremental-between": f"at_{first},at_{last}"})
            assert sorted(found) == [(key, 0) for key in range(first + 1, last + 1)], (change, first, last)


def test_comments_arrive(paimon, warehouse, db):
    def comments():
        db.run(PUBLISH)
        return paimon.open(warehouse, "public.s")[2:]

    db.run("CREATE TABLE t (id INT, n INT)", "INSERT INTO t VALUES (1, 10)", STATE.format("id, n"))
    db.run("COMMENT ON TABLE s IS 'What it is'", "COMMENT ON COLUMN s.id IS 'Which one'")
    assert comments() == (["Which one", None], "What it is")
    db.run("COMMENT ON TABLE s IS 'What it became'", "COMMENT ON COLUMN s.n IS 'How many'")
    assert comments() == (["Which one", "How many"], "What it became")
    db.run("COMMENT ON TABLE s IS NULL", "COMMENT ON COLUMN s.id IS NULL")
    assert comments() == ([None, "How many"], "")


def test_spark_follows_state_through_its_life(spark, warehouse, db, tmp_path):
    settings = {"warehouse": warehouse.as_uri(), "cache-enabled": "false"}
    lake = spark.catalog("org.apache.paimon.spark.SparkCatalog", settings)

    # Paimon 0.9 takes a struct of NULLs for NULL, also in a table that it wrote itself.
    own = spark.catalog("org.apache.paimon.spark.SparkCatalog", {"warehouse": (tmp_path / "own").as_uri()})
    spark.rows(f"CREATE TABLE {own}.default.t (pair STRUCT<x: INT>) TBLPROPERTIES ('file.format' = 'parquet')")
    spark.rows(f"INSERT INTO {own}.default.t VALUES (named_struct('x', NULL))")
    assert spark.rows(f"SELECT * FROM {own}.default.t") == [(None,)]

    def read(table, tag):
        rows = spark.rows(f"SELECT * FROM {lake}.public.{table}" + (f" VERSION AS OF '{tag}'" if tag else ""))
        # The samples have such a struct wherever `flag` is false.
        return [(*row[:16], row[16] or (None, None), *row[17:]) if row[1] is False else row for row in rows]

    follow(db, read, ["latest"])


def test_spark_streams_the_changelog(spark, db, state, tmp_path):
    def changes():
        return spark.stream(tmp_path / "checkpoint", "paimon", state, {"read.changelog": "true"})

    assert changes() == [("+I", 1, 10), ("+I", 2, 20)]
    db.run("INSERT INTO t VALUES (2, 21)", "CALL system.compact()", "INSERT INTO t VALUES (3, 30)", PUBLISH)
    assert changes() == [("-U", 2, 20), ("+U", 2, 21), ("+I", 3, 30)]


def test_hive_follows_state_through_its_life(warehouse, db, tmp_path):
    with running(Hive, tmp_path, ["paimon-hive"]) as hive:

        def read(table, tag):
            return hive.read(warehouse / "public.db" / table, tag and {"paimon.scan.tag-name": tag})

        # The SerDe takes the latest schema, so it reads only a tag that has the same columns.
        follow(db, read, ["latest"], has_tags=False)
        assert in_order(read("latest", "second")) == in_order(published(db.rows("FROM latest VERSION AS OF 'second'")))
