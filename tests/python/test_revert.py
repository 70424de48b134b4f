"""system.revert: from its own commit on the rows do not count, and every earlier answer stands."""

from collections import Counter
from contextlib import closing
from random import Random

import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from harness import INLINE_BYTES_MAX, Server, asofdb, rows, wait_until
from producers import SHRUNK, assert_refused
from readers import (
    READERS,
    open_catalog,
    read_delta_with_duckdb,
    read_with_deltalake,
    read_with_pypaimon,
    register_folder,
)
from test_backup import back_up, restored
from test_erase import NAME, NOTE, OWED, PAY, SUM, check_erased, cite, erase, new_agent
from test_retention import KINDS, STATE, retire
from test_subscribe import messages, read_through
from traces import traces

DERIVED = {name: sql for name, sql in STATE.items() if name != "looked"} | {
    "largest": "WITH ('merge-engine' = 'aggregation', 'fields.v.aggregate-function' = 'max') AS "
    "SELECT k, v FROM {0}.events",
    # These four are materialized views.
    "spread": "AS SELECT k, min(v) AS low, max(v) AS high, count(*) AS n FROM {0}.events GROUP BY k",
    "top": "AS SELECT k, sum(v) AS total FROM {0}.events GROUP BY k ORDER BY total DESC, k LIMIT 3",
    "met": "AS SELECT k, sum(v * w) AS total FROM {0}.events JOIN {0}.visits USING (k) GROUP BY k",
    "stacked": "AS SELECT k, high - v AS gap FROM {0}.spread LEFT JOIN {0}.latest USING (k)",
}
BAD = 5
GOOD = [(1, "ben", None, 10), (2, "cleo", None, 20), (5, "ben", None, 1)]
WRONG = [(3, "ben", None, 100), (4, NAME, NOTE, 200)]
EVENTS = "SELECT id, customer, note, amount FROM"


def revert(db, commit: int) -> int:
    return db.rows("CALL system.revert(commit => ?, reason => 'loaded twice')", (commit,))[0][0]


def insert(events: list[tuple], register: str = "pay") -> str:
    return f"INSERT INTO {register} VALUES {str(events)[1:-1].replace('None', 'NULL')}"


def fill(db) -> None:
    """The commit `BAD` is between two good ones."""
    db.run(PAY, OWED, "ALTER TABLE pay SET ('expose' = 'delta', 'freshness' = '1 day')")
    db.run(insert(GOOD[:2]), insert(WRONG), insert(GOOD[2:]))


def check_answers(db, reverted_at: int) -> None:
    before = f"AS OF VERSION {reverted_at - 1}"
    assert db.rows(f"{EVENTS} pay ORDER BY id") == GOOD
    assert db.rows(f"{before} {EVENTS} pay ORDER BY id") == sorted(GOOD + WRONG)
    assert db.rows("SELECT count(*), max(amount) FROM pay") == [(3, 20)]
    assert db.rows(f"{before} SELECT count(*), max(amount) FROM pay") == [(5, 200)]
    assert db.rows(f"SELECT * FROM pay WHERE _commit = {BAD}") == []
    assert db.rows("SELECT customer, amount FROM owed ORDER BY 1") == [("ben", 11), ("cleo", 20)]
    assert db.rows(f"{before} SELECT amount FROM owed ORDER BY customer") == [(111,), (20,), (200,)]
    changes = [(3, "+I", BAD), (4, "+I", BAD), (5, "+I", BAD + 1), (3, "-D", reverted_at), (4, "-D", reverted_at)]
    assert db.rows(f"SELECT id, _kind, _commit FROM changes('pay', {BAD - 1})") == changes
    net = [(111, "-U"), (11, "+U"), (200, "-D")]
    assert db.rows(f"SELECT amount, _kind FROM changes('owed', {reverted_at - 1})") == net


def check_sound(db) -> None:
    assert db.arrow("CALL system.verify()")["problems"].to_pylist() == [[]]


def check_outside_readers(server, db) -> None:
    db.run("CALL system.publish()")
    folder, expected = register_folder(server.data, "pay"), sorted(db.rows("FROM pay"))
    tables = [read(db.about("pay", "location")) for read in READERS.values()]
    for table in (*tables, read_with_deltalake(folder), read_delta_with_duckdb(folder)):
        assert sorted(rows(table)) == expected
    assert sorted(rows(read_with_pypaimon(db.about("owed", "location")))) == sorted(db.rows("FROM owed"))


