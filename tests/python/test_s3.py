"""A warehouse in S3, on a real SeaweedFS."""

import os
import shutil
from contextlib import closing

import psycopg2
import pyarrow as pa
import pytest
from adbc_driver_manager import Error
from deltalake import DeltaTable, QueryBuilder
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable
from pypaimon import CatalogFactory

from deployment import TOKEN
from harness import ANY_PORTS, Server, asofdb, rows, wait_until
from readers import read_with_pyiceberg, read_with_pypaimon
from traces import traces

ON_SQLITE = {"ASOFDB_CATALOG": ""}
SHOP = [
    "CREATE TABLE orders (id BIGINT NOT NULL, who VARCHAR, n INT) WITH ('event-id' = 'id', 'expose' = 'delta')",
    """CREATE STATE TABLE "per person" PRIMARY KEY (who)
       WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum') AS SELECT who, n FROM orders""",
    "INSERT INTO orders VALUES (1, 'anna', 5), (2, 'bo', 7)",
    "CALL system.publish()",
    "INSERT INTO orders VALUES (3, 'anna', 1), (4, 'zelda-erased', 2)",
    "CALL system.publish()",
]
TOTALS = 'SELECT who, n FROM "per person" ORDER BY who'
ERASE = "CALL system.erase(register => 'orders', predicate => 'id = 4', reason => 'asked')"


def sorted_rows(table: pa.Table, *columns: str) -> list[tuple]:
    return sorted(rows(table.select(columns)))


def refusal(deployment, name: str, *flags: str, **env: str) -> str:
    command = ["serve", "--data", deployment.folder / name, *ANY_PORTS, *flags]
    return asofdb(*command, status=1, env=deployment.env | env).stderr


def test_other_engines_read_the_bucket_with_no_server_running(deployment):
    server = deployment.start("writer")
    db = server.connect()
    db.run(*SHOP, "CALL system.compact('orders')", ERASE)
    location = db.about("orders", "location")
    assert location.startswith(f"{deployment.warehouse}/registers/")
    assert db.value('SELECT count(*) FROM "orders$snapshots"') >= 1
    server.stop()
    expected = [(1, "anna"), (2, "bo"), (3, "anna")]

    uri = deployment.database.replace("postgres:", "postgresql+psycopg2:")
    table = SqlCatalog("asofdb", uri=uri, **deployment.iceberg_settings).load_table("public.orders")
    assert sorted_rows(table.scan().to_arrow(), "id", "who") == expected

    options = {"AWS_ENDPOINT_URL": deployment.endpoint, "AWS_ALLOW_HTTP": "true"}
    delta = DeltaTable(location.partition("/metadata/")[0], storage_options=options)
    found = pa.table(QueryBuilder().register("t", delta).execute("SELECT * FROM t").read_all())
    assert sorted_rows(found, "id", "who") == expected

    keys = {"endpoint": deployment.endpoint, "accessKeyId": "test", "accessKeySecret": "test", "region": "us-east-1"}
    settings = {f"fs.s3.{name}": value for name, value in keys.items()} | {"fs.s3.path.style.access": "true"}
    state = CatalogFactory.create({"warehouse": f"{deployment.warehouse}/state"} | settings)
    builder = state.get_table("public.per~20person").new_read_builder()
    found = builder.new_read().to_arrow(builder.new_scan().plan().splits())
    assert sorted_rows(found, "who", "n") == [("anna", 6), ("bo", 7)]


def test_an_erasure_reaches_the_bucket_the_copies_and_the_catalogs_pages(deployment):
    server = deployment.start("writer")
    db = server.connect()
    db.run(*SHOP, "INSERT INTO orders VALUES (5, 'zelda-erased', 3)")

    def in_postgres():
        deployment.sql("CHECKPOINT")
        sql = """SELECT relname FROM pg_class WHERE relkind IN ('r', 't', 'i') AND oid >= 16384
                 AND position('zelda-erased' IN pg_read_binary_file(pg_relation_filepath(oid))) > 0"""
        return deployment.sql(sql)

    assert traces(deployment.download(), "zelda-erased")
    assert traces(server.data, "zelda-erased")
    assert in_postgres()
    with closing(psycopg2.connect(deployment.database)) as outsider, outsider.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT * FROM iceberg_tables")
        with pytest.raises(Error, match="An older transaction is open in PostgreSQL"):
            db.run(ERASE.replace("id = 4", "id >= 4"))
    wait_until(lambda: deployment.sql("SELECT erased_through > 0 FROM head") == [(True,)], "the erasure has finished")
    assert traces(deployment.download(), "zelda-erased") == traces(server.data, "zelda-erased") == in_postgres() == []
    assert db.rows(TOTALS) == [("anna", 6), ("bo", 7)]


