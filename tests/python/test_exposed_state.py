"""State as an Iceberg and a Delta table."""

from random import Random

import pyarrow as pa
import pytest
from adbc_driver_manager import Error
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import NoSuchTableError

from engines import published
from harness import Server, asofdb, rows, wait_until
from life import follow
from readers import (
    PaimonFolder,
    exposed_folder,
    open_catalog,
    read_delta_with_duckdb,
    read_with_deltalake,
    read_with_duckdb,
    read_with_pypaimon,
)
from traces import traces

BOTH = "'expose' = 'iceberg,delta'"
KEYED = f"""BEGIN; CREATE TABLE t (k VARCHAR, at TIME, n INT, kind VARCHAR);
    CREATE STATE TABLE s PRIMARY KEY (at, k) WITH ({BOTH}, 'rowkind.field' = 'kind') AS SELECT * FROM t; COMMIT"""


def rest(server, token=None) -> RestCatalog:
    return RestCatalog("asofdb", uri=f"{server.http}/iceberg", token=token or server.token)


def by_pyiceberg(server, name: str, tag: str | None = None) -> pa.Table:
    table = rest(server).load_table(f"public.{name}")
    return table.scan(snapshot_id=table.refs()[tag].snapshot_id if tag else None).to_arrow()


READERS = {
    "pyiceberg": by_pyiceberg,
    "duckdb": lambda server, name: read_with_duckdb(rest(server).load_table(f"public.{name}").metadata_location),
    "deltalake": lambda server, name: read_with_deltalake(exposed_folder(server.data, name)),
    "duckdb's delta": lambda server, name: read_delta_with_duckdb(exposed_folder(server.data, name)),
}


def assert_all_agree(server, db, name: str) -> None:
    db.run(f"CALL system.publish('{name}')")
    expected = sorted(published(db.rows(f"FROM {name}")), key=repr)
    for reader, read in READERS.items():
        assert sorted(published(rows(read(server, name))), key=repr) == expected, reader


def stored_bytes(folder) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_pyiceberg_follows_it_through_its_life(server, db):
    def read(table, tag):
        return published(rows(by_pyiceberg(server, table, tag)))

    # It takes a list of structs that is NULL for an empty one.
    follow(db, read, ["events", "latest"], without="lines")
    asofdb("verify", "--data", server.data)


def test_all_readers_agree_through_random_changes_and_crashes(server, db):
    random = Random(23)
    view = "SELECT nullif(n % 7, 0) AS rest, count(*) AS keys FROM s GROUP BY 1"
    db.run(KEYED, f"CREATE MATERIALIZED VIEW grouped WITH ({BOTH}) AS {view}")
    db.run(f"CREATE MATERIALIZED VIEW bag WITH ({BOTH}) AS SELECT n % 3 AS rest FROM t WHERE n < 100")
    db.run("INSERT INTO t SELECT 'k' || i, ('09:14:00.00000' || i % 2)::TIME, i, '+I' FROM range(20000) r (i)")
    for step in range(24):
        for _ in range(random.randint(1, 3)):
            keys = [
                random.choice([random.randrange(12), random.randrange(21000)]) for _ in range(random.choice([1, 5, 60]))
            ]
            events = [
                f"('k{key}', '09:14:00.00000{key % 2}', {random.randrange(200)}, '{random.choice(['+I', '+I', '-D'])}')"
                for key in keys
            ]
            db.run(f"INSERT INTO t VALUES {', '.join(events)}")
        db.run("CALL system.publish('s')")
        if step % 6 == 5:
            server.kill()
            db = server.start().connect()
        if step % 4 == 3:
            for name in ["s", "grouped", "bag"]:
                assert_all_agree(server, db, name)
    assert int(rest(server).load_table("public.s").current_snapshot().summary["total-position-deletes"]) > 0
    db.run("CALL system.compact('s')")
    assert rest(server).load_table("public.s").current_snapshot().summary["total-position-deletes"] == "0"
    assert_all_agree(server, db, "s")
    asofdb("verify", "--data", server.data)


def test_the_bytes_that_a_change_writes_do_not_grow_with_the_table(db, data):
    written = []
    for name, count in [("small", 20_000), ("large", 200_000)]:
        db.run(f"CREATE TABLE {name}_events AS SELECT i AS k, md5(i::VARCHAR) AS v FROM range({count}) r (i)")
        db.run(f"CREATE STATE TABLE {name} PRIMARY KEY (k) WITH ({BOTH}) AS SELECT k, v FROM {name}_events")
        db.run(f"CALL system.publish('{name}')")
        before = stored_bytes(exposed_folder(data, name))
        for step in range(10):
            scattered = f"SELECT i * {count // 20} + {step}, 'new' FROM range(20) r (i)"
            db.run(f"INSERT INTO {name}_events {scattered}", f"CALL system.publish('{name}')")
        written.append(stored_bytes(exposed_folder(data, name)) - before)
    assert written[1] < 1.2 * written[0] < before / 10


