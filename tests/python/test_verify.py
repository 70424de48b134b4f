"""asofdb verify names what was changed or removed, and passes when nothing was."""

import json
import re
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from adbc_driver_manager import Error

from harness import Server, asofdb
from loading import parquet
from samples import every_type

# Each line is the commit of its number.
SCRIPT = [
    "CREATE TABLE t (id BIGINT NOT NULL, note VARCHAR) WITH ('freshness' = '1 day', 'event-id' = 'id')",
    "CREATE STATE TABLE s PRIMARY KEY (id) WITH ('freshness' = '1 day') AS SELECT * FROM t",
    "INSERT INTO t VALUES (1, 'first'), (2, 'second')",
    "CALL system.create_tag('close')",
    "INSERT INTO t VALUES (3, 'third')",
    "CREATE TABLE large WITH ('freshness' = '1 day') AS SELECT value AS id, repeat('x', 4000) AS note FROM range(300)",
    "CREATE TABLE recent (note VARCHAR) WITH ('freshness' = '1 day')",
    "INSERT INTO recent VALUES ('paid 100')",
    "INSERT INTO recent VALUES ('paid 200')",
    "INSERT INTO recent VALUES ('paid 300')",
]
HEAD = len(SCRIPT)
FILES = {
    "register-data": "registers/1-t/data/000000000003-*",
    "staged": "staging/*",
    "manifest": "registers/1-t/metadata/*-m0.avro",
    "manifest-list": "registers/1-t/metadata/snap-*",
    "earlier-metadata": "registers/1-t/metadata/00001-*",
    "metadata": "registers/1-t/metadata/00002-*",
    "history": "history/*",
    "event-ids": "event-ids/*",
    "paimon-data": "state/public.db/s/bucket-0/data-*",
    "paimon-changelog": "state/public.db/s/bucket-0/changelog-*",
    "paimon-manifest": "state/public.db/s/manifest/manifest-[!l]*",
    "paimon-manifest-list": "state/public.db/s/manifest/manifest-list-*",
    "paimon-earlier-snapshot": "state/public.db/s/snapshot/snapshot-1",
    "paimon-schema": "state/public.db/s/schema/schema-0",
}
# The catalog has their text, and writes them again when the folder is opened.
RESTORED_FILES = {
    "paimon-snapshot": "state/public.db/s/snapshot/snapshot-2",
    "paimon-hint": "state/public.db/s/snapshot/LATEST",
    "paimon-tag": "state/public.db/s/tag/tag-close",
}


