"""Compaction, expiry and the removal of unused files, which must change no answer."""

import shutil
from pathlib import Path

import pytest
from adbc_driver_flightsql import StatementOptions
from adbc_driver_manager import Error
from pyiceberg.table import StaticTable

from harness import Server, rows, wait_until
from readers import READERS, PaimonFolder, open_duckdb, read_with_pypaimon

REGISTER = "CREATE TABLE t (id INTEGER NOT NULL, note VARCHAR) WITH ('freshness' = '1 day', 'event-id' = 'id')"
STATE = """
    CREATE STATE TABLE s PRIMARY KEY (k)
    WITH ('freshness' = '1 day', 'merge-engine' = 'aggregation', 'fields.total.aggregate-function' = 'sum') AS
    SELECT id % 3 AS k, CAST(id AS BIGINT) AS total FROM t"""
SHORT_GRACE = ("serve", "--limit", "grace-period=200ms")
EXPIRE_ALL = "CALL system.expire_snapshots(older_than => now())"
EARLIER_METADATA_FILES = 5


def add(db, *numbers: int, publish="'t'") -> list[int]:
    """A commit and a publication for each."""
    commits = []
    for number in numbers:
        db.run(f"INSERT INTO t (id) VALUES ({number})")
        commits.append(db.head())
        db.run(f"CALL system.publish({publish})")
    return commits


def ids(table) -> list[int]:
    return sorted(table["id"].to_pylist())


def totals(count: int) -> list[tuple]:
    """The state after the ids below `count`."""
    return [(k, sum(range(k, count, 3))) for k in range(min(count, 3))]


def iceberg(db) -> StaticTable:
    return StaticTable.from_metadata(db.about("t", "location"))


def local(url: str) -> Path:
    return Path(url.removeprefix("file://"))


def data_files(table: StaticTable, snapshot_id=None) -> set[Path]:
    return {local(task.file.file_path) for task in table.scan(snapshot_id=snapshot_id).plan_files()}


def needed_files(table: StaticTable) -> set[Path]:
    needed = {local(table.metadata_location), *(local(entry.metadata_file) for entry in table.metadata.metadata_log)}
    for snapshot in table.snapshots():
        needed |= {local(manifest.manifest_path) for manifest in snapshot.manifests(table.io)}
        needed |= {local(snapshot.manifest_list), *data_files(table, snapshot.snapshot_id)}
    return needed


def stored_files(table: StaticTable) -> set[Path]:
    return set(local(table.location()).glob("*/*"))


def at_tag(location: str, tag: str, columns="id") -> list[tuple]:
    """Both readers must agree."""
    table = StaticTable.from_metadata(location)
    found = sorted(rows(table.scan().use_ref(tag).to_arrow().select(columns.split(", "))))
    with open_duckdb("avro", "iceberg") as duck:
        scan = f"SELECT {columns} FROM iceberg_scan(?, snapshot_from_id = {table.refs()[tag].snapshot_id}) ORDER BY 1"
        assert duck.execute(scan, [location]).fetchall() == found, tag
    return found


def assert_sound(db):
    assert db.arrow("CALL system.verify()")["problems"].to_pylist() == [[]]