def test_commits_go_on_while_s3_is_down_and_are_published_once_it_is_back(deployment):
    server = deployment.start("writer", **ON_SQLITE)
    db = server.connect()
    db.run(*SHOP, "ALTER TABLE orders SET ('freshness' = '1 second')")
    deployment.s3.stop()
    db.run("INSERT INTO orders VALUES (5, 'bo', 1), (1, 'anna', 5)")
    with pytest.raises(Error, match=f"Cannot publish.*{deployment.warehouse}"):
        db.run("CALL system.publish('orders')")
    with pytest.raises(Error, match="Cannot use s3://"):
        db.ingest("orders", pa.table({"id": range(100, 300_000)}), "append")

    server.kill()
    db = server.start("serve", env=deployment.env | ON_SQLITE).connect()
    db.run("INSERT INTO orders VALUES (6, 'bo', 1), (2, 'bo', 7)")
    assert db.rows(TOTALS) == [("anna", 6), ("bo", 9), ("zelda-erased", 2)]
    assert db.about("orders", "published_commit") < db.head()

    deployment.s3.start()
    wait_until(lambda: db.about("orders", "published_commit") == db.head(), "publishing has caught up")
    table = StaticTable.from_metadata(db.about("orders", "location"), deployment.iceberg_settings)
    assert sorted(table.scan().to_arrow()["id"].to_pylist()) == [1, 2, 3, 4, 5, 6]
    asofdb("verify", "--data", server.data)


def test_a_large_file_goes_up_in_parts_and_a_small_cache_still_serves_it(deployment):
    flags = ["--limit", "cache-bytes=1MiB"]
    server = deployment.start("writer", *flags)
    db, blobs = server.connect(), pa.table({"id": range(300), "blob": [os.urandom(64 << 10) for _ in range(300)]})
    db.ingest("blobs", blobs.to_reader(50))
    db.run(
        "CALL system.publish()", "CREATE TABLE small (id INT)", "INSERT INTO small VALUES (1)", "CALL system.publish()"
    )
    assert any("partNumber=3" in request for request in deployment.s3.requests)
    assert sum(path.stat().st_size for path in (server.data / "cache").rglob("*") if path.is_file()) < 1 << 20
    assert db.value("SELECT blob FROM blobs WHERE id = 299") == blobs["blob"][299].as_py()
    assert db.value("SELECT count(*) FROM blobs JOIN small USING (id)") == 1


def test_a_key_read_needs_s3_once_and_a_damaged_copy_is_fetched_again(deployment):
    server = deployment.start("writer")
    server.connect().run(*SHOP)
    server.stop()
    for path in (server.data / "cache/registers").rglob("*.parquet"):
        path.write_bytes(path.read_bytes()[::-1])
    shutil.rmtree(server.data / "cache/history")
    db = server.start("serve", env=deployment.env).connect()
    read = """SELECT n FROM "per person" WHERE who = 'anna'"""
    assert (db.value(read), db.value("SELECT sum(n) FROM orders")) == (6, 15)
    deployment.s3.stop()
    assert (db.value(read), db.value("SELECT sum(n) FROM orders")) == (6, 15)


def test_verify_looks_at_the_bucket_and_not_at_the_copies(deployment):
    server = deployment.start("writer")
    server.connect().run(*SHOP)
    name = next(name for name in deployment.objects("registers") if name.endswith(".parquet"))
    with deployment.files.open_output_stream(f"{deployment.prefix}/{name}") as file:
        file.write(b"something else")
    assert f"{deployment.warehouse}/{name}: it is damaged" in asofdb("verify", "--data", server.data, status=1).stderr


def test_versions_are_put_conditionally_and_litter_beyond_one_page_is_removed(deployment):
    server = deployment.start("writer", "--limit", "grace-period=1s")
    server.connect().run(*SHOP)
    versions = [text for text in deployment.s3.requests if text.startswith("PUT") and "/snapshot/snapshot-" in text]
    assert versions
    assert all("if-none-match: *" in text for text in versions)
    server.stop()
    for name in [*(f"{number}.{'ids' if number > 1000 else 'txt'}" for number in range(1010)), "last.parquet"]:
        with deployment.files.open_output_stream(f"{deployment.prefix}/staging/{name}") as file:
            file.write(b"litter")
    server.start("serve", "--limit", "grace-period=1s", env=deployment.env)
    wait_until(lambda: all(name.endswith(".txt") for name in deployment.objects("staging")), "the litter is gone")
    assert len(deployment.objects("staging")) == 1001


