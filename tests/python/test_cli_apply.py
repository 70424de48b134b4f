"""asofdb dump --schema and asofdb apply."""

import json
from random import Random

import pytest

from harness import Server, asofdb
from producers import columns_of
from test_cascade import DEFINITIONS, EVENTS, FIGURES, MENDED, WRONG, names
from test_revert import check_sound

CONTRACT = json.dumps({"type": "record", "name": "visit", "fields": [{"name": "id", "type": "long"}]})
MORE = [
    'CREATE SCHEMA "Back office"',
    'CREATE TABLE "Back office"."odd; name" ("select" INT NOT NULL, day DATE, lines STRUCT<sku VARCHAR, n INT[]>) '
    "WITH ('event-id' = '\"select\"', 'valid-time' = 'day', 'retain' = '7 years', 'freshness' = '1 hour')",
    "CREATE VIEW zoned (n, day) WITH ('schema' = 'Back office', 'time-zone' = 'Europe/Oslo', 'past' = 'open') AS\n"
    "SELECT \"select\", CAST(day AS TIMESTAMPTZ) FROM \"odd; name\" WHERE 'é;' <> '--' -- a comment; at the end",
    f"CALL system.register_contract('visit', '{CONTRACT}')",
    "CREATE TABLE visits WITH ('contract' = 'visit')",
    "CREATE TABLE holds (sku VARCHAR)",
    "CREATE PROPOSAL KIND hold (sku VARCHAR NOT NULL) "
    "HOLDS WHILE (SELECT price > 0 FROM price WHERE sku = payload.sku) "
    "APPROVALS 2 VALID FOR INTERVAL '3 days' CARRY OUT (INSERT INTO holds SELECT payload.sku)",
    "ALTER TABLE holds SET ('requires-approval' = 'hold')",
    "COMMENT ON TABLE prices IS 'It''s in cents;\nwithout tax'",
    "COMMENT ON COLUMN price.price IS 'Per piece'",
    "COMMENT ON SCHEMA \"Back office\" IS 'Internal'",
    "COMMENT ON PROPOSAL KIND hold IS 'Stops sales'",
]
ALTERED = [
    "ALTER TABLE prices RENAME cents TO hundredths",
    "ALTER TABLE orders RENAME TO sales",
    "ALTER TABLE price RENAME TO cost",
    "ALTER TABLE sales ADD note VARCHAR, ALTER id TYPE BIGINT",
    "ALTER TABLE holds RENAME TO stops",
]


def dump(server: Server) -> str:
    return asofdb("dump", "--schema", "--data", server.data).stdout


def apply(server: Server, *arguments, **options):
    return asofdb("apply", "--data", server.data, *arguments, **options)


@pytest.fixture
def models(tmp_path):
    """Writes statements to a file in a folder, and gives the folder."""

    def write(*statements: str, name: str = "models.sql"):
        (file := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"{sql}\n;\n" for sql in statements), encoding="utf-8")
        return tmp_path / "models"

    return write


@pytest.mark.parametrize("later", [[], ALTERED], ids=["as created", "altered"])
def test_a_dump_changes_nothing_here_and_makes_the_same_elsewhere(server, db, models, tmp_path, later):
    db.run(*DEFINITIONS, *MORE, *EVENTS, "CREATE PERSON anna", "GRANT SELECT ON price TO anna", *later)
    head, text = db.head(), dump(server)
    assert "anna" not in text
    for flags in ([], ["--plan"]):
        done = apply(server, models(text), *flags)
        assert (done.stdout, done.stderr, db.head()) == ("", "There is nothing to change.\n", head)

    with Server(tmp_path / "fresh") as fresh:
        other = fresh.start().connect()
        assert "Applied as commit 1." in apply(fresh, models(text)).stderr
        assert dump(fresh) == text
        for listing in ("information_schema.columns", "information_schema.tables", "system.proposal_kinds"):
            assert sorted(other.rows(f"FROM {listing}"), key=str) == sorted(db.rows(f"FROM {listing}"), key=str)
        assert "nothing to change" in apply(fresh, models(text)).stderr
        other.run(*(sql.replace("orders", "sales (id, sku)") if later else sql for sql in EVENTS))
        assert other.rows(FIGURES) == WRONG
        check_sound(other)


@pytest.mark.parametrize("seed", [1, 2])
def test_files_in_any_order_and_form_are_one_commit(server, db, models, seed):
    statements = [sql for sql in DEFINITIONS + MORE if not sql.startswith("ALTER")]
    Random(seed).shuffle(statements)
    for number, sql in enumerate(statements):
        folder = models(sql, name=f"part {number % 3}/{number}.sql")
    models("not SQL", name="README.md")
    models("not SQL", name=".hidden/old.sql")
    (folder / "empty.sql").write_text("-- Nothing yet")
    for name, sql in (("first", "SELECT sku\r\nFROM price -- all"), ("second", "FROM first_view")):
        (folder / f"{name}.SQL").write_bytes(f"\ufeff-- é\r\nCREATE VIEW {name}_view AS\r\n{sql}\r\n".encode())
    apply(server, folder)
    assert db.head() == 1
    assert "nothing to change" in apply(server, *sorted(folder.glob("[!.R]*"), reverse=True)).stderr
    db.run(*EVENTS)
    assert db.rows(FIGURES) == WRONG
    assert db.rows("FROM second_view") == [("bolt",)]


