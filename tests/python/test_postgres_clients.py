"""PostgreSQL's real clients, each with its default settings."""

import datetime as dt
import json
import subprocess
import uuid
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy as sa

from harness import DEADLINE_SECONDS, Server, asofdb, blocks, environment
from peers import need
from postgres_client import connect, rows, value, variables
from readers import open_duckdb

HERE = Path(__file__).parent
SHOP = """
    CREATE TABLE prices (sku VARCHAR NOT NULL, price DECIMAL(8,2), day DATE);
    CREATE STATE TABLE price PRIMARY KEY (sku) AS SELECT * FROM prices;
    CREATE VIEW dear AS SELECT sku FROM price WHERE price > 1;
    COMMENT ON TABLE price IS 'What we charge';
    COMMENT ON COLUMN price.price IS 'Per piece';
    INSERT INTO prices VALUES ('bolt', 0.10, '2026-01-02'), ('hinge', 2.50, NULL);
    CALL system.create_tag('opening');
    INSERT INTO prices VALUES ('bolt', 0.12, '2026-03-04')
"""
PRICE = [("bolt", Decimal("0.12"), dt.date(2026, 3, 4)), ("hinge", Decimal("2.50"), None)]


@pytest.fixture
def shop(server, pg):
    pg.execute(SHOP)
    return server