@pytest.mark.parametrize("place", ["unpublished", "published", "compacted"])
def test_the_rows_stop_counting_here_and_for_other_engines_and_tags_keep_them(server, db, place):
    fill(db)
    if place != "unpublished":
        db.run("CALL system.create_tag('before')", insert(GOOD[:1]))
    if place == "compacted":
        db.run("CALL system.compact()")
    [(commit, row_count)] = db.rows(f"CALL system.revert(commit => {BAD}, reason => 'loaded twice')")
    assert (commit, row_count) == (db.head(), 2)
    assert db.rows("FROM system.reverts") == [(commit, BAD, "pay", "loaded twice")]
    assert db.rows(f"AS OF VERSION {commit - 1} FROM system.reverts") == []
    assert db.rows(f"SELECT kind, tables FROM system.commits WHERE commit = {commit}") == [("revert", ["pay"])]
    check_answers(db, commit)
    server.kill()
    db = server.start().connect()
    check_answers(db, commit)
    check_outside_readers(server, db)

    db.run("CALL system.create_tag('after')", f"CALL system.create_tag('backdated', {BAD})", "CALL system.compact()")
    db.run("CALL system.expire_snapshots(older_than => now())", "CALL system.rebuild('owed')")
    check_answers(db, commit)
    check_outside_readers(server, db)
    iceberg, paimon = open_catalog(server.data).load_table("public.pay"), db.about("owed", "location")
    for (tag,) in db.rows("SELECT name FROM system.tags"):
        ids = {"before": [1, 2, 3, 4, 5], "after": [1, 2, 5], "backdated": [1, 2, 3, 4]}[tag]
        assert sorted(iceberg.scan().use_ref(tag).to_arrow()["id"].to_pylist()) == ids, tag
        assert sorted(rows(read_with_pypaimon(paimon, tag=tag))) == sorted(db.rows(f"FROM owed VERSION AS OF '{tag}'"))
    check_sound(db)


def test_a_backup_has_the_revert_and_the_past(server, db, tmp_path):
    fill(db)
    db.run("CALL system.publish()")
    back_up(server, copy := tmp_path / "copy")
    commit = revert(db, BAD)
    back_up(server, copy)
    with restored(copy, server.token) as db:
        check_answers(db, commit)
        check_sound(db)


def test_a_replica_follows_a_revert(deployment):
    db = deployment.start("writer").connect()
    fill(db)
    db.run("CALL system.publish()")
    replica = deployment.start("replica", "--read-only").connect()
    assert replica.value("SELECT sum(amount) FROM owed") == 331
    check_answers(replica, commit := revert(db, BAD))
    db.run("CALL system.compact()")
    check_answers(replica, commit)
    check_answers(deployment.start("later", "--read-only").connect(), commit)
    check_sound(db)


@pytest.mark.parametrize(("seed", "env"), [(1, None), (2, SHRUNK)], ids=["plain", "shrunk"])
def test_state_becomes_that_of_a_twin_that_never_had_the_commits(data, seed, env):
    chance = Random(seed)

    def write(*schemas: str, scale: int = 1) -> int:
        kinds = chance.choices(["+I", "+U", "-U", "-D"], [4, 3, 1, 2], k=chance.randint(4, 9))
        events = [(chance.randrange(7 + scale), chance.randrange(50) * scale, chance.randrange(9), k) for k in kinds]
        visits = [(chance.randrange(10), chance.randrange(50))]
        steps = (f"{insert(events, f'{own}.events')}; {insert(visits, f'{own}.visits')};" for own in schemas)
        db.run(f"BEGIN; {' '.join(steps)} COMMIT")
        return db.head()

    def state(name: str, commit: int) -> dict:
        return {row[0]: row for row in db.rows(f"FROM {name} VERSION AS OF {commit}")}

    def past(last: int, middle: int) -> dict[str, Counter]:
        forms = [f"changes('{{}}', 0, {last})", f"{{}} VERSION AS OF {last}", f"{{}} VERSION AS OF {middle}"]
        sources = [form.format(name) for name in ("events", *DERIVED) for form in forms]
        return {source: Counter(db.rows(f"FROM {source}")) for source in sources}

    def compare() -> None:
        for name in DERIVED:
            # A sum that is fed by changes keeps the row of a key whose every part was taken back.
            query = f"SELECT * FROM {{}}.{name}" + " WHERE amount <> 0" * (name == "chained")
            assert Counter(db.rows(query.format("public"))) == Counter(db.rows(query.format("twin"))), name

    with Server(data) as server:
        db = server.start(env=env).connect()
        db.run("CREATE SCHEMA twin")
        for own in (both := ("public", "twin")):
            db.run(
                f"CREATE TABLE {own}.events (k BIGINT, v BIGINT, s BIGINT, kind VARCHAR)",
                f"CREATE TABLE {own}.visits (k BIGINT, w BIGINT)",
                *(
                    f"CREATE STATE TABLE {own}.{name} PRIMARY KEY (k) {sql.format(own)}"
                    for name, sql in DERIVED.items()
                ),
            )
        bad = []
        for step in range(3):
            bad.append(write("public", scale=3))
            write(*both)
            if step == 1:
                db.run("CALL system.publish()")
        chance.shuffle(bad)
        earlier = past(last := db.head(), bad[0])
        commits = [revert(db, bad[0])]
        write(*both)
        commits += [revert(db, commit) for commit in bad[1:]]
        compare()

        for name in DERIVED:
            for commit in commits[::2]:
                old, new, net = state(name, commit - 1), state(name, commit), []
                for k in sorted(k for k in old | new if old.get(k) != new.get(k)):
                    net += [(*old[k], "-U" if k in new else "-D")] if k in old else []
                    net += [(*new[k], "+U" if k in old else "+I")] if k in new else []
                found = db.rows(
                    f"SELECT * EXCLUDE (_commit, _recorded_at) FROM changes('{name}', {commit - 1}, {commit})"
                )
                assert found == net, name
        server.kill()
        db = server.start(env=env).connect()
        write(*both)
        compare()
        for source, answer in past(last, bad[0]).items():
            assert answer == earlier[source], source
        check_sound(db)


