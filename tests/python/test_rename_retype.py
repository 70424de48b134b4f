"""Renaming a table and changing a column's type. Earlier points keep the old name and the old type."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from threading import Event

import pytest
from adbc_driver_manager import Error

from harness import Server, rows, wait_until
from producers import SHRUNK, assert_refused, columns_of, events_of, post_json
from readers import READERS, open_catalog, read_with_deltalake, read_with_pypaimon, register_folder
from test_alter import LAZY, assert_readers_see, assert_tag_shows, database, plain  # noqa: F401
from test_erase import NAME, NOTE, OWED, PAY, SUM, check_erased, cite, erase, new_agent
from test_revert import check_sound, revert
from traces import traces

# Each gives the total of the amounts.
RENAMES = [
    ("TABLE", "pay", "payments"),
    ("STATE TABLE", "owed", "balance"),
    ("VIEW", "debts", "dues"),
    ("MATERIALIZED VIEW", "total", "grand_total"),
]
SHOP = [
    PAY,
    OWED,
    "CREATE VIEW debts AS SELECT owed.customer, owed.amount FROM owed",
    "CREATE MATERIALIZED VIEW total AS SELECT sum(amount) AS amount FROM debts",
    "CREATE VIEW report AS SELECT amount FROM public.total",
    f"CREATE STATE TABLE followed PRIMARY KEY (k) WITH ({SUM}) AS SELECT 1 AS k, amount FROM changes('owed')",
    "CREATE STATE TABLE met PRIMARY KEY (k) AS SELECT 1 AS k, owed.amount FROM pay "
    "JOIN owed VERSION AS OF pay._commit ON owed.customer = pay.customer",
    "INSERT INTO pay VALUES (1, 'ben', NULL, 1)",
]
DEPENDANTS = ["report", "followed", "met"]


def total(db, source: str) -> int:
    return db.value(f"SELECT sum(amount) FROM {source}")


def rename_all(db) -> None:
    db.run(*(f"ALTER {kind} {old} RENAME TO {new}" for kind, old, new in RENAMES))


def test_dependants_grants_and_comments_follow_a_rename_and_the_past_keeps_the_old_name(server, db):
    token = db.value("CREATE PERSON reader")
    db.run(*SHOP, *(f"GRANT SELECT ON {old} TO reader" for _, old, _ in RENAMES), "COMMENT ON TABLE pay IS 'Paid'")
    before = db.head()
    rename_all(db)
    db.run(PAY, "INSERT INTO pay VALUES (1, 'ben', NULL, 1000)")
    for id, expected in ((2, 3), (3, 6)):
        db.run(f"INSERT INTO payments VALUES (1, 'ben', NULL, 1), ({id}, 'ben', NULL, {id})")
        reader = server.connect(server.bearer(token))
        assert [total(db, name) for name in DEPENDANTS] == [expected] * 3
        for _, old, new in RENAMES:
            assert total(reader, new) == expected
            assert total(db, f"{old} VERSION AS OF {before}") == 1
            assert_refused(db, f"FROM {new} VERSION AS OF {before}", new)
            assert_refused(reader if old == "pay" else db, f"FROM {old}", old)
        assert total(db, f"report VERSION AS OF {before}") == 1
        assert db.value("SELECT count(*) FROM changes('payments')") == id
        assert db.value("SELECT comment FROM information_schema.tables WHERE table_name = 'payments'") == "Paid"
        check_sound(db)
        server.kill()
        db = server.start().connect()

    # Each statement that is shown must work today, although `pay` is now another table.
    for number, name in enumerate(["balance", "dues", "grand_total", *DEPENDANTS]):
        db.run(db.rows(f"SHOW CREATE TABLE {name}")[0][-1].replace(name, f"copy_{number}", 1))
        assert total(db, f"copy_{number}") == 6, name


def test_two_tables_swap_their_names_in_one_commit(server, db):
    db.run("CREATE TABLE a AS SELECT 1 AS amount", "CREATE TABLE b AS SELECT 2 AS amount")
    db.run(*(f"CREATE STATE TABLE s{t} PRIMARY KEY (amount) AS SELECT amount FROM {t}" for t in "ab"))
    db.run("CALL system.publish()")
    swap = "".join(f"ALTER TABLE {s}{old} RENAME TO {s}{new};" for s in ("", "s") for old, new in ("ac", "ba", "cb"))
    db.run(f"BEGIN; {swap} COMMIT", "CALL system.publish()")
    for _ in range(2):
        for name, amount in (("a", 2), ("b", 1)):
            assert total(db, name) == total(db, f"s{name}") == 3 - total(db, f"{name} VERSION AS OF 4") == amount
            assert rows(open_catalog(server.data).load_table(f"public.{name}").scan().to_arrow())[0][0] == amount
            assert rows(read_with_pypaimon(server.data / f"warehouse/state/public.db/s{name}")) == [(amount,)]
        check_sound(db)
        server.kill()
        db = server.start().connect()


def test_the_open_files_follow_a_rename_and_an_erasure_reaches_them(server, db):
    db.run(*SHOP, f"INSERT INTO pay VALUES (2, '{NAME}', '{NOTE}', 2)", "CALL system.create_tag('before')")
    folder, paimon = register_folder(server.data, "pay"), Path(db.about("owed", "location"))
    rename_all(db)
    db.run("INSERT INTO payments VALUES (3, 'ben', NULL, 4)", "CALL system.publish()")

    def check(now: int, then: int) -> None:
        catalog = open_catalog(server.data)
        assert catalog.list_tables("public") == [("public", "payments")]
        table, state = catalog.load_table("public.payments"), db.about("balance", "location")
        assert (table.location().endswith(folder.name), Path(state)) == (True, paimon.with_name("balance"))
        found = [table.scan().to_arrow(), read_with_pypaimon(state)]
        found += [table.scan().use_ref("before").to_arrow(), read_with_pypaimon(state, tag="before")]
        assert [sum(own["amount"].to_pylist()) for own in found] == [now, now, then, then]

    check(7, 3)
    assert_refused(db, "CALL system.erase('pay', 'id = 2', 'asked')", "payments")
    erase(db, "payments")
    check_erased(server, NAME, NOTE)
    check(5, 1)


def test_evidence_and_a_kind_of_proposal_outlive_a_rename(server, db):
    db.run(*SHOP)
    cited = cite(new_agent(server, db), "SELECT amount FROM owed")
    db.run(
        "CREATE PROPOSAL KIND fee (id BIGINT) HOLDS WHILE (SELECT sum(amount) > 0 FROM owed) "
        "CARRY OUT (INSERT INTO pay SELECT payload.id, 'ben', NULL, 10)",
        "GRANT PROPOSE ON PROPOSAL 'fee' TO clerk",
    )
    clerk = server.connect(server.bearer(db.value("ALTER AGENT clerk ROTATE TOKEN")))
    clerk.rows("FROM owed")
    fee = clerk.value("CALL system.propose(kind => 'fee', subject => 'ben', payload => '{\"id\": 7}')")
    rename_all(db)
    decider = server.connect(server.bearer(db.value("CREATE PERSON decider")))
    db.run("GRANT APPROVE ON PROPOSAL 'fee' TO decider")
    decider.rows(f"CALL system.approve({fee})")
    assert total(db, "balance") == 11
    assert db.value(f"SELECT reproduced FROM evidence({cited})") is True


def test_what_cannot_be_renamed(server, db):
    reader = server.connect(server.bearer(db.value("CREATE PERSON reader")))
    db.run(*SHOP, "CREATE SCHEMA other", "GRANT SELECT ON SCHEMA public TO reader")
    assert_refused(db, "ALTER TABLE pay RENAME TO owed", "owed")
    assert_refused(db, "ALTER TABLE pay RENAME TO pay", "pay")
    assert_refused(db, "ALTER TABLE pay RENAME TO other.pay", "schema")
    assert_refused(db, "ALTER TABLE nothing RENAME TO something", "nothing")
    assert_refused(db, "ALTER VIEW pay RENAME TO something", "register")
    assert_refused(db, "ALTER TABLE system.reads RENAME TO something", "system")
    assert_refused(reader, "ALTER TABLE pay RENAME TO something")
    head = db.head()
    db.run("ALTER TABLE IF EXISTS nothing RENAME TO something")
    assert db.head() == head


def test_each_point_and_tag_keeps_the_types_that_it_had(database):  # noqa: F811
    db = database.db
    db.run(f"CREATE TABLE t (zip INT NOT NULL, cents VARCHAR, n INT) {LAZY}")
    db.run("INSERT INTO t VALUES (150, '1250', 1), (9008, NULL, 2)")
    first, added = events_of(db, "t"), db.rows("SELECT _commit, _seq, _recorded_at FROM t ORDER BY 1, 2")
    db = database.settle()
    db.run(
        "ALTER TABLE t ALTER zip TYPE VARCHAR, "
        "ALTER cents TYPE DECIMAL(8,2) USING CAST(cents AS DECIMAL(8,0)) * 0.01 + n"
    )
    post_json(database.server, "t", [{"zip": "N-1", "cents": "0.5", "n": 3}]).counts()
    values = [("150", Decimal("13.50"), 1), ("9008", None, 2), ("N-1", Decimal("0.50"), 3)]
    second = [dict(zip(first[0], row, strict=True)) for row in values]
    db = database.settle()
    assert columns_of(db, "t") == {"zip": "VARCHAR NOT NULL", "cents": "DECIMAL(8,2)", "n": "INTEGER"}
    assert events_of(db, "t") == second
    db.run("ALTER TABLE t ALTER zip TYPE BIGINT USING length(zip)")
    third = [row | {"zip": len(row["zip"])} for row in second]
    db = database.settle()
    db.run("CALL system.create_tag('first', 2)", "CALL system.create_tag('second', 4)", "CALL system.compact()")
    assert_tag_shows(db, "first", first)
    assert_tag_shows(db, "second", second)
    assert_readers_see(db, third)
    assert db.rows("SELECT _commit, _seq, _recorded_at FROM t WHERE n < 3 ORDER BY 1, 2") == added
    assert db.rows("SELECT zip, _kind FROM changes('t')") == [(3, "+I"), (4, "+I"), (3, "+I")]
    # Statistics of the old field must hide no row of the new one.
    assert db.rows("SELECT n FROM t WHERE zip = 4") == [(2,)]
    assert db.rows("SELECT n FROM t VERSION AS OF 2 WHERE zip = 9008") == [(2,)]
    for read in READERS.values():
        assert read(db.about("t", "location"), "zip = 4")["n"].to_pylist() == [2]
    check_sound(db)


def test_a_delta_reader_gets_the_new_type(server, db):
    db.run("CREATE TABLE t (zip INT) WITH ('expose' = 'delta')", "INSERT INTO t VALUES (150)", "CALL system.publish()")
    assert_refused(db, "ALTER TABLE t ALTER zip TYPE VARCHAR", "columnMapping")
    db.run("ALTER TABLE t SET ('delta.features' = 'columnMapping')", "ALTER TABLE t ALTER zip TYPE VARCHAR")
    db.run("INSERT INTO t VALUES ('N-1')", "CALL system.publish()")
    assert sorted(read_with_deltalake(register_folder(server.data, "t"))["zip"].to_pylist()) == ["150", "N-1"]


def test_a_change_that_fails_leaves_everything_as_it_was(server, db):
    db.run(
        "CREATE TABLE t (id INT NOT NULL, word VARCHAR, part DECIMAL(4,2), day DATE) "
        "WITH ('event-id' = 'id', 'valid-time' = 'day')",
        "INSERT INTO t VALUES (1, '1', 1.00, '2026-01-01')",
        "CALL system.publish()",
        "INSERT INTO t VALUES (2, 'two', 2.55, '2026-01-02')",
        "ALTER TABLE t ADD used INT",
        "CREATE VIEW v AS SELECT used FROM t",
        """CALL system.register_contract('c', '{"type": "record", "name": "c",
                                               "fields": [{"name": "n", "type": "int"}]}')""",
        "CREATE TABLE contracted WITH ('contract' = 'c')",
    )
    before = db.arrow("FROM t ORDER BY id")
    for change, word in {
        "word TYPE INT": "two",
        "word TYPE INT USING CAST(word AS INT)": "two",
        "part TYPE INT": "2.55",
        "part TYPE DECIMAL(4,1)": "2.55",
        "part TYPE INT USING 1 / (id - 2)": "zero",
        "part TYPE VARCHAR, ALTER word TYPE INT": "two",
        "word TYPE INT USING nothing": "nothing",
        "word TYPE INT USING (SELECT 1)": "subquery",
        "word TYPE INT USING sum(id)": "",
        "word TYPE INT[]": "USING",
        "day TYPE TIMESTAMP USING NULL": "NULL",
        "id TYPE VARCHAR": "event",
        "used TYPE VARCHAR": "CASCADE",
    }.items():
        assert_refused(db, f"ALTER TABLE t ALTER {change}", word)
    assert_refused(db, "ALTER TABLE contracted ALTER n TYPE VARCHAR", "contract")
    retype = "ALTER TABLE t ALTER part TYPE VARCHAR"
    for other in ("INSERT INTO t (id, day) VALUES (3, '2026-01-03')", "CALL system.erase('t', 'id = 1', 'asked')"):
        assert_refused(db, f"BEGIN; {retype}; {other}; COMMIT")
        assert_refused(db, f"BEGIN; {other}; {retype}; COMMIT")
    assert db.arrow("FROM t ORDER BY id") == before
    db.run("CALL system.publish()")
    server.kill()
    db = server.start().connect()
    assert db.arrow("FROM t ORDER BY id") == before
    assert sorted(rows(READERS["pyiceberg"](db.about("t", "location")))) == rows(before)
    db.run("ALTER TABLE t ALTER word TYPE INT USING TRY_CAST(word AS INT), ALTER part TYPE INT USING round(part)")
    assert db.rows("SELECT word, part FROM t ORDER BY id") == [(1, 1), (None, 3)]
    check_sound(db)


