"""An erasure takes one person out of the trail and the bases, and leaves all that is about others."""

import pytest
from adbc_driver_manager import Error

from harness import asofdb
from test_erase import HERS, NAME, NOTE, OWED, PAY, check_erased, erase, new_agent

ROWS = f"INSERT INTO pay VALUES (1, '{NAME}', '{NOTE}', 10), (2, 'ben', 'his', 20), (3, 'cleo', NULL, 30)"
FINISHED = "SELECT is_finished, waits_for FROM system.erasures WHERE table_name = 'pay' ORDER BY commit"


@pytest.fixture
def agent(server, db):
    db.run(PAY, OWED, ROWS)
    return new_agent(server, db)


def cite(agent, sql: str, parameters=None) -> int:
    agent.rows(sql, parameters)
    return agent.value("CALL system.propose('remind', ?)", (f"read {agent.value('SELECT last_read_id()')}",))


def test_only_a_literal_or_a_parameter_names_a_person(db, agent):
    db.run("CREATE TABLE staff AS SELECT 'Lene' AS first, 'From' AS last UNION ALL SELECT 'Max', 'Amount'")
    cite(agent, "SELECT max(amount) FROM owed")
    cite(agent, "SELECT count(*) FROM owed WHERE customer = 'max'")
    erase(db, "staff", "true")
    assert db.rows("SELECT sql, erased FROM evidence(1)") == [("SELECT max(amount) FROM owed", False)]
    assert db.rows("SELECT sql FROM evidence(2)") == [("SELECT count(*) FROM owed WHERE customer = 'erased'",)]
    assert db.rows("SELECT sql FROM system.reads ORDER BY read_id") == [("SELECT max(amount) FROM owed",), (None,)]


@pytest.mark.parametrize(
    ("sql", "parameters", "left"),
    [
        ("SELECT customer, amount FROM owed", None, [("ben", 20), ("cleo", 30)]),
        ("SELECT customer, amount FROM owed ORDER BY amount LIMIT 2", None, [("ben", 20)]),
        ("SELECT customer, sum(amount) FROM pay GROUP BY ROLLUP (customer)", None, [("ben", 20), ("cleo", 30)]),
        (f"SELECT customer, amount FROM owed WHERE customer IN ('ben', '{NAME}')", None, [("ben", 20)]),
        ("SELECT customer, amount FROM owed WHERE customer IN (?, ?)", (NAME, "ben"), [("ben", 20)]),
        (f"SELECT amount, {HERS} FROM owed -- as {NAME} asked", None, [(20, False), (30, False)]),
    ],
)
def test_only_her_rows_leave_a_list_and_the_gap_is_marked(server, db, agent, sql, parameters, left):
    cite(agent, sql, parameters)
    erase(db)
    assert sorted(db.rows("FROM evidence_rows(1, 1)")) == left
    shown = "SELECT erased, row_count - erased_rows, erased_rows > 0, reproduced FROM evidence(1)"
    assert db.rows(shown) == [(True, len(left), True, True)]
    with pytest.raises(Error, match="was erased"):
        db.rows("CALL system.approve(1)")
    check_erased(server, NAME, NOTE)
    erase(db, predicate="customer = 'ben'")
    assert db.value("SELECT row_count - erased_rows FROM evidence(1)") == len(left) - 1


def test_two_people_in_one_script_both_leave_a_list(server, db, agent):
    cite(agent, f"SELECT customer FROM owed WHERE customer IN ('cleo', 'ben', '{NAME}')")
    calls = [f"CALL system.erase('pay', 'customer = ''{name}''', 'asked')" for name in [NAME, "cleo"]]
    db.run(f"BEGIN; {'; '.join(calls)}; COMMIT")
    assert db.rows("FROM evidence_rows(1, 1)") == [("ben",)]
    check_erased(server, NAME, "'cleo'")


def test_reads_that_never_met_her_stay(db, agent):
    agent.run("SET TIME ZONE 'Asia/Tokyo'")
    reads = {
        "SELECT _recorded_at FROM pay WHERE customer = 'ben'": True,
        "SELECT sum(amount) FROM pay": False,
        "SELECT amount FROM pay WHERE id = 1": False,
        "SELECT count(*) FROM owed WHERE amount > 15": True,
    }
    for sql in reads:
        agent.rows(sql)
    agent.rows("SELECT amount FROM pay WHERE id = ?", (3,))
    erase(db)
    kept = db.rows("SELECT sql IS NOT NULL AND digest IS NOT NULL FROM system.reads ORDER BY read_id")
    assert [stays for (stays,) in kept] == [*reads.values(), True]


def test_one_call_reaches_the_proposals_about_her(server, db, agent):
    call = "CALL system.propose('remind', ?, ?, ?, 'owed > 0', evidence => [])"
    for words in [
        (NAME, None, f"{NAME} is late"),
        ("order 7", f'{{"to": ["ben", "{NAME}"]}}', "both are late"),
        ("ben", '{"to": "ben"}', "he is late"),
    ]:
        agent.rows(call, words)
    db.rows("CALL system.approve(2, ?)", (f"I rang {NAME}",))
    result = erase(db)
    assert (result["proposals"], result["also_in"]) == (2, [])
    assert db.rows("SELECT subject, payload, reason, rule, note, status FROM system.inbox ORDER BY proposal_id") == [
        ("erased", None, None, "owed > 0", None, "erased"),
        ("order 7", None, None, "owed > 0", None, "approved"),
        ("ben", '{"to": "ben"}', "he is late", "owed > 0", None, "open"),
    ]
    for call in ["approve(1, accept_changed => true)", "carry_out(2)"]:
        with pytest.raises(Error, match="was erased"):
            db.rows(f"CALL system.{call}")
    check_erased(server, NAME)


