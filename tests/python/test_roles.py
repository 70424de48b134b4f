"""Roles, limits on APPROVE, and those who stand behind an agent."""

import pytest
from adbc_driver_manager import Error

from team import HOLD, propose, refusal, status_after


def test_a_role_gives_its_rights_until_it_is_taken(team):
    db, anna = team.db, team.add("PERSON anna")
    db.run("CREATE ROLE staff", "CREATE ROLE analysts", "GRANT SELECT ON sales TO staff")
    assert "has a right to" in refusal(anna, "FROM sales")
    db.run("GRANT staff TO analysts", "GRANT analysts TO anna")
    joined = db.head()
    assert anna.value("SELECT sum(amount) FROM sales") == 70
    assert anna.rows("SELECT principal, object, through_role FROM system.grants ORDER BY 1") == [
        ("anna", "sales", "staff"),
        ("staff", "sales", None),
    ]
    assert "through the role staff" in refusal(db, "REVOKE SELECT ON sales FROM anna")
    assert "member of itself" in refusal(db, "GRANT analysts TO staff")
    assert "already exists" in refusal(db, "CREATE PERSON staff")
    assert "no role" in refusal(db, "GRANT anna TO staff")

    with anna.adbc.cursor() as following:
        following.execute("SUBSCRIBE SELECT id FROM changes('sales', 0)")
        batches = following.fetch_record_batch()
        db.run("DROP ROLE staff", "CREATE ROLE staff", "GRANT SELECT ON sales TO staff")
        with pytest.raises((Error, OSError, ValueError), match="lost a right"):
            batches.read_all()
    team.restart()
    assert "has a right to" in refusal(team.connect("anna"), "FROM sales")
    members = "SELECT role, member FROM system.role_members"
    assert team.db.rows(members) == [("analysts", "anna")]
    assert len(team.db.rows(f"AS OF VERSION {joined} {members}")) == 2


def test_a_role_gives_each_member_only_what_its_kind_may_hold(team):
    db = team.db
    db.run("CREATE ROLE all_in", "CREATE SCHEMA box")
    rights = "ADMIN", "AUDIT", "ALL ON sales", "CREATE ON SCHEMA box", "SELECT ON SCHEMA system"
    db.run(*(f"GRANT {right} TO all_in" for right in (*rights, "APPROVE ON PROPOSAL 'fix'")))
    agent, module = team.add("AGENT scout", "all_in"), team.add("MODULE feed", "all_in")
    number = propose(db, kind="fix")
    assert agent.value("SELECT count(*) FROM sales") == 3
    assert agent.rows("FROM system.inbox") == []
    module.run("INSERT INTO sales (id) VALUES (4)")
    assert "is an agent" in refusal(agent, "INSERT INTO sales (id) VALUES (5)")
    for member in (agent, module):
        for sql in (f"CALL system.approve({number})", "CREATE VIEW box.v AS SELECT 1", "CREATE SCHEMA other"):
            assert "UNAUTHORIZED" in refusal(member, sql)
    assert status_after(team.add("PERSON anna", "all_in"), f"approve({number})") == "approved"


def test_a_limit_on_approve(team):
    db = team.db
    db.run(HOLD, "CREATE ROLE juniors", "CREATE TABLE ceilings AS SELECT 'ben' AS person, 900 AS most")
    limited = "GRANT APPROVE ON PROPOSAL 'hold' WHERE {} TO {}".format
    db.run(limited("payload.amount <= 500", "juniors"))
    anna, ben = team.add("PERSON anna", "juniors"), team.add("PERSON ben", "juniors")
    db.run(limited("payload.amount <= (SELECT most FROM ceilings WHERE person = current_user)", "anna, ben"))
    agent = team.add("AGENT scout", "SELECT ON sales", "PROPOSE ON PROPOSAL 'hold'")
    small, middle, large, empty = (propose(agent, "FROM sales", amount=own) for own in (500, 501, 901, "null"))

    for number in (middle, empty):
        for call in ("approve", "reject"):
            assert "only where" in refusal(anna, f"CALL system.{call}({number})")
    assert "only where" in anna.value(f"SELECT cannot_decide_because FROM check_proposal({middle})")
    assert "with a limit" in refusal(anna, f"FROM evidence_rows({middle}, 1)")
    assert len(anna.rows(f"FROM evidence_rows({small}, 1)")) == 3
    assert status_after(anna, f"approve({small})") == status_after(ben, f"approve({middle})") == "approved"
    assert "only where" in refusal(ben, f"CALL system.approve({large})")
    assert "limit on APPROVE" in refusal(db, "DROP TABLE ceilings CASCADE")

    assert "no column nothing" in refusal(db, limited("payload.nothing > 1", "anna"))
    assert "Declare it" in refusal(db, "GRANT APPROVE ON PROPOSAL 'other' WHERE true TO anna")
    assert "CREATE POLICY" in refusal(db, "GRANT SELECT ON sales WHERE id = 1 TO anna")
    db.run("GRANT APPROVE ON PROPOSAL 'hold' TO anna")
    team.restart()
    assert "only where" in refusal(team.connect("ben"), f"CALL system.approve({large})")
    assert status_after(team.connect("anna"), f"approve({large})") == "approved"


def test_those_behind_an_agent_cannot_approve_alone(team):
    db = team.db
    db.run(HOLD)
    approves = "APPROVE ON PROPOSAL 'hold', 'free'"
    anna, ben = team.add("PERSON anna", approves), team.add("PERSON ben", approves)
    agent = team.add("AGENT scout OWNER anna VERSION '1.4'", "PROPOSE ON PROPOSAL 'hold'")
    first, second, third = (propose(agent, amount=amount) for amount in (1, 2, 3))
    db.run("ALTER AGENT scout OWNER TO NULL VERSION '1.5'")
    assert db.rows("SELECT DISTINCT agent_owner, agent_version, token_issuer FROM system.inbox") == [
        ("anna", "1.4", "admin")
    ]
    assert db.rows("SELECT owner, version FROM system.principals WHERE name = 'scout'") == [(None, "1.5")]

    assert status_after(anna, f"approve({first})") == status_after(db, f"approve({second})") == "open"
    assert "another person" in refusal(anna, f"CALL system.approve({first})")
    assert db.rows("FROM holds") == []
    assert {status_after(ben, f"approve({number})") for number in (first, second, third)} == {"approved"}
    assert db.value("SELECT sum(amount) FROM holds") == 6
    assert status_after(db, f"approve({propose(agent, kind='free')})") == "approved"
    assert "Only a person" in refusal(db, "ALTER AGENT scout OWNER scout")
    assert "Only an agent" in refusal(db, "ALTER PERSON ben OWNER anna")
