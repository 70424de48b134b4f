"""What the trail says of a proposal's evidence is true, and outlives a crash."""

import time

import pytest
from adbc_driver_manager import Error
from pyarrow import flight

from harness import Client, statement_command, wait_until
from traces import traces

OWED = "SELECT sum(amount) FROM invoices"
PROPOSE = "CALL system.propose('hold', 'acme')"
CHANGED = "SELECT changed_since FROM evidence(1) ORDER BY position"
MORE = "INSERT INTO invoices VALUES ('acme', 5)"


@pytest.fixture
def tokens(db) -> dict[str, str]:
    tokens = {name: db.value(f"CREATE {kind} {name}") for kind, name in [("AGENT", "scout"), ("PERSON", "anna")]}
    db.run(
        "CREATE TABLE invoices (customer VARCHAR, amount INT)",
        "CREATE VIEW owed AS SELECT sum(amount) AS total FROM invoices",
        "INSERT INTO invoices VALUES ('acme', 100)",
        "CALL system.create_tag('june')",
        "INSERT INTO invoices VALUES ('acme', 20)",
        "GRANT SELECT ON SCHEMA public TO scout",
        "GRANT APPROVE ON PROPOSAL 'hold' TO anna",
    )
    return tokens


@pytest.fixture
def scout(server, tokens) -> Client:
    return server.connect(server.bearer(tokens["scout"]))


@pytest.fixture
def anna(server, tokens) -> Client:
    return server.connect(server.bearer(tokens["anna"]))


@pytest.mark.parametrize(
    "read",
    [
        f"AS OF now() {OWED}",
        f"AS OF VERSION current_commit() {OWED}",
        f"AS OF VERSION {{head}} {OWED}",
        f"{OWED} FOR SYSTEM_TIME AS OF now()",
        "SELECT total FROM owed FOR SYSTEM_TIME AS OF now()",
        f"SELECT ({OWED}) - ({OWED} VERSION AS OF 'june')",
        "SELECT sum(amount) FROM changes('invoices', 0) WHERE customer IN (SELECT customer FROM invoices)",
    ],
)
def test_a_read_of_the_present_is_checked_however_it_names_its_point(db, scout, anna, read):
    scout.rows(read.format(head=db.head()))
    scout.rows(PROPOSE)
    assert db.rows(CHANGED) == [(False,)]
    db.run(MORE)
    assert db.rows("SELECT reproduced, changed_since FROM evidence(1)") == [(True, True)]
    assert db.rows("FROM evidence_rows_now(1, 1)")[0][0] == db.rows("FROM evidence_rows(1, 1)")[0][0] + 5
    with pytest.raises(Error, match="has changed"):
        anna.rows("CALL system.approve(1)")


def test_a_read_changes_with_the_clock_alone(db, scout):
    db.run(
        "CREATE TABLE offers AS SELECT now() + INTERVAL '3 seconds' AS valid_until",
        "CREATE VIEW open_offers AS SELECT * FROM offers WHERE valid_until > now()",
    )
    assert scout.rows("SELECT count(*) FROM offers WHERE valid_until > now()") == [(1,)]
    assert scout.rows("SELECT count(*) FROM open_offers") == [(1,)]
    scout.rows(PROPOSE)
    wait_until(lambda: db.rows("FROM open_offers") == [], "the offer to end")
    assert db.rows("SELECT reproduced, changed_since FROM evidence(1)") == [(True, True)] * 2


@pytest.mark.parametrize(
    "read",
    [
        f"AS OF VERSION 'june' {OWED}",
        f"{OWED} VERSION AS OF 'june'",
        "SELECT total FROM owed VERSION AS OF 'june'",
        "SELECT amount FROM changes('invoices', 0)",
    ],
)
def test_a_read_of_the_past_says_nothing_of_the_present(db, scout, anna, read):
    scout.rows(read)
    scout.rows(PROPOSE)
    assert db.rows(CHANGED) == db.rows("SELECT changed_since FROM check_proposal(1)") == [(None,)]
    with pytest.raises(Error, match="only reads of the past"):
        anna.rows("CALL system.approve(1)")
    anna.rows("CALL system.approve(1, accept_changed => true)")

    scout.rows(read)
    scout.rows(OWED)
    anna.rows("CALL system.approve(?)", (scout.value(PROPOSE),))


