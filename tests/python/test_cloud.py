"""A warehouse in S3, in Azure and in Google Cloud. stores.py has what stands in for each."""

import base64
import os
import re
import shutil
from contextlib import closing
from urllib.parse import unquote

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
from readers import read_with_hudi, read_with_pyiceberg, read_with_pypaimon
from stores import STORES
from traces import traces

ON_SQLITE = {"ASOFDB_CATALOG": ""}
SHOP = [
    "CREATE TABLE orders (id BIGINT NOT NULL, who VARCHAR, n INT) WITH ('event-id' = 'id', 'expose' = 'delta,hudi')",
    """CREATE STATE TABLE "per person" PRIMARY KEY (who)
       WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum', 'expose' = 'iceberg,delta')
       AS SELECT who, n FROM orders""",
    "INSERT INTO orders VALUES (1, 'anna', 5), (2, 'bo', 7)",
    "CALL system.publish()",
    "INSERT INTO orders VALUES (3, 'anna', 1), (4, 'zelda-erased', 2)",
    "CALL system.publish()",
]
TOTALS = 'SELECT who, n FROM "per person" ORDER BY who'
ERASE = "CALL system.erase(register => 'orders', predicate => 'id = 4', reason => 'asked')"


def on(*stores: str):
    return pytest.mark.parametrize("deployment", stores, indirect=True)


everywhere = on(*STORES)


def sorted_rows(table: pa.Table, *columns: str) -> list[tuple]:
    return sorted(rows(table.select(columns)))


def refusal(deployment, name: str, *flags: str, **env: str) -> str:
    command = ["serve", "--data", deployment.folder / name, *ANY_PORTS, *flags]
    return asofdb(*command, status=1, env=deployment.env | env).stderr


def folder_of(deployment, under: str, table: str) -> str:
    [folder] = {name.split("/")[1] for name in deployment.objects(under) if f"-{table}" in name.split("/")[1]}
    return f"{under}/{folder}"


def read_delta(deployment, folder: str) -> pa.Table:
    store = deployment.store
    delta = DeltaTable(f"{store.delta_location}/{folder}", storage_options=store.delta_settings)
    return pa.table(QueryBuilder().register("t", delta).execute("SELECT * FROM t").read_all())


@everywhere
def test_other_engines_read_the_bucket_with_no_server_running(deployment):
    server, store = deployment.start("writer"), deployment.store
    db = server.connect()
    db.run(*SHOP, "CALL system.compact('orders')", ERASE)
    assert db.about("orders", "location").startswith(f"{store.location}/registers/")
    assert db.value('SELECT count(*) FROM "orders$snapshots"') >= 1
    server.stop()
    expected, totals = [(1, "anna"), (2, "bo"), (3, "anna")], [("anna", 6), ("bo", 7)]
    orders, exposed = folder_of(deployment, "registers", "orders"), folder_of(deployment, "exposed", "per")

    uri = deployment.database.replace("postgres:", "postgresql+psycopg2:")
    catalog = SqlCatalog("asofdb", uri=uri, **store.iceberg_settings)
    assert sorted_rows(catalog.load_table("public.orders").scan().to_arrow(), "id", "who") == expected
    table = catalog.load_table("public.per person")
    assert table.location() == f"{store.location}/{exposed}"
    assert sorted_rows(table.scan().to_arrow(), "who", "n") == totals

    assert sorted_rows(read_delta(deployment, orders), "id", "who") == expected
    assert sorted_rows(read_delta(deployment, exposed), "who", "n") == totals

    copy = deployment.download()
    assert sorted_rows(read_with_hudi(copy / orders), "id", "who") == expected

    settings = {"warehouse": str(copy / "state")}
    if deployment.kind == "s3":
        keys = {"endpoint": store.endpoint, "accessKeyId": "test", "accessKeySecret": "test", "region": "us-east-1"}
        settings = {f"fs.s3.{name}": value for name, value in keys.items()} | {"fs.s3.path.style.access": "true"}
        settings["warehouse"] = f"{store.location}/state"
    builder = CatalogFactory.create(settings).get_table("public.per~20person").new_read_builder()
    found = builder.new_read().to_arrow(builder.new_scan().plan().splits())
    assert sorted_rows(found, "who", "n") == totals


@everywhere
def test_a_register_that_gets_hudi_later_has_its_files_copied_and_an_erasure_takes_the_copies(deployment):
    server = deployment.start("writer")
    db = server.connect()
    db.run(SHOP[0].replace("delta,hudi", "delta"), *SHOP[1:])
    db.run("ALTER TABLE orders SET ('expose' = 'delta,hudi')", "CALL system.publish()")
    assert any("-copy-source: " in request for request in deployment.storage.requests)
    orders = folder_of(deployment, "registers", "orders")

    def check(ids: list[int]) -> None:
        iceberg = StaticTable.from_metadata(db.about("orders", "location"), deployment.store.iceberg_settings)
        hudi = read_with_hudi(deployment.download() / orders)
        for table in [hudi, read_delta(deployment, orders), iceberg.scan().to_arrow()]:
            assert sorted(table["id"].to_pylist()) == ids
        asofdb("verify", "--data", server.data)

    check([1, 2, 3, 4])
    db.run(ERASE)
    assert traces(deployment.download(), "zelda-erased") == traces(server.data, "zelda-erased") == []
    check([1, 2, 3])