def flip(path: Path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    replace(path, content)


def replace(path: Path, content: bytes):
    """By a new file, since Paimon's first changelog is a hard link."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)


each_damage = pytest.mark.parametrize("damage", [flip, Path.unlink], ids=["flipped", "removed"])


def find(data: Path, sort: str) -> Path:
    return min((data / "warehouse").glob((FILES | RESTORED_FILES)[sort]))


def edit(data: Path, *statements: str | tuple):
    with closing(sqlite3.connect(data / "catalog.db")) as catalog, catalog:
        for statement in statements:
            sql, *parameters = (statement,) if isinstance(statement, str) else statement
            assert catalog.execute(sql, parameters).rowcount > 0, sql


def change_tail(data: Path, commit: int, old: bytes, new: bytes):
    with closing(sqlite3.connect(data / "catalog.db")) as catalog:
        [(arrow,)] = catalog.execute("SELECT arrow FROM tail WHERE commit_id = ?", [commit])
    assert old in arrow
    edit(data, ("UPDATE tail SET arrow = ? WHERE commit_id = ?", arrow.replace(old, new), commit))


def complaint(data: Path, *flags: str) -> str:
    done = asofdb("verify", "--data", data, *flags, status=1)
    assert done.stdout == ""
    return done.stderr


def problems(db) -> list[str]:
    return db.arrow("CALL system.verify()")["problems"][0].as_py()


def names_commit(text: str, commit: int) -> bool:
    return bool(re.search(rf"\bcommit {commit}\b", text, re.IGNORECASE))


@pytest.fixture(scope="module")
def original(tmp_path_factory) -> tuple[Path, str]:
    """A folder with every sort of file and an unpublished tail, and what verify printed for it."""
    with Server(tmp_path_factory.mktemp("original") / "data") as server:
        db = server.start().connect()
        db.run(*SCRIPT[:5], "CALL system.publish()", *SCRIPT[5:])
        return server.data, asofdb("verify", "--data", server.data).stdout.strip()


@pytest.fixture
def noted(original) -> str:
    return original[1]


@pytest.fixture(scope="module")
def untouched(original, tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("untouched") / "data"
    return shutil.copytree(original[0], folder, ignore=shutil.ignore_patterns("server.json"))


@pytest.fixture
def copy(untouched, data) -> Path:
    return shutil.copytree(untouched, data)


@pytest.fixture(scope="module")
def running(original, untouched):
    """Shared, so tests mend what they damage. On a copy, it would write the Iceberg metadata anew."""
    with Server(original[0]) as server:
        db = server.start().connect()
        db.run("CALL system.expire_snapshots()")
        yield server, db


@contextmanager
def damaged(path: Path, damage):
    content = path.read_bytes()
    damage(path)
    try:
        yield path
    finally:
        replace(path, content)


def test_a_sound_folder_gives_the_same_hash_in_every_way(running, copy, noted):
    server, db = running
    assert noted == f"{HEAD}:" + db.value(f"SELECT hash FROM system.commits WHERE commit = {HEAD}")
    for target in ["--data", copy], ["--data", server.data], ["--url", server.url, "--token", server.token]:
        done = asofdb("verify", *target, "--expect", noted)
        assert done.stdout == f"{noted}\n"
        assert re.search(rf"Verified {HEAD} commits, 306 rows and \d+ files\.", done.stderr)
    asofdb("sql", "--data", copy, "-c", "INSERT INTO t VALUES (4, 'later'); CALL system.compact()")
    assert asofdb("verify", "--data", copy, "--expect", noted).stdout.startswith(f"{HEAD + 1}:")


def test_every_file_is_counted(running):
    server, db = running
    stored = [path for path in (server.data / "warehouse").rglob("*") if path.is_file()]
    assert db.arrow("CALL system.verify()")["files"].to_pylist() == [len(stored)]


def test_a_wrong_expectation_fails(running, noted):
    data, digits = running[0].data, noted.partition(":")[2]
    assert names_commit(complaint(data, "--expect", f"3:{digits}"), 3)
    assert names_commit(complaint(data, "--expect", f"99:{digits}"), 99)
    for text in digits, f"{HEAD}:", f"{noted}0", f"x:{digits}":
        assert "64 hexadecimal digits" in asofdb("verify", "--data", data, "--expect", text, status=2).stderr


def test_no_database_is_made_to_be_verified(data):
    assert "no database" in complaint(data)
    assert not data.exists()


@each_damage
@pytest.mark.parametrize("sort", FILES | RESTORED_FILES)
def test_a_server_names_a_damaged_file(running, sort, damage):
    server, db = running
    with damaged(find(server.data, sort), damage) as path:
        found = problems(db)
    assert found
    assert all(str(path) in problem for problem in found), found


@each_damage
def test_without_a_server_all_damaged_files_are_named(copy, damage):
    # Iceberg's manifests are found through its metadata, so those have tests of their own.
    paths = [find(copy, sort) for sort in FILES if sort not in ("metadata", "manifest-list", "manifest")]
    for path in paths:
        damage(path)
    text = complaint(copy)
    assert [path for path in paths if str(path) not in text] == []


@each_damage
@pytest.mark.parametrize("sort", ["metadata", "manifest-list", "manifest"])
def test_without_a_server_damaged_metadata_is_named(copy, sort, damage):
    damage(path := find(copy, sort))
    assert str(path) in complaint(copy)


@each_damage
def test_opening_the_folder_restores_what_the_catalog_has_the_text_of(copy, damage):
    contents = {path: path.read_bytes() for path in (find(copy, sort) for sort in RESTORED_FILES)}
    for path in contents:
        damage(path)
    asofdb("verify", "--data", copy)
    assert {path: path.read_bytes() for path in contents} == contents


@each_damage
@pytest.mark.parametrize(
    ("sort", "table"), [("register-data", "t"), ("staged", "large"), ("history", "s"), ("history", "s WHERE id = 1")]
)
def test_a_query_on_a_damaged_file_names_it(copy, sort, table, damage):
    damage(path := find(copy, sort))
    done = asofdb("sql", "--data", copy, "-c", f"SELECT * FROM {table}", status=1)
    assert str(path) in done.stderr


def test_damage_after_a_first_read_is_found_and_is_not_compacted_away(server, db):
    # With no tag between them, the two files are joined.
    db.run(*SCRIPT[:3], "CALL system.publish()", SCRIPT[4], "CALL system.publish()", *SCRIPT[6:])
    expected = db.rows("SELECT * FROM t ORDER BY id")
    with damaged(find(server.data, "register-data"), flip) as path:
        for sql in "SELECT * FROM t", "CALL system.compact('t')":
            with pytest.raises(Error, match=path.name):
                db.rows(sql)
        assert db.value("SELECT count(note) FROM recent") == 3
    assert db.rows("SELECT * FROM t ORDER BY id") == expected
    assert problems(db) == []


def forge(db, data: Path, path: Path, content: bytes):
    replace(path, content)
    checksum = db.value("SELECT digest(?, 'blake3')", (content,))
    edit(data, ("UPDATE files SET checksum = ? WHERE path = ?", checksum, str(path.relative_to(data / "warehouse"))))


@pytest.mark.parametrize(
    ("sort", "commit", "has_index"), [("register-data", 3, False), ("staged", 6, True), ("staged", 6, False)]
)
def test_rows_that_were_changed_together_with_their_checksum(running, copy, sort, commit, has_index):
    before = pq.read_table(path := find(copy, sort))
    notes = pa.array(["forged", *before["note"].to_pylist()[1:]], before["note"].type)
    after = before.set_column(before.column_names.index("note"), before.field("note"), notes)
    forge(running[1], copy, path, parquet(after, store_schema=False, write_page_index=has_index))
    assert f"in commit {commit} are not those that it wrote" in complaint(copy)


def test_state_history_that_was_changed_together_with_its_checksum(running, copy, tmp_path):
    def file_with(data: Path, note: str) -> Path:
        [path] = (path for path in data.glob("warehouse/history/*") if pq.read_table(path)["note"][0].as_py() == note)
        return path

    def footer_sum(data: Path, path: Path) -> str:
        with closing(sqlite3.connect(data / "catalog.db")) as catalog:
            checkpoints = "".join(text for (text,) in catalog.execute("SELECT checkpoint FROM checkpoints"))
        return re.search(rf'{path.name}",("bytes":.*?])', checkpoints)[1]

    twin = tmp_path / "twin"
    asofdb("sql", "--data", twin, "-c", ";".join(SCRIPT[:5]).replace("third", "thyrd"))
    own, other = file_with(copy, "third"), file_with(twin, "thyrd")
    sums = footer_sum(copy, own), footer_sum(twin, other)
    edit(copy, ("UPDATE checkpoints SET checkpoint = replace(checkpoint, ?, ?)", *sums))
    forge(running[1], copy, own, other.read_bytes())
    assert "s at commit 5 is not what its registers give" in complaint(copy)


@pytest.mark.parametrize("sort", ["event-ids", "paimon-data", "earlier-metadata"])
def test_a_file_that_was_changed_and_lost_its_checksum(copy, sort):
    flip(path := find(copy, sort))
    edit(copy, ("DELETE FROM files WHERE path = ?", str(path.relative_to(copy / "warehouse"))))
    assert str(path) in complaint(copy)


def test_a_changed_row_in_the_tail(copy):
    change_tail(copy, 9, b"paid 200", b"paid 900")
    text = complaint(copy)
    assert [commit for commit in range(1, HEAD + 1) if names_commit(text, commit)] == [9]


CHANGES = {
    "actor": (3, "UPDATE commits SET actor = 'other' WHERE commit_id = 3"),
    "time": (4, "UPDATE commits SET committed_at = committed_at + 1 WHERE commit_id = 4"),
    "kind": (1, "UPDATE commits SET kind = 'insert' WHERE commit_id = 1"),
    "row-count": (HEAD, f"UPDATE commits SET row_count = 2 WHERE commit_id = {HEAD}"),
    "hash": (HEAD, f"UPDATE commits SET hash = zeroblob(32) WHERE commit_id = {HEAD}"),
    "definition": (7, "UPDATE definitions SET change = replace(change, '1 day', '2 day') WHERE commit_id = 7"),
    "tag": (4, "UPDATE definitions SET change = replace(change, ':3', ':2') WHERE commit_id = 4"),
    "removed-definition": (4, "DELETE FROM definitions WHERE commit_id = 4"),
    "salt": (5, "UPDATE digests SET salt = NULL WHERE commit_id = 5"),
    "removed-tail": (9, "DELETE FROM tail WHERE commit_id = 9"),
    "removed-tail-and-digest": (9, *(f"DELETE FROM {table} WHERE commit_id = 9" for table in ("tail", "digests"))),
    "removed-tail-and-index": (9, *(f"DELETE FROM {table} WHERE commit_id = 9" for table in ("tail", "table_commits"))),
    "added-tail": (
        9,
        "INSERT INTO tail SELECT table_id, 9, 1, revision, arrow, event_ids, checksum, NULL FROM tail"
        " WHERE commit_id = 8",
    ),
    "unlisted-file": (6, "DELETE FROM register_files WHERE path LIKE 'staging/%'"),
    "digest-of-an-erasure-that-never-was": (
        9,
        "UPDATE tail SET arrow = (SELECT arrow FROM tail WHERE commit_id = 8) WHERE commit_id = 9",
        "INSERT INTO digests SELECT 9, 0, 1000000, table_id, span, salt, digest FROM digests WHERE commit_id = 8",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_catalog_names_its_commit(copy, noted, change):
    commit, *statements = CHANGES[change]
    edit(copy, *statements)
    text = complaint(copy, "--expect", noted)
    assert names_commit(text, commit), text


def test_changed_bounds_of_a_file(copy):
    """Queries skip files by them."""
    path = find(copy, "register-data")
    bounds = json.dumps({"nulls": 0, "lower": {"int": 8}, "upper": {"int": 9}, "exact": True})
    sql = """UPDATE register_files SET summary = json_set(summary, '$.columns."1"', json(?)) WHERE path = ?"""
    edit(copy, (sql, bounds, str(path.relative_to(copy / "warehouse"))))
    assert str(path) in complaint(copy)


def remove_commit(data: Path, commit: int):
    with closing(sqlite3.connect(data / "catalog.db")) as catalog, catalog:
        for table in "commits", "table_commits", "digests", "tail":
            catalog.execute(f"DELETE FROM {table} WHERE commit_id = ?", [commit])


@pytest.mark.parametrize("commit", [1, 8, HEAD], ids=["first", "middle", "last"])
def test_a_removed_commit_is_named(copy, commit):
    remove_commit(copy, commit)
    text = complaint(copy)
    assert names_commit(text, commit)
    assert "missing" in text


def test_a_commit_that_is_removed_under_a_server_is_named(copy):
    with Server(copy) as server:
        server.start()
        remove_commit(copy, 8)
        assert "Commit 8 is missing" in complaint(copy)


def test_only_a_noted_hash_shows_that_the_end_was_cut(copy, noted):
    remove_commit(copy, HEAD)
    edit(copy, f"UPDATE head SET last_commit = {HEAD - 1}")
    assert asofdb("verify", "--data", copy).stdout.startswith(f"{HEAD - 1}:")
    assert f"Commit {HEAD} is missing" in complaint(copy, "--expect", noted)
    asofdb("sql", "--data", copy, "-c", SCRIPT[-1])
    assert f"Commit {HEAD} has the hash" in complaint(copy, "--expect", noted)


def test_every_type_passes_in_the_tail_staged_published_and_compacted(server, db):
    sample = every_type(15_000)
    # A slice has offsets, and the nested values of rows that are not in it.
    for part in sample[:3], sample[4:9], sample[2:3], sample.to_reader(max_chunksize=999):
        db.ingest("t", part)
    db.run("CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT id, flag, wide, huge, instant, raw FROM t WHERE id < 9")
    db.run("INSERT INTO t (id, wide, single) VALUES (-1, 'NaN', '-0'), (-2, '-0', 'NaN')")
    assert problems(db) == []
    server.kill()
    db = server.start().connect()
    for step in "SELECT 1", "CALL system.publish()", "CALL system.compact()":
        db.run(step)
        assert problems(db) == [], step


def test_commits_of_many_chunks_and_several_writes_pass(db):
    db.run("CREATE TABLE a (id BIGINT) WITH ('event-id' = 'id')", "CREATE TABLE b (id BIGINT)")
    db.ingest("b", pa.table({"id": range(2 * 65_536 + 1)}).to_reader(max_chunksize=50_000), "append")
    db.run(
        "INSERT INTO a VALUES (5), (66000)",
        """BEGIN; INSERT INTO b VALUES (1); INSERT INTO a SELECT value FROM range(66002);
           INSERT INTO b SELECT value FROM range(65536); INSERT INTO a VALUES (7), (-1), (-1); COMMIT""",
    )
    for step in "SELECT 1", "CALL system.compact()":
        db.run(step)
        verdict = db.arrow("CALL system.verify()").to_pylist()[0]
        assert (verdict["problems"], verdict["row_count"]) == ([], 3 * 65_536 + 2 + 66_003), step


def test_it_passes_under_writers_and_upkeep(data):
    with Server(data) as server:
        db = server.start("serve", "--limit", "grace-period=1ms").connect()
        db.run(*SCRIPT[:2])
        done = threading.Event()

        def repeat(client, *statements: str):
            turn = 0
            while not done.is_set():
                client.run(*(sql.format(turn := turn + 1) for sql in statements))

        work = [
            ["INSERT INTO t VALUES ({}, 'up')", "CALL system.publish()"],
            ["INSERT INTO t VALUES (-{}, 'down')"],
            ["CALL system.compact()", "CALL system.expire_snapshots(older_than => now())"],
        ]
        with ThreadPoolExecutor(len(work)) as pool:
            workers = [pool.submit(repeat, server.connect(), *statements) for statements in work]
            try:
                verdicts = [db.arrow("CALL system.verify()").to_pylist()[0] for _ in range(5)]
            finally:
                done.set()
            for worker in workers:
                worker.result()
        hashes = dict(db.rows("SELECT commit, hash FROM system.commits"))
        assert [(v["problems"], v["hash"]) for v in verdicts] == [([], hashes[v["commit"]]) for v in verdicts]