def test_a_retry_gives_the_open_proposal(db, scout, anna):
    scout.rows(OWED)
    assert [scout.value(PROPOSE) for _ in range(2)] == [1, 1]
    scout.rows(OWED)
    assert scout.value(PROPOSE) == 1
    scout.rows(OWED)
    assert scout.value("CALL system.propose('hold', 'acme', payload => '{}')") == 2
    assert db.value("CALL system.propose('hold', 'acme', evidence => [])") == 3
    anna.rows("CALL system.reject(1)")
    scout.rows(OWED)
    assert scout.value(PROPOSE) == 4
    # What the agent saw is part of a proposal.
    scout.rows(f"{OWED} WHERE customer = 'acme'")
    assert scout.value(PROPOSE) == 5


def test_the_open_proposals_of_a_dropped_agent_close(db, scout, anna):
    for subject in ["acme", "birch"]:
        scout.rows("CALL system.propose('hold', ?, evidence => [])", (subject,))
    anna.rows("CALL system.approve(1)")
    db.rows("CALL system.propose('hold', 'cedar', evidence => [])")
    db.run("DROP AGENT scout")
    db.rows("CREATE AGENT scout")
    assert db.rows("SELECT status FROM system.inbox ORDER BY proposal_id") == [("approved",), ("withdrawn",), ("open",)]
    with pytest.raises(Error, match="scout was dropped"):
        anna.rows("CALL system.approve(2)")


def test_an_approval_is_not_carried_out_after_it_expires(db, scout, anna):
    scout.rows("CALL system.propose('hold', 'acme', evidence => [], expires_at => now() + INTERVAL '3 seconds')")
    anna.rows("CALL system.approve(1)")
    wait_until(lambda: db.value("SELECT expires_at < now() FROM system.inbox"), "it to expire")
    with pytest.raises(Error, match="expired at"):
        db.rows("CALL system.carry_out(1)")


def test_an_approver_sees_the_reads_that_are_named_and_needs_select_for_the_others(db, scout, anna):
    db.run("CREATE TABLE salaries AS SELECT 90000 AS pay")
    scout.rows("SELECT pay FROM salaries WHERE pay = 90000")
    scout.rows(PROPOSE)
    assert anna.rows("SELECT sql, row_count, changed_since FROM evidence(1)") == [(None, None, False)]
    for function in ["evidence_rows", "evidence_rows_now"]:
        with pytest.raises(Error, match="needs SELECT"):
            anna.rows(f"FROM {function}(1, 1)")
    db.run("INSERT INTO salaries VALUES (90000)")
    with pytest.raises(Error, match="has changed"):
        anna.rows("CALL system.approve(1)")

    scout.rows(OWED)
    scout.rows("CALL system.propose('hold', 'birch', evidence => [last_read_id()])")
    assert anna.rows("FROM evidence_rows(2, 1)") == [(120,)]
    db.run("GRANT SELECT ON salaries TO anna")
    assert anna.rows("FROM evidence_rows(1, 1)") == [(90000,)]


def test_the_rows_of_a_large_read_outlive_retention_or_it_cannot_be_cited(db, scout):
    db.run("INSERT INTO invoices SELECT 'acme', 1 FROM range(10000)")
    scout.rows("SELECT amount FROM invoices")
    scout.arrow("SELECT repeat(customer, 1000) FROM invoices")
    with pytest.raises(Error, match="more than the 32 MiB"):
        scout.rows(PROPOSE)
    scout.rows(PROPOSE)
    db.run("CALL system.delete_tag('june')", "CALL system.retire_history('invoices', now())")
    assert db.rows("SELECT count(*), sum(amount) FROM evidence_rows(1, 1)") == [(10002, 10120)]


def test_each_receipt_outlives_a_kill_once(server, tokens):
    for number in range(8):
        scout = server.connect(server.bearer(tokens["scout"]))
        assert scout.rows(f"SELECT count(*), {number} FROM invoices") == [(2, number)]
        # Some are committed by now, and some are not.
        time.sleep(number % 3 * 0.3)
        server.kill()
        server.start()
    db = server.connect()
    wait_until(lambda: not (server.data / "receipts.jsonl").exists(), "the receipts to be committed")
    assert db.rows("SELECT sql, row_count FROM system.reads ORDER BY read_id") == [
        (f"SELECT count(*), {number} FROM invoices", 1) for number in range(8)
    ]


