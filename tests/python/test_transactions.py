"""Transactions that stay open, with autocommit off, over both protocols."""

import psycopg
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from adbc_driver_manager import Error

from harness import INLINE_BYTES_MAX, Server, wait_until
from postgres_client import connect, refusal
from traces import traces

TABLES = [
    "CREATE TABLE moves (sku VARCHAR, qty BIGINT)",
    "CREATE TABLE orders (sku VARCHAR)",
    "CREATE MATERIALIZED VIEW stock AS SELECT sku, sum(qty) AS qty FROM moves GROUP BY sku",
    "INSERT INTO moves VALUES ('bolt', 5), ('hinge', 1)",
]


class Own:
    """A connection with its driver's default, which is autocommit off."""

    def __init__(self, server: Server, protocol: str, user: str = "admin", token: str | None = None):
        self.is_flight = protocol == "flight"
        self.connect = lambda: (
            dbapi.connect(server.url, db_kwargs=server.bearer(token))
            if self.is_flight
            else connect(server, user, token, autocommit=False)
        )
        self.connection = self.connect()

    def commit(self) -> None:
        self.connection.commit()

    def rollback(self) -> None:
        self.connection.rollback()

    def go_on_after_a_failed_commit(self) -> None:
        """ADBC cannot use such a connection again."""
        if self.is_flight:
            self.connection.close()
            self.connection = self.connect()

    def run(self, sql: str) -> list[tuple]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def refusal(self, sql: str | None = None) -> str:
        """Of a statement, or else of the commit."""
        with pytest.raises((Error, psycopg.Error)) as caught:
            self.run(sql) if sql else self.commit()
        return f"{caught.value.sqlstate} {caught.value}"


@pytest.fixture(params=["flight", "postgres"])
def protocol(request):
    return request.param


@pytest.fixture
def own(server, db, protocol):
    db.run(*TABLES)
    own = Own(server, protocol)
    yield own
    own.connection.close()


def test_its_writes_are_one_commit_or_none(own, db):
    before = db.head()
    for end in [own.rollback, own.commit]:
        own.run("CREATE TABLE notes (n INT)")
        for number in range(3):
            own.run(f"INSERT INTO notes VALUES ({number})")
            own.run("INSERT INTO orders VALUES ('bolt')")
            own.run("INSERT INTO orders SELECT sku FROM stock WHERE qty = 1")
        assert db.head() == before
        end()
    assert db.head() == before + 1
    assert db.rows("SELECT sku FROM orders ORDER BY _seq") == [("bolt",), ("hinge",)] * 3
    assert own.run("SELECT sum(n) FROM notes") == [(3,)]
    db.rows("CALL system.verify()")


def test_until_it_writes_each_statement_reads_the_latest_commit(own, db):
    count = "SELECT count(*) FROM moves"
    assert own.run(count) == [(2,)]
    db.run("INSERT INTO moves VALUES ('bolt', 1)")
    assert own.run(count) == [(3,)]
    own.run("INSERT INTO orders VALUES ('bolt')")
    db.run("INSERT INTO moves VALUES ('bolt', 1)")
    own.commit()
    own.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    db.run("INSERT INTO moves VALUES ('bolt', 1)")
    assert own.run(count) == [(4,)]
    own.commit()
    assert own.run(count) == [(5,)]