def test_many_publications_leave_few_files_and_every_answer(server, db):
    count, tags = 36, {"early": 3, "late": 22}
    db.run(REGISTER, STATE)
    commits = add(db, *range(tags["early"]), publish="")
    db.run("CALL system.create_tag('early')")
    commits += add(db, *range(tags["early"], 16), publish="") + add(db, *range(16, count))
    db.run("CALL system.publish()")
    wait_until(lambda: len(data_files(iceberg(db))) <= 8, "the small files are joined")
    # Inside a file that compaction wrote.
    db.run(f"CALL system.create_tag('late', {commits[tags['late'] - 1]})")
    table = iceberg(db)
    assert "replace" in {snapshot.summary.operation.value for snapshot in table.snapshots()}
    # None expires within the grace period, however many there are.
    assert len(table.history()) == table.metadata.last_sequence_number > 32
    assert len(table.current_snapshot().manifests(table.io)) <= 17
    assert len(table.metadata.metadata_log) == EARLIER_METADATA_FILES

    server.stop()
    db = server.start(*SHORT_GRACE).connect()
    # The present, the bridge that a stream begins with, and the tags.
    wait_until(lambda: db.value('SELECT count(*) FROM "t$snapshots"') == 2 + len(tags), "the snapshots expire")
    wait_until(lambda: stored_files(table := iceberg(db)) == needed_files(table), "the unused files go")
    for folder in "history", "event-ids":
        wait_until(lambda f=folder: len(list(server.data.glob(f"warehouse/{f}/*"))) <= 8, f"{folder} is joined")
    paimon = PaimonFolder(db.about("s", "location"))
    wait_until(lambda: db.run(EXPIRE_ALL) or len(paimon.snapshots()) == 1, "Paimon's snapshots expire")
    assert paimon.stored_files() == paimon.needed_files()

    location = db.about("t", "location")
    for name, read in READERS.items():
        assert ids(read(location)) == list(range(count)), name
        assert ids(read(location, f"_commit <= {commits[9]}")) == list(range(10)), name
    assert sorted(rows(read_with_pypaimon(paimon.path))) == totals(count)
    for tag, size in tags.items():
        assert at_tag(location, tag) == [(number,) for number in range(size)]
        assert sorted(rows(read_with_pypaimon(paimon.path, tag=tag))) == totals(size)
    for point, size in [
        *((f"'{tag}'", size) for tag, size in tags.items()),
        *zip(commits, range(1, count + 1), strict=True),
    ]:
        assert ids(db.arrow(f"SELECT id FROM t VERSION AS OF {point}")) == list(range(size)), point
        assert db.rows(f"SELECT * FROM s VERSION AS OF {point} ORDER BY k") == totals(size), point
    db.run(f"INSERT INTO t (id) SELECT value FROM range({count})")
    assert db.value("SELECT count(*) FROM t") == count
    assert_sound(db)


def test_compact_joins_two_files_and_makes_no_commit(db):
    db.run(REGISTER)
    commits = add(db, 0, 1)
    db.run("INSERT INTO t VALUES (2, 'not published')")
    before, head = db.rows("SELECT * FROM t ORDER BY id"), db.head()
    db.run("CALL system.compact('t')")
    table = iceberg(db)
    summary = table.current_snapshot().summary
    assert len(data_files(table)) == 1
    assert (summary.operation.value, summary["asofdb.commit"]) == ("replace", str(head))
    assert [summary[name] for name in ("total-records", "total-data-files", "deleted-data-files")] == ["3", "1", "3"]
    for name, read in READERS.items():
        assert sorted(rows(read(table.metadata_location))) == before, name
    assert db.rows("SELECT * FROM t ORDER BY id") == before
    assert db.rows(f"SELECT id FROM changes('t', {commits[0]}) ORDER BY id") == [(1,), (2,)]
    assert db.rows("CALL system.compact('t')") == [(head, 0, 0, 0)]
    assert iceberg(db).metadata_location == table.metadata_location


def test_compaction_across_changed_columns(data):
    with Server(data) as server:
        db = server.start(*SHORT_GRACE).connect()
        db.run("CREATE TABLE t (id INTEGER, note VARCHAR) WITH ('freshness' = '1 day')")
        stages = [
            ([], ["1, 'a'", "2, 'b'"]),
            (["ALTER COLUMN id SET DATA TYPE BIGINT", "RENAME COLUMN note TO memo"], ["3, 'c'", f"{2**40}, 'd'"]),
            (["DROP COLUMN memo", "ADD COLUMN note INTEGER"], ["5, 50", "6, 60"]),
        ]
        answers = {}
        for changes, inserts in stages:
            db.run(*(f"ALTER TABLE t {change}" for change in changes))
            for values in inserts:
                db.run(f"INSERT INTO t VALUES ({values})", "CALL system.publish()")
                answers[db.head()] = db.arrow("SELECT * FROM t ORDER BY id")
        commits = list(answers)
        db.run(f"CALL system.create_tag('before', {commits[1]})", "CALL system.compact()")
        db.run(f"CALL system.create_tag('after', {commits[2]})", EXPIRE_ALL)
        wait_until(lambda: stored_files(table := iceberg(db)) == needed_files(table), "the unused files go")

        assert len(data_files(iceberg(db))) == len(stages)
        for commit, answer in answers.items():
            assert db.arrow(f"SELECT * FROM t VERSION AS OF {commit} ORDER BY id").equals(answer), commit
        location = db.about("t", "location")
        for name, read in READERS.items():
            found = sorted(rows(read(location).select(["id", "note"])))
            assert found == [(1, None), (2, None), (3, None), (5, 50), (6, 60), (2**40, None)], name
            for condition, expected in ("id = 2", [2]), ("id > 6", [2**40]), ("note = 50", [5]):
                assert ids(read(location, condition)) == expected, (name, condition)
        assert at_tag(location, "before", "id, note") == [(1, "a"), (2, "b")]
        assert at_tag(location, "after", "id, memo") == [(1, "a"), (2, "b"), (3, "c")]
        assert_sound(db)


