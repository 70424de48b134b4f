"""The published files of state tables, as other engines see them."""

import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pypaimon.table.row.generic_row import GenericRowDeserializer
from pypaimon.write.row_key_extractor import FixedBucketRowKeyExtractor

from harness import Server, rows, wait_until
from readers import PaimonFolder, open_paimon, read_with_pypaimon
from samples import every_type, with_clock_as_text

SHRUNK = {"ASOFDB_TEST_SHRINK_LIMITS": "1"}
KINDS = ["+I", "-U", "+U", "-D"]
STEPS = range(-9, 9)
# Strings and bytes fall on both sides of the seven bytes that Paimon's binary rows hold in place.
KEY_VALUES = {
    "id": pa.array([n * 3**n if n > 0 else n for n in STEPS], pa.int64()),
    "small": pa.array([n * 200_000_000 for n in STEPS], pa.int32()),
    "word": pa.array(["k" * n for n in range(12)] + ["Z", "é", "東京駅", "\uffff", "🙂", "z" * 100]),
    "cents": pa.array([Decimal(n * 32) / 100 for n in STEPS], pa.decimal128(9, 2)),
    # pypaimon, unlike Java, gives -128, -32768 and their like a needless byte, and so another hash.
    "huge": pa.array([Decimal(n * 128 ** abs(n) - (n < 0)) / 100 for n in STEPS], pa.decimal128(30, 2)),
    "day": pa.array([date(1970, 1, 1) + timedelta(days=n * 999) for n in STEPS]),
    "wall": pa.array([datetime(1970, 1, 1) + timedelta(microseconds=n * 7 ** abs(n)) for n in STEPS]),
    "instant": pa.array([datetime(2026, 1, 1, tzinfo=UTC) + timedelta(microseconds=n * 333) for n in STEPS]),
    "flag": pa.array([n % 2 == 0 for n in STEPS]),
    "raw": pa.array([bytes([n * 15] * n) for n in range(len(STEPS))]),
}
KEYS = {f"by_{name}": [name] for name in KEY_VALUES} | {"by_several": ["flag", "word", "day", "cents"]}
ENGINES = {
    "deduplicate": "'rowkind.field' = 'op'",
    "first-row": "'rowkind.field' = 'op', 'ignore-delete' = 'true'",
    "partial-update": "'rowkind.field' = 'op', 'partial-update.remove-record-on-delete' = 'true'",
    "aggregation": "'rowkind.field' = 'op', 'aggregation.remove-record-on-delete' = 'true',"
    " 'fields.qty.aggregate-function' = 'sum'",
}


def unordered(table: pa.Table) -> list[dict]:
    return sorted(table.to_pylist(), key=repr)


def read(location, **options) -> list[dict]:
    return unordered(read_with_pypaimon(location, **options))


def commit_of(snapshot: dict) -> int:
    return int(snapshot["properties"]["asofdb.commit"])


def publish(db, table="t") -> PaimonFolder:
    db.run("CALL system.publish()")
    return PaimonFolder(db.about(table, "location"))


def events(dice: random.Random, count: int) -> pa.Table:
    picks = [dice.randrange(len(STEPS)) for _ in range(count)]
    values = {
        "qty": [dice.randrange(100) for _ in picks],
        "note": pa.array([dice.choice(["red", "green", None]) for _ in picks], pa.string()),
        "op": [dice.choice(["+I", "+I", "-D"]) for _ in picks],
    }
    return pa.table(pa.table(KEY_VALUES).take(picks).columns + list(values.values()), [*KEY_VALUES, *values])


