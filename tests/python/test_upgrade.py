"""An upgrade from format version 1 corrects stored answers, and keeps what was right.

tests/fixtures/make_answers.py says what is in the folder. tests/server/upgrade.rs crashes the upgrade on SQLite.
"""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from adbc_driver_manager import Error
from pyiceberg.table import StaticTable

from harness import ROOT, Server, asofdb, rows, wait_until
from readers import PaimonFolder, read_with_pypaimon
from traces import traces

OVERDUE = [(1, "acme", True), (2, "birch", False), (3, "Ingeborg", False)]
CORRECTED = {
    "SELECT tables, actor FROM system.commits WHERE kind = 'upgrade'": [
        (["late_sums", "overdue", "overdue_copy", "stuck_copy"], "system")
    ],
    "SELECT * FROM overdue ORDER BY 1": OVERDUE,
    "SELECT * FROM overdue_copy VERSION AS OF 'close' ORDER BY 1": [(1, True), (2, False)],
    # The retired bill still counts as it did.
    "SELECT * FROM late_sums": [("acme", 21)],
    "SELECT reproduced, changed_since, erased FROM evidence(1)": [
        (None, True, False),
        (True, False, False),
        (None, True, False),
    ],
    "SELECT holds FROM check_proposal(1)": [(True,)],
}
NEW_INVOICE = (
    "INSERT INTO invoices (id, customer, amount, sent, paid) VALUES (4, 'cedar', 5, '2026-01-05', '2026-02-01')"
)
STALLED = "SELECT table_name FROM system.tables WHERE stalled_because LIKE 'stuck is stalled%' ORDER BY 1"


@pytest.fixture
def fixture_name() -> str:
    return "format-1-answers"


@pytest.fixture
def noted(data: Path, fixture_name: str) -> dict:
    with tarfile.open(ROOT / f"tests/fixtures/{fixture_name}.tar.gz") as archive:
        archive.extractall(data.parent, filter="data")
    token = (data / "admin.token").read_text().strip()
    return json.loads(data.with_name("noted.json").read_text()) | {"token": token}


@pytest.fixture
def server(data, noted):
    with Server(data) as server:
        yield server.start()


def assert_upgraded(server: Server, noted: dict) -> None:
    db = server.connect()
    assert {sql: db.rows(sql) for sql in CORRECTED} == CORRECTED
    for sql, answer in noted["kept"].items():
        assert str(db.arrow(sql).to_pydict()) == answer, sql
    commit, digest = noted["hash"].split(":")
    assert db.rows(f"CALL system.verify({commit}, '{digest}')")[0][4] == []


