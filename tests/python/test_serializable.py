"""A write that reads acts on rows that still stand when it commits, and the server does the retrying."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from adbc_driver_manager import Error

PAYMENTS = [
    "INSERT INTO moves SELECT account, -100 FROM balance WHERE account = {0} AND amount >= 100",
    "INSERT INTO moves SELECT {0}, -100 WHERE (SELECT sum(amount) FROM moves WHERE account = {0}) >= 100",
    "INSERT INTO moves SELECT a, -100 FROM (VALUES ({0})) v (a) JOIN balance ON account = a WHERE amount >= 100",
    "BEGIN; INSERT INTO moves SELECT account, -100 FROM rich WHERE account = {0}; COMMIT",
    "INSERT INTO moves SELECT account, -100 FROM rich FOR SYSTEM_TIME AS OF now() WHERE account = {0}",
]


@pytest.fixture
def clients(server, db):
    db.run(
        "CREATE TABLE moves (account INT, amount INT)",
        """CREATE STATE TABLE balance PRIMARY KEY (account)
           WITH ('merge-engine' = 'aggregation', 'fields.amount.aggregate-function' = 'sum') AS SELECT * FROM moves""",
        "CREATE VIEW rich AS SELECT account FROM balance WHERE amount >= 100",
        "INSERT INTO moves SELECT value, 100 FROM range(10)",
    )
    return [server.connect() for _ in range(4)]


def at_once(clients, work) -> None:
    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(work, clients, range(len(clients))))


@pytest.mark.parametrize("payment", PAYMENTS)
def test_a_balance_pays_once(db, clients, payment):
    for account in range(10):
        at_once(clients, lambda client, _, account=account: client.run(payment.format(account)))
    assert db.rows("SELECT DISTINCT amount FROM balance") == [(0,)]


@pytest.mark.usefixtures("clients")
def test_rows_of_parameters_cannot_each_spend_the_same_balance(db):
    with db.adbc.cursor() as cursor, pytest.raises(Error, match="would miss its own write"):
        cursor.executemany(PAYMENTS[0].format("?"), [(1,)] * 4)
    assert db.rows("SELECT DISTINCT amount FROM balance") == [(100,)]


def test_a_key_that_had_no_row_counts_too(db, clients):
    first = "INSERT INTO moves SELECT {0}, 1 WHERE NOT EXISTS (SELECT 1 FROM balance WHERE account = {0})"
    for account in range(20, 30):
        at_once(clients, lambda client, _, account=account: client.run(first.format(account)))
    assert db.rows("SELECT DISTINCT amount FROM balance WHERE account >= 20") == [(1,)]


def test_writes_to_other_keys_are_no_conflict(db, clients):
    """A statement that is run again reads a later commit, and says so. None of these may need that."""
    slow = """INSERT INTO moves
              SELECT 100, current_commit() + 0 * (SELECT count(*) FROM range(3000000) WHERE value % 7 = 0)
              FROM balance WHERE account = 0"""
    is_done = Event()

    def work(client, number):
        if number == 0:
            client.run(*[slow] * 5)
            is_done.set()
        while not is_done.is_set():
            client.run(f"INSERT INTO moves VALUES ({number}, 1)")

    at_once(clients[:2], work)
    # A second try keeps other writers out, and so would read the commit just before its own.
    assert db.value("SELECT max(_commit - amount) FROM moves WHERE account = 100") > 1


def test_a_read_of_a_table_that_keeps_changing_gets_its_turn(db, clients):
    db.run("CREATE TABLE counts (seen BIGINT)")
    is_done = Event()

    def work(client, number):
        if number == 0:
            try:
                client.run(*["INSERT INTO counts SELECT count(*) FROM moves"] * 10)
            finally:
                is_done.set()
        while not is_done.is_set():
            client.run("INSERT INTO moves VALUES (1, 1)")

    at_once(clients, work)
    exact = "SELECT seen = (SELECT count(*) FROM moves m WHERE m._commit < c._commit) FROM counts c"
    assert db.rows(exact) == [(True,)] * 10