@pytest.mark.parametrize(("other", "conflicts"), [("bolt", True), ("hinge", False)])
def test_the_commit_fails_if_a_row_that_it_read_has_changed(own, db, other, conflicts):
    own.run("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
    assert own.run("SELECT qty FROM stock WHERE sku = 'bolt'") == [(5,)]
    own.run("INSERT INTO moves VALUES ('bolt', -5)")
    db.run(f"INSERT INTO moves VALUES ('{other}', -1)")
    if conflicts:
        message = own.refusal()
        assert "Aborted" in message if own.is_flight else message.startswith("40001")
        own.go_on_after_a_failed_commit()
    else:
        own.commit()
    assert own.run("SELECT qty FROM stock WHERE sku = 'bolt'") == [(4 if conflicts else 0,)]


def test_reading_what_it_wrote_is_refused(own):
    own.run("INSERT INTO moves VALUES ('bolt', 1)")
    assert own.run("SELECT count(*) FROM orders") == [(0,)]
    assert "would miss its own write" in own.refusal("SELECT * FROM stock")


def test_after_a_write_has_failed_nothing_is_committed(own, db):
    own.run("INSERT INTO orders VALUES ('bolt')")
    own.refusal("INSERT INTO moves VALUES ('bolt', 'many')")
    assert "has failed" in own.refusal("INSERT INTO orders VALUES ('hinge')")
    own.refusal() if own.is_flight else own.commit()
    own.go_on_after_a_failed_commit()
    own.run("INSERT INTO orders VALUES ('washer')")
    own.commit()
    assert db.rows("SELECT sku FROM orders") == [("washer",)]


def test_a_savepoint_undoes_what_came_after_it(own, db):
    for sql in [
        "SAVEPOINT first",
        "INSERT INTO orders VALUES ('a')",
        "ROLLBACK TO first",
        "INSERT INTO orders VALUES ('b')",
    ]:
        own.run(sql)
    for sql in ["SAVEPOINT second", "INSERT INTO orders VALUES ('c')", "CREATE TABLE notes (n INT)"]:
        own.run(sql)
    own.refusal("INSERT INTO notes VALUES ('x')")
    for sql in ["ROLLBACK TO SAVEPOINT second", "RELEASE first", "INSERT INTO orders VALUES ('d')"]:
        own.run(sql)
    own.commit()
    assert db.rows("SELECT sku, _seq FROM orders ORDER BY 2") == [("b", 0), ("d", 1)]
    assert db.rows("SELECT * FROM system.tables WHERE table_name = 'notes'") == []


def test_a_setting_follows_its_transaction(own):
    for sql, end, zone in [
        ("SET TIME ZONE 'Asia/Tokyo'", own.rollback, "UTC"),
        ("SET TIME ZONE 'Europe/Oslo'", own.commit, "Europe/Oslo"),
        ("SET LOCAL time_zone = 'Asia/Tokyo'", own.commit, "Europe/Oslo"),
    ]:
        own.run(sql)
        assert own.run("SHOW time_zone")[0][0] in sql
        end()
        assert own.run("SHOW time_zone") == [(zone,)]


def test_the_trail_takes_effect_at_once_and_what_cannot_be_undone_is_refused(own, db):
    [(proposal,)] = own.run("CALL system.propose('fix', 'bolt', evidence => [])")
    own.rollback()
    assert db.value(f"SELECT status FROM system.decision_log WHERE proposal_id = {proposal}") == "open"
    own.run("INSERT INTO orders VALUES ('bolt')")
    assert "COMMIT first" in own.refusal(f"CALL system.withdraw({proposal})")
    for sql in [
        "CALL system.erase('moves', 'true', 'asked')",
        "CALL system.create_tag('t')",
        "ALTER PERSON admin ROTATE TOKEN",
    ]:
        own.rollback()
        assert "Turn autocommit on" in own.refusal(sql)
    own.rollback()
    own.run("SET TRANSACTION READ ONLY")
    assert "READ ONLY" in own.refusal("INSERT INTO orders VALUES ('bolt')")


def test_a_proposal_is_carried_out_with_its_writes_or_not_at_all(server, own, db):
    agent = server.connect(server.bearer(db.value("CREATE AGENT scout")))
    db.run("GRANT SELECT ON stock TO scout")
    agent.rows("FROM stock")
    proposal = agent.value("CALL system.propose('order', 'bolt')")
    db.run(f"CALL system.approve({proposal})")
    for end in [own.rollback, own.commit]:
        own.run("INSERT INTO orders VALUES ('bolt')")
        own.run(f"CALL system.carry_out({proposal})")
        end()
    assert db.rows("SELECT _commit FROM orders") == db.rows("SELECT carried_out_commit FROM system.decision_log")


def test_only_a_pinned_one_times_out(data, protocol):
    with Server(data) as server:
        db = server.start("serve", "--limit", "transaction-idle=2s").connect()
        db.run(*TABLES)
        reader, writer = Own(server, protocol), Own(server, protocol)
        reader.run("SELECT count(*) FROM orders")
        writer.run(f"INSERT INTO orders VALUES (repeat('x', {2 * INLINE_BYTES_MAX}))")
        db.run("INSERT INTO orders VALUES ('bolt')")
        wait_until(lambda: not db.rows("SELECT * FROM system.queries WHERE kind = 'transaction'"), "it has ended")
        wait_until(lambda: not list((data / "warehouse/staging").iterdir()), "its file is gone")
        assert "transaction-idle" in writer.refusal()
        assert reader.run("SELECT sku FROM orders") == [("bolt",)]
        for own in [reader, writer]:
            own.connection.close()


def test_a_lost_right_or_an_erasure_ends_it(server, own, db, protocol):
    token = db.value("CREATE MODULE desk")
    db.run("GRANT INSERT ON orders TO desk", "INSERT INTO moves VALUES ('Ingeborg', 1)")
    desk = Own(server, protocol, "desk", token)
    desk.run("INSERT INTO orders VALUES ('bolt')")
    db.run("REVOKE INSERT ON orders FROM desk")
    assert "lost a right" in desk.refusal()
    desk.connection.close()
    own.run("INSERT INTO orders SELECT sku FROM moves, generate_series(1, 200000)")
    own.run("SAVEPOINT staged")
    db.run("CALL system.erase('moves', 'sku = ''Ingeborg''', 'asked')")
    assert traces(server.data, "Ingeborg") == []
    assert "erased" in own.refusal()
    assert db.rows("FROM orders") == []


def test_a_crash_leaves_nothing_and_the_client_is_told(server, own):
    own.run("INSERT INTO orders VALUES ('bolt')")
    server.kill()
    assert server.start().connect().rows("FROM orders") == []
    own.refusal()


def test_an_ingest_and_a_copy_are_part_of_it(own, db):
    for end in [own.rollback, own.commit]:
        with own.connection.cursor() as cursor:
            if own.is_flight:
                cursor.adbc_ingest("orders", pa.table({"sku": ["bolt"]}), "append")
            else:
                with cursor.copy("COPY orders FROM STDIN") as copy:
                    copy.write("bolt\n")
        assert db.rows("FROM orders") == []
        end()
    assert db.rows("SELECT sku FROM orders") == [("bolt",)]


def test_any_error_fails_one_by_postgresqls_protocol(pg):
    pg.execute("CREATE TABLE t (n INT); BEGIN; INSERT INTO t VALUES (1)")
    assert [refusal(pg, sql)[0] for sql in ["SELEC", "SELECT 1"]] == ["42601", "25P02"]
    assert pg.execute("COMMIT").statusmessage == "ROLLBACK"
    assert pg.execute("SELECT count(*) FROM t").fetchall() == [(0,)]


def test_a_savepoint_keeps_the_settings(own):
    for sql in ["SAVEPOINT before", "SET as_of = 1", "ROLLBACK TO before"]:
        own.run(sql)
    own.commit()
    assert own.run("SELECT count(*) FROM stock") == [(2,)]


def test_a_misspelt_write_fails_the_others(own):
    own.run("INSERT INTO orders VALUES ('bolt')")
    own.refusal("INSERT INTO orders VALUSE ('hinge')")
    assert "has failed" in own.refusal("INSERT INTO orders VALUES ('hinge')")
