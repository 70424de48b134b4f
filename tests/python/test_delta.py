"""'expose' = 'delta': the log over a register's files, as deltalake and DuckDB read it."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from harness import INLINE_BYTES_MAX, Client, Server, asofdb, rows, wait_until
from producers import assert_refused, field, follow, record, register
from readers import read_delta_with_duckdb, read_with_deltalake, register_folder
from samples import every_type, with_clock_as_text
from traces import traces

OPTIONS = "'expose' = 'delta', 'freshness' = '1 day'"
NAME = "zz-quirina"
# It is still the default, so it is what most users get.
pytestmark = pytest.mark.filterwarnings("ignore:The pyarrow engine:DeprecationWarning")


class Exposed:
    """A register with the columns id and note, unless it is given others."""

    def __init__(self, server: Server, db: Client, name="t"):
        self.server, self.db, self.name = server, db, name

    def create(self, columns="id INT NOT NULL, note VARCHAR", options=OPTIONS):
        self.db.run(f"CREATE TABLE {self.name} ({columns}) WITH ({options})")
        return self

    def add(self, *values) -> None:
        """A commit and a publication for each number, or text of a row."""
        for row in values:
            columns = "(id)" if isinstance(row, int) else ""
            self.db.run(f"INSERT INTO {self.name} {columns} VALUES ({row})")
            self.publish()

    def publish(self) -> None:
        self.db.run(f"CALL system.publish('{self.name}')")

    def alter(self, change: str) -> None:
        self.db.run(f"ALTER TABLE {self.name} {change}")
        self.publish()

    def restart(self, *command) -> None:
        self.db = self.server.start(*command).connect()

    @property
    def folder(self) -> Path:
        return register_folder(self.server.data, self.name)

    @property
    def log(self) -> Path:
        return self.folder / "_delta_log"

    def versions(self) -> list[Path]:
        return sorted(self.log.glob("*.json"))

    def actions(self, kind: str, version=-1) -> list[dict]:
        lines = map(json.loads, self.versions()[version].read_text().splitlines())
        return [action[kind] for action in lines if kind in action]

    def protocol(self) -> tuple:
        found = DeltaTable(self.folder).protocol()
        return found.min_reader_version, found.min_writer_version, *sorted(found.reader_features or [])

    def check(self, *, stopped=False) -> None:
        """The log gives the server's columns and rows."""
        expected = self.db.arrow(f"SELECT * FROM {self.name} ORDER BY id")
        expected = with_clock_as_text(expected) if "clock" in expected.column_names else expected
        if stopped:
            self.server.stop()
        if "typeWidening" in self.protocol():
            # deltalake 1.7 is among the readers that this feature shuts out.
            with pytest.raises(DeltaError, match="TypeWidening"):
                read_with_deltalake(self.folder)
            found = read_delta_with_duckdb(self.folder)
        else:
            found = read_with_deltalake(self.folder)
        assert found.column_names == expected.column_names
        assert sorted(rows(found), key=lambda row: row[0]) == rows(expected)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("delta") / "data") as server:
        yield server.start(), server.connect()


@pytest.fixture
def t(shared, request):
    """A name on the shared server."""
    return Exposed(*shared, f"t{request.session.items.index(request.node)}")


@pytest.fixture
def own(server, db):
    """On a server that the test may stop."""
    return Exposed(server, db).create()


def flip(path: Path) -> None:
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_it_is_read_with_no_server_after_appends_a_compaction_and_an_erasure(own):
    own.add(f"1, '{NAME}'", "2, 'ben'")
    own.db.ingest("t", pa.table({"id": [3, 4], "note": [NAME, "x" * 2 * INLINE_BYTES_MAX]}), "append")
    own.publish()
    own.check()
    own.db.run("CALL system.compact()")
    own.check()
    assert traces(own.folder, NAME)
    assert traces(own.log, NAME) == []

    own.db.run(f"CALL system.erase('t', 'note = ''{NAME}''', 'asked')")
    assert traces(own.server.data, NAME) == []
    own.check()
    own.db.run("INSERT INTO t VALUES (5, 'only the stop publishes it')")
    own.check(stopped=True)
    assert sorted(DeltaTable(own.folder).to_pyarrow_table()["id"].to_pylist()) == [2, 4, 5]
    asofdb("verify", "--data", own.server.data)


