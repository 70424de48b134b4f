"""asofdb load."""

import gzip
import json
import subprocess
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from harness import BINARY, DEADLINE_SECONDS, INLINE_BYTES_MAX, asofdb, environment, rows
from loading import Loader, assert_says, avro, parquet, save, shared_file
from readers import open_duckdb
from samples import every_type


@pytest.fixture
def write(tmp_path):
    return lambda name, content: save(tmp_path / name, content)


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    yield from Loader.start(tmp_path_factory.mktemp("load"))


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
        pytest.param("id,note\n1,a\n2,b,c\n", "line 3", id="long-line"),
        pytest.param("id,note\n1,a\n2,b\0\0\0", "line 3", id="zero-bytes"),
        pytest.param("id,note\n1,a\nid,note\n2,b\n", "line 3 repeats the header", id="joined"),
        pytest.param("id,ID\n1,2\n", "id", id="column-twice"),
        pytest.param(gzip.compress(b"id,note\n1,a\n")[:-4], "cut short", id="cut-gzip"),
        pytest.param(b"PK\3\4\x14\0", "it is no .xlsx workbook", id="zip"),
        pytest.param("", "empty", id="empty"),
    ],
)
def test_a_broken_csv_file_is_refused(loader, exists, content, cause):
    assert cause in loader.refused(content, into="id INT, note VARCHAR" if exists else None)


@pytest.mark.parametrize(
    "line",
    ['{"id": 2', '{"id": 2,}', '{"id": "2\n', "[2]", '{"id": 2, "ID": 3}', '{"id": 2}x', '{"id":' + "[" * 9999],
    ids=lambda line: line[:20],
)
def test_a_broken_json_line_is_placed(loader, line):
    assert "line 2" in loader.refused('{"id": 1}\n' + line, name="file.jsonl").lower()


def test_a_cut_parquet_file_is_refused(refused, write):
    whole = write("whole.parquet", pa.table({"id": range(10_000)}))
    assert "cut.parquet" in refused(whole, write("cut.parquet", whole.read_bytes()[:-100]))


def test_an_unknown_column_is_refused(db, refused, write):
    db.run("CREATE TABLE t (id INT)")
    assert "colour" in refused(write("a.csv", "id,colour\n1,red\n"))


def test_a_missing_file_is_refused(refused, write, tmp_path):
    assert "absent.csv" in refused(write("a.csv", "id\n1\n"), tmp_path / "absent.csv")


RECORDS = [{"id": 1, "note": "Zürich"}, {"id": 2, "note": None}]
FORMATS = {
    "csv": "id,note\n1,Zürich\n2,\n".encode(),
    "jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
    "parquet": parquet(pa.Table.from_pylist(RECORDS)),
    "avro": avro({"id": "long", "note": ["null", "string"]}, RECORDS),
}


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "gzip"])
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_comes_from_a_file_or_a_pipe(loader, kind, is_packed):
    content = gzip.compress(FORMATS[kind]) if is_packed else FORMATS[kind]
    assert loader.table(content, name=f"file.{kind}" + ".gz" * is_packed).to_pylist() == RECORDS
    command = [BINARY, "load", "--data", loader.server.data, table := loader.register(), "-"]
    subprocess.run(command, input=content, env=environment(None), timeout=DEADLINE_SECONDS, check=True)
    assert loader.read(table).to_pylist() == RECORDS


def test_all_formats_mix_in_one_commit(db, load, write):
    assert "8 rows from 4 files" in load("t", *(write(f"a.{kind}", FORMATS[kind]) for kind in FORMATS)).stdout
    assert (user_columns(db).to_pylist(), db.head()) == (RECORDS * 4, 1)


def test_a_new_column_fits_every_file(db, load, write):
    load("t", write("a.csv", "code,price\n12,3\n"), write("b.csv", "Code;Price;note\n007;0,25;x\n"))
    assert rows(user_columns(db)) == [("12", 3, None), ("007", Decimal("0.25"), "x")]


@pytest.mark.parametrize("codec", ["", "-deflate", "-snappy", "-zstd"])
def test_avros_own_sample_files(loader, codec):
    expected = [json.loads(line) for line in shared_file("avro/weather.json").read_text().splitlines()]
    assert loader.table(shared_file(f"avro/weather{codec}.avro").read_bytes(), name="w.avro").to_pylist() == expected


