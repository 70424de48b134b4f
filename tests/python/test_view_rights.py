"""Materialized views under rights, as evidence, and as proposed changes."""

from collections import Counter

import pytest
from adbc_driver_manager import Error

from harness import Client, Server
from test_erase import cite, erase
from test_verify import problems
from test_view_table import LATEST, MORE, VIEWS, answers, bag, changes, check_latest, create, net, open_shop, writes

SECRET = "zz-secret"
NUMBERS = "MATERIALIZED VIEW numbers AS SELECT customer, sum(note::INT) AS n FROM pay WHERE amount = 3 GROUP BY 1"


def principal(server: Server, db: Client, who: str, tables: str) -> Client:
    token = db.value(f"CREATE {who}")
    db.run(f"GRANT SELECT ON {tables} TO {who.split()[1]}")
    return server.connect(server.bearer(token))


def refusal(db: Client, sql: str, parameters=None) -> str:
    with pytest.raises(Error) as refused:
        print(sql, db.rows(sql, parameters))
    return str(refused.value)


def propose(agent: Client, statement: str) -> tuple[int, str]:
    [(number, _, dry_run)] = agent.rows("CALL system.propose_change(?, 'It is needed.')", (statement,))
    return number, dry_run


def test_a_reader_of_the_view_alone(server, db):
    names = [name for name in VIEWS if name != "totals"]
    early = writes(open_shop(db))[2]
    anna, expected = principal(server, db, "PERSON anna", ", ".join(names)), answers(db, early)
    check_latest(anna, names)
    for name in names:
        assert bag(anna, f"FROM {name} VERSION AS OF {early}") == expected[name]
        assert net(anna.rows(changes(name))) == Counter(LATEST[name])
    assert sorted(anna.rows("SELECT table_name, location FROM system.tables")) == [(n, None) for n in sorted(names)]
    for hidden in ("pay", "customers", "totals", "changes('totals')"):
        assert "has a right to" in refusal(anna, f"FROM {hidden}")
    for sql in [
        "CREATE MATERIALIZED VIEW mine AS SELECT * FROM joined",
        "CREATE OR REPLACE MATERIALIZED VIEW joined AS SELECT * FROM best",
        "DROP MATERIALIZED VIEW joined",
        "EXPLAIN CREATE MATERIALIZED VIEW mine AS SELECT * FROM pay",
    ]:
        assert "admin" in refusal(anna, sql)
    db.run(*create({"joined": VIEWS["joined"] + " HAVING sum(amount) > 4"}, "CREATE OR REPLACE"))
    assert anna.rows("FROM joined") == [("SE", 132)]
    db.run("REVOKE SELECT ON joined FROM anna")
    assert "has a right to" in refusal(anna, "FROM joined")


def test_only_readers_of_its_tables_get_the_cause_of_a_failure(server, db):
    open_shop(db, {}).run(
        f"CREATE {NUMBERS}",
        "CREATE MATERIALIZED VIEW above AS SELECT sum(n) AS n FROM numbers",
        "CREATE STATE TABLE fed PRIMARY KEY (customer) AS SELECT * FROM changes('numbers')",
        "CREATE VIEW plain AS SELECT * FROM numbers",
    )
    anna = principal(server, db, "PERSON anna", "numbers, above, fed, plain")
    ben = principal(server, db, "PERSON ben", "numbers, above, fed, plain, pay")
    db.run(f"INSERT INTO pay VALUES ('anna', '{SECRET}', 3)")
    head = db.head()
    for sql in [
        "FROM numbers",
        "SELECT * FROM numbers WHERE customer = 'anna'",
        "FROM changes('numbers')",
        "FROM numbers FOR SYSTEM_TIME ALL",
        f"SUBSCRIBE SELECT * FROM changes('numbers', 0, {head})",
        f"SELECT n FROM (VALUES ('anna', {head})) k (k, c) JOIN numbers VERSION AS OF k.c AS v ON v.customer = k.k",
        "FROM above",
        "FROM fed",
        "FROM plain",
    ]:
        told = refusal(anna, sql)
        assert (SECRET in told, "fails" in told) == (False, True), (sql, told)
        assert SECRET in refusal(ben, sql), sql
    assert SECRET in db.about("numbers", "stalled_because")
    assert "fails" in anna.about("numbers", "stalled_because")
    for table in ("tables", "skipped", "ontology", "commits"):
        assert SECRET not in str(anna.rows(f"FROM system.{table}"))
    assert SECRET not in server.get("/healthz").text + server.log.read_text()


