"""Pins what is stored and hashed, so that a change of a type or of a library shows what it would break.

`tests/run --complete tests/python/test_golden.py` writes the files in tests/golden anew. A line that changes, and is
not merely added, needs a migration.
"""

import os
import re
import sqlite3
import tarfile
from contextlib import closing

from harness import ROOT, Client, Server, asofdb

CONTRACT = '{"type": "record", "name": "Payment", "fields": [{"name": "id", "type": "long"}]}'
DEFINITIONS = [
    "CREATE SCHEMA shop",
    """CREATE TABLE shop.orders (id INTEGER NOT NULL, a BOOLEAN, b BIGINT, c REAL, d DOUBLE, e DECIMAL(8,2), f VARCHAR,
       g BYTEA, h DATE, i TIME, j TIMESTAMP, k TIMESTAMPTZ, l STRUCT<m INTEGER[]>)
       WITH ('event-id' = 'id', 'freshness' = '1 day')""",
    "ALTER TABLE shop.orders RENAME COLUMN f TO city",
    f"CALL system.register_contract('payments-value', '{CONTRACT}')",
    "CALL system.set_compatibility('payments-value', 'FULL')",
    "CREATE TABLE payments WITH ('contract' = 'payments-value', 'expose' = 'delta')",
    """CREATE STATE TABLE shop.totals PRIMARY KEY (city)
       WITH ('merge-engine' = 'aggregation', 'fields.e.aggregate-function' = 'sum')
       AS SELECT city, e FROM shop.orders""",
    "CREATE VIEW cities (name) AS SELECT city FROM shop.totals",
    "COMMENT ON COLUMN shop.orders.city IS 'Where it goes'",
    "COMMENT ON SCHEMA shop IS 'The shop'",
    "COMMENT ON VIEW cities IS NULL",
    "CREATE PERSON clerk VALID UNTIL '2100-01-01'",
    "ALTER PERSON clerk ROTATE TOKEN",
    "GRANT SELECT ON SCHEMA shop TO clerk",
    "GRANT INSERT ON payments TO clerk",
    "GRANT APPROVE ON PROPOSAL 'refund' TO clerk",
    "REVOKE INSERT ON payments FROM clerk",
    "DROP PERSON clerk",
    "CALL system.create_tag('close')",
    "CALL system.delete_tag('close')",
    "INSERT INTO payments VALUES (1), (2)",
    "CALL system.erase('payments', 'id = 1', 'asked')",
    "CALL system.retire_history('payments', now())",
    "BEGIN; DROP VIEW cities; DROP TABLE shop.totals, shop.orders; DROP SCHEMA shop; COMMIT",
]
VALUES = {
    "BOOLEAN": "true",
    "INTEGER": "-7",
    "BIGINT": "9007199254740993",
    "REAL": "0.1",
    "DOUBLE": "1e21",
    "DECIMAL(12,4)": "-1.5",
    "VARCHAR": "'Zürich, \"NULL\"'",
    "BYTEA": "X'00ff'",
    "DATE": "'9999-12-31'",
    "TIME": "'13:45:10.5'",
    "TIMESTAMP": "'2024-02-29 13:45:10.000001'",
    "TIMESTAMPTZ": "'2024-02-29 13:45:10+01:00'",
    "VARCHAR[]": "['a', NULL]",
    "STRUCT<a INTEGER, b DATE>": "{'a': 1, 'b': NULL}",
}


def assert_golden(name: str, lines: list[str]) -> None:
    path = ROOT / "tests/golden" / name
    if os.environ.get("ASOFDB_COMPLETE"):
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    assert lines == path.read_text(encoding="utf-8").splitlines()


def definitions(server: Server, condition: str = "true") -> list[str]:
    server.stop()
    with closing(sqlite3.connect(server.data / "catalog.db")) as catalog:
        texts = catalog.execute(f"SELECT change FROM definitions WHERE {condition} ORDER BY commit_id, ordinal")
        # Tokens and secrets are random.
        return [re.sub(r'"(?:[0-9a-zA-Z_-]{32,}|[0-9a-zA-Z+/]{22,}=+)"', '"…"', text) for (text,) in texts]


