"""system.retire_history: no answer from the horizon on changes, and what lies before it leaves the disk."""

import random
from collections import Counter

import pytest
from adbc_driver_manager import Error

from harness import Server, asofdb, rows, wait_until
from producers import assert_refused
from readers import READERS, open_catalog, read_with_pypaimon
from test_erase import NAME, NOTE, OWED, PAY, SUM, check_erased, cite, erase, new_agent
from traces import traces

SHRUNK = {"ASOFDB_TEST_SHRINK_LIMITS": "1"}
KINDS = "'rowkind.field' = '_kind'"
STATE = {
    "latest": f"WITH ({KINDS}) AS SELECT k, v, kind AS _kind FROM {{0}}.events",
    "ordered": f"WITH ({KINDS}, 'sequence.field' = 's') AS SELECT k, v, s, kind AS _kind FROM {{0}}.events",
    "earliest": "WITH ('merge-engine' = 'first-row') AS SELECT k, v FROM {0}.events",
    "summed": f"WITH ({SUM}, {KINDS}, 'aggregation.remove-record-on-delete' = 'true') AS "
    "SELECT k, v AS amount, kind AS _kind FROM {0}.events",
    "joined": "WITH ('merge-engine' = 'partial-update', 'fields.s.sequence-group' = 'v') AS "
    "SELECT k, v, s FROM {0}.events UNION ALL BY NAME SELECT k, w FROM {0}.visits",
    "chained": f"WITH ({SUM}, {KINDS}) AS SELECT v % 3 AS k, v AS amount, _kind FROM changes('{{0}}.latest')",
    "looked": f"WITH ({SUM}) AS SELECT x.k, o.v AS amount FROM {{0}}.visits x "
    "LEFT JOIN {0}.ordered VERSION AS OF x._commit - 1 AS o ON o.k = x.k",
}


def retire(db, register: str, horizon: int) -> None:
    last = db.value(f"SELECT CAST(committed_at AS VARCHAR) FROM system.commits WHERE commit = {horizon}")
    call = f"CALL system.retire_history('{register}', TIMESTAMPTZ '{last}' + INTERVAL '1 microsecond')"
    assert db.rows(call)[0][1] == horizon


def answers(db, schema: str, horizon: int) -> dict[str, Counter]:
    """Scans, changes, lookups of every key at every commit, and versions."""
    points = f"generate_series({horizon}, {db.head()}) c(c) CROSS JOIN generate_series(0, 9) k(k)"
    time = f"(SELECT committed_at FROM system.commits WHERE commit = {horizon})"
    queries = [f"SELECT k, v, s, kind, _commit FROM changes('{{0}}.events', {horizon})"]
    for name in STATE:
        queries += [
            f"SELECT * FROM {{0}}.{name} VERSION AS OF {horizon}",
            f"SELECT * FROM changes('{{0}}.{name}', {horizon})",
            f"SELECT c.c, t.* FROM {points} JOIN {{0}}.{name} VERSION AS OF c.c AS t ON t.k = k.k",
            f"SELECT * FROM {{0}}.{name} FOR SYSTEM_TIME ALL WHERE _system_to IS NULL OR _system_to > {time}",
        ]
    return {sql: Counter(db.rows(sql.format(schema))) for sql in queries}


def test_every_answer_from_the_horizon_on_survives(data):
    """The schema `twin` gets the same commits, keeps its history, and never has the events that are erased."""
    chance, schemas, commits = random.Random(1), ("public", "twin"), []

    def write(count: int, erased=()) -> None:
        for _ in range(count):
            kinds = chance.choices(["+I", "+U", "-U", "-D"], [3, 2, 1, 3], k=chance.randint(1, 9))
            events = [(chance.randrange(8), chance.randrange(50), chance.randrange(9), kind) for kind in kinds]
            visit = (chance.randrange(10), chance.randrange(50))
            script = [
                f"INSERT INTO {schema}.events VALUES {str(own)[1:-1]}; INSERT INTO {schema}.visits VALUES {visit};"
                for schema, own in zip(schemas, ([*events, *erased], events), strict=True)
            ]
            db.run(f"BEGIN; {' '.join(script)} COMMIT")
            commits.append(db.head())
        db.run("CALL system.publish()")

    def location(name: str) -> str:
        return db.value(f"SELECT location FROM system.tables WHERE table_schema = 'public' AND table_name = '{name}'")

    def compare(horizon: int) -> None:
        own, twin = (answers(db, schema, horizon) for schema in schemas)
        for sql in own:
            assert own[sql] == twin[sql], sql
        for name in STATE:
            published = read_with_pypaimon(location(name))
            assert Counter(rows(published)) == Counter(db.rows(f"SELECT * FROM twin.{name}")), name

    with Server(data) as server:
        db = server.start(env=SHRUNK).connect()
        db.run("CREATE SCHEMA twin")
        for schema in schemas:
            db.run(
                f"CREATE TABLE {schema}.events (k BIGINT, v BIGINT, s BIGINT, kind VARCHAR)",
                f"CREATE TABLE {schema}.visits (k BIGINT, w BIGINT)",
                *(f"CREATE STATE TABLE {schema}.{n} PRIMARY KEY (k) {sql.format(schema)}" for n, sql in STATE.items()),
            )
        write(8)
        write(8)
        retire(db, "events", horizon := chance.choice(commits[6:12]))
        write(3)
        compare(horizon)

        retire(db, "visits", commits[3])
        retire(db, "events", horizon := chance.choice(commits[13:]))
        write(3, erased=[(chance.randrange(8), 99, 7, "+I")])
        server.kill()
        db = server.start(env=SHRUNK).connect()
        assert erase(db, "events", "v = 99")["row_count"] == 3
        server.stop()
        db = server.start(env=SHRUNK).connect()
        write(3)
        compare(horizon)

        for read in READERS.values():
            assert Counter(rows(read(location("events")))) == Counter(db.rows("SELECT * FROM events"))
        with pytest.raises(Error, match="retired"):
            db.rows(f"SELECT * FROM looked VERSION AS OF {horizon - 1}")
        asofdb("verify", "--data", data)


