"""A data folder that an earlier version wrote gives the same answers. tests/fixtures/make.py says what is in it."""

import json
import sqlite3
import tarfile
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from adbc_driver_manager import Error

from harness import ROOT, Server, asofdb, rows
from readers import read_with_pypaimon

PAID = [("acme", Decimal("106.25")), ("birch", Decimal("150.50"))]
PAID_AT_CLOSE = [("acme", Decimal("60.00")), ("birch", Decimal("150.50"))]
ORDERED_AT = datetime(2020, 1, 15, 9, tzinfo=UTC)
ANSWERS = {
    "SELECT id, customer, amount, currency FROM payments ORDER BY id": [
        (1, "acme", Decimal("60.00"), None),
        (3, "birch", Decimal("150.50"), None),
        (4, "acme", Decimal("45.25"), "EUR"),
        (5, "acme", Decimal("1.00"), "CHF"),
    ],
    "SELECT id, _commit, _seq FROM payments VERSION AS OF 'close' ORDER BY id": [(1, 9, 0), (3, 9, 2)],
    "SELECT * FROM paid ORDER BY customer": PAID,
    "SELECT * FROM paid VERSION AS OF 'close' ORDER BY customer": PAID_AT_CLOSE,
    "SELECT amount FROM paid VERSION AS OF 12 WHERE customer = 'acme'": [(Decimal("105.25"),)],
    "SELECT amount, _kind FROM changes('paid', 9, 12)": [(Decimal("60.00"), "-U"), (Decimal("105.25"), "+U")],
    "SELECT * FROM large_payers ORDER BY customer": [("acme",), ("birch",)],
    "SELECT * FROM large_payers VERSION AS OF 'close'": [("birch",)],
    "SELECT product, quantity FROM moves ORDER BY _commit": [("bolt", -3), ("nut", 2)],
    "SELECT * FROM stock VERSION AS OF 7 ORDER BY product": [("bolt", 10), ("nut", 5)],
    "SELECT * FROM stock ORDER BY product": [("bolt", 7), ("nut", 7)],
    "SELECT id, city, ordered_at, sizes, is_urgent FROM shop.orders ORDER BY id": [
        (1, "Zürich", ORDERED_AT, [4, None], None),
        (2, None, None, [], None),
        (5_000_000_000, "Oslo", None, [7], True),
    ],
    "SELECT note, arrow_typeof(id) FROM shop.orders VERSION AS OF 16": [("Zürich", "Int32")],
    "SELECT * FROM shop.latest": [(1, [7])],
    "SELECT count(*), sum(id), sum(length(note)) FROM notes": [(300, 44_850, 1_200_000)],
    "SELECT name, commit FROM system.tags": [("close", 9)],
    "SELECT name, version FROM system.contracts ORDER BY version": [("payments-value", 1), ("payments-value", 2)],
    "SELECT table_name, row_count, reason, is_finished FROM system.erasures": [("payments", 1, "request 17", True)],
    "SELECT table_name, horizon FROM system.tables WHERE horizon > 0 ORDER BY 1": [("moves", 7), ("stock", 7)],
    "SELECT proposal_id, proposer, subject, status, decided_by, note FROM system.decision_log": [
        (1, "scout", "acme", "approved", "clerk", "checked")
    ],
    "SELECT sql, reproduced, changed_since, erased FROM evidence(1)": [
        ("SELECT amount FROM paid WHERE customer = 'acme'", True, True, False)
    ],
    "SELECT * FROM evidence_rows(1, 1)": [(Decimal("105.25"),)],
}


@pytest.fixture
def noted(data: Path) -> dict:
    """Unpacks the folder, and gives the hash and the tokens that were noted when it was made."""
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.gz") as archive:
        archive.extractall(data.parent, filter="data")
    return json.loads(data.with_name("noted.json").read_text())


@pytest.fixture
def server(data, noted):
    with Server(data) as server:
        yield server.start()


def assert_answers(db):
    assert {sql: db.rows(sql) for sql in ANSWERS} == ANSWERS


def test_its_unpublished_rows_are_read_as_they_are_stored(data, noted):
    # A server would soon publish them, since their freshness is long past.
    assert asofdb("verify", "--data", data).stdout.strip() == noted["hash"]
    assert list(data.glob("warehouse/staging/*"))
    with closing(sqlite3.connect(data / "catalog.db")) as catalog:
        assert catalog.execute("SELECT count(*) FROM tail").fetchone()[0] >= 3


def test_it_gives_its_answers_before_and_after_upkeep(server, db, noted):
    upgraded = asofdb("verify", "--data", server.data, "--expect", noted["hash"]).stdout
    commit = int(noted["hash"].partition(":")[0])
    assert db.rows(f"SELECT kind, tables FROM system.commits WHERE commit > {commit}") == [("upgrade", [])]
    assert_answers(db)
    with pytest.raises(Error, match="retired"):
        db.rows("SELECT * FROM stock VERSION AS OF 6")
    assert sorted(rows(read_with_pypaimon(db.about("paid", "location"), tag="close"))) == PAID_AT_CLOSE

    db.run("CALL system.compact()", "CALL system.expire_snapshots(older_than => now())")
    server.stop()
    assert asofdb("verify", "--data", server.data).stdout == upgraded
    db = server.start().connect()
    assert_answers(db)
    assert sorted(rows(read_with_pypaimon(db.about("paid", "location")))) == PAID


def test_its_principals_event_ids_and_contract_still_hold(server, db, noted):
    billing, scout = (server.connect(server.bearer(noted["tokens"][name])) for name in ("billing", "scout"))
    last = db.last_write()
    # One that was published, one that was erased, and one of the tail.
    billing.run("INSERT INTO payments VALUES (4, 'acme', 45.25, 'EUR'), (2, 'x', 0, 'EUR'), (5, 'acme', 1.00, 'CHF')")
    assert db.last_write() == last
    with pytest.raises(Error, match="other values"):
        billing.run("INSERT INTO payments VALUES (4, 'acme', 0.01, 'EUR')")
    billing.run("INSERT INTO payments (id, customer, amount) VALUES (6, 'cedar', 9.99)")
    assert db.rows("SELECT currency, _commit FROM payments WHERE id = 6") == [("EUR", last + 1)]
    assert scout.rows("SELECT * FROM paid ORDER BY customer") == [*PAID, ("cedar", Decimal("9.99"))]
    with pytest.raises(Error, match=r"NOT_FOUND|UNAUTHORIZED"):
        scout.rows("SELECT * FROM payments")
    assert scout.value("CALL system.propose(kind => 'refund', subject => 'cedar')") == 2
    # The stored approval came before acme's last payment.
    with pytest.raises(Error, match="has changed since the approval"):
        db.run("CALL system.carry_out(1)")
    db.run("CALL system.approve(1, accept_changed => true)")
    db.run("CALL system.carry_out(1)", "CALL system.erase('payments', 'id = 3', 'request 18')")
    assert db.rows("SELECT * FROM paid VERSION AS OF 'close'") == PAID_AT_CLOSE[:1]
    server.stop()
    asofdb("verify", "--data", server.data, "--expect", noted["hash"])