def test_each_kind_of_definition(server, db):
    db.run(*DEFINITIONS)
    assert_golden("definitions.jsonl", definitions(server))


def test_the_definition_of_a_load(server):
    asofdb("load", "--data", server.data, "t", "-", stdin="id\n1\n")
    assert_golden("load.jsonl", definitions(server, """change LIKE '{"load"%'"""))


def test_the_definitions_of_business_time_and_of_mending(server, db):
    db.run(
        "CREATE TABLE t (n INT, day DATE) WITH ('valid-time' = 'day', 'retain' = '7 years')",
        "INSERT INTO t VALUES (1, '2026-01-01')",
        "CALL system.revert(2, 'a mistake')",
        "ALTER TABLE t ALTER n TYPE VARCHAR",
        "ALTER TABLE t RENAME TO u",
    )
    assert_golden("mending.jsonl", definitions(server, "commit_id > 0"))


def test_the_definitions_of_rights(server, db):
    token = db.value("CREATE PERSON anna")
    db.run(
        """BEGIN; CREATE ROLE r; GRANT r TO anna; GRANT AUDIT TO r; GRANT CREATE ON SCHEMA public TO r;
           CREATE AGENT scout IDENTIFIED BY 'client' OWNER anna VERSION '1'; CREATE PROPOSAL KIND k (n INT);
           GRANT APPROVE ON PROPOSAL 'k' WHERE payload.n < 5 TO r; COMMIT"""
    )
    server.connect(server.bearer(token)).run("CREATE TABLE t (n INT)", "CREATE VIEW v AS SELECT n FROM t")
    db.run(
        "CREATE POLICY p ON t TO r USING (n > 0)",
        "ALTER TABLE t SET ('record-reads' = 'all')",
        "BEGIN; DROP POLICY p ON t; REVOKE r FROM anna; DROP ROLE r; COMMIT",
    )
    assert_golden("rights.jsonl", definitions(server, "commit_id > 1"))


def test_an_exported_decision_stays_valid(server, db):
    """Its files are made again to check it, so they must never change."""
    path = ROOT / "tests/golden/decision.zip"
    if os.environ.get("ASOFDB_COMPLETE"):
        scout = reader_of_each_type(server, db)
        scout.rows("SELECT * FROM t")
        scout.rows("CALL system.propose('check', 'types')")
        db.run("INSERT INTO t (c0) VALUES (false)", "CALL system.reject(1, 'It has changed.')")
        asofdb("export-decision", "1", "-o", path, "--data", server.data)
    assert len(asofdb("verify", "--bundle", path).stdout.split()) == 2


def test_the_definition_of_an_upgrade(data):
    with tarfile.open(ROOT / "tests/fixtures/format-1-answers.tar.gz") as archive:
        archive.extractall(data.parent, filter="data")
    with Server(data) as server:
        assert_golden("upgrade.jsonl", definitions(server.start(), """change LIKE '{"upgrade"%'"""))


def reader_of_each_type(server: Server, db: Client) -> Client:
    db.run(
        f"CREATE TABLE t ({', '.join(f'c{place} {kind}' for place, kind in enumerate(VALUES))})",
        f"INSERT INTO t VALUES ({', '.join(VALUES.values())}), ({', '.join('NULL' for _ in VALUES)})",
    )
    token = db.value("CREATE AGENT scout")
    db.run("GRANT SELECT ON t TO scout")
    return server.connect(server.bearer(token))


def test_the_digest_of_a_read_of_each_type(server, db):
    scout = reader_of_each_type(server, db)
    for item in [*(f"c{place}" for place in range(len(VALUES))), "c1 * INTERVAL '25 hours'"]:
        scout.rows(f"SELECT {item} FROM t")
    scout.rows("CALL system.propose('check', 'types')")
    digests = db.rows("SELECT digest FROM system.reads ORDER BY read_id")
    kinds = [*VALUES, "INTERVAL"]
    assert_golden("receipts.txt", [f"{digest} {kind}" for (digest,), kind in zip(digests, kinds, strict=True)])
