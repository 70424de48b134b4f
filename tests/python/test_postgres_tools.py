"""What Metabase, Grafana, DBeaver, Tableau, Npgsql and Power BI send, from `../shared/data/tools`.

Each query there starts with `-- name:`. `-- with:` gives its parameters, and `-- probe:` says that it may be refused.
"""

import re
from functools import cache

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg.types.numeric import Int8
from psycopg.types.string import StrDumperVarchar

from harness import Server
from loading import shared_file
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


@cache
def queries(tool: str) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", shared_file(f"tools/{tool}.sql").read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def send(pg: psycopg.Connection, tool: str, name: str) -> list[dict]:
    sql, parameters = queries(tool)[name], None
    if given := re.search(r"^-- with: (.*)", sql, re.MULTILINE):
        [oids] = rows(pg, "SELECT relnamespace, oid FROM pg_class WHERE relname = 'stock'")
        known = dict(zip(["SCHEMA", "TABLE"], oids, strict=True))
        words = [str(known.get(word, word)) for word in given[1].split()]
        parameters = [Int8(word) if word.isdigit() else word for word in words]
    with psycopg.RawCursor(pg, row_factory=dict_row) as cursor:
        # Typed as pgjdbc types them.
        cursor.adapters.register_dumper(str, StrDumperVarchar)
        cursor.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else []


def ask(pg: psycopg.Connection, query: str, *columns: str) -> list:
    found = [tuple(row[column] for column in columns) for row in send(pg, *query.split("."))]
    return found if len(columns) > 1 else [only for (only,) in found]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("tools") / "data") as server:
        with connect(server.start()) as pg:
            pg.execute(SETUP)
            tokens = {"admin": server.token, "scout": value(pg, "CREATE AGENT scout")}
            pg.execute("GRANT SELECT ON stock TO scout")
        yield server, tokens


@pytest.fixture(params=["admin", "scout"])
def pg(request, shop):
    server, tokens = shop
    with connect(server, request.param, tokens[request.param], prepare_threshold=None) as connection:
        yield connection


@pytest.mark.parametrize("tool", ["metabase", "grafana", "dbeaver", "tableau", "npgsql"])
def test_every_query_runs(pg, tool):
    assert queries(tool)
    failures = []
    for name, sql in queries(tool).items():
        try:
            send(pg, tool, name)
        except psycopg.Error as error:
            if "-- probe:" not in sql or pg.closed or error.sqlstate == "XX000":
                failures.append(f"{name}: {error}")
            pg.rollback()
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("query", "column", "others"),
    [
        ("metabase.tables", "name", {"counts", "cheap", "salaries"}),
        ("metabase.privileges", "table", {"counts", "cheap", "salaries"}),
        ("grafana.tables", "table", {"counts", "cheap", "hr.salaries"}),
        ("grafana.tables_of_schema", "table", {"counts", "cheap"}),
        ("grafana.tables_on_path", "table", {"counts", "cheap"}),
        ("dbeaver.tables", "relname", {"counts", "cheap"}),
        ("tableau.tables", "relname", {"counts", "cheap", "salaries"}),
        ("npgsql.tables", "table_name", {"counts", "cheap", "salaries"}),
    ],
)
def test_the_tables_are_those_within_the_readers_rights(pg, query, column, others):
    system = [
        name for (name,) in rows(pg, "SELECT table_name FROM information_schema.tables WHERE table_schema = 'system'")
    ]
    found = [name for name in ask(pg, query, column) if name.removeprefix("system.") not in system]
    assert sorted(found) == sorted({"stock"} | (others if pg.info.user == "admin" else set()))


@pytest.mark.parametrize(
    ("query", "column"),
    [("metabase.schemas", "TABLE_SCHEM"), ("grafana.schemas", "name"), ("dbeaver.schemas", "nspname")],
)
def test_a_schema_is_seen_only_with_a_right_in_it(pg, query, column):
    found = ask(pg, query, column)
    assert ("public" in found, "hr" in found) == (True, pg.info.user == "admin")


@pytest.mark.parametrize(
    ("query", "name", "kind", "kinds"),
    [
        ("metabase.columns", "name", "database-type", SHORT_TYPES),
        ("grafana.columns", "column", "type", LONG_TYPES),
        ("grafana.columns_with_schema", "column", "type", LONG_TYPES),
        ("dbeaver.columns", "attname", "atttypid", OIDS),
        ("tableau.columns", "attname", "typname", SHORT_TYPES),
        ("tableau.jdbc_columns", "attname", "atttypid", OIDS),
        ("npgsql.columns", "column_name", "data_type", LONG_TYPES),
    ],
)
def test_the_columns_have_postgresqls_types(pg, query, name, kind, kinds):
    found = {column: own for column, own in ask(pg, query, name, kind) if not column.startswith("_")}
    assert found == dict(zip(COLUMNS, kinds, strict=True))


@pytest.mark.parametrize(
    ("query", "columns", "answer"),
    [
        ("metabase.indexes", "table-name field-name", [("stock", "site")]),
        ("dbeaver.keys", "contype conkey", [("p", [2, 1])]),
        ("dbeaver.indexes", "tabrelname indisprimary", [("stock", True)]),
        ("tableau.keys", "attname", ["site", "sku"]),
        ("tableau.jdbc_keys", "column_name key_seq", [("site", 1), ("sku", 2)]),
        ("npgsql.keys", "column_name primary_key", [("site", "Y"), ("sku", "Y")]),
        ("npgsql.character_set", "character_set_name", ["UTF8"]),
        ("dbeaver.databases", "datname", ["asofdb"]),
        ("grafana.time_group", "time metric avg", [(1767322800, "a", 7)]),
        ("grafana.time_group_of_dates", "time", [1765152000]),
        ("metabase.json_field", "size", [2.5]),
        ("metabase.regex_extract", "found", ["a"]),
        ("dbeaver.default_search_path", "reset_val", ["public"]),
    ],
)
def test_keys_and_other_answers(pg, query, columns, answer):
    assert ask(pg, query, *columns.split()) == answer


def test_metabase_finds_the_key_the_comment_and_its_rights(pg):
    fields = ask(pg, "metabase.columns", "name", "pk?", "field-comment")
    assert fields[:3] == [("sku", True, None), ("site", True, None), ("qty", False, "Pieces")]
    assert ("stock", True, False) in ask(pg, "metabase.privileges", "table", "select", "insert")


@pytest.mark.parametrize(
    ("query", "kind", "element"), [("npgsql.types", "typtype", "elemtypoid"), ("npgsql.types_4", "type", "elemoid")]
)
def test_npgsql_meets_each_type_before_its_array(pg, query, kind, element):
    seen, in_arrays = {}, set()
    for oid, name, own, inner in ask(pg, query, "oid", "typname", kind, element):
        if own == "a":
            in_arrays.add(seen[inner])
        seen[oid] = name
    assert [seen[oid] for oid in OIDS] == SHORT_TYPES
    assert in_arrays >= set(SHORT_TYPES)


def test_dbeaver_knows_the_type_of_each_column(pg):
    known = dict(ask(pg, "dbeaver.types", "oid", "typname"))
    assert [known[oid] for oid in OIDS] == SHORT_TYPES
