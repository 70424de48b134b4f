"""A materialized view is read, followed, replaced and dropped as any state table is."""

import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from adbc_driver_manager import Error

from harness import Client, Server, wait_until
from test_subscribe import messages, read_through
from test_verify import problems

SHRUNK = {"ASOFDB_TEST_SHRINK_LIMITS": "1"}
each_limit = pytest.mark.parametrize("env", [{}, SHRUNK], ids=["plain", "shrunk"])
TABLES = [
    "CREATE TABLE pay (customer VARCHAR NOT NULL, note VARCHAR, amount INT)",
    "CREATE TABLE moves (customer VARCHAR NOT NULL, country VARCHAR NOT NULL, score INT, _kind VARCHAR)",
    "CREATE STATE TABLE customers PRIMARY KEY (customer) WITH ('rowkind.field' = '_kind') AS SELECT * FROM moves",
]
VIEWS = {
    "totals": "SELECT customer, sum(amount) AS amount, count(*) AS n FROM pay GROUP BY customer",
    "joined": "SELECT country, sum(amount) AS amount FROM pay JOIN customers USING (customer) GROUP BY country",
    "lowest": "SELECT country, min(score) AS score, max(customer) AS who FROM customers GROUP BY country",
    "best": "SELECT customer, score FROM customers ORDER BY score DESC, customer LIMIT 2",
    "keyless": "SELECT customer, amount FROM pay WHERE amount < 10",
    "by_note": "SELECT note, sum(amount) AS amount FROM pay GROUP BY note",
    "overall": "SELECT count(*) AS n, sum(amount) AS amount FROM pay",
    "nested": "SELECT n, count(*) AS customers, sum(amount) AS amount FROM totals GROUP BY n",
}
# Their key is their first column.
KEYED = [name for name in VIEWS if name not in ("keyless", "overall")]
WRITES = [
    "INSERT INTO moves VALUES ('anna', 'NO', 5, '+I'), ('ben', 'NO', 7, '+I'), ('cleo', 'SE', 1, '+I')",
    "INSERT INTO pay VALUES ('anna', 'rent', 100), ('ben', NULL, 5), ('ben', NULL, 5)",
    "INSERT INTO pay VALUES ('cleo', 'rent', 30), ('anna', NULL, 2)",
    "INSERT INTO moves VALUES ('anna', 'SE', 9, '+U')",
    "INSERT INTO moves VALUES ('ben', 'NO', 7, '-D')",
    "BEGIN; INSERT INTO moves VALUES ('dora', 'DK', 3, '+I');"
    " INSERT INTO pay VALUES ('dora', 'tea', 4), ('ben', NULL, 5); COMMIT",
]
LATEST = {
    "totals": [("anna", 102, 2), ("ben", 15, 3), ("cleo", 30, 1), ("dora", 4, 1)],
    "joined": [("DK", 4), ("SE", 132)],
    "lowest": [("DK", 3, "dora"), ("SE", 1, "cleo")],
    "best": [("anna", 9), ("dora", 3)],
    "keyless": [("anna", 2), ("ben", 5), ("ben", 5), ("ben", 5), ("dora", 4)],
    "by_note": [("rent", 130), ("tea", 4), (None, 17)],
    "overall": [(7, 151)],
    "nested": [(1, 2, 34), (2, 1, 102), (3, 1, 15)],
}
MORE = (
    "BEGIN; INSERT INTO moves VALUES ('ben', 'DK', 8, '+I'), ('cleo', 'SE', 1, '-D');"
    " INSERT INTO pay VALUES ('ben', NULL, 5), ('emil', 'tea', 1); COMMIT"
)
SHARE = "CREATE MATERIALIZED VIEW share AS SELECT customer, 60 / sum(amount) AS part FROM pay GROUP BY customer"
# The first commit at which both registers exist.
FIRST = 2


def create(views: dict[str, str], verb="CREATE") -> list[str]:
    return [f"{verb} MATERIALIZED VIEW {name} AS {sql}" for name, sql in views.items()]


def open_shop(db: Client, views=VIEWS) -> Client:
    """The views reach back over half of the writes, and follow the rest."""
    db.run(*TABLES, *WRITES[:3], *create(views), *WRITES[3:])
    return db