def test_so_does_that_of_a_read_that_is_still_being_sent(server, tokens):
    sql = "SELECT customer, value FROM invoices, range(50000000)"
    options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {tokens['scout']}".encode())])
    with flight.connect(server.url) as client:
        info = client.get_flight_info(flight.FlightDescriptor.for_command(statement_command(sql)), options)
        rows = client.do_get(info.endpoints[0].ticket, options)
        received = rows.read_chunk().data.num_rows
        server.kill()
    db = server.start().connect()
    wait_until(lambda: db.rows("FROM system.reads"), "the receipt")
    assert db.rows("SELECT sql, is_cut, row_count >= ? FROM system.reads", (received,)) == [(sql, True, True)]


def test_a_receipt_from_before_a_kill_does_not_bring_back_an_erased_name(server, db, scout):
    db.run("INSERT INTO invoices VALUES ('Ingeborg', 1)")
    scout.rows("SELECT amount FROM invoices WHERE customer = 'Ingeborg'")
    server.kill()
    db = server.start().connect()
    db.rows("CALL system.erase('invoices', ?, 'asked')", ("customer = 'Ingeborg'",))
    assert db.rows("SELECT sql FROM system.reads") == [(None,)]
    assert traces(server.data, "Ingeborg") == []


def test_accepting_a_change_accepts_only_what_was_seen(db, scout, anna):
    scout.rows(OWED)
    scout.rows(PROPOSE)
    db.run(MORE)
    seen, approve = db.head(), "CALL system.approve(1, accept_changed => true, seen_commit => ?)"
    db.run("INSERT INTO invoices VALUES ('acme', 90000)")
    with pytest.raises(Error, match="has changed again"):
        anna.rows(approve, (seen,))
    with pytest.raises(Error, match="seen_commit is 9999"):
        anna.rows(approve, (9999,))
    seen = db.head()
    db.run("INSERT INTO invoices VALUES ('acme', 0)")
    anna.rows(approve, (seen,))
    assert db.rows("SELECT seen_commit, judged_commit > seen_commit FROM system.decision_log") == [(seen, True)]
    db.rows("CALL system.carry_out(1)")


@pytest.mark.parametrize("is_accepted", [False, True], ids=["as sent", "changed before"])
def test_facts_that_change_after_the_approval_reopen_it(db, scout, anna, is_accepted):
    scout.rows(OWED)
    scout.rows(PROPOSE)
    db.run(*[MORE] * is_accepted)
    anna.rows("CALL system.approve(1, accept_changed => ?)", (is_accepted,))
    db.run(MORE, "CREATE TABLE holds (customer VARCHAR)")
    script = "BEGIN; CALL system.carry_out(1); INSERT INTO holds VALUES ('acme'); COMMIT"
    with pytest.raises(Error, match="It is open again"):
        db.run(script)
    assert db.rows("SELECT status, decided_by, decided_commit FROM system.decision_log") == [("open", None, None)]
    anna.rows("CALL system.approve(1, accept_changed => true)")
    db.run(script)
    decisions = db.rows("SELECT decision, decided_by FROM system.decisions ORDER BY _commit")
    assert decisions == [("approved", "anna"), ("reopened", None), ("approved", "anna")]
    assert db.rows("SELECT table_name, data FROM carried_out_rows(1)") == [("holds", '{"customer":"acme"}')]


def test_an_approval_can_be_taken_back_until_it_is_carried_out(db, scout, anna):
    scout.rows("CALL system.propose('hold', 'acme', evidence => [])")
    with pytest.raises(Error, match="no approval to take back"):
        anna.rows("CALL system.revoke_approval(1)")
    approved = anna.rows("CALL system.approve(1)")[0][2]
    assert anna.rows("CALL system.revoke_approval(1, note => 'paid meanwhile')")[0][1] == "open"
    with pytest.raises(Error, match="only an approved one"):
        db.rows("CALL system.carry_out(1)")
    anna.rows("CALL system.reject(1)")
    assert db.value(f"SELECT status FROM system.inbox VERSION AS OF {approved}") == "approved"