@pytest.mark.parametrize("codec", ["null", "bzip2", "xz"])
def test_avro_keeps_its_types(loader, codec):
    sent = {
        "amount": ({"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 2}, Decimal("-1234.56")),
        "day": ({"type": "int", "logicalType": "date"}, date(1969, 12, 31)),
        "at": ({"type": "long", "logicalType": "timestamp-millis"}, datetime(2026, 10, 21, 7, 14, 0, 123000, UTC)),
        "kind": ({"type": "enum", "name": "kind", "symbols": ["card", "cash"]}, "cash"),
        "sizes": ({"type": "array", "items": ["null", "int"]}, [4, None]),
        "payer": ({"type": "record", "name": "payer", "fields": [{"name": "raw", "type": "bytes"}]}, {"raw": b"\xff"}),
    }
    record = {name: value for name, (_, value) in sent.items()}
    content = avro({name: kind for name, (kind, _) in sent.items()}, [record] * 3, codec=codec, sync_interval=1)
    assert loader.table(content, name="file.avro").to_pylist() == [record] * 3


def test_a_dry_run_shows_the_types_and_makes_no_folder(data, write):
    file = write("a.csv", "Order ID;Zip;Amount;Due\n1;01234;1.234,50;21.10.2026\n")
    first, *columns, last = asofdb("load", "--data", data, "--dry-run", "t", file).stdout.splitlines()
    assert "decimal commas" in first
    assert [line.split() for line in columns] == [
        ["order_id", "BIGINT"],
        ["zip", "VARCHAR"],
        ["amount", "DECIMAL(18,2)"],
        ["due", "DATE"],
    ]
    assert "1 row" in last
    assert not data.exists()


def test_a_dry_run_checks_rows_against_the_register(loader):
    table, head = loader.register("id INT, note VARCHAR NOT NULL"), loader.db.head()
    assert "INTEGER" in loader.run(table, "id,note\n1,a\n", "--dry-run").stdout
    assert "line 3" in loader.run(table, "id,note\n1,a\nx,b\n", "--dry-run", status=1).stderr
    assert "note" in loader.run(table, "id\n1\n", "--dry-run", status=1).stderr
    assert loader.db.head() == head


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("INT", "seven"),
        ("INT", "2147483648"),
        ("INT", "1.5"),
        ("BIGINT", "9223372036854775808"),
        ("BIGINT", "1.23457E+15"),
        ("DECIMAL(5,2)", "1.005"),
        ("DECIMAL(5,2)", "1e-3"),
        ("DECIMAL(5,2)", "1000"),
        ("DECIMAL(5,2)", "5%"),
        ("REAL", "1e39"),
        ("DOUBLE", "1e999"),
        ("BOOLEAN", "maybe"),
        ("DATE", "2026-02-30"),
        ("DATE", "2026-10-21 09:14"),
        ("TIME", "09:14:00.1234567"),
        ("TIMESTAMP", "2026-10-21T09:14:00.1234567"),
        ("TIMESTAMPTZ", "2026-03-29T02:30:00"),
        ("TIMESTAMPTZ", "2026-10-25T02:30:00"),
        ("INT[]", "[1.5]"),
    ],
)
def test_a_bad_or_rounded_value_is_refused_with_its_place_and_text(loader, kind, text):
    into, zone = f"note VARCHAR, worth {kind}", ("--time-zone", "Europe/Oslo")
    # Lines count as an editor counts them.
    in_csv = loader.refused(f'Title\n\nnote,worth\n"two\nlines",\nx,{text}\n', *zone, into=into)
    in_json = loader.refused("{}" + "\n" * 5 + json.dumps({"worth": text}), *zone, into=into, name="file.jsonl")
    for message in in_csv, in_json:
        for part in "line 6", "column worth", text.strip("[]"):
            assert part in message


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("DECIMAL(9,2)", pa.array([1.005])),
        ("DECIMAL(9,2)", pa.array([Decimal("1.005")])),
        ("BIGINT", pa.array([2**63], pa.uint64())),
        (None, pa.array([1], pa.timestamp("ns"))),
    ],
    ids=["float", "decimal", "unsigned", "nanoseconds"],
)
def test_a_typed_value_is_not_rounded(loader, kind, value):
    message = loader.refused(pa.table({"worth": value}), into=kind and f"worth {kind}", name="file.parquet")
    assert "row 1: column worth" in message


