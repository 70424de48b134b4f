"""asofdb sql."""

import json

import pytest

from harness import asofdb

SCRIPT = """
-- A comment; with a semicolon.
CREATE TABLE t (id INT, note VARCHAR);
BEGIN; INSERT INTO t VALUES (1, 'a;b'); INSERT INTO t VALUES (2, NULL); COMMIT;
SELECT id, note, _commit FROM t ORDER BY id
"""
ANSWER = "id,note,_commit\n1,a;b,2\n2,,2\n"
AWKWARD = """SELECT * FROM (VALUES (1, 'a,"b"', 1.50), (2, NULL, NULL)) v (id, note, price) ORDER BY id"""


@pytest.mark.parametrize("way", ["-c", "-f", "-f -", "stdin"])
def test_a_script_runs_from_anywhere(data, tmp_path, way):
    file = tmp_path / "script.sql"
    file.write_text(SCRIPT)
    arguments, stdin = {
        "-c": (["-c", SCRIPT], ""),
        "-f": (["-f", file], ""),
        "-f -": (["-f", "-"], SCRIPT),
        "stdin": ([], SCRIPT),
    }[way]
    done = asofdb("sql", "--data", data, "--format", "csv", *arguments, stdin=stdin)
    assert (done.stdout, done.stderr) == (ANSWER, "")


def test_the_formats(server):
    def printed(*flags, sql=AWKWARD):
        return asofdb("sql", "--data", server.data, "-c", sql, *flags).stdout

    assert printed().splitlines() == [
        "+----+-------+-------+",
        "| id | note  | price |",
        "+----+-------+-------+",
        '| 1  | a,"b" | 1.50  |',
        "| 2  | NULL  | NULL  |",
        "+----+-------+-------+",
        "2 rows",
    ]
    assert printed("--format", "csv") == 'id,note,price\n1,"a,""b""",1.50\n2,,\n'
    assert json.loads(printed("--format", "json")) == [
        {"id": 1, "note": 'a,"b"', "price": 1.5},
        {"id": 2, "note": None, "price": None},
    ]
    nothing = "SELECT 1 AS id WHERE false"
    assert printed("--format", "csv", sql=nothing) == "id\n"
    assert json.loads(printed("--format", "json", sql=nothing)) == []


def test_a_script_stops_at_its_first_error(data):
    script = "CREATE TABLE t (id INT); SELECT * FROM absent; INSERT INTO t VALUES (1)"
    done = asofdb("sql", "--data", data, "--format", "csv", "-c", script, status=1)
    assert done.stdout == ""
    assert "Statement 2" in done.stderr
    assert "absent" in done.stderr
    assert asofdb("sql", "--data", data, "--format", "csv", "-c", "SELECT id FROM t").stdout == "id\n"


def test_bad_arguments_are_named(data, tmp_path):
    assert "absent.sql" in asofdb("sql", "--data", data, "-f", tmp_path / "absent.sql", status=1).stderr
    assert "xml" in asofdb("sql", "--data", data, "--format", "xml", status=2).stderr
    assert "--memory" in asofdb("sql", "--data", data, "--memory", "lots", status=2).stderr
    assert not data.exists()


def test_the_default_folder_keeps_data_between_runs(tmp_path):
    asofdb("sql", "-c", "CREATE TABLE t AS SELECT 7 AS id", cwd=tmp_path)
    assert asofdb("sql", "--format", "csv", "-c", "SELECT id FROM t", cwd=tmp_path).stdout == "id\n7\n"
    assert (tmp_path / "asofdb-data/catalog.db").is_file()


@pytest.mark.parametrize("way", ["data-flag", "data-variable", "url-flags", "url-variables"])
def test_a_running_server_is_used(server, db, tmp_path, way):
    flags, env = {
        "data-flag": (["--data", server.data], {}),
        "data-variable": ([], {"ASOFDB_DATA": str(server.data)}),
        "url-flags": (["--url", server.url, "--token", server.token], {}),
        "url-variables": ([], {"ASOFDB_URL": server.url, "ASOFDB_TOKEN": server.token}),
    }[way]
    assert asofdb("sql", "-c", SCRIPT, *flags, env=env | {"ASOFDB_FORMAT": "csv"}, cwd=tmp_path).stdout == ANSWER
    assert db.value("SELECT count(*) FROM t") == 2
    assert not (tmp_path / "asofdb-data").exists()


def test_a_flag_beats_its_variable(data):
    done = asofdb("sql", "--data", data, "--format", "csv", "-c", "SELECT 1 AS id", env={"ASOFDB_FORMAT": "json"})
    assert done.stdout == "id\n1\n"


def test_a_url_needs_the_right_token(server):
    target = ["sql", "-c", "SELECT 1", "--data", server.data, "--url", server.url]
    assert "--token" in asofdb(*target, status=1).stderr
    assert "token is not valid" in asofdb(*target, "--token", "wrong", status=1).stderr


def test_the_folder_of_a_killed_server_is_opened(server, db):
    db.run("CREATE TABLE t AS SELECT 7 AS id")
    server.kill()
    assert asofdb("sql", "--data", server.data, "--format", "csv", "-c", "SELECT id FROM t").stdout == "id\n7\n"