def test_new_state_over_retired_state_can_be_derived_again(server, db):
    db.run(
        PAY,
        OWED,
        "CREATE TABLE visits (customer VARCHAR, amount BIGINT)",
        "INSERT INTO pay VALUES (1, 'ben', NULL, 1)",
        "INSERT INTO visits VALUES ('ben', 2)",
        "INSERT INTO pay VALUES (2, 'cleo', NULL, 4)",
        "INSERT INTO pay VALUES (3, 'cleo', NULL, 8)",
        "INSERT INTO pay VALUES (4, 'dora', NULL, 16), (5, 'ben', NULL, 32)",
    )
    retire(db, "pay", 7)
    with pytest.raises(Error, match="from-horizon"):
        db.run(OWED.replace("CREATE", "CREATE OR REPLACE"))
    db.run(
        f"CREATE STATE TABLE mixed PRIMARY KEY (customer) WITH ({SUM}, {KINDS}, 'from-horizon' = 'true') AS "
        "SELECT customer, amount, _kind FROM changes('owed') UNION ALL SELECT customer, amount, '+I' FROM visits"
    )
    assert db.rows("SELECT * FROM mixed ORDER BY 1") == [("ben", 35), ("cleo", 12), ("dora", 16)]
    retire(db, "visits", 5)
    erase(db, predicate="customer = 'dora'")
    assert db.rows("SELECT * FROM mixed ORDER BY 1") == [("ben", 35), ("cleo", 12)]
    asofdb("verify", "--data", server.data)


def test_tags_and_a_definition_from_after_the_horizon_survive_retention_and_erasure(server, db):
    db.run(PAY, OWED)
    for number, tag in enumerate(["at_horizon", "later"]):
        db.run(
            f"INSERT INTO pay VALUES ({number}0, 'ben', 'a', 1), ({number}1, '{tag}', 'b', 2)",
            f"CALL system.create_tag('{tag}')",
            OWED.replace("CREATE", "CREATE OR REPLACE") + f" WHERE amount > {number}",
        )
    expected = {tag: sorted(db.rows(f"SELECT * FROM owed VERSION AS OF '{tag}'")) for tag in ("at_horizon", "later")}
    changes, present = (sorted(db.rows(f"SELECT * FROM {source}")) for source in ("changes('owed', 3)", "owed"))

    def check() -> None:
        assert sorted(db.rows("SELECT * FROM changes('owed', 3)")) == changes
        assert sorted(rows(read_with_pypaimon(db.about("owed", "location")))) == present
        table = open_catalog(server.data).load_table("public.pay")
        for tag, state in expected.items():
            assert sorted(db.rows(f"SELECT * FROM owed VERSION AS OF '{tag}'")) == state
            assert sorted(rows(read_with_pypaimon(db.about("owed", "location"), tag=tag))) == state
            events = db.rows(f"SELECT * FROM pay VERSION AS OF '{tag}'")
            assert sorted(rows(table.scan().use_ref(tag).to_arrow())) == sorted(events)

    retire(db, "pay", 3)
    check()
    db.run(f"INSERT INTO pay VALUES (20, '{NAME}', '{NOTE}', 5)")
    erase(db)
    check()
    check_erased(server, NAME, NOTE)


