"""Definitions that depend on each other: mending them, dropping them, and making them in one commit."""

import pytest
from adbc_driver_manager import Error

from harness import Server, rows
from producers import assert_refused, columns_of
from readers import read_with_pypaimon
from test_erase import SUM
from test_revert import check_sound

PRICE = "STATE TABLE price PRIMARY KEY (sku) AS SELECT sku, cents / {} AS price FROM prices"
BILLED = (
    "STATE TABLE billed PRIMARY KEY (id) AS SELECT o.id, p.price FROM orders o "
    "JOIN price VERSION AS OF o._commit p ON p.sku = o.sku"
)
DEFINITIONS = [
    "CREATE TABLE prices (sku VARCHAR, cents INT)",
    "CREATE TABLE orders (id INT, sku VARCHAR)",
    f"CREATE {PRICE.format(10)}",
    f"CREATE {BILLED}",
    "CREATE VIEW bills AS SELECT * FROM billed",
    "CREATE MATERIALIZED VIEW revenue AS SELECT sum(price) AS amount FROM bills",
    f"CREATE STATE TABLE followed PRIMARY KEY (k) WITH ({SUM}) AS "
    "SELECT 1 AS k, price AS amount FROM changes('billed')",
]
EVENTS = [
    "INSERT INTO prices VALUES ('bolt', 100)",
    "INSERT INTO orders VALUES (1, 'bolt')",
    "INSERT INTO prices VALUES ('bolt', 300)",
    "INSERT INTO orders VALUES (2, 'bolt')",
]
FIGURES = "SELECT id, price, revenue.amount, followed.amount FROM bills, revenue, followed ORDER BY id"
WRONG = [(1, 10, 40, 40), (2, 30, 40, 40)]
MENDED = [(1, 1, 4, 4), (2, 3, 4, 4)]


def now_and_after_a_crash(server: Server):
    yield server.connect()
    server.kill()
    yield (db := server.start().connect())
    check_sound(db)


def names(db, front: str = "") -> set[str]:
    return {name for (name,) in db.rows(f"{front} SELECT table_name FROM system.tables WHERE table_schema <> 'system'")}


@pytest.mark.parametrize(
    "mending",
    [
        [f"CREATE OR REPLACE {PRICE.format(100)} CASCADE"],
        [f"CREATE OR REPLACE {PRICE.format(100)}", f"CREATE OR REPLACE {BILLED}"],
        [f"BEGIN; CREATE OR REPLACE {PRICE.format(100)}; CREATE OR REPLACE {BILLED}; COMMIT"],
        [f"CREATE OR REPLACE {PRICE.format(100)}", "DROP TABLE billed CASCADE", *DEFINITIONS[3:]],
    ],
    ids=["cascade", "one by one", "script", "dropped"],
)
def test_a_mended_figure_reaches_the_table_that_looks_it_up(server, db, mending):
    db.run(*DEFINITIONS, *EVENTS, "CALL system.create_tag('wrong')")
    before = db.head()
    db.run(*mending)
    assert db.head() == before + len(mending)
    for db in now_and_after_a_crash(server):
        assert db.rows(FIGURES) == MENDED
        assert db.rows(f"AS OF VERSION 'wrong' {FIGURES}") == WRONG
        if len(mending) == 1:
            net = [(10, "-U"), (1, "+U"), (30, "-U"), (3, "+U")]
            assert db.rows(f"SELECT price, _kind FROM changes('billed', {before})") == net
    db.run("INSERT INTO orders VALUES (3, 'bolt')", "CALL system.rebuild('billed')", "CALL system.publish()")
    assert db.rows(FIGURES) == [(1, 1, 7, 7), (2, 3, 7, 7), (3, 3, 7, 7)]
    assert sorted(rows(read_with_pypaimon(db.about("billed", "location")))) == [(1, 1), (2, 3), (3, 3)]


def test_without_cascade_a_lookup_keeps_what_was_known_then(server, db):
    db.run(*DEFINITIONS, *EVENTS, f"CREATE OR REPLACE {PRICE.format(100)}", "INSERT INTO orders VALUES (3, 'bolt')")
    db.run(f"CREATE {BILLED.replace('billed', 'young')}")
    for db in now_and_after_a_crash(server):
        assert db.rows("FROM billed ORDER BY id") == db.rows("FROM young ORDER BY id") == [(1, 10), (2, 30), (3, 3)]