def run(server: Server, *command, stdin="", **env: str) -> str:
    done = subprocess.run(
        command,
        input=stdin,
        env=environment(variables(server) | env),
        capture_output=True,
        encoding="utf-8",
        timeout=DEADLINE_SECONDS,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def program(name: str) -> Path:
    [initdb] = need("postgresql-18")
    return initdb.with_name(name)


def psql(server: Server, command: str, stdin="") -> list[str]:
    """The lines that it prints, without their padding."""
    printed = run(server, program("psql"), "--no-psqlrc", "--command", command, stdin=stdin, LC_ALL="C.UTF-8")
    return ["|".join(cell.strip() for cell in line.split("|")) for line in printed.splitlines()]


def test_psql_describes_tables(shop):
    for command, starts in {
        r"\dt": ["public|price|table|", "public|prices|table|", "(2 rows)"],
        r"\d": ["public|dear|view|", "public|price|table|", "(3 rows)"],
        r"\dt+": ["public|price|table|"],
        r"\dn": ["public|"],
        r"\l": ["asofdb|"],
        r"\d prices": ["sku|text||not null|", "price|numeric(8,2)|||", "_recorded_at|timestamp with time zone|"],
        r"\d price": ["day|date|||", '"price_pkey" PRIMARY KEY, btree (sku)'],
        r"\d+ dear": ["sku|text|", "View definition:", "SELECT sku FROM"],
    }.items():
        lines = psql(shop, command)
        assert [start for start in starts if not any(line.startswith(start) for line in lines)] == [], (command, lines)
    assert any(line.startswith("price|") and line.endswith("|Per piece") for line in psql(shop, r"\d+ price"))


def test_the_readme_reads_the_past_with_psql(server):
    for block in blocks("README.md", "sql"):
        asofdb("sql", "--data", server.data, stdin=block)
    [line] = [block for block in blocks("README.md", "sh") if "psql" in block]
    line = line.replace("asofdb-data", '"$DATA"').replace("32013", "$PGPORT").replace("psql", '"$PSQL"')
    assert "acme" in run(server, "/bin/sh", "-c", line, DATA=str(server.data), PSQL=str(program("psql")))


def test_psql_copies_in_and_out(shop, pg, tmp_path):
    source, target = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text('sku,price,day\n"nut, blå",0.05,2026-05-06\nscrew,,\n', encoding="utf-8")
    assert psql(shop, rf"\copy prices FROM '{source}' CSV HEADER") == ["COPY 2"]
    assert value(pg, "SELECT price FROM price WHERE sku = 'nut, blå'") == Decimal("0.05")
    assert psql(shop, rf"\copy (SELECT * FROM price WHERE sku > 'n' ORDER BY sku) TO '{target}' CSV HEADER") == [
        "COPY 2"
    ]
    assert target.read_bytes() == source.read_bytes()


@pytest.fixture(params=["psycopg", "psycopg2"])
def engine(request, shop):
    url = f"postgresql+{request.param}://admin:{shop.token}@127.0.0.1:{shop.postgres_port}/asofdb"
    engine = sa.create_engine(url)
    yield engine
    engine.dispose()


def test_sqlalchemy_reflects_tables(engine):
    about = sa.inspect(engine)
    assert "public" in about.get_schema_names()
    assert (sorted(about.get_table_names()), about.get_view_names()) == (["price", "prices"], ["dear"])
    assert (about.has_table("price"), about.has_table("missing")) == (True, False)
    assert "price > 1" in about.get_view_definition("dear")
    tables = sa.MetaData()
    tables.reflect(engine, views=True)
    price = tables.tables["price"]
    assert [(each.name, str(each.type), each.primary_key, each.comment) for each in price.columns] == [
        ("sku", "TEXT", True, None),
        ("price", "NUMERIC(8, 2)", False, "Per piece"),
        ("day", "DATE", False, None),
    ]
    assert (price.comment, price.indexes, price.foreign_keys) == ("What we charge", set(), set())
    with engine.connect() as connection:
        assert connection.execute(price.select().where(price.c.price < 3).order_by("sku").limit(5)).all() == PRICE


def test_pandas_reads_and_writes(engine):
    query = sa.text("SELECT sku, price FROM price VERSION AS OF :tag WHERE day < :day")
    found = pd.read_sql(query, engine, params={"tag": "opening", "day": dt.date(2026, 2, 1)})
    assert found.to_dict("records") == [{"sku": "bolt", "price": 0.10}]
    times = pd.to_datetime(["2026-01-02 03:04:05.678", None])
    frame = pd.DataFrame(
        {"n": [1, 2], "x": [0.5, None], "word": ["blå", None], "ok": [True, False], "at": times}
        | {"utc": times.tz_localize("UTC")}
    )
    frame.to_sql("frame", engine)
    frame.to_sql("frame", engine, if_exists="replace", index=False)
    frame.to_sql("frame", engine, if_exists="append", index=False, method="multi")
    found = pd.read_sql_table("frame", engine).sort_values(["_commit", "_seq"], ignore_index=True)
    pd.testing.assert_frame_equal(found[frame.columns], pd.concat([frame, frame], ignore_index=True))


def test_pgjdbc_over_tls_in_another_time_zone(data, certificate):
    (java, _), jars = need("jdk"), need("pgjdbc")
    with Server(data, certificate) as server:
        with connect(server.start()) as pg:
            pg.execute(SHOP)
        url = f"jdbc:postgresql://127.0.0.1:{server.postgres_port}/asofdb"
        options = ["-Duser.timezone=Europe/Oslo", "-Dfile.encoding=UTF-8", "-cp", ":".join(map(str, jars))]
        trust = f"?sslmode=verify-full&sslrootcert={certificate.ca}"
        printed = run(server, java, *options, HERE / "PgJdbcClient.java", url + trust)
    assert dict(line.split("\t") for line in printed.splitlines()) == {
        "valid": "true asofdb public",
        "isolation": "true",
        "catalogs": "asofdb",
        "schemas": "public",
        "tables": "price TABLE What we charge, prices TABLE null, dear VIEW null",
        "columns": "sku text NO, price numeric YES, day date YES",
        "digits": "8 2 Per piece",
        "keys": "sku 1",
        "indexes": "sku",
        "row id": "sku",
        "foreign keys": "",
        "functions": "",
        "type names": "true",
        "keywords": "true",
        "result": "numeric 8 2",
        "types": "[]",
        "interval": "3 days 03:00:00",
        "filter": "hinge",
        "as of": "0.10 0.10 2",
        "batch": "100 4950 50 1",
        "fetch": "5050",
        "rollback": "-2",
    }


@pytest.fixture
def odbc(shop):
    [driver] = need("psqlodbc")
    # Here, since it cannot load without that peer.
    import pyodbc

    place = f"Driver={driver};Server=127.0.0.1;Port={shop.postgres_port};Database=asofdb"
    with closing(pyodbc.connect(f"{place};Uid=admin;Pwd={shop.token}")) as connection:
        yield connection.cursor()


def test_psqlodbc_lists_tables_columns_and_keys(odbc):
    tables = {row.table_name: row.table_type for row in odbc.tables(schema="public")}
    assert tables == {"dear": "VIEW", "price": "TABLE", "prices": "TABLE"}
    columns = {row.column_name: row for row in odbc.columns("price")}
    assert [(name, row.type_name, row.nullable) for name, row in columns.items()] == [
        ("sku", "text", 0),
        ("price", "numeric", 1),
        ("day", "date", 1),
    ]
    assert (columns["price"].column_size, columns["price"].decimal_digits) == (8, 2)
    assert [row.column_name for row in odbc.primaryKeys("price")] == ["sku"]
    assert odbc.foreignKeys(foreignTable="price").fetchall() == []
    # In any other form, these crash the driver, and this process with it.
    assert tuple(odbc.execute("SELECT indkey, indoption FROM pg_index").fetchone()) == ("1", "0")
    assert [row.column_name for row in odbc.statistics("price", unique=True)] == ["sku"]


def test_psqlodbc_binds_parameters(odbc, pg):
    found = odbc.execute("SELECT * FROM price WHERE price < ? AND sku <> ? ORDER BY sku", Decimal(3), "nut")
    assert list(map(tuple, found)) == PRICE
    assert odbc.execute(
        "SELECT price FROM price VERSION AS OF ? WHERE sku = ?", "opening", "bolt"
    ).fetchval() == Decimal("0.10")
    pg.execute(
        "CREATE TABLE t (a BIGINT, b DOUBLE, c DECIMAL(5,2), d VARCHAR, e VARBINARY, f DATE, g TIMESTAMP, h BOOLEAN)"
    )
    moment = dt.datetime(2026, 1, 2, 3, 4, 5, 678_000)
    sent = [(2**40, 0.1, Decimal("-1.50"), "it's blå", b"\x00\xff", moment.date(), moment, True), (None,) * 8]
    # Autocommit is off, and the driver puts a savepoint before each statement.
    for end in [odbc.rollback, odbc.commit]:
        odbc.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?, ?)", sent)
        end()
    assert rows(pg, "SELECT a, b, c, d, e, f, g, h FROM t ORDER BY _seq") == sent
    # It gives a boolean as text.
    assert tuple(odbc.execute("SELECT * FROM t WHERE g = ?", moment).fetchone())[:8] == (*sent[0][:7], "1")


