"""A year of real sales, loaded month by month, with DuckDB as the judge."""

import os
from decimal import Decimal
from pathlib import Path

import pytest

from harness import ROOT, Server, rows
from readers import READERS, open_catalog, open_duckdb

CONTROL_TOTALS = (541_909, 25_900, 4_372, 4_070, 135_080, 5_176_450, Decimal("9747747.934"))
TOTALS = """
    SELECT count(*), count(DISTINCT "InvoiceNo"), count(DISTINCT "CustomerID"), count(DISTINCT "StockCode"),
           count(*) - count("CustomerID"), sum("Quantity"), sum("Quantity" * "UnitPrice")
    FROM sales"""

SALES = """
    CREATE REGISTER TABLE sales (
      line INT NOT NULL, "InvoiceNo" VARCHAR, "StockCode" VARCHAR NOT NULL, "Description" VARCHAR, "Quantity" INT,
      "InvoiceDate" TIMESTAMP, "UnitPrice" DECIMAL(12,3), "CustomerID" INT, "Country" VARCHAR
    ) WITH ('freshness' = '1 day')"""
PRICES = """
    CREATE STATE TABLE prices PRIMARY KEY (product) WITH ('merge-engine' = 'deduplicate', 'freshness' = '1 day') AS
    SELECT "StockCode" AS product, "UnitPrice" AS price FROM sales"""
SPENDING = """
    CREATE STATE TABLE spending PRIMARY KEY (customer)
    WITH ('merge-engine' = 'aggregation', 'fields.total.aggregate-function' = 'sum', 'freshness' = '1 day') AS
    SELECT "CustomerID" AS customer, "Quantity" * "UnitPrice" AS total FROM sales WHERE "CustomerID" IS NOT NULL"""


class Shop:
    """One database, taken through its stages in order, because loading it for each would be slow."""

    def __init__(self, server, duck):
        self.server, self.duck = server, duck
        self.db = server.connect()
        self.db.run(SALES, PRICES)
        self.commits = {}
        for (month,) in duck.sql("SELECT DISTINCT month FROM source ORDER BY month").fetchall():
            lines = duck.execute("SELECT * EXCLUDE (month) FROM source WHERE month = ? ORDER BY line", [month])
            lines = lines.to_arrow_table()
            assert self.db.ingest("sales", lines, "append") == lines.num_rows
            self.commits[month] = self.db.head()
        assert list(self.commits.values()) == list(range(3, 16))
        # Defined last, so it must reach back.
        self.db.run(SPENDING)
        self.stage = 0

    def advance_to(self, name):
        wanted = list(STAGES).index(name)
        assert wanted >= self.stage, "the stages must run in order"
        while self.stage < wanted:
            self.stage += 1
            list(STAGES.values())[self.stage](self)

    def crash(self):
        self.server.kill()
        self.db = self.server.start().connect()

    def publish(self):
        self.db.run("CALL system.publish()")

    def stop(self):
        self.location = self.db.about("sales", "location")
        self.server.stop()


STAGES = {
    "unpublished": None,
    "unpublished-and-killed": Shop.crash,
    "published": Shop.publish,
    "published-and-killed": Shop.crash,
    "stopped": Shop.stop,
}


@pytest.fixture(scope="module")
def duck():
    path = Path(os.environ.get("ASOFDB_TEST_DATA") or ROOT.parent / "shared/data") / "online_retail.parquet"
    if not path.is_file():
        missing = f"{path} is absent. Set ASOFDB_TEST_DATA to the folder that holds it."
        pytest.skip(missing)
    with open_duckdb() as duck:
        duck.execute(
            "CREATE TABLE source AS SELECT *, date_trunc('month', InvoiceDate) AS month FROM read_parquet(?)",
            [str(path)],
        )
        duck.execute("""
            CREATE TABLE closing_prices AS
            SELECT StockCode, month, arg_max(UnitPrice, line) AS price FROM source GROUP BY ALL""")
        yield duck


