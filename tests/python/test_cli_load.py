"""asofdb load."""

from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import INLINE_BYTES_MAX, asofdb, rows
from samples import every_type


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(server):
    return lambda *arguments, status=0: asofdb("load", "--data", server.data, *arguments, status=status)


@pytest.fixture
def refused(load, server):
    """Gives the message of a load that must fail and leave no commit."""

    def refused(*files):
        commits = server.connect().rows("SELECT commit FROM system.commits")
        done = load("t", *files, status=1)
        # A clean stop waits for running requests, so no commit can still be on its way.
        server.stop()
        assert server.start().connect().rows("SELECT commit FROM system.commits") == commits
        assert done.stdout == ""
        return done.stderr

    return refused


def user_columns(db):
    return db.arrow("SELECT * FROM t ORDER BY _commit, _seq").drop_columns(["_commit", "_seq", "_recorded_at"])


def test_parquet_makes_a_register_with_lower_case_names(db, load, write):
    sent = every_type(3)
    done = load("t", write("all.parquet", sent.rename_columns([name.upper() for name in sent.column_names])))
    assert "3 rows" in done.stdout
    found = user_columns(db)
    assert (found.column_names, rows(found)) == (sent.column_names, rows(sent))
    assert db.head() == 1


def test_csv_gets_types_that_keep_its_values(db, load, write):
    text = (
        "ID,Zip,Price,Paid,Day,Seen,Note\r\n"
        '1,01234,1.10,true,2026-10-21,2026-10-21 09:14:00,"a, ""b""\nc"\r\n'
        "2,99999,-20,false,,,Zürich\r\n"
    )
    load("t", write("orders.csv", text))
    assert user_columns(db).to_pydict() == {
        "id": [1, 2],
        "zip": ["01234", "99999"],
        "price": [Decimal("1.10"), Decimal(-20)],
        "paid": [True, False],
        "day": [date(2026, 10, 21), None],
        "seen": [datetime(2026, 10, 21, 9, 14), None],
        "note": ['a, "b"\nc', "Zürich"],
    }


def test_a_late_leading_zero_is_kept(db, load, write):
    codes = [*map(str, range(20_000)), "007"]
    load("t", write("codes.csv", "\n".join(["code", *codes])))
    assert user_columns(db)["code"].to_pylist() == codes


def test_several_files_are_one_commit_and_match_columns_ignoring_case(db, load, write):
    db.run('CREATE TABLE t (id INT, "Code" VARCHAR, note VARCHAR)')
    load("t", write("a.csv", "CODE,Id\n12,1\n"), write("b.parquet", pa.table({"ID": [2], "note": ["b"]})))
    assert rows(user_columns(db)) == [(1, "12", None), (2, None, "b")]
    assert db.rows("SELECT DISTINCT _commit FROM t") == [(2,)]


def test_no_server_is_needed(data, write):
    asofdb("load", "--data", data, "t", write("a.csv", "id\n7\n"))
    assert asofdb("sql", "--data", data, "--format", "csv", "-c", "SELECT id FROM t").stdout == "id\n7\n"


@pytest.mark.parametrize("good_lines", [1, 60_000], ids=["early", "late"])
def test_a_bad_value_is_placed_and_nothing_is_committed(db, refused, write, good_lines):
    db.run("CREATE TABLE t (note VARCHAR, quantity INT)")
    bad = write("bad.csv", "note,quantity\n" + f"{'x' * 40},1\n" * good_lines + "last,seven\n")
    assert (bad.stat().st_size > 2 * INLINE_BYTES_MAX) == (good_lines > 1)
    message = refused(write("good.csv", "note,quantity\nfine,1\n"), bad)
    for part in "bad.csv", f"line {good_lines + 2}", "quantity", "seven":
        assert part in message


def test_a_bad_parquet_value_is_placed(db, refused, write):
    db.run("CREATE TABLE t (quantity INT)")
    message = refused(write("bad.parquet", pa.table({"quantity": [1, 2**40]})))
    for part in "bad.parquet", "row 2", "quantity":
        assert part in message


@pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param('id,note\n1,a\n2,"open\n3,c\n', "line 3 opens a quote", id="open-quote"),
        pytest.param("id,note\n1,a\n2\n", "line 3", id="short-line"),
        pytest.param(b"id,note\n1,Z\xfcrich\n", "UTF-8", id="latin-1"),
        pytest.param("", "empty", id="empty"),
    ],
)
def test_a_broken_csv_file_is_refused(db, refused, write, exists, content, cause):
    if exists:
        db.run("CREATE TABLE t (id INT, note VARCHAR)")
    message = refused(write("broken.csv", content))
    assert "broken.csv" in message
    assert cause in message


def test_a_cut_parquet_file_is_refused(refused, write):
    whole = write("whole.parquet", pa.table({"id": range(10_000)}))
    assert "cut.parquet" in refused(whole, write("cut.parquet", whole.read_bytes()[:-100]))


def test_an_unknown_column_is_refused(db, refused, write):
    db.run("CREATE TABLE t (id INT)")
    assert "colour" in refused(write("a.csv", "id,colour\n1,red\n"))


def test_a_missing_file_is_refused(refused, write, tmp_path):
    assert "absent.csv" in refused(write("a.csv", "id\n1\n"), tmp_path / "absent.csv")