def test_the_dry_run_of_a_change_is_run_again_for_the_approver(db, scout):
    db.run("CREATE STATE TABLE last PRIMARY KEY (amount) AS SELECT * FROM invoices")
    change = "CREATE OR REPLACE STATE TABLE last PRIMARY KEY (amount) AS SELECT * FROM invoices WHERE amount >= 100"
    assert "1 removed" in scout.rows("CALL system.propose_change(?, 'small ones are fees')", (change,))[0][2]
    db.run("INSERT INTO invoices VALUES ('acme', 500)")
    assert db.value("SELECT changed_since FROM check_proposal(1)") is False
    db.run("INSERT INTO invoices VALUES ('acme', 1)")
    assert db.rows("SELECT changed_since, dry_run LIKE '%2 removed%' FROM check_proposal(1)") == [(True, True)]
    assert scout.rows("SELECT changed_since, dry_run FROM check_proposal(1)") == [(None, None)]
    with pytest.raises(Error, match=r"dry run of proposal 1 has changed.*2 removed"):
        db.rows("CALL system.approve(1)")
    seen, approve = db.head(), "CALL system.approve(1, accept_changed => true, seen_commit => ?)"
    db.run("INSERT INTO invoices VALUES ('acme', 2)")
    with pytest.raises(Error, match=r"3 removed.*changed again"):
        db.rows(approve, (seen,))
    db.rows(approve, (db.head(),))
    assert db.value("SELECT count(*) FROM last") == 2

    scout.rows("CALL system.propose_change('ALTER TABLE invoices ADD note VARCHAR', 'to say why')")
    db.run("ALTER TABLE invoices ADD due DATE")
    assert "invoices has changed since" in db.value("SELECT stale_because FROM check_proposal(2)")


def test_accepting_a_change_does_not_accept_what_the_clock_changes_later(db, scout, anna):
    db.run("CREATE TABLE bills AS SELECT 90000 AS amount, now() + INTERVAL '3 seconds' AS due")
    scout.rows(f"SELECT ({OWED}) + (SELECT coalesce(sum(amount), 0) FROM bills WHERE due < now())")
    scout.rows("CALL system.propose('hold', 'acme', evidence => [last_read_id()])")
    db.run(MORE)
    [(then,)] = db.rows("SELECT due - INTERVAL '1 microsecond' FROM bills")
    wait_until(lambda: anna.value("FROM evidence_rows_now(1, 1)") == 90_125, "the bill is due")
    approve = "CALL system.approve(1, accept_changed => true, seen_commit => ?, seen_at => ?)"
    with pytest.raises(Error, match="changed again"):
        anna.rows(approve, (db.head(), then))
    anna.rows(approve, (db.head(), db.value("SELECT now()")))


def test_a_read_that_shows_the_clock_can_be_accepted_and_carried_out(db, scout, anna):
    scout.rows("SELECT now(), sum(amount) FROM invoices")
    scout.rows(PROPOSE)
    anna.rows("CALL system.approve(1, accept_changed => true, seen_commit => current_commit(), seen_at => now())")
    db.run("CALL system.carry_out(1)")
    assert db.value("SELECT carried_out_by FROM system.inbox") == "admin"


def test_an_approver_cannot_run_the_agents_read_at_an_earlier_point(db, scout, anna):
    scout.rows(OWED)
    scout.rows("CALL system.propose('hold', 'acme', evidence => [last_read_id()])")
    db.run(MORE)
    past = f"AS OF VERSION {db.head()} FROM evidence_rows_now(1, 1)"
    db.run(MORE)
    with pytest.raises(Error, match="Under AS OF"):
        anna.rows(past)
    assert (db.value(past), anna.value("FROM evidence_rows_now(1, 1)")) == (125, 130)


def test_a_retry_may_order_its_payload_otherwise_but_not_expire_sooner(scout):
    call = "CALL system.propose('hold', 'acme', ?, evidence => [], expires_at => now() + ? * INTERVAL '1 day')"
    tries = [('{"a": 1, "b": 2}', 2), ('{"b":2,"a":1}', 2), ('{"a": 1, "b": 2}', 1)]
    assert [scout.value(call, arguments) for arguments in tries] == [1, 1, 2]
