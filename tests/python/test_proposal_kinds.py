"""CREATE PROPOSAL KIND: what can be proposed, who must approve it, and what that writes."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest
from adbc_driver_manager import Error

from harness import Client, asofdb
from producers import post_json

KIND = """CREATE OR REPLACE PROPOSAL KIND credit_hold (customer VARCHAR NOT NULL, amount DECIMAL(12,2))
          HOLDS WHILE (SELECT owed > 10000 FROM balance WHERE customer = payload.customer)
          APPROVALS CASE WHEN payload.amount > 50000 THEN 2 ELSE 1 END
          VALID FOR INTERVAL '3 days'
          CARRY OUT (INSERT INTO holds SELECT payload.customer, payload.amount)"""
HOLDS = "SELECT customer, amount FROM holds ORDER BY _commit"
PAID = "INSERT INTO invoices VALUES ('acme', -12000)"


@pytest.fixture
def cast(server, db) -> dict[str, Client]:
    kinds = {"scout": "AGENT", "rival": "AGENT", "anna": "PERSON", "ben": "PERSON"}
    tokens = {name: db.value(f"CREATE {kind} {name}") for name, kind in kinds.items()}
    db.run(
        "CREATE TABLE invoices (customer VARCHAR, owed INT)",
        """CREATE STATE TABLE balance PRIMARY KEY (customer)
           WITH ('merge-engine' = 'aggregation', 'fields.owed.aggregate-function' = 'sum') AS SELECT * FROM invoices""",
        "CREATE TABLE holds (customer VARCHAR, amount DECIMAL(12,2))",
        "INSERT INTO invoices VALUES ('acme', 12000), ('birch', 5)",
        KIND,
        "COMMENT ON PROPOSAL KIND credit_hold IS 'Stops sales.'",
        "GRANT SELECT ON invoices TO scout",
        "GRANT PROPOSE ON PROPOSAL 'credit_hold' TO scout",
        "GRANT APPROVE ON PROPOSAL 'credit_hold' TO anna, ben",
    )
    return {name: server.connect(server.bearer(token)) for name, token in tokens.items()}


def propose(agent: Client, kind="credit_hold", **payload) -> int:
    call = "CALL system.propose(?, 'a customer', ?, evidence => [])"
    return agent.value(call, (kind, json.dumps({"customer": "acme", "amount": 100} | payload)))


def status(db: Client, proposal=1) -> str:
    return db.value(f"SELECT status FROM system.inbox WHERE proposal_id = {proposal}")


def test_the_approval_writes_the_payload_in_its_own_commit(server, db, cast):
    propose(cast["scout"], amount="99.50")
    assert db.value("SELECT expires_at - proposed_at > INTERVAL '71 hours' FROM system.inbox")
    before = db.head()
    [(_, outcome, commit)] = cast["anna"].rows("CALL system.approve(1)")
    assert (outcome, db.rows("SELECT customer, amount, _commit FROM holds")) == (
        "approved",
        [("acme", Decimal("99.50"), commit)],
    )
    log = "SELECT decided_commit, carried_out_commit, carried_out_by, judged_commit FROM system.decision_log"
    assert db.rows(log) == [(commit, commit, "anna", before)]
    [(table, data)] = db.rows("SELECT table_name, data FROM carried_out_rows(1)")
    assert (table, json.loads(data)) == ("holds", {"customer": "acme", "amount": 99.5})
    assert cast["anna"].rows("SELECT table_name, commit, data FROM carried_out_rows(1)") == [(None, commit, None)]
    for call, refusal in [("carry_out", "carried out already"), ("revoke_approval", "approval stands")]:
        with pytest.raises(Error, match=refusal):
            db.rows(f"CALL system.{call}(1)")
    server.kill()
    asofdb("verify", "--data", server.data)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (None, "customer cannot be NULL"),
        ('{"amount": 1}', "customer cannot be NULL"),
        ('{"customer": "acme", "amuont": 1}', "no column amuont"),
        ('{"customer": "acme", "amount": 1.005}', "1.005"),
        ('{"customer": "acme", "amount": 1, "amount": 1000000}', "amount twice"),
        ('["acme"]', "an object"),
        ('{"customer": "acme"} {"customer": "birch"}', "trailing"),
    ],
)
def test_a_payload_must_fit(cast, payload, cause):
    with pytest.raises(Error, match=f"does not fit the kind credit_hold.*{cause}"):
        cast["scout"].rows("CALL system.propose('credit_hold', 'acme', ?, evidence => [])", (payload,))


def test_a_payload_stays_a_value(db, cast):
    name = "x'); DROP TABLE holds; --"
    db.rows("INSERT INTO invoices VALUES (?, 20000)", (name,))
    cast["anna"].rows("CALL system.approve(?)", (propose(cast["scout"], customer=name),))
    assert db.rows(HOLDS) == [(name, 100)]


def test_a_kind_that_nobody_would_decide_is_refused(db, cast):
    db.run("GRANT APPROVE ON PROPOSAL 'remind' TO anna")
    with pytest.raises(Error, match=r"no proposal kind 'credit_hlod'.*can propose: credit_hold, remind"):
        propose(cast["scout"], "credit_hlod")
    with pytest.raises(Error, match="rival has no PROPOSE"):
        propose(cast["rival"])
    assert propose(cast["rival"], "remind") == 1


def test_the_right_to_propose_shows_the_kind_and_no_proposal_of_another(db, cast):
    listed = "SELECT name, comment, columns, holds_while IS NULL, approvals IS NULL FROM system.proposal_kinds"
    columns = "customer VARCHAR NOT NULL, amount DECIMAL(12,2)"
    assert cast["scout"].rows(listed) == [("credit_hold", "Stops sales.", columns, True, False)]
    assert cast["anna"].rows(listed) == [("credit_hold", "Stops sales.", columns, False, False)]
    assert cast["rival"].rows(listed) == []
    meanings = "SELECT column_name, meaning FROM system.ontology WHERE kind = 'proposal_kind' ORDER BY position"
    assert cast["scout"].rows(meanings) == [(None, "Stops sales."), ("customer", None), ("amount", None)]
    propose(cast["scout"])
    db.run("GRANT PROPOSE ON PROPOSAL 'credit_hold' TO rival")
    assert cast["rival"].rows("FROM system.inbox") == []
    holds = "SELECT holds FROM check_proposal(1)"
    assert [cast[name].value(holds) for name in ["scout", "anna"]] == [None, True]


def test_only_the_kinds_condition_lifts_the_check_of_evidence(db, cast):
    db.run("GRANT APPROVE ON PROPOSAL 'remind' TO anna")
    for kind in ["credit_hold", "remind"]:
        cast["scout"].rows("SELECT sum(owed) FROM invoices")
        call = """CALL system.propose(?, 'acme', '{"customer": "acme"}', holds_while => 'SELECT true')"""
        cast["scout"].rows(call, (kind,))
    db.run("INSERT INTO invoices VALUES ('acme', 1)")
    cast["anna"].rows("CALL system.approve(1)")
    with pytest.raises(Error, match="evidence of proposal 2 has changed"):
        cast["anna"].rows("CALL system.approve(2)")


def test_nothing_is_written_while_a_condition_is_false(db, cast):
    propose(cast["scout"])
    call = """CALL system.propose('credit_hold', 'acme', '{"customer": "acme"}',
                                  holds_while => 'SELECT false', evidence => [])"""
    cast["scout"].rows(call)
    with pytest.raises(Error, match="its holds_while is not true"):
        cast["anna"].rows("CALL system.approve(2)")
    db.run(PAID)
    with pytest.raises(Error, match="HOLDS WHILE of its kind is not true"):
        cast["anna"].rows("CALL system.approve(1, accept_changed => true)")
    assert (db.rows(HOLDS), status(db)) == ([], "open")


def test_approvals_count_different_people_and_one_rejection_closes_it(db, cast):
    scout, anna, ben = (cast[name] for name in ["scout", "anna", "ben"])
    propose(scout, amount=60000)
    assert anna.rows("CALL system.approve(1)")[0][1] == "open"
    with pytest.raises(Error, match="needs another person"):
        anna.rows("CALL system.approve(1)")
    anna.rows("CALL system.revoke_approval(1)")
    ben.rows("CALL system.approve(1)")
    assert (db.rows(HOLDS), status(db)) == ([], "open")
    anna.rows("CALL system.approve(1)")
    assert db.rows("SELECT approvals_needed, approvers FROM system.decision_log") == [(2, ["ben", "anna"])]
    assert db.rows(HOLDS) == [("acme", 60000)]

    propose(scout, amount=70000)
    anna.rows("CALL system.approve(2)")
    ben.rows("CALL system.reject(2)")
    assert (len(db.rows(HOLDS)), status(db, 2)) == (1, "rejected")


def test_an_approval_of_other_facts_does_not_count(db, cast):
    db.run("CREATE PROPOSAL KIND pay APPROVALS 2", "GRANT ALL ON PROPOSAL 'pay' TO anna, ben")
    db.run("GRANT PROPOSE ON PROPOSAL 'pay' TO scout")
    cast["scout"].rows("SELECT sum(owed) FROM invoices")
    cast["scout"].rows("CALL system.propose('pay', 'acme')")
    cast["anna"].rows("CALL system.approve(1)")
    db.run(PAID)
    outcomes = [cast[name].rows("CALL system.approve(1, accept_changed => true)")[0][1] for name in ["ben", "anna"]]
    assert outcomes == ["open", "approved"]


def test_a_proposal_is_judged_by_the_kind_as_it_was(db, cast):
    propose(cast["scout"])
    db.run(
        """CREATE OR REPLACE PROPOSAL KIND credit_hold (customer VARCHAR)
           HOLDS WHILE (false) CARRY OUT (INSERT INTO holds VALUES ('birch', 1000000))""",
        "ALTER TABLE holds RENAME customer TO debtor",
        "DROP PROPOSAL KIND credit_hold",
    )
    cast["anna"].rows("CALL system.approve(1)")
    assert db.rows("SELECT debtor, amount FROM holds") == [("acme", 100)]


def test_the_earlier_of_two_ends_counts(db, cast):
    call = """CALL system.propose('credit_hold', ?, '{"customer": "acme"}', evidence => [],
                                  expires_at => now() + ? * INTERVAL '1 day')"""
    for days in [1, 30]:
        cast["scout"].rows(call, (str(days), days))
    ends = db.rows("SELECT proposed_at, expires_at FROM system.inbox ORDER BY proposal_id")
    assert [round((end - start) / timedelta(days=1)) for start, end in ends] == [1, 3]


def test_nothing_else_writes_to_a_register_that_requires_approval(server, db, cast):
    with pytest.raises(Error, match="no proposal kind credit_hlod whose CARRY OUT"):
        db.run("ALTER TABLE holds SET ('requires-approval' = 'credit_hlod')")
    db.run(
        "ALTER TABLE holds SET ('requires-approval' = 'credit_hold')",
        "CREATE PROPOSAL KIND other CARRY OUT (INSERT INTO holds VALUES ('birch', 1))",
    )
    assert "'requires-approval' = 'credit_hold'" in db.rows("SHOW CREATE TABLE holds")[0][-1]
    row = db.arrow("SELECT 'birch' AS customer")
    for write in [lambda: db.run("INSERT INTO holds VALUES ('birch', 1)"), lambda: db.ingest("holds", row)]:
        with pytest.raises(Error, match="requires approval"):
            write()
    assert post_json(server, "holds", b'{"customer": "birch"}').status == 403
    db.run("GRANT PROPOSE ON PROPOSAL 'other' TO scout", "GRANT ADMIN TO ben")
    with pytest.raises(Error, match="requires approval"):
        cast["ben"].rows("CALL system.approve(?)", (propose(cast["scout"], "other"),))
    cast["anna"].rows("CALL system.approve(?)", (propose(cast["scout"]),))
    assert db.rows(HOLDS) == [("acme", 100)]


def test_a_kind_keeps_what_it_uses(db, cast):
    for sql in ["DROP TABLE holds", "DROP TABLE balance", "ALTER TABLE holds DROP amount"]:
        with pytest.raises(Error, match="the proposal kind credit_hold uses it"):
            db.run(sql)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("change", "belongs to system.propose_change"),
        ("credit_hold", "already exists"),
        ("k (a INT) HOLDS WHILE (SELECT payload.b > 1)", "payload has no column b"),
        ("k HOLDS WHILE (SELECT 1)", "must give one BOOLEAN"),
        ("k APPROVALS 'two'", "must give one whole number"),
        ("k VALID FOR 3", "must give one INTERVAL"),
        ("k APPROVALS 1 APPROVALS 2", "given twice"),
        ("k CARRY OUT (DROP TABLE holds)", "an INSERT"),
        ("k CARRY OUT (INSERT INTO balance VALUES ('a', 1))", "nobody writes to it"),
        ("k CARRY OUT (INSERT INTO system.decisions (note) VALUES ('a'))", "cannot be written"),
        ("k CARRY OUT (INSERT INTO holds VALUES ('a'))", "1 values for the 2 columns"),
    ],
)
def test_a_wrong_definition_is_refused(db, cast, rest, cause):
    with pytest.raises(Error, match=cause):
        db.run(f"CREATE PROPOSAL KIND {rest}")


def test_approvals_at_once_each_see_what_the_others_wrote(server, db, cast):
    db.run(
        """CREATE PROPOSAL KIND refund HOLDS WHILE (SELECT owed >= 5000 FROM balance WHERE customer = 'acme')
           CARRY OUT (INSERT INTO invoices VALUES ('acme', -5000))""",
        "GRANT PROPOSE ON PROPOSAL 'refund' TO scout",
    )
    ids = [propose(cast["scout"], "refund", number=number) for number in range(8)]

    token = db.value("CREATE PERSON carl")
    db.run("GRANT ADMIN TO carl")

    def approve(admin: Client, proposal: int) -> str:
        try:
            return admin.rows("CALL system.approve(?)", (proposal,))[0][1]
        except Error as refusal:
            return "not true" if "not true" in str(refusal) else str(refusal)

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(approve, [server.connect(server.bearer(token)) for _ in ids], ids))
    assert sorted(outcomes) == ["approved"] * 2 + ["not true"] * 6
    assert db.value("SELECT owed FROM balance WHERE customer = 'acme'") == 2000


def test_an_approval_lapses_with_the_right_to_give_it(db, cast):
    propose(cast["scout"], amount=60_000)
    cast["anna"].rows("CALL system.approve(1)")
    db.run("REVOKE APPROVE ON PROPOSAL 'credit_hold' FROM anna")
    cast["ben"].rows("CALL system.approve(1)")
    assert db.rows("SELECT status, approvers FROM system.inbox") == [("open", ["ben"])]


def test_a_payload_holds_single_values_and_its_times_are_in_the_proposers_zone(db, cast):
    with pytest.raises(Error, match="customer takes one value"):
        propose(cast["scout"], customer=["acme", "birch"])
    db.run(
        "CREATE TABLE calls (due TIMESTAMPTZ)",
        "CREATE PROPOSAL KIND phone (due TIMESTAMPTZ) CARRY OUT (INSERT INTO calls VALUES (payload.due))",
        "GRANT PROPOSE ON PROPOSAL 'phone' TO scout",
        "GRANT APPROVE ON PROPOSAL 'phone' TO anna",
    )
    cast["scout"].run("SET TIME ZONE 'Asia/Tokyo'")
    cast["scout"].rows("CALL system.propose('phone', 'acme', ?, evidence => [])", ('{"due": "2027-01-01 09:00"}',))
    cast["anna"].rows("CALL system.approve(1)")
    assert db.value("SELECT due = TIMESTAMPTZ '2027-01-01 00:00Z' FROM calls")
