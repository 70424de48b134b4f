"""A source's tables change, often in ways that replication does not tell, and following them must never harm it."""

import pytest

from harness import Server, wait_until
from origin import VERSIONS, catch_up, copied_again, refusal, rows_if_known

pytestmark = pytest.mark.parametrize("origin", VERSIONS, indirect=True)
TABLES = """CREATE TYPE mood AS ENUM ('ok', 'bad');
    CREATE TABLE t (id INT PRIMARY KEY, n INT, name VARCHAR(10), mood mood); CREATE TABLE other (id INT PRIMARY KEY);
    INSERT INTO t VALUES (1, 10, 'a', 'ok'), (2, NULL, 'b', 'bad')"""
PARTITIONED = """CREATE TABLE t (id INT PRIMARY KEY, n INT) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
    CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20);
    INSERT INTO t VALUES (1, 1), (2, 2), (11, 11)"""


def unknown_commits(db, table, after):
    commits = range(after, db.head() + 1)
    return [commit for commit in commits if rows_if_known(db, f"FROM erp.{table} VERSION AS OF {commit}") is None]


def test_changes_that_leave_old_rows_alone_need_no_copy(origin, db):
    origin.run(TABLES)
    origin.follow(db)
    start = db.head()
    for sql in [
        "UPDATE t SET n = 1; ALTER TABLE t ADD extra TEXT; UPDATE t SET extra = 'new' WHERE id = 1",
        "ALTER TABLE t RENAME name TO title",
        "ALTER TABLE t RENAME id TO nr; INSERT INTO t VALUES (3, 3, 'c')",
        "ALTER TABLE t DROP n; ALTER TABLE t ALTER title TYPE TEXT; UPDATE t SET title = 'much longer than ten'",
        "ALTER TABLE t ADD n DATE; ALTER TYPE mood ADD VALUE 'fine'",
        "VACUUM FULL t",
        "ALTER TABLE t RENAME nr TO id; UPDATE t SET n = '2026-01-01', mood = 'fine'",
    ]:
        origin.run(sql)
        origin.assert_followed(db, "t")
    assert (unknown_commits(db, "t", start), copied_again(db, "t")) == ([], [])
    assert db.rows(f"SELECT id, n, name FROM erp.t VERSION AS OF {start} ORDER BY 1") == [(1, 10, "a"), (2, None, "b")]
    db.rows("CALL system.verify()")


UNSEEN = {
    "default": ("ALTER TABLE t ADD paid BOOLEAN DEFAULT false", [1, 2]),
    "volatile-default": ("ALTER TABLE t ADD serial SERIAL", [1, 2]),
    "using": ("ALTER TABLE t ALTER n TYPE INT USING n * 2", [1]),
    "widened": ("ALTER TABLE t ALTER n TYPE BIGINT, ALTER id TYPE BIGINT", []),
    "retyped": ("ALTER TABLE t ALTER n TYPE TEXT", [1]),
    "label": ("ALTER TYPE mood RENAME VALUE 'bad' TO 'poor'", [2]),
    "same-name": ("ALTER TABLE t DROP mood; ALTER TABLE t ADD mood mood", []),
    "new-key": ("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (name)", [1, 2]),
    "names-swapped": (
        """ALTER TABLE t RENAME n TO was; ALTER TABLE t RENAME id TO n; ALTER TABLE t RENAME was TO id;
            UPDATE t SET id = 5 WHERE n = 2; ALTER TABLE t RENAME n TO nr; ALTER TABLE t RENAME id TO n;
            ALTER TABLE t RENAME nr TO id""",
        [2],
    ),
    "renamed-and-back": ("ALTER TABLE t RENAME TO u; UPDATE u SET n = 5 WHERE id = 2; ALTER TABLE u RENAME TO t", [2]),
    "swapped": (
        """CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u SELECT * FROM t; UPDATE u SET n = 5 WHERE id = 2;
            DROP TABLE t; ALTER TABLE u RENAME TO t""",
        [2],
    ),
}