def play(data: Path, tables: dict[str, tuple[list[str], str]], publishes: int, env=None) -> dict[str, SimpleNamespace]:
    """Publishes seeded changes, compacts, and stops. Gives each table's folder and the server's answers."""
    dice, played = random.Random(3), {}
    with Server(data) as server:
        db = server.start(env=env).connect()
        db.ingest("e", events(dice, 30))
        for name, (key, options) in tables.items():
            db.run(
                f"CREATE STATE TABLE \"{name}\" PRIMARY KEY ({', '.join(key)}) WITH ('freshness' = '1 day',"
                f" 'bucket' = '3', {options}) AS SELECT qty, {', '.join(reversed(key))}, note, op FROM e"
            )
        for number in range(publishes):
            db.ingest("e", events(dice, 8))
            db.ingest("e", events(dice, 8))
            db.run("CALL system.create_tag('present')" if number == 1 else "CALL system.publish()")
        db.run("CALL system.create_tag('past', 1)", "CALL system.compact()")
        for name, (key, _) in tables.items():
            folder = PaimonFolder(db.about(name, "location"))
            commits = [commit_of(snapshot) for snapshot in folder.snapshots()]
            played[name] = SimpleNamespace(
                key=key,
                folder=folder,
                at={
                    at: unordered(db.arrow(f'SELECT * FROM "{name}" VERSION AS OF {at!r}'))
                    for at in {*commits, "present", "past"}
                },
                latest=unordered(db.arrow(f'SELECT * FROM "{name}"')),
                changes=db.arrow(f"SELECT * FROM changes('\"{name}\"', {commits[0]})")
                .drop_columns("_recorded_at")
                .to_pylist(),
            )
        server.stop()
    return played


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """The engines get enough publishes to compact by themselves, and limits that split files."""
    engines = {name: (["id"], f"'merge-engine' = '{name}', {options}") for name, options in ENGINES.items()}
    keys = {name: (key, ENGINES["deduplicate"]) for name, key in KEYS.items()}
    folder = tmp_path_factory.mktemp("played")
    return play(folder / "engines", engines, 7, SHRUNK) | play(folder / "keys", keys, 3)


@pytest.fixture(params=[*ENGINES, *KEYS])
def table(request, played):
    return played[request.param]


def all_files(folder: PaimonFolder) -> dict[Path, dict]:
    each = [folder.data_files(one) | folder.changelog_files(one) for one in folder.snapshots()]
    return {path: entry for files in each for path, entry in files.items()}


def test_the_latest_snapshot_and_tags_have_the_servers_rows(table):
    assert read(table.folder.path) == table.latest != []
    for tag in "present", "past":
        assert read(table.folder.path, tag=tag) == table.at[tag] != table.latest, tag


def test_each_snapshot_has_the_rows_of_its_commit(table):
    snapshots = table.folder.snapshots()
    assert [snapshot["id"] for snapshot in snapshots] == list(range(1, len(snapshots) + 1))
    assert {snapshot["commitKind"] for snapshot in snapshots} == {"APPEND", "COMPACT"}
    for snapshot in snapshots:
        assert read(table.folder.path, snapshot=snapshot["id"]) == table.at[commit_of(snapshot)], snapshot["id"]
        counts = [entry["_FILE"]["_ROW_COUNT"] for entry in table.folder.data_files(snapshot).values()]
        assert snapshot["totalRecordCount"] == sum(counts)


def test_compact_leaves_one_run_with_no_deleted_keys(table):
    files = [entry["_FILE"] for entry in table.folder.data_files().values()]
    assert {(file["_LEVEL"], file["_DELETE_ROW_COUNT"]) for file in files} == {(5, 0)}
    assert sum(file["_ROW_COUNT"] for file in files) == len(table.latest)