@pytest.mark.parametrize("place", ["register", "history", "history of a dropped table", "Paimon", "catalog"])
def test_retired_values_leave_the_disk_after_the_grace_period(data, place):
    with Server(data) as server:
        db = server.start("serve", "--limit", "grace-period=1 second").connect()
        db.run(PAY, OWED, f"INSERT INTO pay VALUES (1, 'ben', '{NOTE}', 1)", "CALL system.publish()")
        if "dropped" in place:
            db.run("DROP TABLE owed")
        db.run("INSERT INTO pay VALUES (2, 'ben', 'newer', 2)")
        assert traces(data, NOTE)
        retire(db, "pay", db.head())

        def left(part: str) -> list[str]:
            db.run("CALL system.expire_snapshots()")
            return [path for path in traces(data, NOTE) if part in path]

        # The register's files wait longest.
        wait_until(lambda: not left("/data/") + left("/metadata/"), "the register's old files are gone")
        part = {"register": "pay", "history": "history/", "Paimon": ".db/owed/", "catalog": "catalog.db"}
        assert left(part[place.split()[0]]) == []


@pytest.fixture
def retired(server, db):
    """Two proposals have evidence from before the horizon. Gives the one that does not show her."""
    db.run(PAY, OWED, f"INSERT INTO pay VALUES (1, '{NAME}', '{NOTE}', 10), (2, 'ben', NULL, 20)")
    agent = new_agent(server, db)
    cite(agent, "SELECT * FROM pay")
    proposal = cite(agent, "SELECT amount FROM pay WHERE customer = 'ben'")
    db.run("INSERT INTO pay VALUES (3, 'cleo', NULL, 30)")
    retire(db, "pay", db.last_write())
    return proposal


def test_kept_evidence_outlives_its_events_and_its_receipt(server, db, retired):
    retire(db, "system.reads", db.last_write())
    assert db.value("SELECT count(*) FROM system.reads") == 0
    assert db.rows(f"SELECT * FROM evidence_rows({retired}, 1)") == [(20,)]
    assert db.rows(f"SELECT erased, reproduced FROM evidence({retired})") == [(False, None)]
    asofdb("verify", "--data", server.data)


def test_evidence_from_before_the_horizon_survives_the_erasure_of_later_events(db, retired):
    db.run("INSERT INTO pay VALUES (4, 'dora', NULL, 40)")
    erase(db, predicate="customer = 'dora'")
    assert db.rows(f"SELECT * FROM evidence_rows({retired}, 1)") == [(20,)]


@pytest.mark.usefixtures("retired")
@pytest.mark.parametrize("has_later_events", [True, False])
def test_someone_whose_events_are_retired_is_erased_from_the_base(server, db, has_later_events):
    if has_later_events:
        db.run(f"INSERT INTO pay VALUES (4, '{NAME}', NULL, 1)")
    assert erase(db)["bases"] == []
    assert db.rows("SELECT customer, amount FROM owed ORDER BY 1") == [("ben", 20), ("cleo", 30)]
    check_erased(server, NAME, NOTE)


def test_retain_retires_old_events_by_itself_up_to_the_oldest_tag(server, db):
    db.run(
        PAY,
        OWED,
        "CREATE TABLE kept (n INT) WITH ('retain' = '7 years')",
        "CREATE TABLE cleared (n INT) WITH ('retain' = '1 second')",
        "ALTER TABLE cleared SET ('retain' = 'none')",
        "CREATE TABLE needed (n INT)",
        "CREATE MATERIALIZED VIEW middle AS SELECT median(n) AS n FROM needed",
        *(f"INSERT INTO {name} VALUES (1)" for name in ("kept", "cleared", "needed")),
        "INSERT INTO pay VALUES (1, 'ben', NULL, 1)",
        "CALL system.create_tag('close')",
        "INSERT INTO pay VALUES (2, 'ben', NULL, 2)",
    )
    for length in ("soon", "0 seconds", "-1 day"):
        assert_refused(db, f"ALTER TABLE pay SET ('retain' = '{length}')", "retain")
    db.run(*(f"ALTER TABLE {name} SET ('retain' = '1 second')" for name in ("pay", "needed")))
    wait_until(lambda: db.about("pay", "horizon") == 11, "the events up to the tag are retired")
    wait_until(lambda: "needed keeps events for longer" in server.log.read_text(), "the log tells of the refusal")
    assert db.rows("SELECT id FROM pay") == [(2,)]
    assert db.value("SELECT amount FROM owed VERSION AS OF 'close'") == 1

    server.kill()
    db = server.start().connect()
    db.run("CALL system.delete_tag('close')")
    wait_until(lambda: (db.about("pay", "horizon") or 0) >= 13, "the rest is retired")
    assert db.rows("SELECT amount, (SELECT count(*) FROM pay) FROM owed") == [(3, 0)]
    assert db.value("SELECT count(*) FROM kept, cleared, needed") == 1
    asofdb("verify", "--data", server.data)


@pytest.mark.parametrize("length", ["6 M", "6m", "1 month -29 days", "0.5 years", "7"])
def test_a_length_to_retain_is_spelled_out(db, length):
    with pytest.raises(Error, match="not a length of time"):
        db.run(f"CREATE TABLE t (id INT) WITH ('retain' = '{length}')")