@everywhere
def test_an_erasure_reaches_the_bucket_the_copies_and_the_catalogs_pages(deployment):
    server = deployment.start("writer")
    db = server.connect()
    db.run(*SHOP, "INSERT INTO orders VALUES (5, 'zelda-erased', 3)")

    def in_postgres():
        deployment.sql("CHECKPOINT")
        sql = """SELECT relname FROM pg_class WHERE relkind IN ('r', 't', 'i') AND oid >= 16384
                 AND position('zelda-erased' IN pg_read_binary_file(pg_relation_filepath(oid))) > 0"""
        return deployment.sql(sql)

    holders = {path.partition("/")[0] for path in traces(deployment.download(), "zelda-erased")}
    assert holders >= {"registers", "state", "exposed"}
    assert traces(server.data, "zelda-erased")
    assert in_postgres()
    with closing(psycopg2.connect(deployment.database)) as outsider, outsider.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT * FROM iceberg_tables")
        with pytest.raises(Error, match="An older transaction is open in PostgreSQL"):
            db.run(ERASE.replace("id = 4", "id >= 4"))
    wait_until(lambda: deployment.sql("SELECT erased_through > 0 FROM head") == [(True,)], "the erasure has finished")
    assert traces(deployment.download(), "zelda-erased") == traces(server.data, "zelda-erased") == in_postgres() == []
    assert db.rows(TOTALS) == [("anna", 6), ("bo", 7)]


@everywhere
def test_commits_go_on_while_the_store_is_down_and_are_published_once_it_is_back(deployment):
    server = deployment.start("writer", **ON_SQLITE)
    db = server.connect()
    db.run(*SHOP, "ALTER TABLE orders SET ('freshness' = '1 second')")
    deployment.storage.stop()
    db.run("INSERT INTO orders VALUES (5, 'bo', 1), (1, 'anna', 5)")
    with pytest.raises(Error, match=f"Cannot publish.*{deployment.store.location}"):
        db.run("CALL system.publish('orders')")
    with pytest.raises(Error, match=f"Cannot use {deployment.store.location}"):
        db.ingest("orders", pa.table({"id": range(100, 300_000)}), "append")

    server.kill()
    db = server.start("serve", env=deployment.env | ON_SQLITE).connect()
    db.run("INSERT INTO orders VALUES (6, 'bo', 1), (2, 'bo', 7)")
    assert db.rows(TOTALS) == [("anna", 6), ("bo", 9), ("zelda-erased", 2)]
    assert db.about("orders", "published_commit") < db.head()

    deployment.storage.start()
    wait_until(lambda: db.about("orders", "published_commit") == db.head(), "publishing has caught up")
    table = StaticTable.from_metadata(db.about("orders", "location"), deployment.store.iceberg_settings)
    assert sorted(table.scan().to_arrow()["id"].to_pylist()) == [1, 2, 3, 4, 5, 6]
    asofdb("verify", "--data", server.data)


@everywhere
def test_a_large_file_goes_up_in_parts_and_a_small_cache_still_serves_it(deployment):
    flags = ["--limit", "cache-bytes=1MiB"]
    server = deployment.start("writer", *flags)
    db, blobs = server.connect(), pa.table({"id": range(300), "blob": [os.urandom(64 << 10) for _ in range(300)]})
    db.ingest("blobs", blobs.to_reader(50))
    db.run(
        "CALL system.publish()", "CREATE TABLE small (id INT)", "INSERT INTO small VALUES (1)", "CALL system.publish()"
    )
    assert len({text.split()[1] for text in deployment.storage.requests if deployment.store.part in text}) >= 3
    assert sum(path.stat().st_size for path in (server.data / "cache").rglob("*") if path.is_file()) < 1 << 20
    assert db.value("SELECT blob FROM blobs WHERE id = 299") == blobs["blob"][299].as_py()
    assert db.value("SELECT count(*) FROM blobs JOIN small USING (id)") == 1


@everywhere
def test_a_key_read_needs_the_store_once_and_a_damaged_copy_is_fetched_again(deployment):
    server = deployment.start("writer")
    server.connect().run(*SHOP)
    server.stop()
    for path in (server.data / "cache/registers").rglob("*.parquet"):
        path.write_bytes(path.read_bytes()[::-1])
    shutil.rmtree(server.data / "cache/history")
    db = server.start("serve", env=deployment.env).connect()
    read = """SELECT n FROM "per person" WHERE who = 'anna'"""
    assert (db.value(read), db.value("SELECT sum(n) FROM orders")) == (6, 15)
    deployment.storage.stop()
    assert (db.value(read), db.value("SELECT sum(n) FROM orders")) == (6, 15)