def test_it_names_the_other_tables_that_hold_her(db, agent):
    db.run(
        f"CREATE TABLE letters AS SELECT 'Dear {NAME},' AS text, 1 AS id",
        "ALTER TABLE letters DROP text",
        f"CREATE TABLE gone AS SELECT ['{NOTE}'] AS notes",
        "DROP TABLE gone",
        "CREATE TABLE others AS SELECT 'ben' AS name",
    )
    agent.rows("CALL system.propose('remind', 'ben', reason => ?, evidence => [])", (f"a friend of {NAME}",))
    assert erase(db, dry_run=True)["also_in"] == erase(db)["also_in"] == ["gone", "letters", "system.proposals"]


@pytest.mark.parametrize(
    ("columns", "replacement", "cause"),
    [
        ("amount", '{"amount": 120}', "amount can be NULL"),
        ("note", '{"note": "erased"}', "note can be NULL"),
        ("customer", '{"customer": "birch"}', "must begin with 'erased'"),
        ("customer", '{"customer": 17}', "must begin with 'erased'"),
    ],
)
def test_a_replacement_cannot_forge_the_past(db, agent, columns, replacement, cause):
    with pytest.raises(Error, match=cause):
        erase(db, columns=columns, replace_with=replacement)


def test_verify_lists_the_erasures_since_a_hash(server, db, agent):
    erase(db, predicate="id = 3", reason="the earlier one")
    noted = asofdb("verify", "--data", server.data).stdout.strip()
    commit = erase(db, columns="note")["commit"]
    said = asofdb("verify", "--data", server.data, "--expect", noted).stderr
    assert f"Commit {commit} erased note in 1 row of pay: request 17" in said
    assert "the earlier one" not in said


def test_it_reaches_the_bases_whose_key_it_fixes_and_waits_for_the_others(server, db, agent):
    db.run(
        "CREATE STATE TABLE by_id PRIMARY KEY (id) AS SELECT id, customer FROM pay",
        "CREATE STATE TABLE renamed PRIMARY KEY (who, id) AS SELECT id, customer AS who FROM pay",
        "CALL system.retire_history('pay', now())",
    )
    assert erase(db)["bases"] == erase(db, predicate="customer = 'ben'", reason="request 18")["bases"] == ["by_id"]
    assert db.rows("SELECT customer FROM owed") == db.rows("SELECT who FROM renamed") == [("cleo",)]
    assert db.rows(FINISHED) == [(False, "by_id")] * 2
    erase(db, None, "id = 1", state="by_id")
    assert db.rows(FINISHED) == [(True, None), (False, "by_id")]
    check_erased(server, NAME, NOTE)


def test_a_predicate_that_means_some_events_of_a_key_leaves_its_base(db, agent):
    db.run("CALL system.retire_history('pay', now())")
    assert erase(db, predicate=f"{HERS} AND amount > 100")["bases"] == ["owed"]
    assert erase(db, columns="note")["bases"] == ["owed"]
    assert db.value("SELECT count(*) FROM owed") == 3


def test_a_read_of_retired_events_that_never_met_her_stays(server, db, agent):
    his = cite(agent, "SELECT amount FROM owed WHERE customer = 'ben'")
    everyone = cite(agent, "SELECT customer, amount FROM owed")
    total = cite(agent, "SELECT sum(amount) FROM owed")
    db.run("INSERT INTO pay VALUES (4, 'ben', NULL, 1)", "CALL system.retire_history('pay', now())")
    erase(db)
    check_erased(server, NAME, NOTE)
    assert [db.value(f"SELECT erased FROM evidence({own})") for own in (his, everyone, total)] == [False, True, True]
    assert db.rows(f"FROM evidence_rows({his}, 1)") == [(20,)]
    assert ("cleo", 30) in db.rows(f"FROM evidence_rows({everyone}, 1)")


def test_the_texts_of_a_base_row_count_as_erased_and_a_script_lists_their_copies(db):
    db.run(PAY, "CREATE STATE TABLE by_id PRIMARY KEY (id) AS SELECT * FROM pay", ROWS)
    db.run("CREATE TABLE copy AS SELECT customer FROM pay", "CALL system.retire_history('pay', now())")
    db.rows("CALL system.propose('remind', ?, evidence => [])", (NAME,))
    db.run("BEGIN; CALL system.erase('pay', 'id = 1', 'request 17'); COMMIT")
    assert db.rows("SELECT subject, status FROM system.inbox") == [("erased", "erased")]
    assert db.rows("SELECT table_name, also_in FROM system.erasures WHERE also_in IS NOT NULL") == [("pay", "copy")]