def test_a_plain_view_in_between_does_not_open_the_cause(server, db):
    db.run("CREATE TABLE notes (note VARCHAR)", "CREATE VIEW parsed AS SELECT note::INT AS n FROM notes")
    db.run("CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM parsed")
    anna = principal(server, db, "PERSON anna", "parsed, total")
    db.run(f"INSERT INTO notes VALUES ('{SECRET}')")
    told = refusal(anna, "FROM total")
    assert (SECRET in told, "fails" in told, SECRET in refusal(db, "FROM total")) == (False, True, True)


def test_reads_of_views_are_evidence(server, db):
    agent = principal(server, open_shop(db), "AGENT clerk", ", ".join(VIEWS))
    check_latest(agent)
    proposal = agent.value("CALL system.propose(kind => 'remind', subject => 'all')")
    unchanged = cite(agent, "SELECT * FROM totals WHERE customer = 'dora'")
    judged = f"SELECT reproduced, changed_since FROM evidence({proposal})"
    assert db.rows(judged) == [(True, False)] * len(VIEWS)
    db.run(MORE)
    server.kill()
    db = server.start().connect()
    assert db.rows(judged) == [(True, True)] * len(VIEWS)
    for position, (name, now) in enumerate(answers(db, db.head()).items(), 1):
        assert bag(db, f"FROM evidence_rows({proposal}, {position})") == Counter(LATEST[name])
        assert bag(db, f"FROM evidence_rows_now({proposal}, {position})") == now
    assert "changed" in refusal(db, f"CALL system.approve({proposal})")
    assert db.rows(f"CALL system.approve({unchanged})")[0][1] == "approved"

    erase(db, predicate="customer = 'dora'")
    assert db.rows(f"SELECT erased_rows FROM evidence({proposal}) ORDER BY position") == [
        (count,) for count in (1, 1, 0, 0, 1, 1, 1, 1)
    ]


def test_proposed_views_have_a_dry_run(server, db):
    agent = principal(server, open_shop(db, {}), "AGENT clerk", "SCHEMA public")
    for name, statement in zip(VIEWS, create(VIEWS), strict=True):
        proposal, dry_run = propose(agent, statement)
        assert dry_run.startswith(f"{name} would have {len(LATEST[name])} row")
        assert "no table" in refusal(db, f"FROM {name}")
        db.run(f"CALL system.approve({proposal})")
    check_latest(db)
    for name, sql, counts in [
        ("joined", VIEWS["joined"].replace("GROUP", "WHERE amount > 4 GROUP"), "1 row: 0 added, 1 changed and 1"),
        ("by_note", VIEWS["by_note"].replace("GROUP", "WHERE amount > 4 GROUP"), "2 rows: 0 added, 1 changed and 1"),
        ("best", VIEWS["best"].replace("LIMIT 2", "LIMIT 3"), "3 rows: 1 added, 0 changed and 0"),
        ("keyless", VIEWS["keyless"].replace("10", "5"), "2 rows: 0 added, 0 changed and 3"),
    ]:
        proposal, dry_run = propose(agent, *create({name: sql}, "CREATE OR REPLACE"))
        assert dry_run.startswith(f"{name} would have {counts} removed.")
        check_latest(db, [name])
        db.run(f"CALL system.approve({proposal})")
        assert bag(db, f"FROM {name}") == bag(db, sql)
    assert problems(db) == []


def test_a_proposed_view_must_run_and_read_only_what_its_proposer_can(server, db):
    agent = principal(server, open_shop(db, {}), "AGENT clerk", "pay")
    call = "CALL system.propose_change(?, 'It is needed.')"
    assert "has a right to" in refusal(agent, call, create({"joined": VIEWS["joined"]}))
    proposal, _ = propose(agent, f"CREATE {NUMBERS}")
    db.run(f"INSERT INTO pay VALUES ('anna', '{SECRET}', 3)")
    told = refusal(agent, call, [f"CREATE {NUMBERS}".replace("numbers", "other")])
    assert (SECRET in told, "fails" in told) == (False, True), told
    assert "fails" in refusal(db, f"CALL system.approve({proposal}, accept_changed => true)")
    assert db.rows("SELECT status FROM system.inbox") == [("open",)]
    assert "no table" in refusal(db, "FROM numbers")