def bag(db: Client, sql: str) -> Counter:
    return Counter(db.rows(sql))


def check_latest(db: Client, names=VIEWS) -> None:
    assert {name: bag(db, f"FROM {name}") for name in names} == {name: Counter(LATEST[name]) for name in names}


def answers(db: Client, commit: int, views=VIEWS) -> dict[str, Counter]:
    """What SQLite makes of the queries, from the events up to a commit."""
    events = """SELECT 'pay', customer, note, amount, NULL, _commit, _seq FROM pay
        UNION ALL SELECT 'moves', customer, country, score, _kind, _commit, _seq FROM moves ORDER BY 6, 7"""
    with closing(sqlite3.connect(":memory:")) as lite:
        lite.execute("CREATE TABLE pay (customer, note, amount)")
        lite.execute("CREATE TABLE customers (customer PRIMARY KEY, country, score)")
        for table, *row, kind, _, _ in db.rows(f"AS OF VERSION {commit} {events}"):
            lite.execute(f"REPLACE INTO {'pay' if table == 'pay' else 'customers'} VALUES (?, ?, ?)", row)
            lite.execute("DELETE FROM customers WHERE customer = ? AND ? = '-D'", (row[0], kind))
        for name, sql in views.items():
            lite.execute(f"CREATE VIEW {name} AS {sql}")
        return {name: Counter(lite.execute(f"SELECT * FROM {name}")) for name in views}


def check_views(db: Client, commits=None, views=VIEWS) -> None:
    """Each equals its query, by default at the latest commit."""
    for commit in commits or [db.head()]:
        found = {name: bag(db, f"FROM {name} VERSION AS OF {commit}") for name in views}
        assert found == answers(db, commit, views), commit


def writes(db: Client) -> list[int]:
    return [commit for (commit,) in db.rows("SELECT commit FROM system.commits WHERE row_count > 0 ORDER BY 1")]


def changes(name: str, after: int = 0) -> str:
    return f"SELECT * EXCLUDE (_recorded_at) FROM changes('{name}', {after})"


def net(changed: list[tuple]) -> dict[tuple, int]:
    found = Counter()
    for *row, kind, _ in changed:
        found[tuple(row)] += 1 if kind[0] == "+" else -1
    return {row: count for row, count in found.items() if count}


def difference(new: Counter, old: list[tuple]) -> dict[tuple, int]:
    return {row: change for row in {*new, *old} if (change := new[row] - old.count(row))}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """For tests that only read."""
    with Server(tmp_path_factory.mktemp("shop") / "data") as server:
        yield open_shop(server.start(env=SHRUNK).connect())


@pytest.fixture(scope="module")
def past(shop):
    return {commit: answers(shop, commit) for commit in [FIRST, *writes(shop)]}


def test_it_reaches_back_and_follows(shop):
    check_latest(shop)
    check_views(shop, [FIRST, *writes(shop)])
    listed = shop.rows("SELECT table_name, lag_commits FROM system.tables WHERE kind = 'materialized_view'")
    assert dict(listed) == dict.fromkeys(VIEWS, 0)


def test_its_key_is_described_unless_it_is_hidden(shop):
    for name, sql in VIEWS.items():
        columns = shop.arrow(sql).column_names
        described = [(row[0], row[3]) for row in shop.rows(f"DESCRIBE {name}")]
        assert described == [(column, name in KEYED and column == columns[0]) for column in columns]
        listed = f"SELECT column_name FROM information_schema.columns WHERE table_name = '{name}'"
        assert bag(shop, listed) == Counter((column,) for column in columns)
        assert shop.adbc.adbc_get_table_schema(name).names == columns
        assert shop.arrow(f"FROM changes('{name}')").column_names == [*columns, "_kind", "_commit", "_recorded_at"]
    for source in ("keyless", "by_note", "changes('keyless')", "keyless FOR SYSTEM_TIME ALL"):
        with pytest.raises(Error, match="_row_key"):
            shop.rows(f"SELECT _row_key FROM {source}")


