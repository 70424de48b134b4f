"""Erasure and retention reach materialized views, and the memory of their steps."""

from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pytest
from adbc_driver_manager import Error
from pyarrow import flight

from harness import Server, wait_until
from test_erase import erase
from test_retention import retire
from test_subscribe import messages
from test_verify import problems
from test_view_readers import check_published
from test_view_table import (
    LATEST,
    MORE,
    SHARE,
    SHRUNK,
    VIEWS,
    answers,
    bag,
    changes,
    check_latest,
    check_views,
    create,
    difference,
    each_limit,
    net,
    open_shop,
    writes,
)
from traces import contents, traces

# A step's files break a text up after each eight bytes, where no search would find a longer one.
NAME, NOTE = "zz-quiri", "zz-notes"
HERS = f"customer = '{NAME}'"
HER_EVENTS = [
    f"INSERT INTO moves VALUES ('{NAME}', 'SE', 50, '+I')",
    f"INSERT INTO pay VALUES ('{NAME}', '{NOTE}', 3), ('{NAME}', NULL, 4)",
]
CROWD = "INSERT INTO pay SELECT 'p' || value, 'n' || value % 7, value % 20 + 1 FROM range(300)"
# These can do without the retired events of both registers.
LASTING = {name: VIEWS[name] for name in ("totals", "lowest", "best", "by_note", "overall", "nested")}


def all_traces(data: Path, *values: str) -> list[str]:
    """A step that sorts downwards keeps a text with its bits inverted."""
    found, inverted = traces(data, *values), [bytes(byte ^ 255 for byte in value.encode()) for value in values]
    for path in data.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            if any(map(contents(path.read_bytes()).__contains__, inverted)):
                found.append(str(path.relative_to(data)))
    return found


@each_limit
def test_an_erasure_leaves_nothing_in_a_view_or_its_steps(data, env):
    gone = {"replaced": VIEWS["joined"], "dropped": VIEWS["lowest"]}
    with Server(data) as server:
        db = open_shop(server.start(env=env).connect(), VIEWS | gone)
        db.run(*HER_EVENTS, CROWD, "CALL system.create_tag('with_her')", MORE)
        db.run(*create({"replaced": VIEWS["overall"]}, "CREATE OR REPLACE"), "DROP MATERIALIZED VIEW dropped")
        check_views(db)
        if not env:
            # With the usual limits, only a stop writes so few rows out.
            server.stop()
            db = server.start().connect()
        assert any(path.startswith("warehouse/history/") for path in traces(data, NAME))

        reached = {*VIEWS, "replaced"} - {"lowest", "best"}
        assert set(erase(db, predicate=HERS, dry_run=True)["state_tables"]) == reached
        with closing(messages(server, f"SUBSCRIBE {changes('joined', db.head())}")) as stream:
            next(stream)
            db.run(
                f"BEGIN; CALL system.erase('pay', 'customer = ''{NAME}''', 'asked');"
                f" CALL system.erase('moves', 'customer = ''{NAME}''', 'asked'); COMMIT"
            )
            with pytest.raises(flight.FlightError, match="eras"):
                list(stream)
        assert all_traces(data, NAME, NOTE) == []
        check_views(db, writes(db)[-5:-4], VIEWS | gone)
        check_published(db, tag="with_her")

        server.kill()
        db = server.start(env=env).connect()
        db.run("INSERT INTO moves VALUES ('p7', 'SE', 6, '+I'), ('anna', 'SE', 9, '-D')")
        check_views(db)
        assert problems(db) == []
    assert all_traces(data, NAME, NOTE) == []
    assert NAME not in server.log.read_text()


def test_a_text_that_only_the_steps_hold_is_erased_from_a_column(data):
    views = {"joined": VIEWS["joined"], "notes": "SELECT count(DISTINCT note) AS n, length(max(note)) AS m FROM pay"}
    with Server(data) as server:
        db = open_shop(server.start(env=SHRUNK).connect(), views)
        db.run(*HER_EVENTS, CROWD, "CALL system.publish()")
        server.stop()
        db = server.start(env=SHRUNK).connect()
        assert db.rows("FROM notes") == [(10, 8)]
        assert any(path.startswith("warehouse/history/") for path in traces(data, NOTE))
        erase(db, predicate=HERS, columns="note")
        assert all_traces(data, NOTE) == []
        assert db.rows("FROM notes") == [(9, 3)]
        check_views(db, writes(db)[-3:], views)


