"""The kinds of question that BI tools ask of `pg_catalog`, as an admin and as a reader of one table."""

import datetime as dt

import pytest

from harness import Server
from postgres_client import connect, rows, value

SETUP = """
CREATE REGISTER TABLE counts (
    sku VARCHAR NOT NULL, site INT NOT NULL, qty BIGINT, price DECIMAL(9,2), day DATE, seen TIMESTAMPTZ, extra JSON);
INSERT INTO counts VALUES ('a', 1, 7, 1.25, '2026-01-02', '2026-01-02 03:04:05Z', '{"size": 2.5}');
CREATE STATE TABLE stock PRIMARY KEY (site, sku) AS SELECT sku, site, qty, price, day, seen, extra FROM counts;
CREATE VIEW cheap AS SELECT sku FROM stock WHERE price < 2;
CREATE SCHEMA hr;
CREATE TABLE hr.salaries (n INT);
COMMENT ON COLUMN stock.qty IS 'Pieces'
"""
COLUMNS = ["sku", "site", "qty", "price", "day", "seen", "extra"]
OIDS = [25, 23, 20, 1700, 1082, 1184, 3802]
SHORT_TYPES = ["text", "int4", "int8", "numeric", "date", "timestamptz", "jsonb"]
LONG_TYPES = ["text", "integer", "bigint", "numeric", "date", "timestamp with time zone", "jsonb"]
OURS = "('public', 'hr')"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("catalog") / "data") as server:
        with connect(server.start()) as pg:
            pg.execute(SETUP)
            tokens = {"admin": server.token, "scout": value(pg, "CREATE AGENT scout")}
            pg.execute("GRANT SELECT ON stock TO scout")
        yield server, tokens


@pytest.fixture(params=["admin", "scout"])
def pg(request, shop):
    server, tokens = shop
    with connect(server, request.param, tokens[request.param]) as connection:
        yield connection


@pytest.mark.parametrize(
    "sql",
    [
        f"""SELECT relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relkind <> 'i' AND nspname IN {OURS}""",
        f"SELECT quote_ident(table_name) FROM information_schema.tables WHERE table_schema IN {OURS}",
        f"""SELECT name FROM (SELECT schemaname, tablename AS name FROM pg_tables
                              UNION SELECT schemaname, viewname FROM pg_views) t
            WHERE schemaname IN {OURS} AND has_table_privilege(format('%I.%I', schemaname, name), 'SELECT')""",
    ],
    ids=["pg_class", "information_schema", "privileges"],
)
def test_the_tables_are_those_within_the_readers_rights(pg, sql):
    others = {"counts", "cheap", "salaries"} if pg.info.user == "admin" else set()
    assert sorted(name for (name,) in rows(pg, sql)) == sorted({"stock"} | others)
    assert bool(rows(pg, "SELECT 1 FROM pg_namespace WHERE nspname = 'hr'")) == bool(others)


def test_the_columns_have_postgresqls_types(pg):
    own = "SELECT attname, atttypid, typname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid"
    found = rows(pg, f"{own} WHERE attrelid = 'stock'::regclass ORDER BY attnum")
    assert found[: len(COLUMNS)] == list(zip(COLUMNS, OIDS, SHORT_TYPES, strict=True))
    standard = (
        "SELECT data_type FROM information_schema.columns WHERE table_name = (parse_ident('public.\"stock\"'))[2]"
    )
    assert [kind for (kind,) in rows(pg, f"{standard} ORDER BY ordinal_position")][: len(COLUMNS)] == LONG_TYPES


def test_every_type_names_a_function_that_reads_it(pg):
    """Npgsql knows no other type."""
    assert rows(pg, "SELECT typname FROM pg_type WHERE typreceive NOT IN (SELECT oid FROM pg_proc)") == []


@pytest.mark.parametrize(
    ("sql", "answer"),
    [
        ("SELECT conkey FROM pg_constraint WHERE conrelid = 'public.stock'::regclass AND contype = 'p'", [2, 1]),
        ("SELECT indkey[0] FROM pg_index WHERE indrelid = 'stock'::regclass AND indisprimary", 2),
        ("SELECT indkey FROM pg_index WHERE indrelid = 'stock'::regclass", "2 1"),
        ("SELECT col_description('stock'::regclass, 3)", "Pieces"),
        ("SELECT has_table_privilege('stock', 'INSERT')", False),
        ("SELECT reset_val FROM pg_settings WHERE name = 'search_path'", "public"),
        ("SELECT path[1] FROM string_to_array(current_setting('search_path'), ',') path", "public"),
        ("SELECT (SELECT count(*) FROM pg_policies) + (SELECT count(*) FROM pg_conversion)", 0),
        # With an estimate, Metabase would ask for a TABLESAMPLE.
        ("SELECT n_live_tup FROM pg_stat_user_tables WHERE relname = 'stock'", None),
        ("SELECT make_time(3, 4, 5.5)", dt.time(3, 4, 5, 500_000)),
    ],
)
def test_keys_settings_and_functions(pg, sql, answer):
    assert value(pg, sql) == answer


def test_a_call_with_no_alias_is_named_by_its_function(pg):
    found = pg.execute('SELECT avg(qty), count(*)::int, max(qty) AS "max(qty)" FROM stock')
    assert [column.name for column in found.description] == ["avg", "count", "max(qty)"]


def test_the_database_has_the_name_that_leads_to_the_same_point(shop):
    with connect(shop[0], dbname="asofdb@2") as past:
        assert rows(past, "SELECT datname, current_database() FROM pg_database") == [("asofdb@2", "asofdb@2")]