def test_a_plan_shows_what_applying_then_does(server, db, models):
    db.run(*DEFINITIONS, *EVENTS)
    head, before = db.head(), dump(server)
    folder = models(*(sql.replace("/ 10", "/ 100") for sql in DEFINITIONS), "CREATE VIEW young AS FROM revenue")
    plan = apply(server, "--plan", folder)
    for mark, text in (("-", "cents / 10 "), ("+", "cents / 100 "), ("+", "young"), ("price", "1 changed")):
        assert any(line.startswith(mark) and text in line for line in plan.stdout.splitlines()), plan.stdout
    assert "billed" in plan.stdout
    assert "--plan" in plan.stderr
    assert (db.head(), dump(server)) == (head, before)

    assert f"Applied as commit {head + 1}." in apply(server, folder).stderr
    server.kill()
    db = server.start().connect()
    assert (db.head(), db.rows(FIGURES), db.value("FROM young")) == (head + 1, MENDED, 4)
    assert db.rows(f"AS OF VERSION {head} {FIGURES}") == WRONG
    respaced = (sql.replace("/ 10", "/ /* mended */ 100").replace("FROM", "\n  from") for sql in DEFINITIONS)
    assert "nothing to change" in apply(server, models(*respaced)).stderr
    check_sound(db)


def test_a_register_gains_columns_types_and_options_and_nothing_is_dropped(server, db, models):
    db.run(*DEFINITIONS, *EVENTS, "ALTER TABLE orders ADD note VARCHAR")
    everything = names(db)
    folder = models("CREATE TABLE orders (id VARCHAR, sku VARCHAR, qty INT) WITH ('freshness' = '1 hour')")
    kept = apply(server, folder).stderr
    assert all(name in kept for name in ["note of orders", *everything - {"orders"}]), kept
    assert names(db) == everything
    assert columns_of(db, "orders") == {"id": "VARCHAR", "sku": "VARCHAR", "note": "VARCHAR", "qty": "INTEGER"}
    assert db.about("orders", "freshness") == "1 hour"
    assert db.rows(FIGURES) == [(str(id), *rest) for id, *rest in WRONG]
    assert "nothing to change" in apply(server, folder).stderr
    check_sound(db)


def test_a_failure_changes_nothing(server, db, models):
    db.run(*DEFINITIONS, *EVENTS)
    head, before = db.head(), dump(server)
    folder = models("CREATE TABLE young (n INT)", DEFINITIONS[2].replace("/ 10", "/ 100"), name="good.sql")
    for sql, word in {
        "CREATE VIEW bad AS FROM nothing": "nothing",
        "CREATE VIEW a AS FROM b; CREATE VIEW b AS FROM a": "",
        "CREATE VIEW bad AS SELEC 1": "SELEC",
        "CREATE TABLE young (n INT)": "twice",
        "CREATE VIEW orders AS SELECT 1 AS id": "drops nothing",
        "CREATE TABLE orders (id INT, sku INT)": "",
        "CREATE TABLE orders (id INT NOT NULL, sku VARCHAR)": "NOT NULL",
        "CREATE STATE TABLE bad PRIMARY KEY (n) AS SELECT CAST(sku AS INT) AS n FROM orders": "bolt",
        "CREATE VIEW bills AS SELECT id FROM billed": "revenue",
        "CREATE TABLE copied AS SELECT 1 AS n": "only definitions",
        "DROP TABLE followed": "only definitions",
        EVENTS[0]: "only definitions",
    }.items():
        assert word in apply(server, models(sql), status=1).stderr, sql
        assert db.head() == head, sql
    (folder / "models.sql").write_bytes("-- é".encode("latin-1"))
    assert "models.sql is not UTF-8" in apply(server, folder, status=1).stderr
    assert "absent.sql" in apply(server, folder / "good.sql", folder / "absent.sql", status=1).stderr
    (folder / "empty").mkdir()
    assert "no .sql file" in apply(server, folder / "empty", status=1).stderr
    login = {"ASOFDB_URL": server.url, "ASOFDB_TOKEN": db.value("CREATE PERSON anna")}
    for command in (["apply", folder / "good.sql"], ["dump", "--schema"]):
        assert asofdb(*command, env=login, status=1).stdout == ""
    assert (dump(server), db.rows(FIGURES)) == (before, WRONG)


def test_both_work_on_a_folder_with_no_server(data, models):
    assert "no database" in asofdb("dump", "--schema", "--data", data, status=1).stderr
    assert not data.exists()
    asofdb("apply", "--data", data, models(*DEFINITIONS))
    assert asofdb("dump", "--schema", "--data", data).stdout.count("CREATE ") == len(DEFINITIONS)


def test_one_run_makes_what_a_new_database_would_have(server, db, models):
    users = [
        "CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT * FROM t",
        "CREATE VIEW v AS SELECT * FROM s",
        "CREATE VIEW w AS SELECT * FROM v",
        "CREATE STATE TABLE named PRIMARY KEY (id) AS SELECT id, k FROM t",
    ]
    db.run("CREATE TABLE t (id INT, k VARCHAR) WITH ('retain' = '7 years', 'expose' = 'delta')", *users)
    db.run("INSERT INTO t VALUES (1, '2')", "ALTER TABLE t ADD n INT, SET ('delta.features' = 'columnMapping')")
    for columns, row in (("k INT, n INT", (1, 2, None)), ("k INT, n INT, m INT", (1, 2, None, None))):
        files = models(f"CREATE TABLE t (id INT, {columns})", *users)
        assert "the option 'expose' of t" in apply(server, files).stderr
        assert db.rows("FROM w") == [row]
        assert "nothing to change" in apply(server, files).stderr
    assert "retain" not in dump(server)