@pytest.mark.parametrize(
    ("kind", "text", "number"),
    [
        ("BIGINT", "05021", 5021),
        ("DOUBLE", "05021", 5021),
        ("DECIMAL(9,2)", "003.10", Decimal("3.1")),
        ("BIGINT", "+4712345678", 4712345678),
        ("INT", "12E3", 12000),
    ],
)
def test_a_code_does_not_go_into_a_column_of_numbers(loader, kind, text, number):
    for content, place in [
        (f"zip\n1\n{text}\n", "line 3"),
        (f'{{"zip": 1}}\n{{"zip": "{text}"}}', "line 2"),
        (pa.table({"zip": pa.array(["1", text]).dictionary_encode()}), "row 2"),
        (avro({"zip": "string"}, [{"zip": "1"}, {"zip": text}]), "row 2"),
    ]:
        assert_says(loader.refused(content, into=f"zip {kind}"), place, "column zip", text, "VARCHAR", "--number zip")
    assert loader.rows(f"zip\n{text}\n", "--number", "zip", into=f"zip {kind}") == [(number,)]
    assert loader.rows(f"zip\n{text}\n", "--number", "zip") == [(number,)]


def test_a_nested_code_keeps_its_zeros_too(loader):
    text = '{"to": [{"zip": 1}, {"zip": 2}]}\n{"to": [{"zip": "05021"}]}\n'
    assert_says(loader.refused(text, into='"to" STRUCT<zip INT>[]'), "line 2", "05021")


def test_text_in_one_file_does_not_make_text_of_anothers_numbers(db, load, write):
    prices = write("a.csv", "id,price\n1,9.50\n2,10.25\n")
    done = load("t", prices, write("b.csv", "id,price\n3,#DIV/0!\n"), status=1)
    assert_says(done.stderr, "b.csv: line 2", "--text price")
    load("t", prices, write("c.csv", "id,price\n3,N/A\n"))
    assert db.value("SELECT max(price) FROM t") == Decimal("10.25")


FINE_TIMES = [
    ("TIMESTAMP", "2026-10-21 09:14:00.1234564", datetime(2026, 10, 21, 9, 14, 0, 123456)),
    ("TIMESTAMP", "21.10.2026 09:14:00.0000005", datetime(2026, 10, 21, 9, 14, 0, 1)),
    ("TIMESTAMP", "2026-12-31T23:59:59.9999999", datetime(2027, 1, 1)),
    ("TIMESTAMP", "9999-12-31 23:59:59.9999999", datetime.max),
    ("TIMESTAMPTZ", "2026-10-21 09:14:59.999999999 +02:00", datetime(2026, 10, 21, 7, 15, tzinfo=UTC)),
    ("TIME", "09:14:59.9999999", time(9, 15)),
    ("TIME", "23:59:59.9999999", time.max),
]


@pytest.mark.parametrize(("kind", "text", "rounded"), FINE_TIMES)
def test_a_flag_rounds_times_to_microseconds(loader, kind, text, rounded):
    content = f"at\n{text}\n"
    assert_says(loader.refused(content, into=f"at {kind}"), "line 2", "column at", text, "--round-times")
    assert loader.rows(content, "--round-times", into=f"at {kind}") == [(rounded,)]
    if kind != "TIME":
        assert loader.rows(content, "--round-times") == [(rounded,)]


@pytest.mark.parametrize("form", ["parquet", "int96", "avro"])
def test_the_flag_rounds_nanoseconds_of_any_format(loader, form):
    nanos = [[1000], [-1501, 1500]]
    table = pa.table({"at": pa.array(nanos, pa.list_(pa.timestamp("ns")))})
    content = parquet(table, use_deprecated_int96_timestamps=form == "int96")
    if form == "avro":
        kind = {"type": "array", "items": {"type": "long", "logicalType": "local-timestamp-nanos"}}
        content = avro({"at": kind}, [{"at": times} for times in nanos])
    assert_says(loader.refused(content), "row 2", "--round-times")
    assert loader.table(content, "--round-times")["at"].cast(pa.list_(pa.int64())).to_pylist() == [[1], [-2, 2]]