def test_an_erasure_takes_the_cause_of_a_failure_and_can_bring_one(server, db):
    numbers = "CREATE MATERIALIZED VIEW numbers AS SELECT sum(note::INT) AS n FROM pay WHERE amount = 3"
    open_shop(db, {}).run(numbers, SHARE, *HER_EVENTS, "INSERT INTO pay VALUES ('fay', 'a', 0), ('fay', 'b', 6)")
    with pytest.raises(Error, match=NOTE):
        db.rows("FROM numbers")
    server.stop()
    db = server.start().connect()
    erase(db, predicate=f"{HERS} OR note = 'b'")
    assert all_traces(server.data, NOTE) == []
    assert db.rows(f"FROM numbers VERSION AS OF {writes(db)[-2]}") == db.rows("FROM numbers") == [(None,)]
    with pytest.raises(Error, match="zero"):
        db.rows("FROM share")
    erase(db, "moves", HERS)
    assert all_traces(server.data, NAME) == []
    assert db.rows("SELECT DISTINCT is_finished FROM system.erasures") == [(True,)]
    assert problems(db) == []


@each_limit
def test_retired_events_keep_counting_through_crashes_and_erasures(data, env):
    with Server(data) as server:
        db = open_shop(server.start(env=env).connect(), LASTING)
        first, second = writes(db)[2], db.head()
        expected = {commit: answers(db, commit, LASTING) for commit in (first, second)}
        for register in ("pay", "moves"):
            retire(db, register, first)
        assert {name: bag(db, f"FROM {name} VERSION AS OF {first}") for name in LASTING} == expected[first]
        for name in LASTING:
            with pytest.raises(Error, match="retired"):
                db.rows(f"FROM {name} VERSION AS OF {first - 1}")
        server.kill()
        db = server.start(env=env).connect()
        check_latest(db, LASTING)

        for register in ("moves", "pay"):
            retire(db, register, second)
        db.run(*HER_EVENTS, MORE)
        server.kill()
        db = server.start(env=env).connect()
        for register in ("pay", "moves"):
            erase(db, register, HERS)
        db.run("CALL system.rebuild('totals')", "CALL system.rebuild('best')")
        latest = {
            "totals": [("anna", 102, 2), ("ben", 20, 4), ("cleo", 30, 1), ("dora", 4, 1), ("emil", 1, 1)],
            "lowest": [("DK", 3, "dora"), ("SE", 9, "anna")],
            "best": [("anna", 9), ("ben", 8)],
            "by_note": [("rent", 130), ("tea", 5), (None, 22)],
            "overall": [(9, 157)],
            "nested": [(1, 3, 35), (2, 1, 102), (4, 1, 20)],
        }
        for name, own in latest.items():
            assert bag(db, f"FROM {name}") == Counter(own)
            assert bag(db, f"FROM {name} VERSION AS OF {second}") == expected[second][name]
            assert net(db.rows(changes(name, second))) == difference(Counter(own), LATEST[name])
        check_published(db, LASTING)
        assert all_traces(data, NAME, NOTE) == []
        assert problems(db) == []


@each_limit
def test_keys_are_erased_from_a_base(data, env):
    views = {name: sql for name, sql in LASTING.items() if name != "overall"}
    with Server(data) as server:
        db = open_shop(server.start(env=env).connect(), views)
        db.run(*HER_EVENTS, "CALL system.publish()")
        horizon = db.head()
        for register in ("pay", "moves"):
            retire(db, register, horizon)
        assert erase(db, "moves", HERS)["bases"] == []
        assert erase(db, "pay", HERS)["bases"] == ["by_note"]
        erase(db, None, f"note = '{NOTE}'", state="by_note")
        assert db.rows("SELECT DISTINCT is_finished FROM system.erasures") == [(True,)]
        assert all_traces(data, NAME, NOTE) == []
        server.kill()
        db = server.start(env=env).connect()
        check_latest(db, ["totals", "lowest", "best", "nested"])
        # A base loses only whole keys, so her payment without a note still counts.
        assert bag(db, "FROM by_note") == Counter([("rent", 130), ("tea", 4), (None, 21)])
        erase(db, None, "note IS NULL", state="by_note")
        db.run("INSERT INTO pay VALUES ('ben', NULL, 1)")
        assert bag(db, "FROM by_note") == Counter([("rent", 130), ("tea", 4), (None, 1)])
        assert problems(db) == []