@pytest.mark.parametrize("name", VIEWS)
def test_changes_and_versions_give_each_commits_rows(shop, past, name):
    changed, versions = shop.rows(changes(name)), shop.rows(f"FROM {name} FOR SYSTEM_TIME ALL")
    assert shop.rows(f"SUBSCRIBE SELECT * EXCLUDE (_recorded_at) FROM changes('{name}', 0, {max(past)})") == changed
    times = dict(shop.rows("SELECT commit, committed_at FROM system.commits"))
    for commit, expected in past.items():
        assert net([row for row in changed if row[-1] <= commit]) == expected[name]
        held = (row[:-2] for row in versions if row[-2] <= times[commit] and not (row[-1] and row[-1] <= times[commit]))
        assert Counter(held) == expected[name]


def test_a_commit_gives_the_net_change_of_each_key(shop):
    *_, third, moved, left, last = writes(shop)
    assert shop.rows(changes("joined", third)) == [
        ("NO", 112, "-U", moved),
        ("NO", 10, "+U", moved),
        ("SE", 30, "-U", moved),
        ("SE", 132, "+U", moved),
        ("NO", 10, "-D", left),
        ("DK", 4, "+I", last),
    ]
    assert shop.rows(f"{changes('by_note', third)} WHERE note IS NULL") == [
        (None, 12, "-U", last),
        (None, 17, "+U", last),
    ]
    assert sorted(shop.rows(changes("keyless", third))) == [("ben", 5, "+I", last), ("dora", 4, "+I", last)]


@pytest.mark.parametrize("name", KEYED)
def test_lookups_and_key_reads(shop, past, name):
    key = shop.arrow(f"FROM {name}").column_names[0]
    expected = [(commit, *row) for commit in past for row in past[commit][name] if row[0] is not None]
    keys = {row[1] for row in expected}
    wanted = f"(VALUES {', '.join(f'({value!r})' for value in keys)}, (NULL)) k (k)"
    points = f"(VALUES {', '.join(f'({commit})' for commit in past)}) c (c)"
    lookup = f"SELECT c, v.* FROM {wanted} CROSS JOIN {points} JOIN {name} VERSION AS OF c.c AS v ON v.{key} = k.k"
    assert bag(shop, lookup) == Counter(expected)

    for value in keys:
        read = f"SELECT * FROM {name} WHERE {key} = {value!r}"
        assert shop.rows(read) == [row for row in LATEST[name] if row[0] == value]
    assert "KeyReadExec" in str(shop.rows(f"EXPLAIN {read}"))
    join = f"SELECT v.* FROM {wanted} JOIN {name} v ON v.{key} {{}} k.k"
    assert bag(shop, join.format("=")) == Counter(row for row in LATEST[name] if row[0] is not None)
    assert bag(shop, join.format("IS NOT DISTINCT FROM")) == Counter(LATEST[name])


def test_a_null_key_is_found_but_joins_nothing_and_a_hidden_one_has_no_lookup(shop):
    assert shop.rows("SELECT * FROM by_note WHERE note IS NULL") == [(None, 17)]
    assert shop.rows("SELECT * FROM by_note WHERE note IN ('tea', NULL)") == [("tea", 4)]
    assert bag(shop, "SELECT * FROM by_note WHERE note = 'tea' OR note IS NULL") == Counter([("tea", 4), (None, 17)])
    assert shop.value("SELECT count(*) FROM pay WHERE note IN (SELECT note FROM by_note)") == 3
    assert shop.value("SELECT count(v.amount) FROM pay LEFT JOIN by_note v USING (note)") == 3
    assert shop.value("SELECT count(note) FROM by_note") == 2
    with pytest.raises(Error, match=r"keyless.* key") as refusal:
        shop.rows("SELECT * FROM pay p JOIN keyless VERSION AS OF p._commit AS k ON k.customer = p.customer")
    assert "_row_key" not in str(refusal.value)