def test_cascade_carries_a_new_type_through_and_keeps_grants_and_comments(server, db):
    token = db.value("CREATE PERSON reader")
    db.run(*DEFINITIONS, *EVENTS, "GRANT SELECT ON bills TO reader", "COMMENT ON VIEW bills IS 'As sent'")
    halves = f"CREATE OR REPLACE {PRICE.format('CAST(200 AS DOUBLE)')}"
    assert_refused(db, halves, "billed", "CASCADE")
    assert_refused(db, f"CREATE OR REPLACE {PRICE.format(1).replace('AS price', 'AS cost')} CASCADE", "billed", "price")
    assert db.rows(FIGURES) == WRONG
    db.run(f"{halves} CASCADE")
    for db in now_and_after_a_crash(server):
        assert db.rows(FIGURES) == [(1, 0.5, 2, 2), (2, 1.5, 2, 2)]
        assert server.connect(server.bearer(token)).value("SELECT sum(price) FROM bills") == 2
        assert db.value("SELECT comment FROM information_schema.tables WHERE table_name = 'bills'") == "As sent"


def test_a_view_that_others_use_gains_a_column(server, db):
    db.run(*DEFINITIONS[:1], *EVENTS[:1], "CREATE VIEW v AS SELECT sku FROM prices", "CREATE VIEW star AS FROM v")
    assert_refused(db, "CREATE OR REPLACE VIEW v AS SELECT cents, sku FROM prices", "star", "CASCADE")
    db.run("CREATE OR REPLACE VIEW v AS SELECT sku, cents FROM prices")
    db.run("CREATE MATERIALIZED VIEW m AS SELECT sum(cents) AS cents FROM v")
    for db in now_and_after_a_crash(server):
        assert db.rows("FROM v, star") == [("bolt", 100, "bolt")]
        assert list(columns_of(db, "star")) == ["sku"]
    wider = "CREATE OR REPLACE VIEW v AS SELECT sku, cents * 2 AS cents, 1 AS one FROM prices"
    assert_refused(db, wider, "materialized view m", "CASCADE")
    db.run(f"{wider} CASCADE", EVENTS[2])
    for db in now_and_after_a_crash(server):
        assert [db.value(f"FROM m VERSION AS OF {db.head() - back}") for back in (2, 1, 0)] == [100, 200, 800]


def test_drop_cascade_takes_the_dependants_and_nothing_else(server, db):
    db.run(*DEFINITIONS, *EVENTS, "CREATE SCHEMA side", "CREATE TABLE side.t (n INT)", "CREATE VIEW v AS FROM side.t")
    db.run("CREATE PROPOSAL KIND refund HOLDS WHILE (SELECT amount > 0 FROM revenue)")
    assert_refused(db, "DROP TABLE price CASCADE", "refund")
    db.run("DROP PROPOSAL KIND refund")
    assert_refused(db, "DROP TABLE price", "CASCADE")
    assert_refused(db, "DROP SCHEMA side", "side")
    before, everything = db.head(), names(db)
    db.run("DROP TABLE price CASCADE", "DROP SCHEMA side CASCADE")
    for db in now_and_after_a_crash(server):
        assert (db.head(), names(db)) == (before + 2, {"prices", "orders"})
        assert ("side",) not in db.rows("SHOW SCHEMAS")
        assert names(db, f"AS OF VERSION {before}") == everything
        assert db.rows(f"AS OF VERSION {before} {FIGURES}") == WRONG


@pytest.mark.parametrize("is_open", [False, True], ids=["script", "open transaction"])
@pytest.mark.parametrize("existing", [0, 2], ids=["new registers", "registers with events"])
def test_one_commit_makes_definitions_that_depend_on_each_other(server, db, is_open, existing):
    db.run(*DEFINITIONS[:existing], *EVENTS[:existing])
    before, steps = db.head(), ["BEGIN", *DEFINITIONS[existing:]]
    db.run(*steps, "ROLLBACK")
    assert db.head() == before
    db.run(*([*steps, "COMMIT"] if is_open else [f"{'; '.join(steps)}; COMMIT"]))
    assert db.head() == before + 1
    db.run(*EVENTS[existing:])
    for db in now_and_after_a_crash(server):
        assert db.rows(FIGURES) == WRONG


