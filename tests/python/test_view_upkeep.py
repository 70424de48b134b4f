"""Materialized views through verify, rebuild, backups, replicas and crashes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count

import pyarrow.parquet as pq
import pytest
from adbc_driver_manager import Error

from harness import Server, asofdb, wait_until
from test_backup import back_up, check_sound, restored
from test_erase import erase
from test_retention import retire
from test_subscribe import messages, read_through
from test_verify import flip, problems
from test_view_readers import check_published
from test_view_removal import CROWD, HER_EVENTS, HERS, NAME, NOTE, all_traces
from test_view_table import MORE, SHARE, SHRUNK, VIEWS, changes, check_latest, check_views, create, open_shop, writes


@pytest.mark.parametrize("damage", [flip, lambda path: path.unlink()], ids=["flipped", "removed"])
def test_damage_to_a_steps_file_is_found_and_mended(server, db, damage):
    views = {name: VIEWS[name] for name in ("totals", "joined", "best", "nested")}
    open_shop(db, views).run("CALL system.publish()")
    server.stop()
    steps = [path for path in server.data.glob("warehouse/history/*") if "entry" in str(pq.read_schema(path).names)]
    assert len(steps) >= len(views)
    for path in steps:
        damage(path)
    told = asofdb("verify", "--data", server.data, status=1).stderr
    assert [path.name for path in steps if path.name not in told] == []

    db = server.start().connect()
    db.run(MORE)
    for name in views:
        with pytest.raises(Error, match=r"system\.rebuild"):
            db.rows(f"FROM {name}")
    assert set(db.value("CALL system.rebuild()")) == set(views)
    check_views(db, writes(db)[2::2], views)
    assert problems(db) == []


def test_a_backup_goes_on_where_the_original_stood(data, tmp_path):
    copy = tmp_path / "copy"
    with Server(data) as server:
        db = open_shop(server.start(env=SHRUNK).connect())
        db.run(*HER_EVENTS, CROWD, "CALL system.publish()")
        back_up(server, copy)
        assert all_traces(copy, NAME)
        for register in ("pay", "moves"):
            erase(db, register, HERS)
        head = back_up(server, copy).head
    check_sound(copy, head)
    assert all_traces(copy, NAME, NOTE) == []
    with restored(copy, server.token) as db:
        db.run(MORE)
        check_views(db, [writes(db)[2], db.head()])


def test_a_backup_holds_the_base(server, db, tmp_path):
    views = {name: VIEWS[name] for name in ("totals", "by_note", "overall", "nested")}
    retire(open_shop(db, views), "pay", db.head())
    check_sound(tmp_path / "copy", back_up(server, tmp_path / "copy").head)
    with restored(tmp_path / "copy", server.token) as db:
        db.run(*(f"CALL system.rebuild('{name}')" for name in views))
        check_latest(db, views)


def test_a_replica_follows_writes_replacements_failures_and_erasures(deployment):
    db = open_shop(deployment.start("writer", "--limit", "heartbeat=200ms", **SHRUNK).connect(), {})
    first, later = ({name: VIEWS[name] for name in list(VIEWS)[start::2]} for start in (0, 1))
    db.run(*create(first), "CALL system.publish()")
    server = deployment.start("replica", "--read-only", **SHRUNK)
    replica = server.connect()
    db.run(*create(later), SHARE)
    check_latest(replica)
    with closing(messages(server, f"SUBSCRIBE {changes('joined', db.head())}")) as stream:
        db.run(MORE)
        head = db.head()
        assert read_through(stream, head)[0] == db.rows(changes("joined", head - 1))

    db.run(*HER_EVENTS, CROWD, f"INSERT INTO pay VALUES ('{NAME}', NULL, -7)", "CALL system.publish()")
    with pytest.raises(Error, match="zero"):
        replica.rows("FROM share")
    check_views(replica)
    for register in ("pay", "moves"):
        erase(db, register, HERS)
    assert all_traces(server.data, NAME, NOTE) == all_traces(deployment.download(), NAME, NOTE) == []
    assert replica.rows("SELECT part FROM share WHERE customer = 'ben'") == [(3,)]

    other = {"best": VIEWS["best"].replace("LIMIT 2", "LIMIT 3")}
    db.run(*create(other, "CREATE OR REPLACE"), "INSERT INTO moves VALUES ('p7', 'SE', 6, '+I')")
    check_views(replica, [writes(db)[2]])
    check_views(replica, views=VIEWS | other)


def test_a_replica_counts_from_the_base(deployment):
    views = {name: VIEWS[name] for name in ("totals", "best", "overall", "nested")}
    db = open_shop(deployment.start("writer", "--limit", "heartbeat=200ms").connect(), views)
    early, horizon = deployment.start("early", "--read-only").connect(), db.head()
    for register in ("pay", "moves"):
        retire(db, register, horizon)
    db.run(*HER_EVENTS)
    for register in ("pay", "moves"):
        erase(db, register, HERS)
    db.run(MORE)
    for replica in (early, deployment.start("late", "--read-only").connect()):
        assert replica.rows("FROM overall") == [(9, 157)]
        assert replica.rows("FROM nested ORDER BY 1") == [(1, 3, 35), (2, 1, 102), (4, 1, 20)]
        assert replica.rows("FROM best ORDER BY 1") == [("anna", 9), ("ben", 8)]


def test_a_kill_amid_writes_loses_nothing_and_counts_nothing_twice(data):
    steps = count()

    def write(db) -> None:
        with suppress(Error):
            for step in steps:
                db.run(
                    f"BEGIN; INSERT INTO pay SELECT 'p' || value % 9, 'n{step % 4}', value FROM range({step % 3 * 20});"
                    f" INSERT INTO moves VALUES ('p{step % 9}', 'c{step % 4}', {step}, '{'+U' if step % 5 else '-D'}');"
                    " COMMIT"
                )

    with Server(data) as server, ThreadPoolExecutor() as pool:
        db = open_shop(server.start(env=SHRUNK).connect())
        for name in ("joined", "nested"):
            writing, goal = pool.submit(write, server.connect()), db.head() + 8
            wait_until(lambda db=db, goal=goal: db.head() >= goal, "some commits are in")
            db.rows(f"FROM {name}")
            server.process.kill()
            writing.result()
            server.kill()
            db = server.start(env=SHRUNK).connect()
            check_views(db, [goal, db.head()])
        check_published(db)
        assert problems(db) == []