def test_later_definitions_and_business_time_leave_the_rows_out_and_old_lookups_stay(db):
    db.run(
        "CREATE TABLE prices (sku VARCHAR, price INT, since DATE) WITH ('valid-time' = 'since')",
        "CREATE STATE TABLE price PRIMARY KEY (sku) AS SELECT sku, price FROM prices",
        "INSERT INTO prices VALUES ('bolt', 1, '2026-01-01')",
        "BEGIN; INSERT INTO prices VALUES ('bolt', 99, '2026-02-01'); CREATE TABLE orders (id INT); COMMIT",
        "CREATE STATE TABLE priced PRIMARY KEY (id) AS SELECT id, price FROM orders o "
        "JOIN price VERSION AS OF o._commit p ON p.sku = 'bolt'",
        "INSERT INTO orders VALUES (1)",
    )
    commit = revert(db, 4)
    db.run(
        "INSERT INTO orders VALUES (2)",
        "CREATE STATE TABLE young PRIMARY KEY (sku) AS SELECT sku, price FROM prices",
        "CREATE MATERIALIZED VIEW dearest AS SELECT max(price) AS price FROM prices",
        "CREATE STATE TABLE followed PRIMARY KEY (sku) "
        f"WITH ({SUM}, {KINDS}) AS SELECT sku, price AS amount, _kind FROM changes('prices')",
    )
    for table in ("price", "young", "dearest"):
        for front in ("", "VALID AS OF '2026-03-01'"):
            assert db.value(f"{front} SELECT price FROM {table}") == 1, table
            assert db.value(f"{front} SELECT price FROM {table} VERSION AS OF {commit - 1}") == 99, table
    assert [db.value(f"SELECT amount FROM followed VERSION AS OF {at}") for at in (commit - 1, commit)] == [100, 1]
    assert db.rows("FROM priced ORDER BY id") == [(1, 99), (2, 1)]
    db.run("CALL system.rebuild('priced')")
    assert db.rows("FROM priced ORDER BY id") == [(1, 99), (2, 1)]
    check_sound(db)


def test_subscribers_get_the_removal_and_go_on(server, db):
    fill(db)
    start = db.head()
    with (
        closing(messages(server, f"SUBSCRIBE SELECT id, _kind FROM changes('pay', {start})")) as events,
        closing(messages(server, f"SUBSCRIBE SELECT amount, _kind FROM changes('owed', {start})")) as state,
    ):
        next(events), next(state)
        revert(db, BAD)
        db.run(insert([(6, "ben", None, 2)]))
        assert read_through(events, db.head())[0] == [(3, "-D"), (4, "-D"), (6, "+I")]
        assert read_through(state, db.head())[0] == [(111, "-U"), (11, "+U"), (200, "-D"), (11, "-U"), (13, "+U")]