def test_it_is_switched_on_and_off_with_no_new_history(server, db, data):
    db.run("CREATE TABLE t AS SELECT 1 AS k, 'one' AS v", "CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT k, v FROM t")
    db.run("CALL system.create_tag('one')", "INSERT INTO t VALUES (1, 'two')", "CALL system.publish()")
    assert rest(server).list_tables("public") == [("public", "t")]
    histories = sorted(data.glob("warehouse/history/*"))

    db.run("ALTER TABLE s SET ('expose' = 'iceberg')", "COMMENT ON COLUMN s.v IS 'Its value'")
    assert "'expose' = 'iceberg'" in db.rows("SHOW CREATE TABLE s")[0][-1]
    assert (rows(by_pyiceberg(server, "s")), rows(by_pyiceberg(server, "s", "one"))) == ([(1, "two")], [(1, "one")])
    db.run("CALL system.publish()")
    assert open_catalog(data).load_table("public.s").schema().find_field("v").doc == "Its value"
    assert sorted(data.glob("warehouse/history/*")) == histories
    folder = exposed_folder(data, "s")
    assert not (folder / "_delta_log").exists()

    db.run("ALTER TABLE s RENAME TO renamed", "INSERT INTO t VALUES (2, 'three')", "CALL system.publish()")
    assert open_catalog(data).load_table("public.renamed").scan().to_arrow().num_rows == 2
    db.run("ALTER TABLE renamed SET ('expose' = 'delta')", "CALL system.publish()")
    assert rest(server).list_tables("public") == open_catalog(data).list_tables("public") == [("public", "t")]
    assert read_with_deltalake(folder).num_rows == 2
    db.run("ALTER TABLE renamed SET ('expose' = 'none')")
    wait_until(lambda: not folder.exists(), "the files are gone")
    db.run(f"ALTER TABLE renamed SET ({BOTH})", "CALL system.publish()", "DROP TABLE renamed")
    wait_until(lambda: not folder.exists(), "the files are gone")
    assert open_catalog(data).list_tables("public") == [("public", "t")]


def test_an_erasure_leaves_nothing_and_keeps_the_table_and_its_tags(server, db, data):
    db.run(KEYED, "INSERT INTO t SELECT 'k' || i, TIME '09:14', i, '+I' FROM range(50) r (i)")
    for number, tag in enumerate(["one", "two"]):
        db.run(f"INSERT INTO t VALUES ('zelda-erased', '09:14', {number}, '+I'), ('k1', '09:14', {100 + number}, '+I')")
        db.run(f"CALL system.create_tag('{tag}')")
    identity = rest(server).load_table("public.s").metadata.table_uuid
    assert traces(exposed_folder(data, "s"), "zelda-erased")
    db.run("CALL system.erase('t', 'k = ''zelda-erased''', 'asked')")
    assert traces(data, "zelda-erased") == []
    assert rest(server).load_table("public.s").metadata.table_uuid == identity
    assert [max(by_pyiceberg(server, "s", tag)["n"].to_pylist()) for tag in ["one", "two"]] == [100, 101]
    assert_all_agree(server, db, "s")


def test_replaced_files_go_after_the_grace_period_and_damage_is_mended(data):
    with Server(data) as server:
        db = server.start("serve", "--limit", "grace-period=1s").connect()
        db.run(KEYED)
        for number in range(25):
            db.run(f"INSERT INTO t VALUES ('a', '09:14', {number}, '+I')", "CALL system.publish()")
        folder = exposed_folder(data, "s")

        def is_tidy():
            db.run("CALL system.expire_snapshots()")
            return len(list(folder.glob("data/*"))) == 1 and len(list(folder.glob("_delta_log/*.json"))) < 20

        wait_until(is_tidy, "the replaced files are gone")
        assert_all_agree(server, db, "s")
        [file] = folder.glob("data/*")
        file.write_bytes(b"damaged")
        assert file.name in asofdb("verify", "--data", data, status=1).stderr
        db.run("CALL system.rebuild()")
        assert_all_agree(server, db, "s")


