"""Read-only replicas. The files in tests/slt are also run against one."""

import signal
import threading
from random import Random

import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from harness import ANY_PORTS, asofdb, wait_until
from traces import traces

QUICK = ["--limit", "grace-period=1s,heartbeat=200ms"]
SHRUNK = {"ASOFDB_TEST_SHRINK_LIMITS": "1"}
SHOP = [
    "CREATE TABLE orders (id BIGINT, who VARCHAR, n INT) WITH ('freshness' = '1 second')",
    """CREATE STATE TABLE totals PRIMARY KEY (who)
       WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum', 'freshness' = '1 second')
       AS SELECT who, n FROM orders""",
]
QUESTIONS = [
    "SELECT count(*), sum(id), sum(n), max(_commit) FROM orders",
    "SELECT * FROM totals ORDER BY who",
    "SELECT n FROM totals WHERE who = 'p3'",
    "SELECT count(*), sum(n) FROM changes('totals')",
    "SELECT sum(t.n) FROM orders o JOIN totals VERSION AS OF o._commit AS t ON t.who = o.who",
]


@pytest.fixture
def pair(deployment):
    writer = deployment.start("writer", *QUICK, **SHRUNK)
    writer.connect().run(*SHOP)
    return writer, deployment.start("replica", "--read-only", **SHRUNK)


@pytest.mark.parametrize("place", ["s3", "folder"])
def test_it_gives_the_writers_answers_under_writes_and_upkeep(deployment, place):
    env = SHRUNK | ({"ASOFDB_WAREHOUSE": str(deployment.folder / "shared")} if place == "folder" else {})
    writer = deployment.start("writer", *QUICK, **env)
    db, random = writer.connect(), Random(0)
    db.run(*SHOP)
    upkeep = ["compact('orders')", "compact('totals')", "publish()", "expire_snapshots('orders')"]

    def write(db):
        for step in range(160):
            values = ", ".join(f"({step}, 'p{random.randrange(9)}', {n})" for n in range(random.choice([1, 2, 40])))
            db.run(f"INSERT INTO orders (id, who, n) VALUES {values}")
            if step % 10 == 9:
                db.run(f"CALL system.{upkeep[step // 10 % 4]}")
            if step == 50:
                db.run("ALTER TABLE orders ADD COLUMN note VARCHAR")
            if step == 100:
                db.run(SHOP[1].replace("CREATE", "CREATE OR REPLACE").replace("who, n FROM", "who, n * 2 AS n FROM"))

    writing, points = threading.Thread(target=write, args=[writer.connect()]), Random(1)
    writing.start()
    replica = deployment.start("replica", "--read-only", **env).connect()
    while writing.is_alive():
        head = db.head()
        for commit in [head, points.randint(2, head)]:
            for sql in (f"AS OF VERSION {commit} {question}" for question in QUESTIONS):
                assert replica.rows(sql) == db.rows(sql), sql
    assert db.value("SELECT max(id) FROM orders") == 159
    assert [replica.rows(sql) for sql in QUESTIONS] == [db.rows(sql) for sql in QUESTIONS]


def test_it_sees_every_acknowledged_commit_and_waits_for_a_time(pair):
    db, replica = (server.connect() for server in pair)
    for number in range(1, 21):
        db.run(f"INSERT INTO orders VALUES ({number}, 'anna', 1)")
        assert replica.value("SELECT n FROM totals WHERE who = 'anna'") == number
    [(moment, count)] = replica.rows("AS OF now() SELECT CAST(now() AS VARCHAR), count(*) FROM orders")
    db.run("INSERT INTO orders VALUES (21, 'anna', 1)")
    assert db.value(f"AS OF '{moment}' SELECT count(*) FROM orders") == count == 20
    with pytest.raises(Error, match="is in the future"):
        replica.run(f"AS OF VERSION {db.head() + 1} SELECT 1")


def test_with_no_writer_it_answers_for_the_present_and_not_for_a_time_that_is_still_open(deployment):
    writer = deployment.start("writer")
    writer.connect().run(*SHOP, "INSERT INTO orders VALUES (1, 'anna', 1)")
    writer.kill()
    server = deployment.start("replica", "--read-only", "--limit", "lease-time=3s")
    replica = server.connect()
    assert replica.rows("SELECT * FROM totals") == [("anna", 1)]
    with pytest.raises(Error, match="No writer has yet confirmed"):
        replica.rows("AS OF now() SELECT * FROM totals")
    deployment.postgres.stop()
    with pytest.raises(Error, match=r"catalog"):
        replica.rows("SELECT * FROM totals")
    assert server.get("/healthz").status == 503
    deployment.postgres.start()
    wait_until(lambda: server.get("/healthz").status == 200, "the replica is back")
    assert replica.rows("SELECT * FROM totals") == [("anna", 1)]