def test_cascade_derives_the_dependants_from_the_new_values_and_others_go_on(server, db):
    db.run(*SHOP[:5], "CREATE STATE TABLE who PRIMARY KEY (id) AS SELECT id, customer FROM pay", SHOP[-1])
    db.run("ALTER TABLE pay ALTER amount TYPE DECIMAL(8,2) USING amount * 0.01 CASCADE")
    commit = db.head()
    db.run("INSERT INTO pay VALUES (2, 'ben', NULL, 0.5)")
    for _ in range(2):
        for name in ("pay", "owed", "debts", "total", "report"):
            found = [total(db, f"{name} VERSION AS OF {at}") for at in (commit - 1, commit, commit + 1)]
            assert found == [1, Decimal("0.01"), Decimal("0.51")], name
        assert db.rows("FROM who ORDER BY id") == [(1, "ben"), (2, "ben")]
        check_sound(db)
        server.kill()
        db = server.start().connect()


def test_reverted_rows_and_the_business_time_are_converted_too(db):
    db.run(
        "CREATE TABLE t (n INT, day DATE) WITH ('valid-time' = 'day')",
        "CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT 1 AS k, n FROM t",
        *(f"INSERT INTO t VALUES ({n}, '2026-06-0{n}')" for n in (1, 2, 3)),
    )
    revert(db, 4)
    db.run("ALTER TABLE t ALTER day TYPE TIMESTAMP USING day + INTERVAL '9 hours'")
    for table in "ts":
        query = f"VALID AS OF '2026-06-03' SELECT max(n) FROM {table}"
        assert [db.value(f"AS OF VERSION {commit} {query}") for commit in (5, 6, 7)] == [3, 3, 1]
    revert(db, 5)
    changes = [(1, "+I", 9), (2, "+I", 9), (3, "+I", 9), (2, "-D", 9), (3, "-D", 9)]
    assert db.rows("SELECT n, _kind, hour(day) FROM changes('t')") == changes
    assert db.rows("SELECT n FROM t VERSION AS OF 5 ORDER BY 1") == [(1,), (2,), (3,)]
    assert db.rows("SELECT t.n, s.n FROM t, s") == [(1, 1)]
    check_sound(db)


