"""A register takes a file once, and `--skip-columns`."""

import gzip
import json
import re
import subprocess

import pyarrow as pa
import pytest
from pyarrow import flight

from harness import BINARY, DEADLINE_SECONDS, asofdb, environment
from loading import Loader, assert_says, avro, parquet, save, start_ingest, workbook

ROWS = "id,amount\n1,10\n2,20\n"


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    yield from Loader.start(tmp_path_factory.mktemp("once"))


def test_the_same_contents_are_refused_under_any_name_and_in_gzip(loader):
    table = loader.register()
    printed, commit = loader.run(table, ROWS).stdout, loader.db.head()
    assert printed == f"Loaded 2 rows from 1 file into the new register {table} as commit {commit}.\n"
    for name, content, flags in [("b.csv", ROWS, []), ("c.gz", gzip.compress(ROWS.encode()), ["--dry-run"])]:
        done = loader.run(table, content, *flags, name=name, status=1)
        assert_says(done.stderr, name, f"in commit {commit},", "--again")
    assert loader.db.head() == commit
    loader.run(table, ROWS, "--again")
    assert f"in commit {commit + 1}," in loader.run(table, ROWS, status=1).stderr
    loader.run(table, ROWS + "3,30\n")
    assert loader.read(table).num_rows == 7
    assert loader.table(ROWS).num_rows == 2


def test_one_known_file_stops_the_others(loader, tmp_path):
    loader.run(table := loader.register(), ROWS)
    assert "file.csv" in loader.run(table, ROWS, save(tmp_path / "new.csv", "id\n3\n"), status=1).stderr
    assert loader.read(table).num_rows == 2
    loader.run(table, "id\n3\n")


def test_the_same_file_twice_in_one_command(loader, tmp_path):
    copy = save(tmp_path / "copy.csv", ROWS)
    assert_says(loader.refused(ROWS, copy), "copy.csv", "the same contents")
    assert loader.table(ROWS, copy, "--again").num_rows == 4


def test_a_file_with_no_rows_may_come_every_day(loader):
    table = loader.register("id INT")
    for _ in range(2):
        assert "0 rows" in loader.run(table, "id\n").stdout


def test_a_load_that_failed_does_not_count(loader):
    table = loader.register("id INT, amount INT, note VARCHAR NOT NULL")
    loader.run(table, ROWS, status=1)
    loader.db.run(f"ALTER TABLE {table} DROP COLUMN note")
    loader.run(table, ROWS)
    loader.db.run(f"DROP TABLE {table}")
    loader.run(table, ROWS)


def test_event_ids_drop_the_rows_instead(loader):
    loader.db.run("CREATE TABLE with_ids (id INT, amount INT) WITH ('event-id' = 'id')")
    loader.run("with_ids", ROWS)
    head, printed = loader.db.head(), loader.run("with_ids", ROWS).stdout
    assert printed == "Loaded 0 rows from 1 file into with_ids, and dropped 2 duplicates that it had.\n"
    assert loader.db.head() == head


def test_it_outlives_a_crash(server, tmp_path):
    command = ["load", "--data", server.data, "t", save(tmp_path / "a.csv", ROWS)]
    asofdb(*command)
    server.kill()
    assert "in commit 1," in asofdb(*command, status=1).stderr
    asofdb("verify", "--data", server.data)


def test_the_commit_checks_again(server, db):
    db.run("CREATE TABLE t (id BIGINT)")
    origin = {"files": [{"name": "a.csv", "digest": "ab" * 32}]}
    uploads = [start_ingest(server, "t", pa.table({"id": [1]}), origin, running=count) for count in (1, 2)]
    uploads[1]()
    with pytest.raises(pa.ArrowException, match="in commit 2,"):
        uploads[0]()
    assert db.rows("SELECT id FROM t") == [(1,)]


@pytest.mark.parametrize("file", [{"name": "a", "digest": "AB" * 32}, {"name": "a\n", "digest": "ab" * 32}, {}])
def test_a_wrong_description_of_a_file_is_refused(loader, file):
    table = loader.register("id BIGINT")
    with pytest.raises((pa.ArrowInvalid, flight.FlightError), match=r"A file needs|asofdb\.load is wrong"):
        start_ingest(loader.server, table, pa.table({"id": [1]}), {"files": [file]})()