@pytest.mark.parametrize("env", [None, SHRUNK], ids=["plain", "shrunk"])
def test_the_event_ids_are_freed_and_no_others(data, env):
    with Server(data) as server:
        fill(db := server.start(env=env).connect())
        db.run("CALL system.publish()")
        revert(db, BAD)
        db.run(insert([*GOOD, mended := (3, "ben", None, 7)]))
        server.kill()
        db = server.start(env=env).connect()
        db.run(insert([*GOOD, mended, WRONG[1]]), "CALL system.compact()", insert([mended, WRONG[1]]))
        assert db.rows(f"{EVENTS} pay ORDER BY id") == sorted([*GOOD, mended, WRONG[1]])
        check_sound(db)


def test_a_load_too_large_for_the_catalog_is_reverted(server, db):
    fill(db)
    load = {"id": [100, 101], "customer": ["ben", "dora"], "note": ["x" * 2 * INLINE_BYTES_MAX, ""], "amount": [1, 2]}
    db.ingest("pay", pa.table(load), "append")
    commit = revert(db, db.head())
    assert db.rows(f"{EVENTS} pay ORDER BY id") == sorted(GOOD + WRONG)
    assert db.rows(f"SELECT id, _kind FROM changes('pay', {commit - 1})") == [(100, "-D"), (101, "-D")]
    check_outside_readers(server, db)
    check_sound(db)


def test_it_mends_a_skipped_event_and_a_failing_view_from_then_on(db):
    db.run(PAY, OWED, "CREATE MATERIALIZED VIEW share AS SELECT 100 / min(amount) AS part FROM pay", insert(GOOD))
    db.run(insert([(9, None, None, 0)]))
    commit = revert(db, db.head())
    assert db.rows("SELECT sum(amount), min(part) FROM owed, share") == [(31, 100)]
    assert_refused(db, f"FROM owed VERSION AS OF {commit - 1}", "before a revert", "accept_skipped")
    assert_refused(db, f"FROM share VERSION AS OF {commit - 1}", "zero")
    db.run("CALL system.publish()")
    assert sorted(rows(read_with_pypaimon(db.about("owed", "location")))) == sorted(db.rows("FROM owed"))
    check_sound(db)


@pytest.mark.parametrize("is_tagged", [False, True], ids=["unpublished", "tagged"])
def test_erasure_reaches_reverted_rows(server, db, is_tagged):
    fill(db)
    if is_tagged:
        db.run("CALL system.create_tag('before')")
    commit = revert(db, BAD)
    assert traces(server.data, NAME)
    assert erase(db)["row_count"] == 1
    check_erased(server, NAME, NOTE)
    assert db.rows(f"{EVENTS} pay VERSION AS OF {commit - 1} ORDER BY id") == sorted([*GOOD, WRONG[0]])
    assert db.rows(f"SELECT id, _kind FROM changes('pay', {commit - 1})") == [(3, "-D")]
    assert db.rows(f"SELECT amount, _kind FROM changes('owed', {commit - 1})") == [(111, "-U"), (11, "+U")]
    assert db.rows(f"{EVENTS} pay ORDER BY id") == GOOD
    check_outside_readers(server, db)


def test_retention_takes_a_commit_and_its_revert_together(data):
    with Server(data) as server:
        fill(db := server.start("serve", "--limit", "grace-period=1 second").connect())
        db.run("CALL system.publish()")
        commit = revert(db, BAD)
        with pytest.raises(Error, match="reverted"):
            retire(db, "pay", BAD + 1)
        retire(db, "pay", BAD - 1)
        assert_refused(db, f"CALL system.revert({BAD - 1}, 'too late')", "retired")
        assert db.value(f"SELECT sum(amount) FROM owed VERSION AS OF {commit - 1}") == 331
        retire(db, "pay", commit)
        assert db.rows("SELECT customer, amount FROM owed ORDER BY 1") == [("ben", 11), ("cleo", 20)]
        db.run(insert(WRONG[:1]))
        assert db.rows(f"{EVENTS} pay") == WRONG[:1]

        def is_gone() -> bool:
            db.run("CALL system.expire_snapshots()")
            return not traces(data, NOTE)

        wait_until(is_gone, "the reverted rows have left the disk")
        asofdb("verify", "--data", data)