@pytest.mark.parametrize("options", [{"store_schema": False}, {"use_dictionary": False}], ids=["as-spark", "as-arrow"])
def test_int96_times_outside_the_range_of_nanoseconds(loader, options):
    times = [datetime(9999, 12, 31), datetime.max, datetime.min, datetime(1969, 12, 31, 23, 59, 59, 1), None]
    sent = pa.table(
        {
            "before": [{"id": 1, "tags": ["a"]}] * 5,
            "at": times,
            "within": [[{"at": at}] for at in times],
            "by_name": pa.array([[("end", at)] for at in times], pa.map_(pa.string(), pa.timestamp("us"))),
        }
    )
    assert loader.rows(parquet(sent, use_deprecated_int96_timestamps=True, **options)) == rows(sent)


def miscounted(*counts: int) -> bytes:
    """Seven rows, whose footer gives these counts: the file's, the column's and the row group's."""
    content = bytearray(parquet(pa.table({"id": [1] * 7}), store_schema=False, write_statistics=False))
    place = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    for count in counts:
        # Thrift writes a field of 64 bits as 0x16, and a small number as its double.
        place = content.index(b"\x16\x0e", place) + 2
        content[place - 1] = count * 2
    return bytes(content)


def test_a_parquet_footer_that_counts_no_rows_hides_none(loader):
    assert loader.rows(miscounted(0)) == [(1,)] * 7


@pytest.mark.parametrize("counts", [(3,), (9,), (0, 7, 0), (3, 7, 3), (9, 7, 9)], ids=str)
def test_parquet_whose_counts_disagree_is_refused(loader, counts):
    assert_says(loader.refused(miscounted(*counts)), "damaged", "row groups", "Write it again")


def test_parquet_with_no_rows_makes_an_empty_register(loader):
    assert loader.table(every_type(3).slice(0, 0)).num_rows == 0


def test_parquet_uuids_are_text(loader, tmp_path):
    one = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
    with open_duckdb() as duck:
        duck.sql(f"SELECT '{one}'::UUID AS id, [id, NULL] AS ids").write_parquet(str(file := tmp_path / "ids.parquet"))
    for into in None, "id VARCHAR, ids VARCHAR[]":
        assert loader.rows(file.read_bytes(), into=into) == [(str(one), [str(one), None])]
    assert loader.rows(file.read_bytes(), into="id BYTEA, ids BYTEA[]") == [(one.bytes, [one.bytes, None])]
    from_arrow = pa.table({"id": pa.array([one.bytes], pa.uuid()), "hash": pa.array([one.bytes], pa.binary(16))})
    assert loader.rows(from_arrow) == [(str(one), one.bytes)]


def test_parquet_columns_with_no_values_load(db, load, loader, write):
    sent = pa.table({"none": [None, None], "tags": [[], []], "gaps": [[None], None], "pair": [{"a": None}, None]})
    found = loader.table(sent)
    assert (rows(found), found["tags"].type.value_type) == (rows(sent), pa.string())
    assert loader.rows(sent, into="none INT, tags INT[], gaps DATE[], pair STRUCT<a INT>") == rows(sent)
    load("t", write("a.parquet", sent), write("b.parquet", pa.table({"tags": [[7]]})))
    assert user_columns(db)["tags"].to_pylist() == [[], [], [7]]


def test_zeros_at_the_end_are_no_lost_precision(loader):
    assert loader.rows("a,b\n2.0,1.500\n", into="a INT, b DECIMAL(5,2)") == [(2, Decimal("1.5"))]


def test_a_file_loaded_twice_counts_once_under_an_event_id(db, load, write):
    db.run("CREATE TABLE t (id INT NOT NULL) WITH ('event-id' = 'id')")
    load("t", write("a.csv", "id\n1\n2\n"))
    assert "dropped 2 duplicates" in load("t", write("b.csv", "id\n1\n2\n3\n")).stdout
    assert rows(user_columns(db)) == [(1,), (2,), (3,)]


def test_sizes_have_limits_after_decompression(loader):
    large, limit = "x" * (65 << 20), str(64 << 20)
    assert limit in loader.refused(avro({"a": "string"}, [{"a": large}], codec="deflate"), name="file.avro")
    assert limit in loader.refused(
        gzip.compress(f"a\n{large}\n".encode(), 1), "--delimiter", ",", "--encoding", "utf-8"
    )
    assert "10000" in loader.refused(",".join(f"c{number}" for number in range(10_001)))