@pytest.mark.parametrize("change", UNSEEN)
def test_rows_that_change_unseen_are_copied_and_the_points_between_are_refused(origin, db, change):
    origin.run(TABLES)
    origin.follow(db)
    start, before, (sql, differing) = db.head(), db.rows("FROM erp.t ORDER BY id"), UNSEEN[change]
    db.run("ALTER SOURCE erp PAUSE")
    origin.run(sql, "INSERT INTO other VALUES (1)")
    db.run("ALTER SOURCE erp RESUME")
    origin.assert_followed(db, "t", "other")
    assert copied_again(db, "t") == [("copy", key) for key in differing]
    assert db.value("SELECT _commit FROM erp_events.other") in unknown_commits(db, "t", start)
    assert unknown_commits(db, "other", start) == []
    assert db.rows(f"FROM erp.t VERSION AS OF {start} ORDER BY id") == before
    origin.run("UPDATE t SET id = id + 5")
    origin.assert_followed(db, "t")
    db.rows("CALL system.verify()")


def test_history_before_a_change_of_columns_is_kept_however_late_we_come(origin, db):
    origin.run(TABLES)
    origin.follow(db)
    db.run("ALTER SOURCE erp PAUSE")
    origin.run("UPDATE t SET n = 77 WHERE id = 1", "ALTER TABLE t ADD paid BOOLEAN DEFAULT true", "UPDATE t SET n = 78")
    db.run("ALTER SOURCE erp RESUME")
    origin.assert_followed(db, "t")
    commit = db.value("SELECT _commit FROM erp_events.t WHERE n = 77")
    assert db.value(f"SELECT n FROM erp.t VERSION AS OF {commit} WHERE id = 1") == 77


def test_views_lookups_and_changes_go_on_after_a_copy(origin, db):
    origin.run(TABLES)
    origin.follow(db)
    db.run("CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM erp.t")
    start = db.head()
    origin.run("ALTER TABLE t ALTER n TYPE INT USING coalesce(n, 0) + 1, ADD paid BOOLEAN DEFAULT true")
    catch_up(db)
    [unknown, *_] = unknown_commits(db, "t", start)
    for sql in [
        f"FROM total VERSION AS OF {unknown}",
        f"FROM (SELECT 1 AS id, {unknown} AS at) k JOIN erp.t VERSION AS OF k.at t ON t.id = k.id",
    ]:
        assert "is not known" in refusal(db, sql)
    assert db.value("FROM total") == 12
    assert db.rows(f"SELECT id, n FROM changes('erp.t', {start}) WHERE _kind = '+U' ORDER BY 1") == [(1, 11), (2, 1)]


def test_one_table_that_cannot_follow_is_shown_and_the_others_go_on(origin, db):
    origin.run(TABLES)
    origin.follow(db)
    db.run("CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM erp.t")
    origin.run("ALTER TABLE t DROP n; UPDATE t SET name = 'z'", "INSERT INTO other VALUES (1)")
    assert "total uses it" in refusal(db, "CALL system.await_source('erp')")
    assert "total uses it" in db.value("SELECT error FROM system.sources")
    assert db.rows("SELECT source_table, state FROM system.source_tables") == [("other", "following"), ("t", "failing")]
    assert db.rows("FROM erp.other") == [(1,)]
    assert "is not known" in refusal(db, "FROM total")
    db.run("DROP MATERIALIZED VIEW total")
    origin.assert_followed(db, "t")


@pytest.mark.parametrize(
    "sql",
    [
        "TRUNCATE low",
        "ALTER TABLE t DETACH PARTITION low",
        "DROP TABLE high",
        """ALTER TABLE t DETACH PARTITION low; UPDATE low SET n = 9;
            ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10)""",
        """CREATE TABLE top (LIKE t); INSERT INTO top VALUES (21, 21);
            ALTER TABLE t ATTACH PARTITION top FOR VALUES FROM (20) TO (30)""",
        "CREATE TABLE top PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21, 21); DROP TABLE top",
    ],
)
def test_partitions_that_change_unseen(origin, db, sql):
    origin.run(PARTITIONED)
    origin.follow(db)
    origin.run(sql)
    origin.assert_followed(db, "t")


def test_rows_move_between_partitions_and_an_empty_one_needs_no_copy(origin, db):
    origin.run(PARTITIONED)
    assert list(origin.follow(db)) == ["t"]
    start = db.head()
    origin.run("CREATE TABLE top PARTITION OF t FOR VALUES FROM (20) TO (30)")
    catch_up(db)
    origin.run("UPDATE t SET id = id + 20 WHERE id < 10", "INSERT INTO low VALUES (3, 3)", "DELETE FROM high")
    origin.assert_followed(db, "t")
    assert unknown_commits(db, "t", start) == []