def stored(folder: Path) -> dict:
    """All but what SQLite and the lock leave behind."""
    with closing(sqlite3.connect(folder / "catalog.db")) as catalog:
        tables = list(catalog.iterdump())
    files = (path for path in (folder / "warehouse").rglob("*") if path.is_file())
    return {"catalog": tables} | {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def change_catalog(data: Path, sql: str) -> None:
    with closing(sqlite3.connect(data / "catalog.db")) as catalog, catalog:
        catalog.execute(sql)


def test_it_happens_once_and_reaches_the_paimon_files(server, db, noted):
    assert_upgraded(server, noted)
    assert "id,  CAST(amount AS VARCHAR) AS amount /* as typed */" in db.rows("SHOW CREATE TABLE plain")[0][3]
    server.stop()
    db = server.start().connect()
    assert_upgraded(server, noted)
    assert sorted(rows(read_with_pypaimon(db.about("overdue", "location")))) == OVERDUE
    assert sorted(rows(read_with_pypaimon(db.about("overdue", "location"), tag="close"))) == OVERDUE[:2]


@pytest.mark.parametrize("fixture_name", ["format-1-spellings"])
def test_each_spelling_that_has_changed_keeps_its_meaning(db, noted):
    for sql, columns in noted["kept"].items():
        assert {name: str(values) for name, values in db.arrow(sql).to_pydict().items()} == columns, sql
    assert not db.value("SELECT tables FROM system.commits WHERE kind = 'upgrade'")


def test_stored_spellings_keep_their_meaning_for_new_events(db):
    db.run(NEW_INVOICE)
    assert db.rows("SELECT c0, c1 FROM spelled WHERE id = 4") == [(3, "cedar@2026-01-05T00:00:00")]
    assert db.value("SELECT count(*) FROM system.skipped") == 0
    with pytest.raises(Error, match="an upgrade has corrected"):
        db.run("CALL system.approve(2)")


def test_verifying_or_restoring_an_older_folder_leaves_it_as_it_is(data, noted, tmp_path):
    before = stored(data)
    verified = asofdb("verify", "--data", data)
    assert verified.stdout.strip() == noted["hash"]
    assert "await an upgrade" in verified.stderr
    assert asofdb("restore", data, "--data", tmp_path / "restored").stdout.strip() == noted["hash"]
    assert stored(data) == before
    with Server(tmp_path / "restored") as server:
        assert_upgraded(server.start(env={"ASOFDB_ADMIN_TOKEN": noted["token"]}), noted)


def test_a_newer_folder_or_backup_is_refused_and_left_alone(server, tmp_path):
    backup = tmp_path / "backup"
    asofdb("backup", backup, "--data", server.data)
    change_catalog(backup, "UPDATE head SET format_version = 3")
    before = stored(backup)
    for command in [
        ["restore", backup, "--data", tmp_path / "restored"],
        ["backup", backup, "--data", server.data],
        ["verify", "--data", backup],
        ["sql", "--data", backup, "-c", "SELECT 1"],
    ]:
        assert "format version 3" in asofdb(*command, status=1).stderr
    assert stored(backup) == before


def test_a_field_that_is_not_known_is_never_passed_over(server):
    server.stop()
    change_catalog(server.data, """UPDATE definitions SET change = replace(change, '"key":', '"policy":1,"key":')""")
    assert "unknown field `policy`" in asofdb("sql", "--data", server.data, "-c", "SELECT 1", status=1).stderr


def test_a_query_that_no_longer_plans_stalls_only_its_own_table_and_its_dependants(server, db):
    assert db.rows(STALLED) == [("stuck",), ("stuck_copy",)]
    before = db.head()
    db.run(NEW_INVOICE, "CALL system.publish()", "CALL system.compact()")
    assert db.value("SELECT count(*) FROM overdue") == 4
    lookup = "invoices i JOIN stuck VERSION AS OF i._commit s ON s.id = i.id"
    for source in ["stuck", "stuck WHERE id = 4", "stuck_copy", "changes('stuck')", lookup]:
        with pytest.raises(Error, match=r"stuck is stalled.*CREATE OR REPLACE"):
            db.rows(f"SELECT * FROM {source}")
    assert db.value(f"SELECT count(*) FROM stuck VERSION AS OF {before - 4}") == 3
    assert db.rows("CALL system.verify()")[0][4:] == ([], ["stuck", "stuck_copy", "stuck_dropped"])

    db.run("CREATE OR REPLACE STATE TABLE stuck PRIMARY KEY (id) AS SELECT id, customer FROM invoices")
    server.stop()
    db = server.start().connect()
    assert db.value("SELECT count(*) FROM stuck") == 4
    assert db.about("stuck", "stalled_because") is None
    assert read_with_pypaimon(db.about("stuck", "location")).num_rows == 4
    with pytest.raises(Error, match="stalled"):
        db.rows(f"SELECT * FROM stuck VERSION AS OF {before + 1}")


def test_an_erasure_reaches_stalled_tables_and_blanks_only_the_evidence_that_it_touches(server, db):
    assert traces(server.data, "Ingeborg")
    db.run("CALL system.erase('invoices', 'customer = ''Ingeborg''', 'asked')")
    assert traces(server.data, "Ingeborg") == []
    assert db.rows("SELECT reproduced, erased FROM evidence(1)") == [(None, False), (True, False), (False, True)]
    assert db.rows("SELECT * FROM overdue ORDER BY 1") == OVERDUE[:2]
    server.stop()
    asofdb("verify", "--data", server.data)


def test_on_postgres_a_crash_before_or_after_any_step_leaves_one_version_or_the_other(deployment, data, noted):
    asofdb("restore", data, "--data", deployment.folder / "writer", env=deployment.env)
    env, writer = deployment.env | {"ASOFDB_ADMIN_TOKEN": noted["token"]}, deployment.server("writer")
    replica = ["serve", "--read-only", "--data", deployment.folder / "replica", "--listen", "127.0.0.1:0"]
    progress = """SELECT format_version, to_jsonb(head) ->> 'upgrade_from', to_jsonb(head) ? 'upgrade_from',
                         (SELECT count(*) FROM commits WHERE kind = 'upgrade') FROM head"""
    old, migrated, upgraded = (1, None, False, 0), (2, "1", True, 0), (2, None, True, 1)
    # The server dies as it sends the last of these statements, which PostgreSQL may still run.
    for statements, outcomes in [
        ([b"ALTER TABLE head"], [old]),
        ([b"SET format_version"], [old]),
        ([b"SET format_version", b"COMMIT"], [old, migrated]),
        ([b"INSERT INTO commits"], [migrated]),
        ([b"upgrade_from = NULL"], [migrated]),
        ([b"DELETE FROM skipped"], [upgraded]),
        ([b"INSERT INTO checkpoints"], [upgraded]),
    ]:

        def kill_at_the_last(sent: bytes, statements=statements) -> None:
            if statements and statements[0] in sent:
                statements.pop(0)
                if not statements:
                    writer.process.kill()

        deployment.postgres.watch = kill_at_the_last
        writer.launch(env=env)
        wait_until(lambda: writer.process.poll() is not None, f"the server sends {statements}")
        assert not statements, writer.log.read_text()
        assert deployment.sql(progress)[0] in outcomes
        if outcomes != [upgraded]:
            assert "Upgrade the writer first" in asofdb(*replica, env=env, status=1).stderr

    assert_upgraded(writer.start(env=env), noted)
    reader = deployment.server("replica").start("serve", "--read-only", env=env).connect()
    assert reader.rows("SELECT * FROM overdue ORDER BY 1") == OVERDUE
    assert reader.rows(STALLED) == [("stuck",), ("stuck_copy",)]

    writer.stop()
    deployment.sql("UPDATE head SET format_version = 3, serial = serial + 1")
    with pytest.raises(Error, match="format version 3"):
        reader.rows("SELECT * FROM overdue")


@pytest.mark.parametrize("fixture_name", ["format-1-published"])
def test_files_that_other_engines_misread_are_published_anew(server, noted):
    db = server.connect()
    db.run("CALL system.publish()")
    expected = [(1, "09:14:00.000001", 7), (2, "17:00:00", 8), (3, "23:59:59.500", 9)]
    table = StaticTable.from_metadata(db.about("shifts", "location"))
    assert sorted(set(rows(table.scan(selected_fields=("id", "at", "digit")).to_arrow()))) == expected
    assert table.scan(snapshot_id=table.refs()["close"].snapshot_id).to_arrow()["at"].to_pylist() == ["09:14:00.000001"]
    assert table.schema().find_field("at").doc == "When it begins"
    assert sorted(rows(read_with_pypaimon(db.about("timed", "location")))) == expected

    widened, plain = (PaimonFolder(db.about(name, "location")) for name in ["widened", "plain"])
    schemas = [json.loads(path.read_text()) for path in sorted(widened.path.glob("schema/*"))]
    assert [[field["id"] for field in schema["fields"]] for schema in schemas] == [[0, 1], [0, 1]]
    assert rows(read_with_pypaimon(widened.path, tag="close")) == [(1, 1)]
    # A table that was right goes on, and so do its streams.
    assert plain.snapshots()[0]["id"] == 1 < widened.snapshots()[0]["id"]
    commit, digest = noted["hash"].split(":")
    assert db.rows(f"CALL system.verify({commit}, '{digest}')")[0][4] == []