def test_node_postgres_sends_and_reads_values(shop, pg):
    [node], [modules] = need("node"), need("node-postgres")
    moment, key = "2026-10-25T00:30:00.123Z", str(uuid.UUID(int=5))
    plain = {"BOOLEAN": True, "INT": -7, "BIGINT": str(2**63 - 1), "DOUBLE": 0.1, "DECIMAL(5,2)": "1.50", "UUID": key}
    plain |= {"VARCHAR": "it's blå", "JSON": {"a": [1, None]}, "INT[]": [1, None], "VARCHAR[]": ['a "b"', ""]}
    kinds = [*plain, "TIMESTAMPTZ", "TIMESTAMP", "VARBINARY"]
    pg.execute(f"CREATE TABLE t ({', '.join(f'c{place} {kind}' for place, kind in enumerate(kinds))})")
    marks = ", ".join(f"${place + 1}" for place in range(len(kinds)))
    script = [
        (f"INSERT INTO t VALUES ({marks})", [*plain.values(), {"date": moment}, {"date": moment}, {"hex": "00ff"}], 1),
        (
            "SELECT * EXCEPT (_commit, _seq, _recorded_at) FROM t WHERE c10 = $1",
            [{"date": moment}],
            [[*plain.values(), moment, moment, {"type": "Buffer", "data": [0, 255]}]],
        ),
        ("SELECT sku FROM price WHERE sku = ANY($1) AND price > $2 LIMIT $3", [["bolt", "hinge"], 1, 5], [["hinge"]]),
        ("SELECT price FROM price VERSION AS OF $1 WHERE sku = $2", ["opening", "bolt"], [["0.10"]]),
        ("SELECT $1::int, $2, INTERVAL '1 day 2 hours'", [1, None], [[1, None, {"days": 1, "hours": 2}]]),
    ]
    stdin = json.dumps([step[:2] for step in script])
    printed = run(shop, node, HERE / "node_client.js", stdin=stdin, NODE_PATH=str(modules), TZ="Europe/Oslo")
    assert json.loads(printed) == [answer for *_, answer in script]


@pytest.mark.parametrize("mode", ["simple", "extended", "prepared"])
def test_pgbench_runs_a_script(shop, pg, mode):
    pg.execute("CREATE TABLE sales (client INT, qty INT, price DECIMAL(8,2))")
    script = r"""
        \set qty :client_id + 1
        SELECT price FROM price WHERE sku = 'hinge' AND price > :qty \gset
        BEGIN;
        INSERT INTO sales VALUES (:client_id, :qty, :price);
        END;
    """
    options = ["--no-vacuum", "--file=-", f"--protocol={mode}", "--client=2", "--transactions=10"]
    assert "processed: 20/20" in run(shop, program("pgbench"), *options, stdin=script)
    assert rows(pg, "SELECT client, sum(qty * price) FROM sales GROUP BY 1 ORDER BY 1") == [(0, 25), (1, 50)]


def test_duckdb_attaches_the_database(shop):
    login = f"host=127.0.0.1 port={shop.postgres_port} user=admin password={shop.token}"
    with open_duckdb("postgres_scanner") as duck:
        duck.execute(f"ATTACH '{login} dbname=asofdb' AS shop (TYPE postgres)")
        assert duck.sql("SHOW TABLES FROM shop.public").fetchall() == [("dear",), ("price",), ("prices",)]
        assert duck.sql("FROM shop.price ORDER BY sku").fetchall() == PRICE
        assert duck.sql("FROM shop.dear").fetchall() == [("hinge",)]
        assert duck.sql("SELECT count(*) FROM shop.prices").fetchall() == [(3,)]
        chosen = "SELECT price FROM shop.prices WHERE sku = 'bolt' AND day > '2026-02-01' AND price IN (0.12, 7)"
        assert duck.sql(chosen).fetchall() == [(Decimal("0.12"),)]
        past = "FROM postgres_query(shop, $$SELECT min(price) FROM price VERSION AS OF 'opening'$$)"
        assert duck.sql(past).fetchall() == [(Decimal("0.10"),)]
        duck.execute("INSERT INTO shop.prices (sku, price) VALUES ('nut', 0.05)")
        assert duck.sql("SELECT price FROM shop.price WHERE sku = 'nut'").fetchall() == [(Decimal("0.05"),)]