def test_tables_come_and_go(origin, db):
    origin.run(TABLES)
    origin.follow(db)
    start = db.head()
    origin.run("CREATE TABLE new (id INT PRIMARY KEY); INSERT INTO new VALUES (1); ALTER TABLE t RENAME TO renamed")
    origin.assert_followed(db, "new", "renamed")
    assert "dropped or renamed" in refusal(db, "FROM erp.t")
    assert len(db.rows(f"FROM erp.t VERSION AS OF {start}")) == 2
    origin.run("ALTER TABLE renamed RENAME TO t; DELETE FROM t WHERE id = 1")
    origin.assert_followed(db, "t")

    db.run("ALTER SOURCE erp DROP TABLE t")
    origin.run("DELETE FROM t")
    catch_up(db)
    assert len(db.rows("FROM erp.t")) == 1
    assert origin.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1") == [("new",), ("other",)]
    db.run("ALTER SOURCE erp ADD TABLE t")
    origin.assert_followed(db, "t")


def test_no_table_is_published_whose_own_updates_would_then_fail(origin, db):
    is_18 = origin.cluster.version >= 18
    origin.run(
        """CREATE TABLE keyless (id INT); CREATE TABLE deferred (id INT PRIMARY KEY DEFERRABLE);
           CREATE TABLE nameless (id INT PRIMARY KEY); ALTER TABLE nameless REPLICA IDENTITY NOTHING;
           CREATE UNLOGGED TABLE scratch (id INT PRIMARY KEY); CREATE TABLE loses_key (id INT PRIMARY KEY);
           CREATE TABLE split (id INT PRIMARY KEY) PARTITION BY HASH (id);
           CREATE TABLE part PARTITION OF split FOR VALUES WITH (MODULUS 1, REMAINDER 0);
           ALTER TABLE part REPLICA IDENTITY NOTHING;
           CREATE TABLE stored (id INT PRIMARY KEY, twice INT GENERATED ALWAYS AS (id * 2) STORED);
           ALTER TABLE stored REPLICA IDENTITY FULL; CREATE TABLE child (id INT) INHERITS (loses_key)""",
        f"CREATE TABLE virtual (id INT {'PRIMARY KEY, twice INT GENERATED ALWAYS AS (id * 2) VIRTUAL' * is_18})",
        "ALTER TABLE virtual REPLICA IDENTITY FULL",
    )
    said = origin.follow(db)
    assert {name for name, (table, *_) in said.items() if table} == {"loses_key", "stored"}
    assert all(state == "left out" and note for table, state, note in said.values() if not table)
    assert "primary key" in refusal(db, "ALTER SOURCE erp ADD TABLE keyless")
    for table in said:
        origin.run(
            f"INSERT INTO {table} (id) VALUES (1); UPDATE {table} SET id = id + 1; DELETE FROM {table} WHERE id = 0"
        )
    catch_up(db)
    assert db.rows("FROM erp.stored") == [(2, 4) if is_18 else (2,)]
    assert is_18 or "twice" in said["stored"][2]

    origin.run("ALTER TABLE loses_key DROP CONSTRAINT loses_key_pkey")
    wait_until(lambda: origin.rows("SELECT tablename FROM pg_publication_tables") == [("stored",)], "it is unpublished")
    origin.run("UPDATE loses_key SET id = 9")
    catch_up(db)
    assert "could no longer be published" in refusal(db, "FROM erp.loses_key")


def test_the_log_is_freed_while_only_other_tables_change(origin, db):
    origin.run(TABLES)
    origin.follow(db, "FOR TABLES (t)")
    start = db.head()
    origin.run("INSERT INTO other SELECT generate_series(1, 1000)")
    [(end,)] = origin.rows("SELECT pg_current_wal_flush_lsn()::text")
    passed = f"SELECT FROM pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn >= '{end}'"
    wait_until(lambda: origin.rows(passed), "the slot has moved on")
    assert db.head() == start


def test_a_label_within_a_composite_or_a_range_is_followed(origin, db):
    origin.run(
        """CREATE TYPE mood AS ENUM ('ok', 'bad'); CREATE TYPE pair AS (moods mood[], n INT);
           CREATE TYPE span AS RANGE (subtype = mood);
           CREATE TABLE a (id INT PRIMARY KEY, v pair); INSERT INTO a VALUES (1, '({bad},1)');
           CREATE TABLE b (id INT PRIMARY KEY, v span); INSERT INTO b VALUES (1, '[ok,bad]')"""
    )
    origin.follow(db)
    origin.run("ALTER TYPE mood RENAME VALUE 'bad' TO 'poor'")
    catch_up(db)
    assert db.rows("SELECT a.v, b.v FROM erp.a, erp.b") == [("({poor},1)", "[ok,poor]")]


