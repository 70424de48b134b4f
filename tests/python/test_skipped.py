"""A state table that has skipped an event gives no answer that the event could affect."""

import pytest
from adbc_driver_manager import Error

from harness import asofdb

SUM = "'merge-engine' = 'aggregation', 'fields.amount.aggregate-function' = 'sum'"
FEED = "SELECT customer, CAST(amount AS DECIMAL(12,2)) AS amount FROM invoices"
BALANCE = f"CREATE OR REPLACE STATE TABLE balance PRIMARY KEY (customer) WITH ({SUM}) AS {FEED}"
BAD = "INSERT INTO invoices VALUES ('birch', '1'), ('acme', '9,000.00')"
NAMED = "balance could not process the event of invoices with _commit 6 and _seq 1"
AFFECTED = [
    "SELECT sum(amount) FROM balance",
    "SELECT count(*) FROM balance",
    "SELECT amount FROM balance WHERE customer = 'acme'",
    "SELECT amount FROM balance WHERE customer IN ('acme', 'birch')",
    "SELECT b.amount FROM invoices i JOIN balance VERSION AS OF i._commit AS b USING (customer)",
    "SELECT amount FROM (VALUES ('acme')) v (customer) JOIN balance USING (customer)",
    "SELECT * FROM changes('balance', 0)",
    "SELECT * FROM balance FOR SYSTEM_TIME ALL",
    "SUBSCRIBE SELECT * FROM changes('balance', 0, 6)",
    "SELECT * FROM debts",
    "SELECT * FROM total",
]


@pytest.fixture
def skipped(db):
    db.run(
        "CREATE TABLE invoices (customer VARCHAR, amount VARCHAR)",
        BALANCE,
        "CREATE VIEW debts AS SELECT * FROM balance",
        f"CREATE STATE TABLE total PRIMARY KEY (one) WITH ({SUM}) AS SELECT 1 AS one, amount FROM changes('balance')",
        "INSERT INTO invoices VALUES ('acme', '100')",
        BAD,
    )


def check_refused(db) -> None:
    for sql in AFFECTED:
        with pytest.raises(Exception, match=NAMED):
            db.rows(sql)


def test_reads_fail_and_name_it_until_it_is_accepted(server, db, skipped):
    check_refused(db)
    assert db.value("SELECT amount FROM balance WHERE customer = 'birch'") == 1
    assert db.value("AS OF VERSION 5 SELECT amount FROM total") == 100
    assert NAMED in db.about("total", "stalled_because")
    with pytest.raises(Error, match=NAMED):
        db.rows("CALL system.publish('balance')")
    with pytest.raises(Error, match=NAMED):
        db.rows("CALL system.retire_history('invoices', now())")
    for end in server.kill, server.stop:
        end()
        check_refused(db := server.start().connect())

    assert db.value("CALL system.accept_skipped('balance')") == 7
    assert db.value("CALL system.accept_skipped('balance')") is None
    for sql in AFFECTED:
        db.rows(sql)
    db.run(BAD)
    with pytest.raises(Error, match="_commit 8"):
        db.rows("FROM balance")
    asofdb("verify", "--data", server.data)


def test_a_new_definition_mends_it_from_then_on(db, skipped):
    db.run(BALANCE.replace("CAST(amount", "CAST(replace(amount, ',', '')"))
    assert db.value("SELECT amount FROM total") == db.value("SELECT sum(amount) FROM balance") == 9101
    with pytest.raises(Error, match=NAMED):
        db.rows("FROM balance VERSION AS OF 6")


def test_so_does_erasing_the_event(db, skipped):
    db.rows("CALL system.erase('invoices', '_commit = 6 AND _seq = 1', 'sent by mistake')")
    assert db.value("SELECT amount FROM total") == 101


def test_an_event_whose_key_is_unknown_could_affect_any(db, skipped):
    db.run("CALL system.accept_skipped('balance')", "INSERT INTO invoices VALUES (NULL, '5')")
    with pytest.raises(Error, match="_commit 8"):
        db.rows("SELECT * FROM balance WHERE customer = 'birch'")


def test_a_table_that_looks_it_up_is_affected_too(db, skipped):
    db.run(
        "CREATE TABLE orders (id INT, customer VARCHAR)",
        """CREATE STATE TABLE checked PRIMARY KEY (id) AS
           SELECT id, amount FROM orders o JOIN balance VERSION AS OF o._commit AS b ON b.customer = o.customer""",
        "INSERT INTO orders VALUES (1, 'acme')",
    )
    with pytest.raises(Error, match=NAMED):
        db.rows("FROM checked")


def test_a_table_can_choose_to_go_on(db):
    db.run("CREATE TABLE invoices (customer VARCHAR, amount VARCHAR)", BALANCE.replace(SUM, "'on-error' = 'skip'"), BAD)
    assert db.rows("FROM balance") == [("birch", 1)]
    assert db.value("SELECT count(*) FROM system.skipped") == 1


@pytest.mark.usefixtures("skipped")
def test_a_replacement_that_skips_takes_the_same_query_and_lists_the_event(server, db):
    db.run(BALANCE.replace(SUM, f"{SUM}, 'on-error' = 'skip'"))
    listed = "SELECT table_name, commit, seq FROM system.skipped"
    assert (db.value("SELECT sum(amount) FROM balance"), db.rows(listed)) == (101, [("balance", 6, 1)])
    with pytest.raises(Error, match="An earlier definition of balance could not process"):
        db.rows("FROM changes('balance', 0)")
    server.kill()
    assert server.start().connect().rows(listed) == [("balance", 6, 1)]


@pytest.mark.usefixtures("skipped")
def test_the_error_names_no_table_that_a_view_hides(server, db):
    reader = server.connect(server.bearer(db.value("CREATE PERSON reader")))
    db.run("GRANT SELECT ON debts TO reader")
    with pytest.raises(Error, match="A table that this query rests on could not process") as refusal:
        reader.rows("FROM debts")
    assert "balance" not in str(refusal.value)


@pytest.mark.usefixtures("skipped")
@pytest.mark.parametrize("table", ["balance", "invoices"])
def test_the_error_names_no_event_that_a_policy_hides(server, db, table):
    reader = server.connect(server.bearer(db.value("CREATE PERSON reader")))
    db.run("GRANT SELECT ON balance TO reader", "GRANT SELECT ON invoices TO reader")
    with pytest.raises(Error, match=NAMED):
        reader.rows("FROM balance")
    db.run(f"CREATE POLICY own ON {table} TO reader USING (customer LIKE 'b%')")
    for sql in ["FROM balance", "FROM changes('balance', 0)", "FROM balance FOR SYSTEM_TIME ALL"]:
        with pytest.raises(Error, match="balance could not process an event, so") as refusal:
            reader.rows(sql)
        assert "_commit" not in str(refusal.value)