def test_subscribers_and_feeds_follow_it(server, db):
    open_shop(db).run(
        "CREATE STATE TABLE copied PRIMARY KEY (country) AS SELECT * FROM changes('joined')",
        "CREATE STATE TABLE small PRIMARY KEY (customer) WITH ('merge-engine' = 'aggregation',"
        " 'fields.amount.aggregate-function' = 'sum') AS SELECT customer, amount FROM changes('keyless')",
        "CREATE STATE TABLE before PRIMARY KEY (customer) AS SELECT p.customer, t.amount, v.amount AS noted FROM pay p"
        " JOIN totals VERSION AS OF p._commit - 1 AS t ON t.customer = p.customer"
        " LEFT JOIN by_note VERSION AS OF p._commit AS v ON v.note = p.note",
    )
    head = db.head()
    streams = {name: messages(server, f"SUBSCRIBE {changes(name, head)}") for name in VIEWS}
    assert [next(stream) for stream in streams.values()] == [([], head)] * len(VIEWS)
    db.run(MORE)
    expected = answers(db, head + 1)
    for name, stream in streams.items():
        with closing(stream):
            sent, _ = read_through(stream, head + 1)
        assert net(sent) == difference(expected[name], LATEST[name]), name
    assert db.rows("FROM copied ORDER BY 1") == [("DK", 24), ("SE", 102)]
    assert db.rows("FROM small ORDER BY 1") == [("anna", 2), ("ben", 20), ("dora", 4), ("emil", 1)]
    assert db.rows("FROM before ORDER BY 1") == [("anna", 100, None), ("ben", 15, None)]


def test_a_replacement_counts_from_its_commit(server, db):
    large = "FROM (SELECT * FROM pay WHERE amount > 4) pay"
    other = {name: sql.replace("FROM pay", large).replace("LIMIT 2", "LIMIT 1") for name, sql in VIEWS.items()}
    other["lowest"] = VIEWS["lowest"].replace("min(", "max(")
    before = open_shop(db).head()
    db.run(*create(other, "CREATE OR REPLACE"))
    replaced = db.head()
    db.run(*create(other, "CREATE OR REPLACE"))
    for name, expected in answers(db, replaced, other).items():
        changed = db.rows(changes(name, before))
        assert net(changed) == difference(expected, LATEST[name])
        # The same query again changes nothing.
        assert max(row[-1] for row in changed) <= replaced
    assert [row[:-1] for row in db.rows(changes("joined", before))] == [
        ("DK", 4, "-D"),
        ("SE", 132, "-U"),
        ("SE", 130, "+U"),
    ]

    server.kill()
    db = server.start().connect()
    db.run(MORE)
    check_views(db, [writes(db)[2], before])
    check_views(db, views=other)
    assert problems(db) == []


def test_a_replacement_can_change_the_key_and_the_kind(db):
    open_shop(db, {"v": VIEWS["totals"]})
    commits = {db.head(): VIEWS["totals"]}
    for kind, sql in [
        ("MATERIALIZED VIEW v", VIEWS["keyless"]),
        ("MATERIALIZED VIEW v", "SELECT customer, amount FROM pay WHERE amount > 4"),
        ("MATERIALIZED VIEW v", "SELECT customer, score AS amount FROM customers"),
        ("STATE TABLE v PRIMARY KEY (customer)", "SELECT customer, amount FROM pay WHERE amount > 10"),
        ("MATERIALIZED VIEW v", "SELECT note AS customer, max(amount) AS amount FROM pay GROUP BY note"),
        ("MATERIALIZED VIEW v", "SELECT 'all' AS customer, max(amount) AS amount FROM pay"),
    ]:
        db.run(f"CREATE OR REPLACE {kind} AS {sql}", "INSERT INTO pay VALUES ('ben', NULL, 5)")
        assert net(db.rows(changes("v"))) == bag(db, sql), sql
        commits[db.head()] = sql
    for commit, sql in commits.items():
        check_views(db, [commit], {"v": sql})
    assert problems(db) == []