def test_a_name_that_moves_to_another_column_keeps_no_wrong_value(origin, db):
    origin.run("CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT); INSERT INTO t VALUES (1, 1, 2)")
    origin.follow(db)
    db.run("ALTER SOURCE erp PAUSE")
    origin.run("ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO c", "INSERT INTO t VALUES (2, 4)")
    origin.run("ALTER TABLE t RENAME c TO a")
    db.run("ALTER SOURCE erp RESUME")
    origin.assert_followed(db, "t")


def test_a_copy_waits_for_an_open_transaction_while_other_tables_go_on(origin, db):
    origin.run(TABLES)
    origin.follow(db)
    with origin.connect() as slow, slow.transaction():
        slow.execute("INSERT INTO other VALUES (1)")
        origin.run("ALTER TABLE t ADD paid BOOLEAN DEFAULT true")
        notes = "SELECT max(note) FROM system.source_tables"
        wait_until(lambda: "transaction that is open" in (db.value(notes) or ""), "it says why")
        origin.run("INSERT INTO other VALUES (2)")
        wait_until(lambda: db.rows("FROM erp.other") == [(2,)], "the other table has gone on")
        assert len(origin.slots()) == 1
    origin.assert_followed(db, "t", "other")


def test_a_column_of_a_growing_table_that_takes_another_type_hides_no_value(origin, db):
    origin.run("CREATE TABLE t (id INT PRIMARY KEY, day DATE); INSERT INTO t VALUES (1, '2026-01-01')")
    origin.follow(db, "WITH ('register-only' = 't')")
    db.run("CREATE MATERIALIZED VIEW days AS SELECT count(day) AS n FROM erp_events.t")
    origin.run("INSERT INTO t VALUES (2, 'infinity')", "DELETE FROM t")
    assert "days would not see" in refusal(db, "CALL system.await_source('erp')")
    db.run("DROP MATERIALIZED VIEW days")
    catch_up(db)
    origin.run("ALTER TABLE t ADD more INT", "INSERT INTO t VALUES (3, '2026-01-03')")
    catch_up(db)
    assert "day" in refusal(db, "SELECT count(day) FROM erp_events.t")
    days = "SELECT day_1::TEXT, day_2 FROM erp_events.t ORDER BY id"
    assert db.rows(days) == [("2026-01-01", None), (None, "infinity"), (None, "2026-01-03")]
    db.run("CALL system.erase('erp_events.t', 'id < 3', 'asked', columns => 'day')")
    assert db.rows(days) == [(None, None), (None, None), (None, "2026-01-03")]


def test_a_column_that_widens_within_the_first_large_transaction_hides_no_value(origin, data):
    origin.run("CREATE TABLE t (id INT PRIMARY KEY, day DATE)")
    with Server(data) as server:
        db = server.start(env={"ASOFDB_TEST_SHRINK_LIMITS": "1"}).connect()
        origin.follow(db, "WITH ('register-only' = 't')")
        origin.run(
            "INSERT INTO t SELECT n, '2026-01-01' FROM generate_series(1, 2000) n; INSERT INTO t VALUES (0, 'infinity')"
        )
        catch_up(db)
        assert "day" in refusal(db, "SELECT count(day) FROM erp_events.t")
        assert db.value("SELECT count(day_1) + count(day_2) FROM erp_events.t") == 2001


def test_an_erasure_reaches_the_earlier_fields_of_a_column_and_no_other(origin, db):
    origin.run(
        """CREATE TABLE t (id INT PRIMARY KEY, day DATE, day_7 TEXT, name TEXT, note TEXT);
           INSERT INTO t VALUES (1, '2026-01-01', 'week', 'Oslo', 'first')"""
    )
    origin.follow(db)
    for change in [
        "UPDATE t SET day = 'infinity'",
        "ALTER TABLE t RENAME name TO city",
        "ALTER TABLE t DROP note",
        "ALTER TABLE t ADD name TEXT, ADD note TEXT; UPDATE t SET name = 'Ola', note = 'second'",
        "DELETE FROM t",
    ]:
        origin.run(change)
        catch_up(db)
    db.run("CALL system.erase('erp_events.t', 'true', 'asked', columns => 'day, name, note')")
    rows = db.arrow("SELECT * FROM erp_events.t").to_pylist()
    own = {"id", "_op", "_source_time", "_commit", "_seq", "_recorded_at"}
    assert {value for row in rows for name, value in row.items() if name not in own} == {None, "week", "Oslo"}
