"""asofdb import."""

import os
import random
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from harness import BINARY, DEADLINE_SECONDS, Server, asofdb, blocks, environment, wait_until
from loading import avro, save, shared_file, workbook
from readers import open_duckdb, read_with_pyiceberg

BALANCE = """
    CREATE STATE TABLE balance PRIMARY KEY (customer)
    WITH ('merge-engine' = 'aggregation', 'fields.owed.aggregate-function' = 'sum') AS
    SELECT customer, amount AS owed FROM invoices UNION ALL SELECT customer, -amount FROM payments;"""
ONE_EVENT = "id,at\n1,2020-01-01 09:00\n"


def utc(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


class Importer:
    def __init__(self, server: Server):
        self.server, self.data = server, server.data

    def run(self, *parts: tuple[str, object], define=None, flags=(), status=0):
        """Each part is TABLE:TIME_COLUMN and a file's content."""
        files = [
            f"{names}={save(self.data.with_name(f'file{n}'), content)}" for n, (names, content) in enumerate(parts)
        ]
        script = ["--define", save(self.data.with_name("define.sql"), define)] if define else []
        return asofdb("import", "--data", self.data, *script, *flags, *files, status=status)

    def database(self, *parts, **options):
        self.printed = self.run(*parts, **options).stdout
        assert not (self.data / "importing").exists()
        return self.server.start().connect()


@pytest.fixture
def importer(data):
    with Server(data) as server:
        yield Importer(server)


def test_the_past_can_be_asked_about_at_once(importer):
    invoices = "Customer;Amount;Sent At\nacme;500,00;21.03.2020 09:00\nacme;1.200,50;15.01.2020 09:00\n"
    payments = '{"customer": "acme", "amount": 200.25, "paid_at": "2020-02-01T12:00:00+01:00"}\n'
    started = datetime.now(UTC)
    db = importer.database(("invoices:Sent At", invoices), ("payments:paid_at", payments), define=BALANCE)
    assert "3 events as 3 commits" in importer.printed
    for point, owed in [
        ("2020-01-15 09:00", "1200.50"),
        ("2020-02-01 10:59:59.999999", "1200.50"),
        ("2020-02-01 11:00", "1000.25"),
        ("2021-01-01", "1500.25"),
    ]:
        assert db.value(f"AS OF '{point}' SELECT owed FROM balance") == Decimal(owed)

    db.run("INSERT INTO payments (customer, amount, paid_at) VALUES ('acme', 0.25, '2020-02-02')")
    assert db.value("SELECT owed FROM balance") == 1500
    assert db.value("VALID AS OF '2020-03-01' SELECT owed FROM balance") == 1000
    *past, live = db.rows("SELECT commit, committed_at, imported_at, actor FROM system.commits ORDER BY commit")
    commits, times, written, actors = zip(*past, strict=True)
    first = utc("2020-01-15 09:00")
    assert commits == (1, 2, 3, 4, 5, 6, 7)
    assert times[:5] == tuple(first - timedelta(microseconds=before) for before in (4, 3, 2, 1, 0))
    assert times[5:] == (utc("2020-02-01 11:00"), utc("2020-03-21 09:00"))
    assert all(started <= time <= live[1] for time in written)
    assert (set(actors), live[2]) == ({"admin"}, None)
    assert (importer.data / "admin.token").stat().st_mode & 0o777 == 0o600


def test_other_engines_read_an_import(importer):
    db = importer.database(("t:at", ONE_EVENT + "2,2019-01-01 09:00\n"))
    found = read_with_pyiceberg(db.about("t", "location")).sort_by("_commit")
    assert found["_recorded_at"].to_pylist() == [utc("2019-01-01 09:00"), utc("2020-01-01 09:00")]


@pytest.mark.parametrize("every", [None, 10], ids=["each-time", "windows"])
def test_unsorted_files_interleave_with_ties_in_file_order(importer, every):
    chance, start = random.Random(1), utc("2020-01-01")
    files = [[{"id": file * 100 + n, "at": chance.randrange(30)} for n in range(100)] for file in range(3)]
    files = [[event | {"at": start + timedelta(seconds=event["at"])} for event in file] for file in files]
    db = importer.database(
        ("a:at", "id,at\n" + "".join(f"{event['id']},{event['at']}\n" for event in files[0])),
        ("b:at", avro({"id": "long", "at": {"type": "long", "logicalType": "timestamp-micros"}}, files[1])),
        ("a:at", pa.Table.from_pylist(files[2])),
        flags=["--every", f"{every} seconds"] if every else [],
    )
    found = db.arrow("SELECT * FROM (SELECT * FROM a UNION ALL SELECT * FROM b) ORDER BY _commit, _seq").to_pylist()
    expected = sorted((event for file in files for event in file), key=lambda event: event["at"])
    assert [row["id"] for row in found] == [event["id"] for event in expected]
    for row in found:
        wait = timedelta(seconds=every - row["at"].second % every if every else 0)
        assert row["_recorded_at"] == row["at"] + wait
    places = {(row["_commit"], row["_seq"]) for row in found}
    assert (len(places), len({commit for commit, _ in places})) == (300, 3 if every else 30)


@pytest.mark.parametrize(
    ("flags", "stamps"),
    [
        pytest.param(
            ["--every", "1 minute"],
            {
                "2020-01-01 09:00:00": "2020-01-01 09:01",
                "2020-01-01 09:00:59.999999": "2020-01-01 09:01",
                "2020-01-01 09:01:00": "2020-01-01 09:02",
                "2020-01-01 17:30:30": "2020-01-01 17:31",
            },
            id="windows",
        ),
        pytest.param(
            ["--time-zone", "Europe/Oslo"],
            {"2020-01-01 09:00": "2020-01-01 08:00", "2020-07-01 09:00": "2020-07-01 07:00"},
            id="zone",
        ),
        pytest.param(["--time-zone", "Europe/Oslo"], {"2020-01-01 09:00-05:00": "2020-01-01 14:00"}, id="offset"),
        pytest.param(["--time-zone", "Europe/Oslo"], {"2020-01-02": "2020-01-01 23:00"}, id="date"),
        pytest.param(
            ["--time-zone", "Europe/Oslo", "--every", "1 day"],
            {
                "2020-03-28 23:59": "2020-03-28 23:00",
                "2020-03-29 00:30": "2020-03-29 22:00",
                "2020-03-29 23:30": "2020-03-29 22:00",
                "2020-03-30 00:00": "2020-03-30 22:00",
                "2020-10-25 00:30": "2020-10-25 23:00",
                "2020-10-25 23:30": "2020-10-25 23:00",
            },
            id="days-when-clocks-change",
        ),
    ],
)
def test_commit_times(importer, flags, stamps):
    db = importer.database(("t:at", "id,at\n" + "".join(f"{n},{at}\n" for n, at in enumerate(stamps))), flags=flags)
    assert db.rows("SELECT _recorded_at FROM t ORDER BY id") == [(utc(stamp),) for stamp in stamps.values()]
    assert db.value("SELECT count(DISTINCT _commit) FROM t") == len(set(stamps.values()))


def test_an_open_window_is_not_stamped_in_the_future(importer):
    db = importer.database(("t:at", f"at\n{datetime.now(UTC)}\n"), flags=["--every", "3650 days"])
    assert db.value("SELECT _recorded_at FROM t") <= datetime.now(UTC)


def test_a_script_defines_types_schemas_event_ids_and_principals(importer):
    define = """
        CREATE SCHEMA shop;
        CREATE TABLE shop.t (id INT NOT NULL, zip VARCHAR, at TIMESTAMPTZ) WITH ('event-id' = 'id');
        CREATE MODULE billing;
        GRANT SELECT ON shop.t TO billing;"""
    events = "id,zip,at\n1,1234,2020-01-01\n1,1234,2020-01-01\n2,99,2020-01-02\n"
    db = importer.database(("shop.t:at", events), ("shop.t:at", events), ("other.t:at", ONE_EVENT), define=define)
    token, summary = importer.printed.splitlines()
    assert "dropped 4 duplicates" in summary
    billing = importer.server.connect(importer.server.bearer(token.removeprefix("CREATE MODULE billing: ")))
    db.run("INSERT INTO shop.t VALUES (2, '99', '2020-01-02')")
    assert billing.rows("SELECT id, zip FROM shop.t ORDER BY id") == [(1, "1234"), (2, "99")]
    assert db.value("SELECT id FROM other.t") == 1


def test_the_flags_for_reading_files_hold(importer):
    events = ",zip,month,at\n0,5021,01,2020-01-01 09:00:00.1234567\n"
    db = importer.database(("t:at", events), flags=["--text", "zip", "--number", "month", "--round-times"])
    assert db.rows("SELECT column_1, zip, month, _recorded_at FROM t") == [
        (0, "5021", 1, utc("2020-01-01 09:00:00.123457"))
    ]


def test_standard_input_is_a_file(data):
    assert "1 event" in asofdb("import", "--data", data, "t:at=-", stdin=ONE_EVENT).stdout


@pytest.mark.parametrize(("page", "owed"), [("README.md", "500.00"), ("docs/loading.md", "300.00")])
def test_the_manuals_commands_run(tmp_path, page, owed):
    save(tmp_path / "invoices.csv", "customer,amount,sent_at\nacme,500.00,2025-01-15\nacme,70.00,2025-07-01\n")
    save(
        tmp_path / "payments.parquet", pa.table({"customer": ["acme"], "amount": [200], "paid_at": [utc("2025-02-01")]})
    )
    for name in "customers", "monday", "tuesday":
        save(tmp_path / f"{name}.xlsx", workbook([["id", "name"], [1, name]]))
    (tmp_path / "asofdb").symlink_to(BINARY)
    script = "".join(block for block in blocks(page, "sh") if "cargo" not in block and "psql" not in block)
    env = environment({"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert owed in subprocess.check_output(
        ["sh", "-ec", script], cwd=tmp_path, env=env, timeout=DEADLINE_SECONDS, text=True
    )


TYPED = "CREATE TABLE t (id INT NOT NULL, at TIMESTAMP) WITH ('event-id' = 'id')"
FAILURES = {
    "bad-value": (ONE_EVENT + "seven,2020-01-02\n", {"define": TYPED}, ["file0", "line 3", "column id", "seven"]),
    "bad-time": (ONE_EVENT + "2,soon\n", {}, ["file0", "line 3", "column at", "soon"]),
    "no-time": (ONE_EVENT + "2,\n", {}, ["file0", "line 3", "column at"]),
    "future": (ONE_EVENT + "2,2999-01-01\n", {}, ["line 3", "2999", "future"]),
    "before-1970": (ONE_EVENT + "2,1969-12-31\n", {}, ["line 3", "1969", "1970"]),
    "skipped-hour": ("at\n2020-03-29 02:30\n", {"flags": ["--time-zone", "Europe/Oslo"]}, ["line 2", "02:30"]),
    "ambiguous": ("id,at\n1,03/04/2020\n", {}, ["--date-order"]),
    "stray": (ONE_EVENT + "#REF!,2020-01-02\n", {}, ["file0", "line 3", "#REF!", "--text id"]),
    "ragged": ("id,at\n1,2020-01-01\n2,3,2020-01-02\n", {}, ["file0", "line 3"]),
    "code": (ONE_EVENT + "007,2020-01-02\n", {"define": TYPED}, ["line 3", "007", "--number id"]),
    "fine-time": ("at\n2020-01-01 09:00:00.1234567\n", {}, ["line 2", "--round-times"]),
    "not-utf-8": ("at,city\n2020-01-01,Plzeň\n".encode("cp1250"), {}, ["line 2", "--encoding"]),
    "no-column": ("id,when\n1,2020-01-01\n", {}, ["file0", "no column at"]),
    "no-rows": ("id,at\n", {}, ["no rows"]),
    "bad-script": (ONE_EVENT, {"define": "CREATE SCHEMA s; CREATE VIEW v AS SELECT * FROM absent"}, ["statement 2"]),
    "month": (ONE_EVENT, {"flags": ["--every", "1 month"]}, ["--every"]),
    "no-length": (ONE_EVENT, {"flags": ["--every", "0 seconds"]}, ["--every"]),
    # This one is found after commits have been made.
    "conflict": (ONE_EVENT + "2,2020-01-02\n1,2020-01-03\n", {"define": TYPED}, ["id"]),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_import_says_why_and_leaves_the_folder_empty(importer, failure):
    content, options, parts = FAILURES[failure]
    importer.data.mkdir()
    done = importer.run(("t:at", content), status=1, **options)
    for part in parts:
        assert part in done.stderr
    assert (done.stdout, list(importer.data.iterdir())) == ("", [])


def test_a_folder_with_anything_in_it_is_left_alone(importer):
    (importer.data / "importing").mkdir(parents=True)
    notes = save(importer.data / "importing/notes.txt", "mine")
    assert "not empty" in importer.run(("t:at", ONE_EVENT), status=1).stderr
    assert notes.read_text() == "mine"


def test_a_database_is_not_backdated(importer):
    importer.run(("t:at", ONE_EVENT))
    assert "not empty" in importer.run(("t:at", ONE_EVENT), status=1).stderr
    assert importer.server.start().connect().value("SELECT count(*) FROM t") == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_stopped_import_is_never_served_and_can_be_run_again(importer, data, stop):
    file = save(data.with_name("many"), pa.table({"at": pa.array(range(10, 200_000), pa.timestamp("s"))}))
    with subprocess.Popen([BINARY, "import", "--data", data, f"t:at={file}"], env=environment(None)) as process:
        try:
            wait_until(lambda: (data / "catalog.db").exists() or process.poll() is not None, "it begins to commit")
        finally:
            process.send_signal(stop)
        assert process.wait(DEADLINE_SECONDS) != 0
    if stop == signal.SIGKILL:
        assert "import" in asofdb("sql", "--data", data, "-c", "SELECT 1", status=1).stderr.replace(str(data), "")
    else:
        assert list(data.iterdir()) == []
    assert importer.database(("t:at", ONE_EVENT)).value("SELECT count(*) FROM t") == 1


def test_a_file_need_not_fit_in_memory(importer):
    count = 80_000
    at = pa.array([1_600_000_000 + n * 7 % 10 for n in range(count)], pa.timestamp("s"))
    events = pa.table({"id": range(count), "at": at, "note": [f"{n:01000}" for n in range(count)]})
    assert events.nbytes > 64 << 20
    db = importer.database(("t:at", events), flags=["--memory", "64MiB"])
    found = db.arrow("SELECT id FROM t ORDER BY _commit, _seq")["id"].to_pylist()
    assert found == sorted(range(count), key=lambda n: n * 7 % 10)


RETAIL = """
    CREATE STATE TABLE prices PRIMARY KEY (product) AS SELECT stockcode AS product, unitprice AS price FROM sales;
    CREATE STATE TABLE spending PRIMARY KEY (customer)
    WITH ('merge-engine' = 'aggregation', 'fields.total.aggregate-function' = 'sum') AS
    SELECT customerid AS customer, quantity * unitprice AS total FROM sales WHERE customerid IS NOT NULL;"""


def test_a_year_of_real_sales_agrees_with_duckdb(importer):
    path = shared_file("online_retail.parquet")
    db = importer.database(("sales:InvoiceDate", path.read_bytes()), define=RETAIL)
    with open_duckdb() as duck:
        duck.execute("CREATE TABLE source AS FROM read_parquet(?, file_row_number = true)", [str(path)])
        counts = duck.sql("SELECT count(*), count(DISTINCT InvoiceDate) FROM source").fetchall()
        totals = duck.sql("""
            SELECT CustomerID, sum(Quantity * UnitPrice) FROM source
            WHERE InvoiceDate <= '2011-06-30 12:00' AND CustomerID IS NOT NULL GROUP BY 1 ORDER BY 1""").fetchall()
        prices = duck.sql("""
            WITH prices AS (
              SELECT StockCode, InvoiceDate, arg_max(UnitPrice, file_row_number) AS price FROM source GROUP BY ALL)
            SELECT l.line, p.price FROM source l
            ASOF LEFT JOIN prices p ON p.StockCode = l.StockCode AND p.InvoiceDate <= l.InvoiceDate - INTERVAL 1 DAY
            WHERE l.InvoiceDate >= '2011-01-01' ORDER BY l.line""").to_arrow_table()

    assert counts[0][1] > 23_000
    assert db.rows("SELECT count(*), count(DISTINCT _commit) FROM sales") == counts
    assert db.rows("AS OF '2011-06-30 12:00' SELECT * FROM spending ORDER BY customer") == totals
    found = db.arrow("""
        SELECT l.line, p.price FROM sales l
        LEFT JOIN prices FOR SYSTEM_TIME AS OF l.invoicedate - INTERVAL '1 day' AS p ON p.product = l.stockcode
        WHERE l.invoicedate >= '2011-01-01'""").sort_by("line")
    assert 0 < prices["price"].null_count < prices.num_rows
    assert found["line"].equals(prices["line"])
    assert found["price"].equals(prices["price"])


@pytest.mark.parametrize("flags", [[], ["--every", "1 day"]], ids=["each-time", "windows"])
def test_master_data_is_there_before_the_first_event(data, tmp_path, flags):
    (tmp_path / "o.csv").write_text("customer,at\n2,2024-01-02 10:00\n1,2024-01-01 10:00\n")
    (tmp_path / "c.csv").write_text("id,name\n2,Birch\n1,Acme\n")
    printed = asofdb("import", "--data", data, *flags, "orders:at=o.csv", "customers=c.csv", cwd=tmp_path).stdout
    assert printed.startswith("Imported 2 rows of master data as commit 4, and 2 events as 2 commits")
    with Server(data) as server:
        db = server.start().connect()
        found = db.rows("AS OF '2024-01-01 09:59:59.999999' SELECT name, _commit FROM customers ORDER BY _seq")
        assert found == [("Birch", 4), ("Acme", 4)]
        assert db.rows("SELECT customer, _commit FROM orders ORDER BY 1") == [(1, 5), (2, 6)]
        assert db.value("AS OF '2024-01-01 09:59:59.999999' SELECT count(*) FROM orders") == 0
        first = "2024-01-02" if flags else "2024-01-01 10:00"
        assert db.value(f"AS OF '{first}' SELECT count(*) FROM orders") == 1


def test_master_data_alone_and_a_forgotten_time_column(data, tmp_path):
    (tmp_path / "c.csv").write_text("id,at\n1,2024-01-01\n")
    done = asofdb("import", "--data", data, "c:at=c.csv", "c=d.csv", cwd=tmp_path, status=1)
    assert "c has a time column for another file, and none for d.csv" in done.stderr
    printed = asofdb("import", "--data", data, "c=c.csv", cwd=tmp_path).stdout
    assert printed == "Imported 1 row of master data as commit 2.\n"
    assert asofdb("sql", "--data", data, "--format", "csv", "-c", "SELECT id FROM c").stdout == "id\n1\n"
