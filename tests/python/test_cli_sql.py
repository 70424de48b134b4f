"""asofdb sql."""

import json
import subprocess

import pyarrow as pa
import pytest

from harness import BINARY, DEADLINE_SECONDS, asofdb, environment, rows
from loading import Loader
from samples import TYPES, every_type

SCRIPT = """
-- A comment; with a semicolon.
CREATE TABLE t (id INT, note VARCHAR);
BEGIN; INSERT INTO t VALUES (1, 'a;b'); INSERT INTO t VALUES (2, NULL); COMMIT;
SELECT id, note, _commit FROM t ORDER BY id
"""
ANSWER = 'id,note,_commit\n1,"a;b",2\n2,,2\n'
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


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    yield from Loader.start(tmp_path_factory.mktemp("csv"))


def there_and_back(loader, sent: pa.Table, is_escaped=True, select="*") -> bytes:
    """Checks that the CSV of these rows loads into a register like theirs, and gives it."""
    source, copy = loader.register(), loader.register()
    loader.db.ingest(source, sent)
    loader.db.run(f"CREATE TABLE {copy} AS SELECT * FROM {source} WHERE false")
    command = [
        BINARY,
        "sql",
        "--data",
        loader.server.data,
        "--format",
        "csv",
        *["--escape-formulas=false"] * (not is_escaped),
    ]
    command += ["-c", f"SELECT {select} FROM {source} ORDER BY _seq"]
    # As bytes, since text would lose its carriage returns.
    printed = subprocess.check_output(command, env=environment(None), timeout=DEADLINE_SECONDS)
    loader.run(copy, printed, *["--unescape-formulas=false"] * (not is_escaped))
    # NaN is not equal to itself, and -0.0 is equal to 0.0.
    assert repr(rows(loader.read(copy))) == repr(rows(sent))
    return printed


def test_csv_of_every_type_loads_back(loader):
    there_and_back(loader, every_type(3))


@pytest.mark.parametrize("name", TYPES)
def test_csv_of_one_column_loads_back(loader, name):
    there_and_back(loader, every_type(3).select([name]), select=name)


@pytest.mark.parametrize("name", TYPES)
def test_csv_of_a_list_loads_back(loader, name):
    kind, *values = TYPES[name]
    there_and_back(loader, pa.table({"v": pa.array([[*values, None]], pa.list_(kind))}), select="v")


TEXTS = [
    "",
    None,
    " ",
    " a ",
    "\\N",
    "NULL",
    "N/A",
    "007",
    "1,5",
    "a;b",
    "a|b",
    "a\tb",
    'a"b',
    '"',
    "a\r\nb",
    "\r",
    "\n",
]
TEXTS += ["\ufeff", "\0", "\x1a", "sep=;", '{"a":1}', "=1+1", "'=1", "''-1", "'a", "\\x00", "03/04/2026", "v"]


@pytest.mark.parametrize("is_escaped", [False, True], ids=["plain", "escaped"])
@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({"v": TEXTS}, id="one-text"),
        pytest.param({"v": TEXTS, "w": TEXTS[::-1]}, id="two-texts"),
        pytest.param({"v": [None, "a", None], "w": [None, 1, None]}, id="only-nulls"),
        pytest.param({"v": ['="007"']}, id="spreadsheet-code"),
        pytest.param({"v": ["v"], "w": ["w"]}, id="row-like-the-header"),
        pytest.param({"a,b": ["", None, "x"]}, id="quoted-header"),
        pytest.param({"1": [2], "=x": [-3], "Order ID": [4]}, id="odd-names"),
        pytest.param({"v": [float("nan"), float("inf"), -0.0, 5e-324, 1e21, 1.234, 1 / 3]}, id="floats"),
        pytest.param({"v": pa.array([[(1, "b"), (2, "a")]], pa.map_(pa.int32(), pa.string()))}, id="map"),
    ],
)
def test_csv_of_awkward_values_loads_back(loader, columns, is_escaped):
    there_and_back(loader, pa.table(columns), is_escaped, select=", ".join(f'"{name}"' for name in columns))


def test_csv_tells_null_from_empty_text_and_from_a_blank_row(loader):
    assert there_and_back(loader, pa.table({"v": ["", None]}), select="v") == b'v\n""\n\\N\n'


def test_text_that_a_spreadsheet_would_run_is_escaped_unless_it_is_asked_for_raw(loader):
    formulas, plain = ["=1+1", "+A1", "-1+2", "@a", "'=1", "-inf"], ["+1", "-1.5e3", "a=b", "+I", "-U", "'-1"]
    sent = pa.table({"v": formulas + plain, "n": [-1] * 12})

    def printed(texts: list[str]) -> bytes:
        return "".join(["v,n\n", *(f"{text},-1\n" for text in texts)]).encode()

    assert there_and_back(loader, sent, select="v, n") == printed([f"'{text}" for text in formulas] + plain)
    assert there_and_back(loader, sent, False, "v, n") == printed(formulas + plain)