def test_a_backup_leaves_postgres_and_s3_and_a_restore_goes_back(deployment, tmp_path):
    server = deployment.start("writer")
    db = server.connect()
    db.run(*SHOP, "INSERT INTO orders VALUES (5, 'bo', 1)")
    head, totals = asofdb("backup", tmp_path / "backup", "--data", server.data).stdout, db.rows(TOTALS)
    assert (
        "holds a database"
        in asofdb("restore", tmp_path / "backup", "--data", tmp_path / "x", env=deployment.env, status=1).stderr
    )
    server.stop()
    deployment.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    assert (
        "another catalog"
        in asofdb("restore", tmp_path / "backup", "--data", tmp_path / "x", env=deployment.env, status=1).stderr
    )

    elsewhere = {"ASOFDB_WAREHOUSE": f"{deployment.warehouse}/again"}
    assert (
        asofdb("restore", tmp_path / "backup", "--data", tmp_path / "new", env=deployment.env | elsewhere).stdout
        == head
    )
    db = deployment.start("new", **elsewhere).connect()
    assert asofdb("verify", "--data", tmp_path / "new", "--token", TOKEN).stdout == head
    assert db.rows(TOTALS) == totals
    db.run("INSERT INTO orders VALUES (5, 'bo', 1), (6, 'bo', 1)", "CALL system.publish()")
    assert StaticTable.from_metadata(db.about("orders", "location"), deployment.iceberg_settings).scan().count() == 6

    with Server(tmp_path / "backup") as plain:
        db = plain.start(env={"ASOFDB_ADMIN_TOKEN": TOKEN}).connect()
        db.run("CALL system.publish()")
        assert read_with_pyiceberg(db.about("orders", "location")).num_rows == 5
        assert sorted_rows(read_with_pypaimon(db.about("per person", "location")), "who", "n") == totals


def test_a_restore_refuses_a_damaged_backup_and_goes_on_once_it_is_mended(server, db, tmp_path):
    db.run(*SHOP)
    head = asofdb("backup", tmp_path / "backup", "--data", server.data).stdout
    restore, file = (
        ["restore", tmp_path / "backup", "--data", tmp_path / "new"],
        next(tmp_path.glob("backup/**/history/*")),
    )
    whole = file.read_bytes()
    file.write_bytes(whole[::-1])
    assert f"{file}: it is damaged" in asofdb(*restore, status=1).stderr
    assert "has a warehouse" in asofdb("sql", "--data", tmp_path / "new", "-c", "SELECT 1", status=1).stderr
    file.write_bytes(whole)
    assert asofdb(*restore).stdout == asofdb("verify", "--data", tmp_path / "new").stdout == head
    assert "holds no backup" in asofdb("restore", tmp_path, "--data", tmp_path / "other", status=1).stderr


def test_a_catalog_opens_only_with_its_own_warehouse(deployment):
    server = deployment.start("writer")
    server.connect().run(*SHOP)
    server.stop()
    before = deployment.objects()
    for other in [f"{deployment.warehouse}-other", "", str(deployment.folder / "elsewhere")]:
        assert f"whose files are in {deployment.warehouse}" in refusal(deployment, "writer", ASOFDB_WAREHOUSE=other)
    assert "Give --catalog" in refusal(deployment, "writer", **ON_SQLITE)
    assert "the files of another catalog" in refusal(deployment, "second", **ON_SQLITE)
    assert deployment.objects() == before

    own = ON_SQLITE | {"ASOFDB_WAREHOUSE": f"{deployment.warehouse}-own"}
    deployment.start("third", **own).stop()
    assert f"are in {deployment.warehouse}-own" in refusal(deployment, "third", **own | {"ASOFDB_WAREHOUSE": ""})
    assert "asofdb restore" in refusal(deployment, "third")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"ASOFDB_WAREHOUSE": "gs://bucket"}, "--warehouse takes s3://"),
        ({"ASOFDB_WAREHOUSE": "s3:///folder"}, "write s3://BUCKET/FOLDER"),
        ({"ASOFDB_WAREHOUSE": "s3://no-such-bucket/a"}, "Cannot use s3://no-such-bucket/a"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "403"),
        ({"AWS_ACCESS_KEY_ID": ""}, "there are no credentials"),
        ({"ASOFDB_CATALOG": "mysql://asofdb:hunter2@127.0.0.1/a"}, "--catalog takes postgres://"),
    ],
)
def test_a_wrong_setting_is_named_and_no_password_is(deployment, env, message):
    printed = refusal(deployment, "writer", **env)
    assert message in printed
    assert "hunter2" not in printed