def test_each_publication_is_a_version_and_a_compaction_changes_no_data(t):
    t.create().publish()
    t.check()
    t.add(1)
    first, version = t.db.head(), DeltaTable(t.folder).version()
    assert t.actions("commitInfo")[0]["asofdb.commit"] == first
    assert [add["dataChange"] for add in t.actions("add")] == [True]
    t.add(2)
    t.publish()
    assert DeltaTable(t.folder).version() == version + 1

    t.db.run(f"CALL system.compact('{t.name}')")
    assert [action["dataChange"] for action in t.actions("add") + t.actions("remove")] == [False] * 3
    [add] = t.actions("add")
    assert add["size"] == (t.folder / add["path"]).stat().st_size
    assert read_with_deltalake(t.folder, version=version)["id"].to_pylist() == [1]
    assert read_with_deltalake(t.folder, f"_commit <= {first}")["id"].to_pylist() == [1]
    # The statistics say nothing of this column, which must not be taken for "no match".
    assert read_with_deltalake(t.folder, "id = 2 AND note IS NULL")["id"].to_pylist() == [2]
    assert DeltaTable(t.folder).to_pyarrow_table(filters=[("id", "=", 2)])["id"].to_pylist() == [2]


def test_erased_values_and_retired_events_go(t):
    t.create().add(f"1, '{NAME}'", "2, 'ben'")
    t.db.run(f"CALL system.erase('{t.name}', 'id = 1', 'asked', columns => 'note')")
    assert traces(t.folder, NAME) == []
    t.check()
    t.db.run(f"CALL system.retire_history('{t.name}', now())")
    assert read_with_deltalake(t.folder).num_rows == 0
    t.add(3)
    t.check()


def test_added_and_dropped_columns_need_no_feature(t):
    t.create().add("1, 'a'")
    t.alter("ADD amount DECIMAL(8,2), ADD tags VARCHAR[], ADD sizes INT[]")
    t.check()
    t.add("2, 'b', 1.50, ['x'], [1]")
    t.alter("DROP note, ALTER id DROP NOT NULL")
    t.add("3, 2.50, NULL, []")
    t.check()
    assert t.protocol() == (1, 7)


@pytest.mark.parametrize(
    ("change", "feature", "protocol"),
    [
        ("RENAME note TO remark", "columnMapping", (2, 7)),
        ("DROP note, ADD note VARCHAR", "columnMapping", (2, 7)),
        ('DROP note, ADD "a note" VARCHAR', "columnMapping", (2, 7)),
        ("DROP note, ADD seen TIMESTAMP", "timestampNtz", (3, 7, "timestampNtz")),
        ("ALTER id TYPE BIGINT", "typeWidening", (3, 7, "typeWidening")),
    ],
)
def test_a_change_that_raises_the_protocol_waits_for_the_option(t, change, feature, protocol):
    t.create().add("1, 'old'")
    allow = f"SET ('delta.features' = '{feature}')"
    assert_refused(t.db, f"ALTER TABLE {t.name} {change}", "older readers", f"ALTER TABLE {t.name} {allow}")
    t.alter(allow)
    assert t.protocol() == (1, 7)
    t.alter(change)
    t.add("2, '2026-10-21 09:14'")
    assert t.protocol() == protocol
    t.check()


def test_columns_that_swap_names_keep_their_values_through_a_compaction(t):
    t.create("id INT, a VARCHAR, b STRUCT<x INT>", f"{OPTIONS}, 'delta.features' = 'columnMapping'")
    t.add("1, 'a', named_struct('x', 1)")
    t.alter("RENAME a TO c, RENAME b TO a, RENAME c TO b")
    t.add("2, 'b', named_struct('x', 2)", "3, NULL, NULL")
    t.db.run(f"CALL system.compact('{t.name}')")
    t.check()
    assert sorted(rows(read_delta_with_duckdb(t.folder))) == t.db.rows(f"SELECT * FROM {t.name} ORDER BY id")