def test_a_backup_has_it_in_its_own_place(server, db, tmp_path):
    db.run(KEYED, "INSERT INTO t SELECT 'k' || i, TIME '09:14', i, '+I' FROM range(50) r (i)", "CALL system.publish()")
    db.run("INSERT INTO t VALUES ('k1', '09:14', 7, '-D')", "CALL system.publish()")
    asofdb("backup", tmp_path / "backup", "--data", server.data)
    with Server(tmp_path / "backup") as copy:
        assert_all_agree(copy, copy.start(env={"ASOFDB_ADMIN_TOKEN": server.token}).connect(), "s")
        assert str(tmp_path / "backup") in rest(copy).load_table("public.s").metadata_location


def test_the_catalog_shows_it_only_to_those_who_may_read_all_of_it(team):
    team.db.run("ALTER TABLE latest SET ('expose' = 'iceberg')")
    team.add("PERSON anna", "SELECT ON latest")
    team.add("PERSON bo", "SELECT ON sales")
    assert rest(team.server, team.tokens["anna"]).load_table("public.latest").scan().to_arrow().num_rows == 3
    team.db.run("CREATE POLICY north ON latest TO anna USING (region = 'north')")
    for name in ["anna", "bo"]:
        with pytest.raises(NoSuchTableError):
            rest(team.server, team.tokens[name]).load_table("public.latest")
    with pytest.raises(Error, match="admin"):
        team.connect("anna").run("ALTER TABLE latest SET ('expose' = 'none')")


FAILING = {
    "view": f"MATERIALIZED VIEW f WITH ({BOTH}) AS SELECT k, 100 / sum(v) AS p FROM z GROUP BY k",
    "feed": f"STATE TABLE f PRIMARY KEY (k) WITH ({BOTH}) AS SELECT k, 100 / (v + 1) AS p FROM z",
}


@pytest.mark.parametrize("kind", FAILING)
def test_state_that_fails_keeps_its_files_and_tags_right(server, db, data, kind):
    def check(name: str, tags: dict[str, int]) -> None:
        folder = PaimonFolder(data / "warehouse/state/public.db" / name)
        assert set(folder.tags()) == set(rest(server).load_table(f"public.{name}").refs()) - {"main"} == set(tags)
        for tag, commit in [*tags.items(), (None, good)]:
            expected = sorted(db.rows(f"FROM {name} VERSION AS OF {commit}"))
            assert sorted(rows(by_pyiceberg(server, name, tag))) == expected
            assert sorted(rows(read_with_pypaimon(folder.path, tag=tag).select(["k", "p"]))) == expected

    db.run(
        "CREATE TABLE z AS FROM (VALUES ('a', 1), ('b', 2), ('Zelda Secret', 5)) v (k, v)", f"CREATE {FAILING[kind]}"
    )
    db.run("CALL system.create_tag('close')", "CALL system.create_tag('moved')", "INSERT INTO z VALUES ('b', 7)")
    good = db.head()
    db.run("INSERT INTO z VALUES ('a', -1)", "CALL system.delete_tag('close')", "CALL system.delete_tag('moved')")
    db.run(f"CALL system.create_tag('close', {good})", f"CALL system.create_tag('early', {good - 1})")
    db.run("CALL system.create_tag('moved')")
    check("f", {"close": good, "early": good - 1})
    db.run("CALL system.erase('z', 'v = 5', 'asked')", "CALL system.publish()")
    assert traces(data, "Zelda Secret") == []
    check("f", {"close": good, "early": good - 1})
    db.run("ALTER TABLE f RENAME TO g", "CALL system.publish()", "CALL system.verify()")
    assert read_with_pypaimon(data / "warehouse/state/public.db/g").num_rows == 2


def test_a_format_that_state_cannot_have_is_refused(db):
    with pytest.raises(Error, match="Spark has a column _metadata"):
        db.run(
            "CREATE TABLE named AS SELECT 1 AS k, 2 AS _metadata",
            f"CREATE STATE TABLE clash PRIMARY KEY (k) WITH ({BOTH}) AS FROM named",
        )
    db.run("CREATE TABLE t (k INT)", "CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT k FROM t")
    for sql in [
        "ALTER TABLE s SET ('expose' = 'hudi')",
        "CREATE MATERIALIZED VIEW v WITH ('expose' = '') AS SELECT count(*) AS n FROM t",
    ]:
        with pytest.raises(Error, match="'expose' is 'iceberg', 'delta', 'iceberg,delta' or 'none'"):
            db.run(sql)