def test_what_it_uses_stays_until_it_is_dropped(server, db):
    open_shop(db).run(
        "CREATE VIEW plain AS SELECT customer, amount FROM pay",
        "CREATE MATERIALIZED VIEW above AS SELECT customer, max(amount) AS amount FROM plain GROUP BY customer",
    )
    before = db.head()
    for sql, cause in [
        ("DROP MATERIALIZED VIEW totals", "nested"),
        ("DROP TABLE customers", "joined|lowest|best"),
        ("DROP VIEW plain", "above"),
        ("ALTER TABLE pay DROP note", "by_note"),
        ("CREATE OR REPLACE VIEW plain AS SELECT customer, amount FROM pay WHERE amount > 5", "above"),
        (f"CREATE OR REPLACE MATERIALIZED VIEW totals AS {VIEWS['by_note']}", "nested"),
        ("CREATE OR REPLACE MATERIALIZED VIEW totals AS SELECT * FROM totals", "itself|cycle"),
        ("DROP MATERIALIZED VIEW pay", "register"),
        ("INSERT INTO totals VALUES ('anna', 1, 1)", "totals"),
        (create(VIEWS)[0], "exists"),
    ]:
        with pytest.raises(Error, match=cause):
            db.run(sql)
    db.run("CREATE MATERIALIZED VIEW IF NOT EXISTS totals AS SELECT 1 AS n FROM pay", "CALL system.publish()")
    check_latest(db)

    db.run(*(f"DROP MATERIALIZED VIEW {name}" for name in ["above", *reversed(VIEWS), "IF EXISTS totals"]), MORE)
    with pytest.raises(Error, match="totals"):
        db.rows("FROM totals")
    server.kill()
    db = server.start().connect()
    wait_until(lambda: len(list(server.data.glob("warehouse/state/public.db/*"))) == 1, "only customers has a folder")
    db.run("CREATE MATERIALIZED VIEW totals AS SELECT count(*) AS n FROM pay")
    assert db.rows("FROM totals") == [(9,)]
    check_views(db, [writes(db)[3], before])
    assert problems(db) == []


def test_it_outlasts_changes_of_its_tables_and_show_create_makes_it_again(server, db):
    open_shop(db)
    definitions = {name: db.rows(f"SHOW CREATE MATERIALIZED VIEW {name}")[0][-1] for name in VIEWS}
    db.run(*(sql.replace(f"VIEW {name}", f"VIEW {name}_again", 1) for name, sql in definitions.items()))
    for name in VIEWS:
        assert bag(db, f"FROM {name}_again") == Counter(LATEST[name])
        assert db.rows(f"DESCRIBE {name}_again") == db.rows(f"DESCRIBE {name}")
    db.run(
        "ALTER TABLE pay RENAME amount TO paid, ADD amount INT",
        TABLES[2].replace("CREATE", "CREATE OR REPLACE") + " WHERE customer <> 'anna'",
        "INSERT INTO pay VALUES ('cleo', NULL, 1, 1000)",
    )
    for _ in range(2):
        assert db.rows("FROM joined ORDER BY 1") == [("DK", 4), ("SE", 31)]
        assert db.rows("FROM best ORDER BY 1") == [("cleo", 1), ("dora", 3)]
        assert db.rows("FROM overall") == [(8, 152)]
        server.kill()
        db = server.start().connect()
    assert problems(db) == []


def test_no_way_of_reading_gives_rows_of_a_commit_at_which_it_fails(server, db):
    open_shop(db, {}).run(SHARE, "CREATE MATERIALIZED VIEW above AS SELECT sum(part) AS part FROM share")
    good = db.head()
    db.run("INSERT INTO pay VALUES ('ben', NULL, -15)")
    with pytest.raises(Error, match="zero"):
        db.run(SHARE.replace("share", "other"))
    for is_mended in (False, True):
        for sql in [
            f"FROM share VERSION AS OF {good + 1}",
            f"SELECT * FROM share VERSION AS OF {good + 1} WHERE customer = 'ben'",
            f"FROM above VERSION AS OF {good + 1}",
            f"FROM changes('share', {good}, {good + 1})",
            f"SUBSCRIBE SELECT * FROM changes('share', {good}, {good + 1})",
            "SELECT s.part FROM pay p JOIN share VERSION AS OF p._commit AS s USING (customer) WHERE p.amount < 0",
        ]:
            with pytest.raises(Error, match="zero"):
                print(sql, db.rows(sql))
        assert db.rows(f"SELECT * FROM share VERSION AS OF {good} WHERE customer = 'ben'") == [("ben", 4)]
        assert (db.about("share", "stalled_because") is None) == is_mended
        assert problems(db) == []
        db.run("INSERT INTO pay VALUES ('ben', NULL, 1)")
        server.kill()
        db = server.start().connect()
    assert db.rows("FROM above") == [(47,)]