def test_one_of_several_commands_at_once_wins(loader, tmp_path):
    table, file = loader.register("id INT"), save(tmp_path / "a.csv", "id\n" + "1\n" * 20_000)
    command = [BINARY, "load", "--data", loader.server.data, table, file]
    loads = [subprocess.Popen(command, env=environment(None)) for _ in range(3)]
    assert sorted(load.wait(DEADLINE_SECONDS) for load in loads) == [0, 1, 1]
    assert loader.read(table).num_rows == 20_000


def test_insert_is_enough_to_load_and_only_readers_see_the_names(server, db, tmp_path):
    tokens = {name: db.value(f"CREATE PERSON {name}") for name in ("writer", "reader", "other")}
    db.run("CREATE TABLE t (id INT, amount INT)", "GRANT INSERT ON t TO writer", "GRANT SELECT ON t TO reader")
    files = save(tmp_path / "a.csv", ROWS), save(tmp_path / "b.csv", "id\n3\n")
    command = ["load", "--url", server.url, "--token", tokens["writer"], "t", *files]
    commit = int(re.search(r"commit (\d+)", asofdb(*command).stdout)[1])
    assert f"in commit {commit}," in asofdb(*command, status=1).stderr
    sql = "SELECT commit, files FROM system.commits WHERE files IS NOT NULL"
    seen = {name: server.connect(server.bearer(token)).rows(sql) for name, token in tokens.items()}
    assert seen == {"writer": [], "reader": [(commit, ["a.csv", "b.csv"])], "other": []}


def test_an_imported_file_is_known(data, tmp_path):
    file = save(tmp_path / "o.csv", "id,at\n1,2024-01-01\n2,2024-01-02\n")
    assert "the same contents" in asofdb("import", "--data", data, f"o:at={file}", f"o:at={file}", status=1).stderr
    asofdb("import", "--data", data, f"o:at={file}")
    assert "in commit 4," in asofdb("load", "--data", data, "o", file, status=1).stderr
    sql = "SELECT files FROM system.commits ORDER BY commit"
    printed = asofdb("sql", "--data", data, "--format", "json", "-c", sql).stdout
    assert [row["files"] for row in json.loads(printed)] == [None, None, None, ["o.csv"]]


# Neither of the two that are skipped could be loaded.
WITH_EXTRAS = {
    "csv": "Card No,id,junk\n1,1,03/04/2026\n#REF!,2,04/05/2026\n",
    "jsonl": '{"card_no": 1, "id": 1, "junk": [1, "a"]}\n{"card_no": "x", "id": 2}\n',
    "parquet": parquet(
        pa.table(
            {"card_no": pa.array([1, 2], pa.duration("s")), "id": [1, 2], "junk": pa.array([1, 2], "timestamp[ns]")}
        )
    ),
    "avro": avro(
        {"card_no": "bytes", "id": "long", "junk": "string"}, [{"card_no": b"", "id": n, "junk": ""} for n in (1, 2)]
    ),
    "xlsx": workbook([["Card No", "id", "junk"], ["#REF!", 1, "=1+1"], [1, 2, None]]),
}


@pytest.mark.parametrize("into", [None, "id BIGINT"])
@pytest.mark.parametrize("kind", WITH_EXTRAS)
def test_columns_are_skipped(loader, kind, into):
    found = loader.table(WITH_EXTRAS[kind], "--skip-columns", "card_no,JUNK", name=f"a.{kind}", into=into)
    assert found.to_pydict() == {"id": [1, 2]}


def test_a_skipped_column_that_the_register_has_is_null(loader):
    assert loader.rows(ROWS, "--skip-columns", "amount", into="id INT, amount INT") == [(1, None), (2, None)]


def test_skipped_names_help_to_find_the_header(loader):
    text = "Report,of,today\n\na,b,c,id\nx,y,z,k\n"
    assert loader.rows(text, "--skip-columns", "a,b,c", into="id VARCHAR") == [("k",)]


def test_mistakes_in_skipping(loader):
    assert "--skip-columns amount" in loader.refused(ROWS, into="id INT")
    assert "leaves none" in loader.refused(ROWS, "--skip-columns", "id,amount", into="id INT")
    done = loader.run(loader.register(), ROWS, "--skip-columns", "amont", status=1)
    assert "--skip-columns names amont, and no file has that column" in done.stderr