def test_a_script_changes_a_table_before_what_uses_it_or_changes_nothing(server, db):
    db.run(*DEFINITIONS[:3], *EVENTS)
    before, mend = names(db), f"CREATE OR REPLACE {PRICE.format(100)}"
    assert_refused(db, f"BEGIN; {'; '.join(DEFINITIONS[3:])}; CREATE VIEW bad AS FROM nothing; COMMIT", "nothing")
    assert_refused(db, f"BEGIN; ALTER TABLE orders ADD n INT; CREATE {BILLED}; {mend}; COMMIT", "price", "first")
    assert names(db) == before
    db.run(f"BEGIN; ALTER TABLE orders ADD qty INT; {mend}; {'; '.join(DEFINITIONS[3:])}; COMMIT")
    db.run("INSERT INTO orders VALUES (3, 'bolt', 1)")
    for db in now_and_after_a_crash(server):
        assert db.value("SELECT price FROM bills WHERE id = 3") == 3
        assert db.value("FROM revenue") == db.value("SELECT sum(price) FROM billed")


def test_a_definition_whose_table_went_meanwhile_cannot_commit(server, db):
    db.run(*DEFINITIONS[:3], *EVENTS)
    (writer := server.connect()).run("BEGIN", *DEFINITIONS[3:])
    db.run("DROP TABLE price")
    with pytest.raises(Error):
        writer.run("COMMIT")
    for db in now_and_after_a_crash(server):
        assert names(db) == {"prices", "orders"}


def test_it_gives_no_reader_more_than_she_had(server, db):
    reader = server.connect(server.bearer(db.value("CREATE PERSON reader")))
    maker = server.connect(server.bearer(db.value("CREATE PERSON maker")))
    db.run(
        "CREATE TABLE staff AS SELECT 1 AS id, '1' AS desk, 999 AS salary",
        "CREATE VIEW base AS SELECT id, desk FROM staff",
        "CREATE VIEW shared AS SELECT * FROM base",
        "GRANT SELECT ON shared TO reader",
        "CREATE OR REPLACE VIEW base AS SELECT id, desk, salary FROM staff",
        "GRANT ADMIN TO maker",
    )
    maker.run("CREATE VIEW hers AS SELECT desk, salary FROM staff", "GRANT SELECT ON hers TO reader")
    db.run("ALTER TABLE staff ALTER desk TYPE INT CASCADE")
    assert reader.rows("FROM shared") == [(1, 1)]
    db.run("CREATE OR REPLACE VIEW base AS SELECT salary * 12 AS yearly, id, desk, salary FROM staff CASCADE")
    assert reader.rows("FROM shared") == [(1, 1)]
    assert reader.rows("FROM hers") == [(1, 999)]
    db.run("DROP PERSON maker")
    db.run("ALTER TABLE staff ALTER desk TYPE VARCHAR CASCADE")
    assert_refused(reader, "FROM hers")


def test_it_does_not_lose_the_rows_of_retired_events(db):
    db.run(
        "CREATE TABLE t (k INT, amount INT)",
        f"CREATE STATE TABLE s PRIMARY KEY (k) WITH ({SUM}, 'from-horizon' = 'true') AS SELECT k, amount FROM t",
        "INSERT INTO t VALUES (1, 100)",
        "CALL system.retire_history('t', now())",
    )
    assert_refused(db, "ALTER TABLE t ALTER amount TYPE DECIMAL(12,2) CASCADE", "retired")
    assert_refused(db, "CALL system.apply('CREATE TABLE t (k BIGINT, amount INT)')", "retired")
    assert db.rows("FROM s") == [(1, 100)]


def test_a_materialized_view_looks_up_a_widened_key_and_stands_in_the_way_of_another(db):
    db.run(
        "CREATE TABLE prices (sku INT, price INT)",
        "CREATE TABLE orders (id INT, sku BIGINT)",
        "CREATE STATE TABLE price PRIMARY KEY (sku) AS SELECT sku, price FROM prices",
        "INSERT INTO prices VALUES (1, 10)",
        "INSERT INTO orders VALUES (1, 1), (2, 4294967297)",
        "CREATE MATERIALIZED VIEW billed AS SELECT id, price FROM orders o "
        "LEFT JOIN price VERSION AS OF o._commit p ON p.sku = o.sku",
        "ALTER TABLE prices ALTER sku TYPE BIGINT CASCADE",
    )
    both = "".join(f"ALTER TABLE {name} ALTER sku TYPE VARCHAR CASCADE;" for name in ("prices", "orders"))
    assert_refused(db, f"BEGIN; {both} COMMIT", "billed", "another key")
    assert db.rows("SELECT id, price FROM billed ORDER BY id") == [(1, 10), (2, None)]
