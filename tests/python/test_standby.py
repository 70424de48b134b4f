"""One writer at a time on a PostgreSQL catalog, whatever becomes of the last."""

import itertools
import signal
import threading
from contextlib import suppress

import pytest
from adbc_driver_manager import Error

from deployment import TOKEN
from harness import ANY_PORTS, DEADLINE_SECONDS, Client, Server, asofdb, wait_until

LEASE = ["--limit", "lease-time=3s"]
LEDGER = [
    "CREATE TABLE entries (id BIGINT, account BIGINT) WITH ('freshness' = '1 second')",
    """CREATE STATE TABLE counts PRIMARY KEY (account)
       WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum', 'freshness' = '1 second')
       AS SELECT account, 1 AS n FROM entries""",
]


class Load:
    """Four writers, each of which goes on until it is refused."""

    ids = itertools.count()

    def __init__(self, server: Server):
        self.acknowledged = []
        self.threads = [
            threading.Thread(target=self.write, args=[Client(server.url, server.bearer())]) for _ in range(4)
        ]
        for thread in self.threads:
            thread.start()
        wait_until(lambda: len(self.acknowledged) > 150, "writes are under way")

    def write(self, db: Client) -> None:
        with suppress(Error), db.adbc:
            for number in self.ids:
                db.run(f"INSERT INTO entries VALUES ({number}, {number % 7})")
                self.acknowledged.append(number)

    def join(self) -> list[int]:
        for thread in self.threads:
            thread.join(DEADLINE_SECONDS)
            assert not thread.is_alive()
        return self.acknowledged


def standing_by(deployment, name: str) -> Server:
    standby = deployment.server(name).launch("serve", "--standby", *LEASE, env=deployment.env)
    wait_until(lambda: "waiting for the lease" in standby.log.read_text(), "the standby waits")
    return standby


def check_holds(server: Server, acknowledged: list[int]) -> None:
    db = server.connect()
    stored = [number for (number,) in db.rows("SELECT id FROM entries")]
    assert set(acknowledged) <= set(stored)
    assert len(set(stored)) == len(stored) == db.value("SELECT sum(n) FROM counts")
    db.run("CALL system.publish()")
    asofdb("verify", "--data", server.data, "--token", TOKEN)


def test_a_standby_takes_over_from_a_writer_that_is_killed(deployment):
    writer = deployment.start("writer", *LEASE)
    writer.connect().run(*LEDGER)
    standby, load = standing_by(deployment, "standby"), Load(writer)
    [(moment, count)] = writer.connect().rows("AS OF now() SELECT CAST(now() AS VARCHAR), count(*) FROM entries")
    assert not (standby.data / "server.json").exists()
    writer.kill()
    check_holds(standby.listening(), load.join())
    assert standby.connect().value(f"AS OF '{moment}' SELECT count(*) FROM entries") == count


def test_a_frozen_writer_is_replaced_and_commits_nothing_when_it_wakes(deployment):
    writer, acknowledged = deployment.start("first", *LEASE), []
    writer.connect().run(*LEDGER)
    for name in ["second", "third"]:
        standby, load = standing_by(deployment, name), Load(writer)
        writer.process.send_signal(signal.SIGSTOP)
        db = standby.listening().connect()
        db.run("INSERT INTO entries SELECT -1 - max(id), 0 FROM entries", "CALL system.publish()")
        head = db.head()
        writer.process.send_signal(signal.SIGCONT)
        assert writer.process.wait(DEADLINE_SECONDS) == 1
        assert "no longer the writer" in writer.log.read_text()
        acknowledged += load.join()
        assert deployment.sql("SELECT last_commit FROM head") == [(head,)]
        check_holds(writer := standby, acknowledged)


def test_a_commit_fails_once_the_catalog_has_another_writer_whatever_the_lease_says(deployment):
    db = deployment.start("writer", "--limit", "lease-time=1h,heartbeat=1h").connect()
    db.run("CREATE TABLE t (id INT) WITH ('freshness' = '1 day')", "INSERT INTO t VALUES (1)")
    deployment.sql("UPDATE head SET serial = serial + 2")
    with pytest.raises(Error):
        db.run("INSERT INTO t VALUES (2)")
    assert deployment.sql("SELECT last_commit FROM head") == [(2,)]


def test_a_second_writer_is_refused_and_a_clean_stop_hands_over_at_once(deployment):
    writer = deployment.start("writer", *LEASE)
    second = asofdb("serve", "--data", deployment.folder / "second", *ANY_PORTS, env=deployment.env, status=1)
    assert "Another server writes to postgres://127.0.0.1" in second.stderr
    assert "hunter2" not in second.stderr + writer.log.read_text() + (writer.data / "catalog.url").read_text()
    standing_by(deployment, "leaves").stop()

    # Neither a restart nor a standby has to wait for such a lease to end.
    writer.kill()
    writer.start("serve", "--limit", "lease-time=1h", env=deployment.env).kill()
    writer.start("serve", "--limit", "lease-time=1h", env=deployment.env).connect().run(*LEDGER)
    standby = standing_by(deployment, "standby")
    writer.stop()
    assert standby.listening().connect().head() == len(LEDGER)


def test_writes_fail_while_postgres_is_away_and_come_back_with_it(deployment):
    writer = deployment.start("writer", *LEASE)
    db = writer.connect()
    db.run(*LEDGER)
    load = Load(writer)
    deployment.postgres.stop()
    acknowledged = load.join()
    assert writer.get("/healthz").status == 503
    assert db.value("SELECT count(*) FROM entries") >= len(acknowledged)
    wait_until(lambda: "not been able to renew" in writer.log.read_text(), "the lease has run out")
    deployment.postgres.start()
    wait_until(lambda: writer.get("/healthz").status == 200, "the writer is back")
    db.run("INSERT INTO entries VALUES (-1, 0)")
    check_holds(writer, [*acknowledged, -1])


def test_a_standby_drops_what_it_spilled_as_a_writer_since_no_erasure_reaches_it(deployment):
    deployment.start("writer", *LEASE)
    left = deployment.folder / "standby/spill/reads-1"
    left.parent.mkdir(parents=True)
    left.write_text("zelda")
    standing_by(deployment, "standby")
    wait_until(lambda: not left.exists(), "the spilled rows are gone")


def test_a_connection_that_goes_silent_is_replaced(deployment):
    db = deployment.start("writer", *LEASE).connect()
    db.run(*LEDGER)
    deployment.postgres.silence()
    with suppress(Error):
        db.run("CREATE TABLE other (id BIGINT)")
    db.run("INSERT INTO entries VALUES (1, 1)")
    assert db.rows("SELECT * FROM counts") == [(1, 1)]


def test_an_event_that_quotes_a_nul_is_skipped_as_on_sqlite(deployment):
    db = deployment.start("writer").connect()
    db.run(
        "CREATE TABLE t (k INT, v VARCHAR)",
        "CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT k, CAST(v AS INT) AS v FROM t",
    )
    db.run("INSERT INTO t VALUES (1, 'a' || chr(0)), (2, '7')", "CALL system.accept_skipped('s')")
    assert db.rows("SELECT * FROM s") == [(2, 7)]
    assert db.value("SELECT count(*) FROM system.skipped") == 1


@pytest.mark.parametrize("flag", ["--standby", "--read-only"])
def test_they_need_a_shared_catalog_and_warehouse(data, flag):
    assert "needs the writer's --catalog and --warehouse" in asofdb("serve", "--data", data, flag, status=1).stderr