def test_an_outside_reader_has_the_grace_period_to_finish(server, db):
    db.run(REGISTER, STATE)
    add(db, 0, 1, publish="")
    held, paimon = iceberg(db), PaimonFolder(db.about("s", "location"))
    held_files, held_snapshot = {local(held.metadata_location), *data_files(held)}, paimon.snapshots()[-1]["id"]
    add(db, *range(2, 3 + EARLIER_METADATA_FILES))
    db.run("CALL system.compact()")
    assert db.rows("CALL system.expire_snapshots()") == [(0, 0)]
    [(snapshots, files)] = db.rows(EXPIRE_ALL)
    assert (snapshots > EARLIER_METADATA_FILES, files, len(iceberg(db).history())) == (True, 0, 1)
    assert not held_files & needed_files(iceberg(db))

    server.kill()
    db = server.start().connect()
    assert db.rows(EXPIRE_ALL) == [(0, 0)]
    for name, read in READERS.items():
        assert ids(read(held.metadata_location)) == [0, 1], name
    assert sorted(rows(read_with_pypaimon(paimon.path, snapshot=held_snapshot))) == totals(2)

    server.stop()
    db = server.start(*SHORT_GRACE).connect()
    wait_until(lambda: not any(path.exists() for path in held_files), "the grace period is over")
    assert_sound(db)


def test_the_files_of_a_deleted_tag_go(data):
    with Server(data) as server:
        db = server.start(*SHORT_GRACE).connect()
        db.run(REGISTER)
        add(db, 0, 1)
        tagged = data_files(iceberg(db))
        db.run("CALL system.create_tag('close')")
        add(db, 2)
        [untagged] = data_files(iceberg(db)) - tagged
        db.run("CALL system.compact()")
        wait_until(lambda: not any(path.exists() for path in tagged), "the tag has the joined file")
        [joined] = data_files(iceberg(db)) - {untagged}
        assert at_tag(db.about("t", "location"), "close") == [(0,), (1,)]
        db.run("CALL system.delete_tag('close')", "CALL system.compact()")
        wait_until(lambda: not (joined.exists() or untagged.exists()), "the files that the tag kept apart go")
        assert ids(db.arrow("SELECT id FROM t")) == [0, 1, 2]


def test_a_query_that_is_fetched_slowly_keeps_its_files(data):
    # Far more than fits in the buffers between the scan and the client.
    size, files = 20_000, 3
    with Server(data) as server:
        db = server.start(*SHORT_GRACE).connect()
        db.run("CREATE TABLE t (id BIGINT, note VARCHAR) WITH ('freshness' = '1 day')")
        for start in range(0, size * files, size):
            db.run(f"INSERT INTO t SELECT value, repeat('x', 1000) FROM range({start}, {start + size})")
            db.run("CALL system.publish()")
        table = iceberg(db)
        held, manifest_list = data_files(table), local(table.current_snapshot().manifest_list)
        with server.connect().adbc.cursor() as cursor:
            cursor.adbc_statement.set_options(**{StatementOptions.QUEUE_SIZE.value: "1"})
            cursor.execute("SELECT id, note FROM t")
            batches = cursor.fetch_record_batch()
            found = batches.read_next_batch()["id"].to_pylist()
            db.run("CALL system.compact()")
            # It fell out of use together with the data files.
            wait_until(lambda: not manifest_list.exists(), "the grace period is over")
            db.run(EXPIRE_ALL)
            assert any(path.exists() for path in held)
            found += [number for batch in batches for number in batch["id"].to_pylist()]
        assert sorted(found) == list(range(size * files))
        wait_until(lambda: not any(path.exists() for path in held), "the files go after the query")