def test_each_widening_is_noted_on_its_column(t):
    t.create("id INT, ratio REAL, amount DECIMAL(5,2)", f"{OPTIONS}, 'delta.features' = 'typeWidening'")
    t.add("1, 0.5, 1.25")
    t.alter("ALTER id TYPE BIGINT, ALTER ratio TYPE DOUBLE, ALTER amount TYPE DECIMAL(12,2)")
    t.alter("ALTER amount TYPE DECIMAL(30,2)")
    [metadata] = t.actions("metaData")
    fields = json.loads(metadata["schemaString"])["fields"][:3]
    assert [[(c["fromType"], c["toType"]) for c in own["metadata"]["delta.typeChanges"]] for own in fields] == [
        [("integer", "long")],
        [("float", "double")],
        [("decimal(5,2)", "decimal(12,2)"), ("decimal(12,2)", "decimal(30,2)")],
    ]
    t.add("5000000000, 1e300, 12345678901234567890.12")
    t.check()


def test_a_contracts_new_version_is_followed_or_refused(t):
    def version(*more: dict) -> dict:
        return record(field("id", "long"), *more)

    follow(t.db, t.name, version(), ", 'expose' = 'delta'")
    t.add(1)
    register(t.db, t.name, version(field("note", ["null", "string"], default=None)))
    t.add("2, 'b'")
    t.check()
    assert t.protocol() == (1, 7)

    renamed = version(field("remark", ["null", "string"], default=None, aliases=["note"]))
    arguments = (t.name, json.dumps(renamed))
    assert_refused(t.db, "CALL system.register_contract(?, ?)", "columnMapping", parameters=arguments)
    [(is_compatible, _, problem)] = t.db.rows("CALL system.check_contract(?, ?)", arguments)
    assert not is_compatible
    assert "columnMapping" in problem
    t.alter("SET ('delta.features' = 'columnMapping')")
    register(t.db, t.name, renamed)
    t.add("3, 'c'")
    t.check()


@pytest.mark.parametrize("is_mapped", [False, True], ids=["plain", "mapped"])
@pytest.mark.parametrize("count", [3, 15_000], ids=["small", "staged"])
def test_every_type(t, count, is_mapped):
    t.db.ingest(t.name, every_type(count))
    if is_mapped:
        t.alter("RENAME pair TO couple")
    t.alter("SET ('expose' = 'delta')")
    assert t.protocol() == (3, 7, *["columnMapping"] * is_mapped, "timestampNtz")
    t.check()


def test_an_existing_register_is_exposed_and_hidden_again(t):
    t.create(options="'freshness' = '1 day'").add(1, 2)
    assert not t.log.exists()
    t.alter("RENAME note TO remark")
    t.alter("SET ('expose' = 'delta')")
    assert (t.protocol(), len(t.versions())) == ((2, 7), 1)
    t.check()
    first = DeltaTable(t.folder).metadata().id

    t.alter("SET ('expose' = 'none')")
    assert not t.log.exists()
    t.alter("DROP remark")
    t.alter("SET ('expose' = 'delta')")
    assert t.protocol() == (1, 7)
    assert DeltaTable(t.folder).metadata().id != first
    t.check()


def test_a_log_never_loses_a_feature(t):
    t.create("id INT, seen TIMESTAMP").add(1)
    t.alter("DROP seen")
    assert t.protocol() == (3, 7, "timestampNtz")
    first = DeltaTable(t.folder).metadata().id
    # With no publication between the two, it must still be a new log.
    t.db.run(f"ALTER TABLE {t.name} SET ('expose' = 'none')")
    t.alter("SET ('expose' = 'delta')")
    assert t.protocol() == (1, 7)
    assert DeltaTable(t.folder).metadata().id != first


def test_show_create_gives_the_options_back(t):
    def shown() -> str:
        return t.db.rows(f"SHOW CREATE TABLE {t.name}")[0][-1]

    t.create(options="'expose' = 'DELTA', 'delta.features' = 'typewidening, columnMapping'")
    statement = shown()
    assert "'expose' = 'delta'" in statement
    assert "'delta.features' = 'columnMapping, typeWidening'" in statement
    t.db.run(f"DROP TABLE {t.name}", statement)
    assert shown() == statement
    t.db.run(f"ALTER TABLE {t.name} SET ('expose' = 'none')")
    assert "delta" not in shown()