@pytest.mark.parametrize("columns", [None, "note"])
def test_an_erasure_reaches_the_old_field_and_the_new(server, db, columns):
    db.run(PAY, f"INSERT INTO pay VALUES (1, 'anna', '{NOTE}', 1), (2, 'ben', 'his', 2)")
    db.run("CALL system.create_tag('before')", "ALTER TABLE pay ALTER note TYPE VARCHAR[] USING [upper(note)]")
    assert all(traces(server.data, value) for value in (NOTE, NOTE.upper()))
    erase(db, predicate="customer = 'anna'", columns=columns)
    check_erased(server, NOTE, NOTE.upper())
    hers = [(None,)] if columns else []
    assert db.rows("SELECT note FROM pay ORDER BY id") == [*hers, (["HIS"],)]
    assert db.rows("SELECT note FROM pay VERSION AS OF 'before' ORDER BY id") == [*hers, ("his",)]


def test_no_row_of_a_concurrent_writer_is_lost_or_left_unconverted(server, db):
    db.run(f"CREATE TABLE t (id INT, n INT) {LAZY}")
    is_over, written = Event(), []

    def write(writer, id: int) -> None:
        while not is_over.is_set():
            try:
                writer.run(f"INSERT INTO t VALUES ({id}, '{id}')")
            except Error as error:
                if "again" not in str(error):
                    raise
            else:
                written.append(id)
                id += 2

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, server.connect(), first) for first in (0, 1)]
        try:
            for kind in ("VARCHAR", "DOUBLE", "BIGINT"):
                goal = len(written) + 5
                wait_until(lambda goal=goal: len(written) > goal or any(own.done() for own in writers), "rows arrive")
                db.run(f"ALTER TABLE t ALTER n TYPE {kind}")
        finally:
            is_over.set()
    for writer in writers:
        writer.result()
    assert db.rows("SELECT id, n FROM t ORDER BY id") == [(id, id) for id in sorted(written)]
    check_sound(db)