def test_orphans_go_and_nothing_else(server, db):
    db.run(REGISTER, STATE)
    add(db, 0, publish="")
    register, state = local(iceberg(db).location()), Path(db.about("s", "location"))
    server.stop()
    warehouse = server.data / "warehouse"
    before = {path for path in warehouse.rglob("*") if path.is_file()}
    orphans = [
        register / "data/000000000009-orphan.parquet",
        register / "metadata/00009-orphan.metadata.json",
        register / "metadata/orphan-m0.avro",
        state / "bucket-0/data-orphan-0.parquet",
        state / "manifest/manifest-orphan-0",
        warehouse / "staging/orphan.parquet",
        warehouse / "history/orphan.parquet",
        warehouse / "event-ids/orphan.ids",
    ]
    for orphan in orphans:
        orphan.parent.mkdir(exist_ok=True)
        orphan.write_bytes(b"half of a file")
    db = server.start(*SHORT_GRACE).connect()
    wait_until(lambda: not any(orphan.exists() for orphan in orphans), "the orphans go")
    assert {path for path in warehouse.rglob("*") if path.is_file()} == before
    assert_sound(db)


def test_the_metadata_tables_say_what_the_files_say(server, db):
    db.run(REGISTER, STATE)
    with pytest.raises(Error, match="no Iceberg metadata yet"):
        db.rows('SELECT * FROM "t$snapshots"')
    add(db, 0, 1)
    db.run("CALL system.compact('t')")
    add(db, 2)
    table = iceberg(db)
    snapshots = sorted(table.snapshots(), key=lambda snapshot: snapshot.sequence_number)
    assert db.rows(
        """SELECT snapshot_id, parent_id, operation, summary['asofdb.commit'] FROM "t$snapshots"
           ORDER BY committed_at"""
    ) == [
        (s.snapshot_id, s.parent_snapshot_id, s.summary.operation.value, s.summary["asofdb.commit"]) for s in snapshots
    ]
    assert db.rows("""SELECT count(*) FROM public."t$snapshots" WHERE operation = 'replace'""") == [(1,)]
    history = db.rows('SELECT snapshot_id, is_current_ancestor FROM "t$history" ORDER BY made_current_at')
    assert history == [(snapshot.snapshot_id, True) for snapshot in snapshots]
    counts = "added_data_files_count, existing_data_files_count, deleted_data_files_count"
    assert db.rows(f'SELECT path, length, {counts} FROM "t$manifests" ORDER BY path') == sorted(
        (m.manifest_path, m.manifest_length, m.added_files_count, m.existing_files_count, m.deleted_files_count)
        for m in snapshots[-1].manifests(table.io)
    )

    for name in '"s$snapshots"', '"t$nothing"', '"absent$snapshots"', '"t$snapshots" VERSION AS OF 3':
        with pytest.raises(Error, match=r"INVALID_ARGUMENT|NOT_FOUND|NOT_IMPLEMENTED"):
            db.rows(f"SELECT * FROM {name}")
    analyst = server.connect(server.bearer(db.value("CREATE PERSON analyst")))
    db.run("GRANT SELECT ON t TO analyst")
    for sql in 'SELECT * FROM "t$snapshots"', "CALL system.compact()", EXPIRE_ALL, "CALL system.verify()":
        with pytest.raises(Error, match=r"UNAUTHORIZED|NOT_FOUND"):
            analyst.rows(sql)


def test_the_manifests_count_no_delete_files(db):
    db.run(REGISTER)
    add(db, 0)
    counts = "added_delete_files_count, existing_delete_files_count, deleted_delete_files_count"
    assert db.rows(f'SELECT {counts} FROM "t$manifests"') == [(0, 0, 0)]


def test_upkeep_goes_on_in_a_folder_that_was_moved(server, db, tmp_path):
    db.run(REGISTER)
    add(db, 0, 1)
    server.stop()
    with Server(Path(shutil.move(server.data, tmp_path / "moved"))) as moved:
        db = moved.start(*SHORT_GRACE).connect()
        add(db, 2)
        db.run("CALL system.compact()")
        wait_until(lambda: len(list(moved.data.glob("warehouse/registers/*/data/*"))) == 1, "the joined files go")
        for name, read in READERS.items():
            assert ids(read(db.about("t", "location"))) == [0, 1, 2], name
        assert_sound(db)


def test_the_metadata_tables_are_there_in_a_folder_that_was_moved(server, db, tmp_path):
    db.run(REGISTER)
    add(db, 0, 1)
    server.stop()
    with Server(Path(shutil.move(server.data, tmp_path / "moved"))) as moved:
        db = moved.start().connect()
        # The earlier snapshots led to the old folder.
        assert db.value('SELECT count(*) FROM "t$snapshots"') == 1
        assert db.value('SELECT sum(added_data_files_count) FROM "t$manifests"') == 2