@everywhere
def test_verify_looks_at_the_bucket_and_not_at_the_copies(deployment):
    server = deployment.start("writer")
    server.connect().run(*SHOP)
    name = next(name for name in deployment.objects("registers") if name.endswith(".parquet"))
    deployment.store.write(name, b"something else")
    assert (
        f"{deployment.store.location}/{name}: it is damaged" in asofdb("verify", "--data", server.data, status=1).stderr
    )


@everywhere
def test_versions_are_put_conditionally_and_litter_beyond_one_page_is_removed(deployment):
    server = deployment.start("writer", "--limit", "grace-period=1s")
    server.connect().run(*SHOP)
    puts = [unquote(text) for text in deployment.storage.requests if text.startswith("PUT")]
    versions = [text for text in puts if "/snapshot/snapshot-" in text]
    assert versions
    assert all(deployment.store.only_if_new in text for text in versions)
    server.stop()
    for name in [*(f"{number}.{'ids' if number > 1000 else 'txt'}" for number in range(1010)), "last.parquet"]:
        deployment.store.write(f"staging/{name}", b"litter")
    server.start("serve", "--limit", "grace-period=1s", env=deployment.env)
    wait_until(lambda: all(name.endswith(".txt") for name in deployment.objects("staging")), "the litter is gone")
    assert len(deployment.objects("staging")) == 1001


@everywhere
def test_a_backup_leaves_postgres_and_the_bucket_and_a_restore_goes_back(deployment, tmp_path):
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
    assert (
        StaticTable.from_metadata(db.about("orders", "location"), deployment.store.iceberg_settings).scan().count() == 6
    )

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


@everywhere
def test_a_catalog_opens_only_with_its_own_warehouse(deployment):
    server = deployment.start("writer")
    server.connect().run(*SHOP)
    server.stop()
    before = deployment.objects()
    for other in [f"{deployment.warehouse}-other", "", str(deployment.folder / "elsewhere")]:
        assert f"whose files are in {deployment.store.location}" in refusal(
            deployment, "writer", ASOFDB_WAREHOUSE=other
        )
    assert "Give --catalog" in refusal(deployment, "writer", **ON_SQLITE)
    assert "the files of another catalog" in refusal(deployment, "second", **ON_SQLITE)
    assert deployment.objects() == before

    own = ON_SQLITE | {"ASOFDB_WAREHOUSE": f"{deployment.warehouse}-own"}
    deployment.start("third", **own).stop()
    assert f"are in {deployment.store.location}-own" in refusal(deployment, "third", **own | {"ASOFDB_WAREHOUSE": ""})
    assert "asofdb restore" in refusal(deployment, "third")


@everywhere
def test_the_warehouse_that_a_refusal_names_can_be_given_to_the_flag(deployment):
    deployment.start("writer").stop()
    printed = refusal(deployment, "writer", ASOFDB_WAREHOUSE=f"{deployment.warehouse}-other")
    [named] = re.findall(r"whose files are in (\S+)\. Check --warehouse", printed)
    assert deployment.start("writer", ASOFDB_WAREHOUSE=named).connect().value("SELECT 1") == 1


@pytest.mark.parametrize(
    ("deployment", "env", "message"),
    [
        ("s3", {"ASOFDB_WAREHOUSE": "ftp://bucket"}, "--warehouse takes s3://"),
        ("s3", {"ASOFDB_WAREHOUSE": "s3:///folder"}, "write s3://BUCKET/FOLDER"),
        ("s3", {"ASOFDB_WAREHOUSE": "s3://no-such-bucket/a"}, "Cannot use s3://no-such-bucket/a"),
        ("s3", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "403"),
        ("s3", {"AWS_ACCESS_KEY_ID": ""}, "there are no credentials"),
        ("s3", {"ASOFDB_CATALOG": "mysql://asofdb:hunter2@127.0.0.1/a"}, "--catalog takes postgres://"),
        ("azure", {"ASOFDB_WAREHOUSE": "az:///folder"}, "write az://"),
        ("azure", {"ASOFDB_WAREHOUSE": "az://no-such-container/a"}, "Cannot use abfss://no-such-container@"),
        ("azure", {"AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"wrong").decode()}, "403"),
        ("azure", {"AZURE_STORAGE_ACCOUNT_KEY": "hunter2!"}, "Cannot use az://"),
        ("google", {"ASOFDB_WAREHOUSE": "gs:///folder"}, "write gs://BUCKET/FOLDER"),
        ("google", {"ASOFDB_WAREHOUSE": "gs://no-such-bucket/a"}, "Cannot use gs://no-such-bucket/a"),
        ("google", {"GOOGLE_SERVICE_ACCOUNT_KEY": '{"private_key": "hunter2"}'}, "Cannot use gs://"),
    ],
    indirect=["deployment"],
)
def test_a_wrong_setting_is_named_and_no_password_is(deployment, env, message):
    printed = refusal(deployment, "writer", **env)
    assert message in printed
    assert "hunter2" not in printed