def test_filters_lose_no_rows(table):
    """The last snapshot has one sorted run, and the one before it has several."""
    first = table.key[0]
    for snapshot in table.folder.snapshots()[-2:]:
        expected = table.at[commit_of(snapshot)]

        def found(where, snapshot=snapshot):
            return read(table.folder.path, where=where, snapshot=snapshot["id"])

        for row in expected[::2]:
            assert found(lambda p, row=row: p.and_predicates([p.equal(name, row[name]) for name in table.key])) == [row]
        middle = sorted(row[first] for row in expected)[len(expected) // 2]
        assert found(lambda p, at=middle: p.less_than(first, at)) == [row for row in expected if row[first] < middle]
        assert found(lambda p, at=middle: p.greater_or_equal(first, at)) == [r for r in expected if r[first] >= middle]
        assert found(lambda p: p.greater_than("qty", 50)) == [row for row in expected if row["qty"] > 50]
        assert found(lambda p: p.is_null("note")) == [row for row in expected if row["note"] is None]


def test_each_row_is_in_the_bucket_that_paimon_gives_it(table):
    extractor = FixedBucketRowKeyExtractor(open_paimon(table.folder.path).table_schema)
    for path, entry in all_files(table.folder).items():
        [batch] = pq.read_table(path).combine_chunks().to_batches()
        assert set(extractor.extract_partition_bucket_batch(batch)[1]) == {entry["_BUCKET"]}, batch[table.key[0]]
        assert entry["_TOTAL_BUCKETS"] == 3


def test_files_are_laid_out_as_the_specification_says(table):
    fields = {field.name: field for field in open_paimon(table.folder.path).fields}
    ids = [(f"_KEY_{name}", 2**30 - 1 + fields[name].id) for name in table.key]
    ids += [("_SEQUENCE_NUMBER", 2**31 - 2), ("_VALUE_KIND", 2**31 - 3)]
    ids += [(name, field.id) for name, field in fields.items()]

    def decode(key: bytes) -> tuple:
        return tuple(GenericRowDeserializer.from_bytes(key, [fields[name] for name in table.key]).values)

    for path, entry in all_files(table.folder).items():
        file, meta = pq.read_table(path), entry["_FILE"]
        assert [(field.name, int(field.metadata[b"PARQUET:field_id"])) for field in file.schema] == ids
        keys, sequence = rows(file.select(range(len(table.key)))), file["_SEQUENCE_NUMBER"].to_pylist()
        assert keys == rows(file.select(table.key)) == sorted(keys)
        assert path.name.startswith("changelog-") or len(set(keys)) == len(keys)
        assert (meta["_FILE_SIZE"], meta["_ROW_COUNT"]) == (path.stat().st_size, len(keys))
        assert (meta["_MIN_SEQUENCE_NUMBER"], meta["_MAX_SEQUENCE_NUMBER"]) == (min(sequence), max(sequence))
        assert meta["_DELETE_ROW_COUNT"] == sum(KINDS[kind][0] == "-" for kind in file["_VALUE_KIND"].to_pylist())
        assert (decode(meta["_MIN_KEY"]), decode(meta["_MAX_KEY"])) == (keys[0], keys[-1])
        for bound, pick in ("_MIN_VALUES", min), ("_MAX_VALUES", max):
            # Old Java readers misread bounds of bytes, so those are left unknown.
            bounds = [None if isinstance(part[0], bytes) else pick(part) for part in zip(*keys, strict=True)]
            assert decode(meta["_KEY_STATS"][bound]) == tuple(bounds)


def test_the_changelog_rebuilds_the_table_and_equals_changes(table):
    state, logged = {}, []
    for snapshot in table.folder.snapshots():
        for path in table.folder.changelog_files(snapshot):
            for row in pq.read_table(path).to_pylist():
                key = tuple(row.pop(f"_KEY_{name}") for name in table.key)
                kind, commit = KINDS[row.pop("_VALUE_KIND")], row.pop("_SEQUENCE_NUMBER")
                assert state.pop(key, None) == (row if kind[0] == "-" else None)
                if kind[0] == "+":
                    state[key] = row
                if snapshot["id"] > 1:
                    logged.append(row | {"_kind": kind, "_commit": commit})
        assert sorted(state.values(), key=repr) == table.at[commit_of(snapshot)]
    assert sorted(logged, key=repr) == sorted(table.changes, key=repr)


def test_the_seeded_changes_reach_deletes_buckets_and_compaction(played):
    for name in "deduplicate", "partial-update", "aggregation", "by_several":
        assert {change["_kind"] for change in played[name].changes} == set(KINDS)
        assert {entry["_BUCKET"] for entry in all_files(played[name].folder).values()} == {0, 1, 2}
    assert "COMPACT" in [snapshot["commitKind"] for snapshot in played["deduplicate"].folder.snapshots()[:-1]]


def define(db, options="'bucket' = '2'", select="id, qty", key="id", name="t"):
    db.run(
        "CREATE TABLE IF NOT EXISTS e (id BIGINT NOT NULL, qty BIGINT) WITH ('freshness' = '1 day')",
        f"CREATE OR REPLACE STATE TABLE {name} PRIMARY KEY ({key}) WITH ('freshness' = '1 day', {options})"
        f" AS SELECT {select} FROM e",
    )


def change(db, number: int) -> PaimonFolder:
    db.run(f"INSERT INTO e VALUES ({number % 4}, {number}), ({number % 7}, {number})")
    return publish(db)


def test_every_type_reads_back_equal(server, db):
    sent = every_type(6)
    db.ingest("e", sent)
    define(db, select="*")
    folder = publish(db)
    db.ingest("e", sent[1:4])
    db.ingest("e", sent[:3].set_column(0, "id", pa.array([2, 0, 1])))
    served = db.arrow("SELECT * FROM t ORDER BY id")
    server.stop()
    assert served.num_rows == 6
    for snapshot, expected in (1, sent), (2, served):
        found = read_with_pypaimon(folder.path, snapshot=snapshot).sort_by("id")
        assert found.column_names == expected.column_names
        for name in expected.column_names:
            assert found[name].to_pylist() == with_clock_as_text(expected)[name].to_pylist(), name


def test_time_keys_within_one_millisecond_stay_apart(server, db):
    clocks = [time(0), time(9, 14), time(9, 14, 0, 1), time(9, 14, 0, 2), time(9, 14, 0, 1000), time(23, 59, 59)]
    db.ingest("clocks", pa.table({"clock": clocks, "qty": [0] * 6}))
    db.run("CREATE STATE TABLE t PRIMARY KEY (clock) AS SELECT * FROM clocks")
    folder = publish(db)
    db.ingest("clocks", pa.table({"clock": clocks[1::2], "qty": [1] * 3}))
    server.stop()
    found = rows(read_with_pypaimon(folder.path).sort_by("clock"))
    assert [(time.fromisoformat(text), qty) for text, qty in found] == list(zip(clocks, [0, 1] * 3, strict=True))
    for path in folder.data_files():
        assert all(left < right for left, right in pairwise(pq.read_table(path)["_KEY_clock"].to_pylist()))


def test_an_empty_table_has_its_columns(server, db):
    define(db)
    db.run("CALL system.create_tag('empty')")
    folder = publish(db)
    server.stop()
    for found in read_with_pypaimon(folder.path), read_with_pypaimon(folder.path, tag="empty"):
        assert (found.num_rows, found.column_names) == (0, ["id", "qty"])


def test_publishing_and_compacting_again_change_nothing(db):
    define(db)
    change(db, 1)
    folder = change(db, 2)
    db.run("CALL system.compact('t')")
    before = folder.snapshots(), folder.stored_files()
    db.run("CALL system.publish()", "CALL system.compact('t')")
    assert (folder.snapshots(), folder.stored_files()) == before


def test_expiry_bounds_the_files_and_spares_tags(server, db):
    define(db, "'bucket' = '2', 'snapshot.num-retained.max' = '3'")
    tagged = {}
    for number in range(14):
        folder = change(db, number)
        if number in (2, 3, 6):
            db.run(f"CALL system.create_tag('at_{number}')")
            tagged[f"at_{number}"] = unordered(db.arrow("SELECT * FROM t"))
        if number == 8:
            db.run("CALL system.delete_tag('at_3')")
            del tagged["at_3"]
        assert len(folder.snapshots()) <= 3
        assert len(folder.data_files()) <= 5 * 2
        assert folder.stored_files() >= folder.needed_files()
    latest = unordered(db.arrow("SELECT * FROM t"))
    server.stop()
    assert folder.stored_files() == folder.needed_files()
    hints = [int((folder.path / "snapshot" / name).read_text()) for name in ("EARLIEST", "LATEST")]
    assert hints == [folder.snapshots()[0]["id"], folder.snapshots()[-1]["id"]]
    assert read(folder.path) == latest
    assert {tag: read(folder.path, tag=tag) for tag in folder.tags()} == tagged


def test_snapshots_expire_by_age_down_to_the_minimum(db):
    define(db, "'snapshot.time-retained' = '1 second', 'snapshot.num-retained.min' = '2'")
    for number in range(4):
        folder = change(db, number)
    wait_until(lambda: len(publish(db).snapshots()) <= 2, "old snapshots expire")
    assert [snapshot["id"] for snapshot in folder.snapshots()] == [3, 4]
    assert folder.stored_files() == folder.needed_files()


def test_a_restart_mends_what_a_crash_left(server, db):
    define(db)
    change(db, 1)
    db.run("CALL system.create_tag('early')")
    folder = change(db, 2)
    expected, files = (
        [unordered(db.arrow(f"SELECT * FROM t {at}")) for at in ("", "VERSION AS OF 'early'")],
        folder.stored_files(),
    )
    server.kill()
    newest = folder.path / "snapshot/snapshot-2"
    newest.unlink()
    (folder.path / "snapshot/LATEST").write_text("1")
    (folder.path / "tag/tag-early").rename(folder.path / "tag/tag-deleted")
    for stray in "bucket-0/data-stray-0.parquet", "manifest/manifest-stray-0":
        (folder.path / stray).write_text("half a file")

    db = server.start().connect()
    wait_until(lambda: newest.exists() and folder.stored_files() == files, "the folder is mended")
    assert list(folder.tags()) == ["early"]
    assert [read(folder.path), read(folder.path, tag="early")] == expected

    db.run("INSERT INTO e VALUES (1, 99)")
    expected = unordered(db.arrow("SELECT * FROM t"))
    server.kill()
    server.start().stop()
    assert read(folder.path) == expected


@pytest.mark.parametrize(
    "select",
    ["id, qty, qty * 2 AS twice", "id", "id, 'no. ' || qty AS qty", "qty, id", "id, qty + 1 AS qty"],
    ids=["added", "dropped", "retyped", "reordered", "recomputed"],
)
def test_replacing_the_columns_keeps_older_snapshots(server, db, select):
    define(db)
    change(db, 1)
    db.run("CALL system.create_tag('before')", "INSERT INTO e VALUES (5, 5)")
    define(db, select=select)
    change(db, 2)
    folder = change(db, 8)
    expected = {one["id"]: db.arrow(f"SELECT * FROM t VERSION AS OF {commit_of(one)}") for one in folder.snapshots()}
    latest = unordered(db.arrow("SELECT * FROM t"))
    server.stop()
    assert read(folder.path) == latest
    assert read(folder.path, tag="before") == [{"id": 1, "qty": 1}]
    for snapshot, served in expected.items():
        assert read(folder.path, snapshot=snapshot) == unordered(served), snapshot
    # Readers match columns by id, so an id and a name belong together, whatever the type.
    schemas = [json.loads(path.read_text()) for path in folder.path.glob("schema/*")]
    meanings = {(field["id"], field["name"]) for schema in schemas for field in schema["fields"]}
    assert len(meanings) == len({id for id, _ in meanings}) == len({name for _, name in meanings})


@pytest.mark.parametrize(("key", "buckets"), [("qty", 2), ("id", 5)], ids=["key", "buckets"])
def test_another_key_or_bucket_count_starts_anew(server, db, key, buckets):
    define(db)
    change(db, 4)
    change(db, 5)
    define(db, f"'bucket' = '{buckets}'", key=key)
    folder, expected = publish(db), unordered(db.arrow("SELECT * FROM t"))
    server.stop()
    paimon = open_paimon(folder.path)
    assert (paimon.primary_keys, paimon.options.bucket()) == ([key], buckets)
    assert [snapshot["id"] for snapshot in folder.snapshots()] == [4]
    assert read(folder.path) == expected
    assert folder.stored_files() == folder.needed_files()


@pytest.mark.parametrize("waits", [True, False], ids=["later", "at-once"])
def test_a_name_that_is_dropped_and_used_again_is_a_new_table(server, db, waits):
    define(db)
    folder = change(db, 4)
    db.run("CALL system.create_tag('old')", "DROP TABLE t")
    if waits:
        wait_until(lambda: not folder.path.exists(), "the folder is removed")
    define(db, select="qty, 'new' AS word", key="qty")
    assert publish(db).path == folder.path
    server.stop()
    assert read(folder.path) == [{"qty": 4, "word": "new"}]
    assert folder.tags() == {}
    assert folder.stored_files() == folder.needed_files()


def test_odd_names_get_their_own_folders_inside_the_warehouse(server, db):
    names = ["../x", "..", "a.b", "a~2Eb", "a/b", "t$files", "Mixed Case", "mixed case", "50% #1?", "zürich 東京"]
    db.run('CREATE SCHEMA "../s"', "CREATE TABLE e AS SELECT 1 AS id")
    for number, name in enumerate(names):
        define(db, select=f'id AS "Odd key", {number} AS "Odd name.1"', key='"Odd key"', name=f'"../s"."{name}"')
    folders = [publish(db, name).path for name in names]
    server.stop()
    assert folders[0].parts[-2:] == ("~2E~2E~2Fs.db", "~2E~2E~2Fx")
    for number, folder in enumerate(folders):
        assert folder.resolve().parents[1] == server.data.resolve() / "warehouse/state"
        assert read(folder) == [{"Odd key": 1, "Odd name.1": number}]