def test_refusals(t):
    t.create()
    refused = {
        "CREATE TABLE r (id INT) WITH ('expose' = 'iceberg')": "'delta', 'hudi', 'delta,hudi' or 'none'",
        "CREATE TABLE r (id INT) WITH ('delta.features' = 'columnMapping')": "needs 'expose'",
        f"ALTER TABLE {t.name} SET ('delta.features' = 'deletionVectors')": "deletionVectors",
    }
    for sql, words in refused.items():
        assert_refused(t.db, sql, words)
    person = t.server.connect(t.server.bearer(t.db.value("CREATE PERSON analyst")))
    t.db.run(f"GRANT ALL ON {t.name} TO analyst")
    assert_refused(person, f"ALTER TABLE {t.name} SET ('delta.features' = 'columnMapping')", "admin")


def test_a_checkpoint_takes_the_place_of_old_versions_after_the_grace_period(own):
    own.add(*range(22))
    own.db.run("CALL system.expire_snapshots(older_than => now())")
    assert own.versions()[0].stem == f"{0:020}"
    checkpoint = json.loads((own.log / "_last_checkpoint").read_text())["version"]
    own.check(stopped=True)

    def has_expired() -> bool:
        own.db.run("CALL system.expire_snapshots()")
        return int(own.versions()[0].stem) == checkpoint

    own.restart("serve", "--limit", "grace-period=1s")
    wait_until(has_expired, "the versions before the checkpoint go")
    own.check(stopped=True)
    # The server too has only the checkpoint to go on from.
    own.restart()
    own.add(22)
    assert own.actions("protocol") + own.actions("metaData") == []
    own.check(stopped=True)
    asofdb("verify", "--data", own.server.data)


def test_after_kill_9_the_log_catches_up(own):
    own.add(1, 2)
    own.db.run("INSERT INTO t (id) VALUES (3)")
    own.server.kill()
    assert read_with_deltalake(own.folder).num_rows == 2
    # As if the crash had come between the publication and its version.
    own.versions()[-1].unlink()
    own.restart()
    assert read_with_deltalake(own.folder).num_rows == 2
    own.check(stopped=True)
    asofdb("verify", "--data", own.server.data)


def test_a_removed_log_is_written_again(own):
    own.add(1, 2)
    shutil.rmtree(own.log)
    own.add(3)
    own.check(stopped=True)
    shutil.rmtree(own.log)
    own.restart()
    own.check(stopped=True)
    asofdb("verify", "--data", own.server.data)


@pytest.mark.parametrize("damage", [flip, Path.unlink], ids=["flipped", "removed"])
def test_verify_names_a_damaged_version(own, damage):
    own.add(1, 2, 3)
    damage(path := own.versions()[1])
    done = asofdb("verify", "--data", own.server.data, status=1)
    assert path.name in done.stdout + done.stderr


def test_a_damaged_log_does_not_hold_up_an_erasure(own):
    own.add(f"1, '{NAME}'", 2)
    own.server.stop()
    flip(own.versions()[0])
    own.restart()
    own.db.run("CALL system.erase('t', 'id = 1', 'asked')")
    assert traces(own.server.data, NAME) == []


def test_a_checkpoint_has_the_tombstones_of_files_that_are_still_there(t):
    t.create().add(*range(3))
    replaced = {f"data/{path.name}" for path in t.folder.glob("data/*")}
    t.db.run(f"CALL system.compact('{t.name}')")
    t.add(*range(3, 22))
    checkpoint = pq.read_table(max(t.log.glob("*.checkpoint.parquet")))
    assert replaced <= {remove["path"] for remove in checkpoint["remove"].to_pylist() if remove}
    t.check()


def test_vacuum_is_refused_and_removes_nothing(t):
    t.create().add(1, 2)
    t.db.run(f"CALL system.compact('{t.name}')")
    before = set(t.folder.rglob("*"))
    for is_full in [False, True]:
        with pytest.raises(DeltaError, match="asofdbWritesOnly"):
            DeltaTable(t.folder).vacuum(0, dry_run=False, enforce_retention_duration=False, full=is_full)
    assert set(t.folder.rglob("*")) == before