def test_an_agent_proposes_it_and_evidence_sees_the_change(server, db):
    fill(db)
    agent, call = new_agent(server, db), f"CALL system.revert(commit => {BAD}, reason => 'loaded twice')"
    cited = [cite(agent, f"SELECT sum(amount) FROM {table}") for table in ("pay", "owed")]
    with pytest.raises(Error, match="admin"):
        agent.run(call)
    stranger = server.connect(server.bearer(db.value("CREATE AGENT stranger")))
    with pytest.raises(Error):
        stranger.rows("CALL system.propose_change(?, 'It is wrong.')", (call,))
    [(proposal, _, dry_run)] = agent.rows("CALL system.propose_change(?, 'It is wrong.')", (call,))
    assert "2 rows" in dry_run
    assert db.value("SELECT count(*) FROM pay") == 5
    db.run(f"CALL system.approve({proposal})")
    check_answers(db, db.value("SELECT commit FROM system.reverts"))
    assert stranger.rows("SELECT table_name, reason FROM system.reverts") == []
    for proposal in cited:
        assert db.rows(f"SELECT reproduced, changed_since FROM evidence({proposal})") == [(True, True)]


def test_a_transaction_that_read_the_rows_cannot_commit_after_their_revert(server, db):
    fill(db)
    db.run("CREATE TABLE sums (total BIGINT)")
    for table, commit in (("pay", BAD), ("owed", BAD + 1)):
        (writer := server.connect()).run("BEGIN", f"INSERT INTO sums SELECT sum(amount) FROM {table}")
        revert(db, commit)
        with pytest.raises(Error, match=r"(?i)aborted"):
            writer.run("COMMIT")
    assert db.rows("FROM sums") == []


def test_what_cannot_be_reverted(server, db):
    fill(db)
    db.run(
        "CREATE TABLE holds (n INT)",
        "BEGIN; INSERT INTO holds VALUES (1); INSERT INTO pay (id, customer) VALUES (9, 'x'); COMMIT",
    )
    refused = {db.head(): "approval", 1: "no rows", 0: "commit", -1: "commit", 999: "999", BAD: "has done that"}
    db.run(
        "CREATE PROPOSAL KIND hold (n INT) CARRY OUT (INSERT INTO holds SELECT payload.n)",
        "ALTER TABLE holds SET ('requires-approval' = 'hold')",
        "CREATE TABLE gone AS SELECT 1 AS n",
    )
    refused[db.head()] = "no rows"
    db.run("DROP TABLE gone", "CALL system.propose('hold', 'a', payload => '{\"n\": 1}', evidence => [])")
    refused[db.head()] = "trail"
    refused[revert(db, BAD)] = "no rows"
    for commit, why in refused.items():
        assert_refused(db, f"CALL system.revert({commit}, 'a mistake')", why)
    for arguments in (f"{BAD + 1}", f"{BAD + 1}, ' '", f"{BAD + 1}, NULL"):
        assert_refused(db, f"CALL system.revert({arguments})", "reason")
    with pytest.raises(Error):
        server.connect().run("BEGIN", f"CALL system.revert({BAD + 1}, 'a mistake')")
    assert db.value("SELECT count(*) FROM pay") == 4


def test_the_commits_of_a_source_cannot_be_reverted(db, origin):
    origin.run("CREATE TABLE items (id INT PRIMARY KEY)", "INSERT INTO items VALUES (1)")
    origin.follow(db)
    commit = db.value("SELECT min(_commit) FROM changes('erp.items')")
    with pytest.raises(Error, match="source erp"):
        revert(db, commit)


def test_a_reverted_event_stands_in_the_way_of_no_definition_and_no_type(server, db):
    state = "STATE TABLE {} PRIMARY KEY (code) AS SELECT code, id FROM t"
    db.run("CREATE TABLE t (id INT, code VARCHAR)", "INSERT INTO t VALUES (1, '13')")
    db.run("INSERT INTO t VALUES (2, NULL), (3, 'oops'), (4, '14')")
    revert(db, 3)
    db.run(f"CREATE {state.format('s')}", "ALTER TABLE t ALTER code TYPE INT CASCADE")
    for _ in range(2):
        assert db.rows("FROM s") == [(13, 1)]
        assert db.rows("SELECT code FROM changes('t') WHERE _kind = '-D' ORDER BY id") == [(None,), (None,), (14,)]
        assert db.value("SELECT code FROM t VERSION AS OF 3 WHERE id = 3") == "oops"
        assert_refused(db, "FROM s VERSION AS OF 3", "could not process")
        server.kill()
        db = server.start().connect()


def test_a_revert_frees_the_file(server, db):
    load = ("load", "--data", server.data, "t", "-")
    asofdb(*load, stdin="id\n1\n")
    revert(db, db.head())
    asofdb(*load, stdin="id\n1\n")
    assert db.rows("SELECT id FROM t") == [(1,)]