def test_a_view_with_no_key_loses_its_whole_base(server, db):
    open_shop(db, {"ends": "SELECT min(amount) AS least, max(customer) AS last FROM pay"}).run(*HER_EVENTS)
    retire(db, "pay", db.head())
    db.run("INSERT INTO pay VALUES ('emil', NULL, 9)", "CALL system.rebuild('ends')")
    assert db.rows("FROM ends") == [(2, NAME)]
    erase(db, "moves", HERS)
    assert erase(db, "pay", HERS)["bases"] == ["ends"]
    with pytest.raises(Error, match="key") as refusal:
        erase(db, None, f"last = '{NAME}'", state="ends")
    erase(db, None, "true", state="ends")
    assert db.rows("FROM ends") == [(9, "emil")]
    assert all_traces(server.data, NAME) == []
    assert "_row_key" not in str(refusal.value)


def test_retention_is_refused_while_a_step_needs_the_events(db):
    open_shop(db, {})
    for number, sql in enumerate(
        [
            VIEWS["joined"],
            VIEWS["keyless"],
            "SELECT customer, count(DISTINCT note) AS n FROM pay GROUP BY customer",
            "SELECT customer, median(amount) AS n FROM pay GROUP BY customer",
            "SELECT customer, amount FROM pay ORDER BY amount LIMIT 2",
            "SELECT sum(amount) AS amount FROM pay GROUP BY customer",
        ]
    ):
        db.run(*create({f"v{number}": sql}))
        head = db.head()
        with pytest.raises(Error, match=f"materialized view v{number} needs the rows of pay"):
            db.run("CALL system.retire_history('pay', now())")
        assert db.head() == head
        db.run(f"DROP MATERIALIZED VIEW v{number}")
    db.run(SHARE, "INSERT INTO pay VALUES ('ben', NULL, -15)")
    with pytest.raises(Error, match="share fails"):
        db.run("CALL system.retire_history('pay', now())")
    db.run("INSERT INTO pay VALUES ('ben', NULL, 1)")
    retire(db, "pay", db.head())
    assert db.rows("FROM pay") == []
    assert problems(db) == []


def test_a_dropped_view_keeps_no_retired_event(data):
    with Server(data) as server:
        db = open_shop(server.start("serve", "--limit", "grace-period=100ms", env=SHRUNK).connect(), {})
        db.run(*create({"v": "SELECT count(DISTINCT note) AS n FROM pay"}), *HER_EVENTS, CROWD, "CALL system.publish()")
        db.run("DROP MATERIALIZED VIEW v")
        retire(db, "pay", db.head())
        wait_until(lambda: db.run("CALL system.expire_snapshots()") or not all_traces(data, NOTE), "it is gone")


def test_a_new_view_never_gives_a_short_total_unasked(server, db):
    open_shop(db, {"totals": VIEWS["totals"]})
    horizon = db.head()
    for register in ("pay", "moves"):
        retire(db, register, horizon)
    db.run(*create({name: VIEWS[name] for name in ("lowest", "best", "nested")}))
    check_latest(db, ["lowest", "best", "nested"])
    assert bag(db, f"FROM nested VERSION AS OF {horizon}") == Counter(LATEST["nested"])
    for name in ("totals", "joined", "keyless"):
        with pytest.raises(Error, match="from-horizon"):
            db.run(*create({name: VIEWS[name]}, "CREATE OR REPLACE"))
    db.run(*create({f"{name} WITH ('from-horizon' = 'true')": VIEWS[name] for name in ("joined", "overall")}), MORE)
    server.kill()
    db = server.start().connect()
    assert (db.rows("FROM joined"), db.rows("FROM overall")) == ([("DK", 5)], [(2, 6)])
    assert problems(db) == []