@pytest.fixture(scope="module")
def loaded(duck, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("retail") / "data") as server:
        yield Shop(server.start(), duck)


@pytest.fixture(scope="module", params=[stage for stage in STAGES if stage != "stopped"])
def stage(request):
    return request.param


@pytest.fixture
def shop(loaded, stage):
    def check_stage():
        published = loaded.db.about("sales", "published_commit") or 0
        if stage.startswith("unpublished"):
            assert published < min(loaded.commits.values())
        else:
            assert published >= max(loaded.commits.values())

    loaded.advance_to(stage)
    check_stage()
    yield loaded
    check_stage()


def test_control_totals(shop):
    assert shop.db.rows(TOTALS) == [CONTROL_TOTALS]
    assert shop.db.value("SELECT count(*) FROM system.skipped") == 0


def test_register_as_of_each_month(shop):
    for month, commit in shop.commits.items():
        expected = shop.duck.execute("SELECT count(*), max(line) FROM source WHERE month <= ?", [month]).fetchall()
        assert shop.db.rows(f"SELECT count(*), max(line) FROM sales VERSION AS OF {commit}") == expected, month


def test_latest_price_as_of_each_month(shop):
    for month, commit in shop.commits.items():
        expected = shop.duck.execute(
            "SELECT StockCode, arg_max(price, month) FROM closing_prices WHERE month <= ? GROUP BY 1 ORDER BY 1",
            [month],
        ).fetchall()
        assert shop.db.rows(f"SELECT * FROM prices VERSION AS OF {commit} ORDER BY product") == expected, month
    assert shop.db.rows("SELECT * FROM prices ORDER BY product") == expected


def test_running_total_as_of_each_month(shop):
    for month, commit in shop.commits.items():
        expected = shop.duck.execute(
            """SELECT CustomerID, sum(Quantity * UnitPrice) FROM source
               WHERE month <= ? AND CustomerID IS NOT NULL GROUP BY 1 ORDER BY 1""",
            [month],
        ).fetchall()
        assert shop.db.rows(f"SELECT * FROM spending VERSION AS OF {commit} ORDER BY customer") == expected, month
    assert shop.db.rows("SELECT * FROM spending ORDER BY customer") == expected


def test_each_line_meets_the_price_at_the_commit_before(shop):
    found = shop.db.arrow("""
        SELECT l.line, p.price
        FROM sales l LEFT JOIN prices VERSION AS OF l._commit - 1 AS p ON p.product = l."StockCode"
    """).sort_by("line")
    expected = shop.duck.execute("""
        SELECT l.line, p.price
        FROM source l ASOF LEFT JOIN closing_prices p ON p.StockCode = l.StockCode AND p.month < l.month
        ORDER BY l.line
    """).to_arrow_table()
    assert found.num_rows == CONTROL_TOTALS[0]
    assert 0 < expected["price"].null_count < expected.num_rows
    assert found["line"].equals(expected["line"])
    assert found["price"].equals(expected["price"])


@pytest.mark.parametrize("reader", [*READERS, "pyiceberg-catalog"])
def test_outside_readers_get_the_totals_with_the_server_stopped(loaded, reader):
    loaded.advance_to("stopped")
    if reader in READERS:
        sales = READERS[reader](loaded.location)
    else:
        sales = open_catalog(loaded.server.data).load_table("public.sales").scan().to_arrow()
    with open_duckdb() as duck:
        duck.register("sales", sales)
        assert duck.sql(TOTALS).fetchall() == [CONTROL_TOTALS]
    months = loaded.duck.sql("SELECT month, count(*) FROM source GROUP BY 1 ORDER BY 1").fetchall()
    by_commit = sales.group_by("_commit").aggregate([("line", "count")]).sort_by("_commit")
    assert rows(by_commit) == [(loaded.commits[month], count) for month, count in months]
