"""A source is followed with no gap or repeat, whatever fails. `ASOFDB_SOURCE_KILLS` counts the kills."""

import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deployment import Relay
from harness import wait_until
from origin import IN_URL, PASSWORD, Cluster, Origin, catch_up, catch_up_in_the_end, copied_again, refusal

COUNTER = "CREATE TABLE t (id SERIAL PRIMARY KEY, n INT); INSERT INTO t (n) VALUES (0)"
BALANCES = {"pgbench_accounts": "abalance", "pgbench_tellers": "tbalance", "pgbench_branches": "bbalance"}


def pgbench(origin: Origin, *arguments: str) -> subprocess.Popen:
    command = [origin.cluster.programs / "pgbench", *arguments, origin.url(IN_URL)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def test_the_books_balance_at_every_commit_while_either_side_is_killed(server):
    choose, kills = random.Random(1), int(os.environ.get("ASOFDB_SOURCE_KILLS", "6"))
    with Cluster() as cluster:
        origin = Origin(cluster)
        assert pgbench(origin, "--initialize").wait() == 0
        load = ("--no-vacuum", "--client=2", "--rate=100", "--time=3600")
        bench = pgbench(origin, *load)
        try:
            server.connect().run(
                f"CREATE SOURCE erp FROM POSTGRES '{origin.url()}' WITH ('register-only' = 'pgbench_history')"
            )
            for kill in range(kills):
                # The first two come during the first copy.
                if kill == 2:
                    catch_up_in_the_end(server.connect())
                time.sleep(choose.uniform(0.1, 1.5))
                if kill % 2 == 0:
                    server.kill()
                    server.start()
                else:
                    cluster.stop(signal.SIGQUIT)
                    bench.wait()
                    cluster.start()
                    bench = pgbench(origin, *load)
        finally:
            bench.terminate()
            bench.wait()
        db = server.connect()
        catch_up_in_the_end(db)
        columns = {
            "pgbench_accounts": "aid, abalance",
            "pgbench_tellers": "tid, tbalance",
            "pgbench_branches": "bid, bbalance",
        }
        for table, names in columns.items():
            assert db.rows(f"SELECT {names} FROM erp.{table} ORDER BY 1") == origin.rows(
                f"SELECT {names} FROM {table} ORDER BY 1"
            )
        history = "SELECT tid, aid, delta, mtime FROM {} ORDER BY 4, 1, 2, 3"
        assert db.rows(history.format("erp_events.pgbench_history")) == origin.rows(history.format("pgbench_history"))

    # From the copy on, each commit moves every balance by the amount of its one line of history.
    moves = [
        f"""SELECT _commit, sum(CASE WHEN _kind IN ('+I', '+U') THEN {balance} ELSE -{balance} END) AS moved
            FROM changes('erp.{table}') GROUP BY 1"""
        for table, balance in BALANCES.items()
    ]
    copy = db.value("SELECT min(_commit) FROM erp_events.pgbench_accounts")
    lines = f"SELECT greatest(_commit, {copy}), sum(delta) AS moved FROM erp_events.pgbench_history GROUP BY 1"
    all_moves = [db.rows(f"SELECT * FROM ({sql}) WHERE moved <> 0 ORDER BY 1") for sql in [lines, *moves]]
    assert len(all_moves[0]) > kills
    assert all(own == all_moves[0] for own in all_moves)
    assert (
        db.value(
            f"""SELECT max(n) FROM (SELECT count(*) AS n FROM erp_events.pgbench_history
                WHERE _commit > {copy} GROUP BY _commit)"""
        )
        == 1
    )
    sums = ", ".join(f"(SELECT sum({balance}) FROM erp.{table})" for table, balance in BALANCES.items())
    for commit in [copy, *choose.sample(range(copy, db.head() + 1), 5)]:
        [row] = db.rows(
            f"AS OF VERSION {commit} SELECT {sums}, (SELECT coalesce(sum(delta), 0) FROM erp_events.pgbench_history)"
        )
        assert len(set(row)) == 1
    print(f"{kills} kills, {len(all_moves[0])} commits")
    db.rows("CALL system.verify()")


def test_it_goes_on_after_the_network_drops_and_lets_the_source_stop(db):
    with Cluster() as cluster:
        origin, relay = Origin(cluster), Relay(cluster.port)
        origin.run(COUNTER)
        db.run(f"CREATE SOURCE erp FROM POSTGRES '{origin.url(port=relay.port)}'")
        catch_up(db)
        relay.stop()
        origin.run("INSERT INTO t (n) VALUES (1)")
        assert "Cannot reach" in refusal(db, "CALL system.await_source('erp')")
        assert db.value("SELECT state FROM system.sources") == "failing"
        assert "KEEP SLOT" in refusal(db, "DROP SOURCE erp")
        relay.start()
        wait_until(lambda: db.value("SELECT count(*) FROM erp.t") == 2, "it has gone on by itself")
        db.run(f"ALTER SOURCE erp SET ('url' = '{origin.url()}')")
        relay.stop()
        catch_up_in_the_end(db)
        cluster.stop()
        cluster.start()
        origin.run("INSERT INTO t (n) VALUES (2)")
        catch_up_in_the_end(db)
        origin.assert_followed(db, "t")
        assert (copied_again(db, "t"), db.value("SELECT error FROM system.sources")) == ([], None)


def test_a_lost_slot_is_an_error_with_a_way_out(origin, db):
    origin.run(COUNTER)
    origin.follow(db)
    [slot] = origin.slots()
    for loss in [f"SELECT pg_drop_replication_slot('{slot}')", f"DROP PUBLICATION {slot}"]:
        db.run("ALTER SOURCE erp PAUSE")
        wait_until(
            lambda: not origin.rows(f"SELECT FROM pg_replication_slots WHERE slot_name = '{slot}' AND active"),
            "it has left",
        )
        origin.run(loss, "INSERT INTO t (n) VALUES (1)", "DELETE FROM t WHERE id = (SELECT min(id) FROM t)")
        db.run("ALTER SOURCE erp RESUME")
        assert "ALTER SOURCE erp COPY AGAIN" in refusal(db, "CALL system.await_source('erp')")
        db.run("ALTER SOURCE erp COPY AGAIN")
        origin.assert_followed(db, "t")


@pytest.mark.parametrize("loses_a_transaction", [True, False])
def test_a_source_that_is_restored_with_its_slot_is_not_taken_for_the_same(db, loses_a_transaction):
    with Cluster() as cluster:
        origin, data, kept = Origin(cluster), cluster.folder / "data", cluster.folder / "kept"
        origin.run(COUNTER, "CREATE TABLE other (n INT)")
        origin.follow(db, "FOR TABLES (t)")
        origin.run("INSERT INTO t (n) VALUES (1)")
        catch_up(db)
        cluster.stop()
        subprocess.run(["cp", "-a", data, kept], check=True)
        cluster.start()
        origin.run("INSERT INTO t (n) VALUES (2)" if loses_a_transaction else "SELECT")
        origin.run("INSERT INTO other SELECT generate_series(1, 1000)")
        [(end,)] = origin.rows("SELECT pg_current_wal_flush_lsn()::text")
        passed = f"SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn >= '{end}'"
        wait_until(lambda: origin.rows(passed), "all is confirmed")
        db.run("ALTER SOURCE erp PAUSE")
        cluster.stop()
        shutil.rmtree(data)
        kept.rename(data)
        cluster.start()
        origin.run("INSERT INTO t (n) VALUES (3)", "INSERT INTO other SELECT generate_series(1, 9000)")
        db.run("ALTER SOURCE erp RESUME")
        if loses_a_transaction:
            assert "had been restored" in refusal(db, "CALL system.await_source('erp')")
            db.run("ALTER SOURCE erp COPY AGAIN")
        origin.assert_followed(db, "t")


def test_a_copy_gives_way_to_a_migration(db):
    with Cluster() as cluster:
        origin = Origin(cluster)
        origin.run(COUNTER, "INSERT INTO t (n) SELECT generate_series(1, 1500000)")
        db.run(f"CREATE SOURCE erp FROM POSTGRES '{origin.url()}'")
        copying = "SELECT pid FROM pg_stat_progress_copy"
        wait_until(lambda: origin.rows(copying), "the copy runs")
        [(sender,)] = origin.rows(copying)
        # It holds its lock, and gets no further.
        os.kill(sender, signal.SIGSTOP)
        with origin.connect() as migration:
            migration.pgconn.send_query(b"TRUNCATE t")
            errors = "SELECT error FROM system.sources"
            try:
                wait_until(lambda: "gave way" in (db.value(errors) or ""), "it has given way")
            finally:
                os.kill(sender, signal.SIGCONT)
            while migration.pgconn.get_result():
                pass
        catch_up_in_the_end(db)
        assert db.rows("FROM erp.t") == []


def test_a_standby_takes_over_with_the_password_from_its_environment(origin, deployment):
    origin.run(COUNTER)
    flags, secret = ("--limit", "lease-time=2s"), {"ASOFDB_SECRET_ERP": PASSWORD}
    writer = deployment.start("writer", *flags, **secret)
    standby = deployment.server("standby").launch("serve", "--standby", *flags, env=deployment.env | secret)
    db = writer.connect()
    db.run(f"CREATE SOURCE erp FROM POSTGRES '{origin.url(None)}' WITH ('password-env' = 'ASOFDB_SECRET_ERP')")
    catch_up(db)
    replica = deployment.start("replica", "--read-only").connect()
    for number in range(40):
        origin.run(f"INSERT INTO t (n) VALUES ({number})")
        if number == 20:
            writer.kill()
    db = standby.listening().connect()
    catch_up_in_the_end(db)
    assert db.rows("SELECT count(*), count(DISTINCT _commit) FROM erp_events.t") == [(41, 41)]
    origin.run("ALTER TABLE t ADD paid BOOLEAN DEFAULT true")
    origin.assert_followed(db, "t")
    assert replica.rows("FROM erp.t ORDER BY id") == db.rows("FROM erp.t ORDER BY id")
    assert "is not known" in refusal(replica, f"FROM erp.t VERSION AS OF {db.head() - 1}")


def test_a_change_that_is_sent_before_the_source_shows_it_needs_no_copy(db):
    with Cluster(synchronous_standby_names="absent", synchronous_commit="local") as cluster:
        origin = Origin(cluster)
        origin.run("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)")
        origin.follow(db)
        with origin.connect() as held, ThreadPoolExecutor() as pool:
            # Its commit is in the log, and stays invisible while it waits for a standby.
            held.execute("SET synchronous_commit = on")
            done = pool.submit(held.execute, "ALTER TABLE t ADD extra TEXT; UPDATE t SET extra = 'new'")
            asked = "SELECT FROM pg_stat_activity WHERE query ~ '^SELECT count.*pg_locks'"
            try:
                wait_until(lambda: origin.rows(asked), "the follower waits")
            finally:
                held.cancel()
            done.result()
        origin.assert_followed(db, "t")
        assert copied_again(db, "t") == []