def test_writes_and_agents_are_sent_to_the_writer_and_rights_hold(deployment, pair):
    writer, server = pair
    db, replica = writer.connect(), server.connect()
    agent, person = db.value("CREATE AGENT scout"), db.value("CREATE PERSON anna")
    db.run("GRANT SELECT ON totals TO scout", "GRANT SELECT ON totals TO anna")
    head, sent_on = replica.head(), f"read-only replica.* Connect to the writer, at {writer.url}"
    for sql in ["INSERT INTO orders VALUES (1, 'a', 1)", "CREATE TABLE t (a INT)", "CALL system.publish()"]:
        with pytest.raises(Error, match=sent_on):
            replica.run(sql)
    with pytest.raises(Error, match=sent_on):
        replica.ingest("orders", pa.table({"id": [1]}))
    with pytest.raises(Error, match=f"cannot record an agent's reads. Connect to the writer, at {writer.url}"):
        server.connect(server.bearer(agent)).rows("SELECT * FROM totals")
    assert server.get("/metrics", agent).status == 403
    assert db.head() == head

    anna = server.connect(server.bearer(person))
    assert anna.rows("SELECT * FROM totals") == []
    with pytest.raises(Error, match="has a right to"):
        anna.rows("SELECT * FROM orders")
    db.run("REVOKE SELECT ON totals FROM anna")
    with pytest.raises(Error):
        anna.rows("SELECT * FROM totals")


def test_an_erasure_returns_only_once_the_replica_has_nothing_left(pair):
    writer, server = pair
    db, replica = writer.connect(), server.connect()
    db.run("INSERT INTO orders VALUES (1, 'zelda-erased', 1), (2, 'bo', 2)", "CALL system.publish()")
    assert replica.rows("SELECT who FROM orders WHERE id = 1") == [("zelda-erased",)]
    assert replica.rows("SELECT who FROM totals ORDER BY 1") == [("bo",), ("zelda-erased",)]
    assert traces(server.data, "zelda-erased")
    db.run("CALL system.erase(register => 'orders', predicate => 'id = 1', reason => 'asked')")
    assert traces(server.data, "zelda-erased") == []
    assert replica.rows("SELECT * FROM totals") == [("bo", 2)]


def test_the_writer_keeps_the_files_that_a_replica_may_read_until_its_pin_runs_out(deployment):
    db = deployment.start("writer", *QUICK, **SHRUNK).connect()
    db.run("CREATE TABLE t (id BIGINT) WITH ('freshness' = '1 day')", "INSERT INTO t SELECT * FROM range(1000)")
    server = deployment.start("replica", "--read-only", "--limit", "lease-time=1h")
    server.process.send_signal(signal.SIGSTOP)
    staged = deployment.objects("staging")
    assert staged
    db.run("CALL system.publish()")
    for _ in range(2):
        serial = deployment.sql("SELECT serial FROM head")[0][0]
        wait_until(lambda s=serial: deployment.sql("SELECT serial FROM head")[0][0] > s + 8, "upkeep has had its turn")
    assert deployment.objects("staging") == staged
    deployment.sql("UPDATE replicas SET ends_at = now()")
    wait_until(lambda: not deployment.objects("staging"), "the staged files are gone")
    server.process.send_signal(signal.SIGCONT)
    assert server.connect().value("SELECT sum(id) FROM t") == 499_500


def test_a_subscription_follows_the_writer(pair):
    writer, server = pair
    db = writer.connect()
    last = db.head() + 2
    command = ["sql", "--url", server.url, "--token", server.token, "--format", "csv", "-c"]
    done = []
    subscription = f"SUBSCRIBE SELECT id FROM changes('orders', 0, {last})"
    reading = threading.Thread(target=lambda: done.append(asofdb(*command, subscription).stdout))
    reading.start()
    replica = server.connect()
    wait_until(lambda: replica.value("SELECT count(*) FROM system.queries WHERE sql LIKE 'SUBSCRIBE%'"), "it has begun")
    db.run("INSERT INTO orders VALUES (1, 'a', 1)", "INSERT INTO orders VALUES (2, 'a', 1)")
    reading.join()
    assert done == ["id\n1\n2\n"]


def test_it_does_not_create_a_catalog(deployment):
    command = ["serve", "--read-only", "--data", deployment.folder / "replica", *ANY_PORTS]
    assert "Start the writer first" in asofdb(*command, env=deployment.env, status=1).stderr
    assert deployment.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(0,)]