def test_a_new_name_that_a_dependant_uses_for_its_own_subquery_still_means_the_table(db):
    db.run(
        "CREATE TABLE raw AS SELECT 1 AS id",
        "CREATE VIEW v AS WITH orders AS (SELECT 5 AS id) SELECT raw.id, orders.id AS own FROM raw, orders",
        "ALTER TABLE raw RENAME TO orders",
        "ALTER TABLE orders ALTER id TYPE VARCHAR CASCADE",
    )
    assert db.rows("FROM v") == [("1", 5)]


def test_a_retry_is_still_a_repeat_after_a_conversion(data):
    with Server(data) as server:
        db = server.start(env=SHRUNK).connect()
        events = "INSERT INTO t SELECT value, value * 2 FROM generate_series(1, 3000)"
        db.run("CREATE TABLE t (id INT, n INT) WITH ('event-id' = 'id')", events)
        db.run("CALL system.erase('t', 'id = 1', 'asked')", "ALTER TABLE t ALTER n TYPE VARCHAR", events)
        server.kill()
        db = server.start().connect()
        db.run(events)
        assert db.value("SELECT count(*) FROM t") == 2999
        assert_refused(db, "INSERT INTO t VALUES (2, '5')", "other values")
        check_sound(db)


@pytest.mark.parametrize("kind", ["VARCHAR", "INT"])
def test_keys_that_are_erased_after_a_conversion_stay_apart_in_the_past(db, kind):
    db.run(
        f"CREATE TABLE t (id INT, who {kind} NOT NULL)",
        "CREATE STATE TABLE s PRIMARY KEY (who) AS SELECT who, id FROM t",
        "INSERT INTO t VALUES (1, '4711'), (2, '4712')",
        "ALTER TABLE t ALTER who TYPE VARCHAR USING 'no. ' || who CASCADE",
    )
    for id in (1, 2):
        erase(db, "t", predicate=f"id = {id}", columns="who", replace_with=f'{{"who": "erased-{id}"}}')
    past = db.rows("SELECT id, who::VARCHAR IN ('4711', '4712') FROM s VERSION AS OF 3 ORDER BY id")
    assert past == [(1, False), (2, False)]
