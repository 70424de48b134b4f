"""`system.propose_change`: what is shown, what an approval runs, and what cannot be proposed."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import NamedTuple

import pytest
from adbc_driver_manager import Error

from harness import Client, Server

SUM = "WITH ('merge-engine' = 'aggregation', 'fields.owed.aggregate-function' = 'sum')"
BALANCE = f"STATE TABLE balance PRIMARY KEY (customer) {SUM} AS"
REGISTER_CONTRACT = "CALL system.register_contract('{}', '{}')"
ID, NOTE = {"name": "id", "type": "long"}, {"name": "note", "type": ["null", "string"], "default": None}


def contract(name: str, *fields: dict) -> str:
    return REGISTER_CONTRACT.format(name, json.dumps({"type": "record", "name": name, "fields": fields}))


class Proposal(NamedTuple):
    id: int
    diff: str
    dry_run: str

    def lines(self, mark: str) -> list[str]:
        return [line[1:].strip() for line in self.diff.splitlines() if line.startswith(mark)]


class Office:
    """scout can read the schema public, and nothing in the schema hr."""

    def __init__(self, server: Server):
        self.server, self.db = server, server.connect()
        self.db.run(
            "CREATE TABLE invoices (customer VARCHAR, amount INT)",
            "INSERT INTO invoices VALUES ('acme', 100), ('acme', 5), ('birch', 7), ('cedar', 300)",
            f"CREATE {BALANCE}\nSELECT customer, amount AS owed FROM invoices",
            "CREATE SCHEMA hr",
            "CREATE TABLE hr.salaries (person VARCHAR, pay INT)",
        )
        self.agent = self.principal("AGENT scout", "SELECT ON SCHEMA public")

    def principal(self, who: str, *rights: str) -> Client:
        token = self.db.value(f"CREATE {who}")
        self.db.run(*(f"GRANT {right} TO {who.split()[1]}" for right in rights))
        return self.server.connect(self.server.bearer(token))

    def propose(self, statement: str, by: Client | None = None) -> Proposal:
        [row] = (by or self.agent).rows("CALL system.propose_change(?, 'It is needed.')", (statement,))
        return Proposal(*row)

    def approve(self, proposal: Proposal, by: Client | None = None) -> int:
        [(_, _, commit)] = (by or self.db).rows(f"CALL system.approve({proposal.id})")
        return commit

    def status(self, proposal: Proposal) -> str:
        return self.db.value(f"SELECT status FROM system.inbox WHERE proposal_id = {proposal.id}")

    def has(self, table: str) -> bool:
        return bool(self.db.rows("SELECT 1 FROM system.tables WHERE table_name = ?", (table,)))

    def refusal(self, statement: str) -> str:
        """Its message, having checked that it left nothing behind."""
        before = self.db.last_write()
        with pytest.raises(Error) as refused:
            print(self.propose(statement))
        assert self.db.last_write() == before
        return str(refused.value)

    def assert_is_stale(self, proposal: Proposal) -> None:
        before = self.db.last_write()
        for accepts in ("false", "true"):
            with pytest.raises(Error, match="can no longer run as it was shown"):
                self.db.rows(f"CALL system.approve({proposal.id}, accept_changed => {accepts})")
        assert (self.status(proposal), self.db.last_write()) == ("open", before)


@pytest.fixture
def office(server):
    return Office(server)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """For tests that redefine nothing."""
    with Server(tmp_path_factory.mktemp("changes") / "data") as server:
        yield Office(server.start())


def test_approval_runs_the_change_in_one_commit_with_the_decision(office):
    db, statement = office.db, "CREATE TABLE refunds (customer VARCHAR NOT NULL, amount INT)"
    proposal = office.propose(statement)
    assert proposal.lines("+")[:3] == [
        "CREATE REGISTER TABLE refunds (",
        "customer VARCHAR NOT NULL,",
        "amount INTEGER",
    ]
    assert (proposal.lines("-"), proposal.dry_run) == ([], "refunds would begin empty.")
    for table in ("system.proposals", "system.inbox"):
        assert db.rows(f"SELECT proposal_id, diff, dry_run, kind, subject, payload, proposer FROM {table}") == [
            (*proposal, "change", "create register refunds", statement, "scout")
        ]
    assert not office.has("refunds")

    office.server.kill()
    db = office.db = office.server.start().connect()
    before = db.last_write()
    commit = office.approve(proposal)
    assert db.rows(f"SELECT commit, kind, actor FROM system.commits WHERE commit > {before} AND kind <> 'read'") == [
        (commit, "approve", "admin")
    ]
    assert db.rows("SELECT decision, decided_commit, carried_out_commit FROM system.decision_log") == [
        ("approved", commit, commit)
    ]
    assert db.about("refunds", "last_commit") == commit
    assert db.value("SELECT count(*) FROM refunds") == 0
    with pytest.raises(Error, match="carried out already"):
        db.rows(f"CALL system.carry_out({proposal.id})")
    assert db.rows("CALL system.verify()")[0][-1] == []


def test_a_new_state_table_takes_in_events_that_came_after_the_dry_run(office):
    proposal = office.propose("CREATE STATE TABLE latest PRIMARY KEY (customer) AS SELECT * FROM invoices")
    assert proposal.dry_run == "latest would have 3 rows. No event would be skipped."
    assert not office.has("latest")
    office.db.run("INSERT INTO invoices VALUES ('dune', 1)")
    office.approve(proposal)
    assert office.db.rows("SELECT * FROM latest ORDER BY 1") == [("acme", 5), ("birch", 7), ("cedar", 300), ("dune", 1)]


def test_a_replaced_state_table_changes_as_its_dry_run_said(office):
    query = "SELECT replace(customer, 'birch', 'beech') AS customer, amount AS owed FROM invoices WHERE amount > 5"
    proposal = office.propose(f"CREATE OR REPLACE {BALANCE}\n{query}")
    assert (proposal.lines("-"), proposal.lines("+")) == (["SELECT customer, amount AS owed FROM invoices"], [query])
    assert proposal.dry_run == "balance would have 3 rows: 1 added, 1 changed and 1 removed. No event would be skipped."
    assert office.db.value("SELECT sum(owed) FROM balance") == 412
    commit = office.approve(proposal)
    assert office.db.rows(f"SELECT _kind, customer, owed FROM changes('balance', {commit - 1})") == [
        ("-U", "acme", 105),
        ("+U", "acme", 100),
        ("+I", "beech", 7),
        ("-D", "birch", 7),
    ]


def test_events_that_state_cannot_process_are_counted_and_stop_the_approval(shared):
    proposal = shared.propose(
        "CREATE STATE TABLE partial PRIMARY KEY (k) AS SELECT nullif(customer, 'acme') AS k, amount FROM invoices"
    )
    assert proposal.dry_run.startswith("partial would have 2 rows. It cannot process 2 of its events")
    assert shared.db.rows("SELECT * FROM system.skipped") == []
    with pytest.raises(Error, match="cannot be NULL"):
        shared.approve(proposal)
    assert (shared.status(proposal), shared.has("partial")) == ("open", False)


def test_a_view_a_column_a_comment_and_a_script(office):
    db, view = office.db, "CREATE OR REPLACE VIEW large AS SELECT customer FROM balance WHERE owed > "
    proposal = office.propose(view + "100")
    assert proposal.dry_run == "large would give 2 rows."
    office.approve(proposal)
    proposal = office.propose(view + "200")
    assert proposal.dry_run == "large would give 1 row, and gives 2 rows now."
    office.approve(proposal)
    assert office.agent.rows("SELECT * FROM large") == [("cedar",)]

    proposal = office.propose("ALTER TABLE invoices ADD due DATE")
    assert (proposal.lines("-"), proposal.lines("+")) == (["amount INTEGER"], ["amount INTEGER,", "due DATE"])
    assert "No stored row would be rewritten" in proposal.dry_run
    office.approve(proposal)
    assert db.rows("SELECT DISTINCT due FROM invoices") == [(None,)]

    db.run("COMMENT ON COLUMN invoices.due IS 'Old'")
    proposal = office.propose("COMMENT ON COLUMN invoices.due IS 'Last day to pay'")
    assert proposal.diff == "-Comment on invoices.due: Old\n+Comment on invoices.due: Last day to pay"
    office.approve(proposal)
    assert db.rows("DESCRIBE invoices")[2][-1] == "Last day to pay"

    proposal = office.propose(
        "BEGIN; CREATE SCHEMA crm; CREATE TABLE crm.calls (id INT); CREATE TABLE b (id INT); COMMIT"
    )
    assert proposal.lines("+")[:2] == ["CREATE SCHEMA crm", "CREATE REGISTER TABLE crm.calls ("]
    assert proposal.dry_run == "crm.calls would begin empty.\nb would begin empty."
    assert office.approve(proposal) == db.about("calls", "last_commit") == db.about("b", "last_commit")
    with pytest.raises(Error):
        office.agent.rows("SELECT * FROM crm.calls")


def test_a_contract_version_shows_its_compatibility_and_its_register_follows(office):
    office.db.run(contract("visit", ID), "CREATE TABLE visits WITH ('contract' = 'visit')")
    assert "compatible" in office.refusal(contract("visit", ID, {"name": "must", "type": "string"}))
    proposal, rival = (office.propose(contract("visit", ID, NOTE | {"name": name})) for name in ("note", "other"))
    assert '"name": "note",' in proposal.lines("+")
    assert proposal.dry_run.startswith("Version 2 of visit is compatible under BACKWARD")
    commit = office.approve(proposal)
    assert office.db.rows("SELECT commit FROM system.contracts WHERE version = 2") == [(commit,)]
    assert office.db.rows("SELECT note FROM visits") == []
    office.assert_is_stale(rival)


def test_upkeep_runs_on_approval(office):
    db = office.db
    db.run("CREATE TABLE slow (id INT) WITH ('freshness' = '1 day')", "CALL system.publish('slow')")
    for procedure, work in [("publish", "publish"), ("compact", "join the small files of")]:
        db.run("INSERT INTO slow VALUES (1)")
        written = db.about("slow", "last_commit")
        proposal = office.propose(f"CALL system.{procedure}('slow')")
        assert proposal[1:] == ("", f"It would {work} slow. No answer would change.")
        assert db.about("slow", "published_commit") < written
        office.approve(proposal)
        assert db.about("slow", "published_commit") >= written
    snapshots = 'SELECT count(*) FROM "slow$snapshots"'
    proposal = office.propose("CALL system.expire_snapshots('slow', older_than => now())")
    assert db.value(snapshots) > 2
    office.approve(proposal)
    # The newest, and the one that stands for the expired ones.
    assert (db.value(snapshots), db.value("SELECT count(*) FROM slow")) == (2, 2)


def test_only_an_admin_who_did_not_propose_it_approves(office):
    anna = office.principal("PERSON anna", "APPROVE ON PROPOSAL 'change'", "SELECT ON SCHEMA public")
    desk = office.principal("MODULE desk", "CARRY_OUT ON PROPOSAL 'change'")
    boss = office.principal("PERSON boss", "ADMIN")
    proposal = office.propose("CREATE TABLE notes (id INT)", by=boss)
    for who, why in [(anna, "only an admin"), (office.agent, "is an agent"), (desk, "is a module"), (boss, "another")]:
        with pytest.raises(Error, match=why):
            office.approve(proposal, by=who)
    with pytest.raises(Error, match="only an approved one"):
        desk.rows(f"CALL system.carry_out({proposal.id})")
    with pytest.raises(Error, match="is a module"):
        office.propose("CREATE TABLE notes (id INT)", by=desk)
    assert not office.has("notes")
    office.approve(proposal)
    assert office.has("notes")

    unwanted = office.propose("CREATE TABLE unwanted (id INT)")
    anna.rows(f"CALL system.reject({unwanted.id})")
    assert office.status(unwanted) == "rejected"


@pytest.mark.parametrize("ending", ["reject", "withdraw"])
def test_a_closed_proposal_runs_nothing(shared, ending):
    proposal = shared.propose("CREATE TABLE unwanted (id INT)")
    shared.db.rows(f"CALL system.{ending}({proposal.id})")
    with pytest.raises(Error, match=ending):
        shared.approve(proposal)
    assert not shared.has("unwanted")


def test_a_stale_proposal_is_refused(office):
    db = office.db
    db.run("CREATE TABLE spare (id INT)", "CREATE TABLE passing (id INT)", "CREATE VIEW v AS SELECT id FROM spare")
    for statement, meanwhile in [
        ("CREATE TABLE taken (id INT)", ["CREATE TABLE taken (id INT)"]),
        ("CREATE OR REPLACE VIEW fresh AS SELECT 1 AS a", ["CREATE VIEW fresh AS SELECT 2 AS a"]),
        ("CREATE OR REPLACE VIEW v AS SELECT id + 1 AS id FROM spare", ["DROP VIEW v"]),
        ("ALTER TABLE spare ADD a INT", ["ALTER TABLE spare ADD b INT", "ALTER TABLE spare DROP b"]),
        ("CREATE VIEW every AS SELECT * FROM spare", ["ALTER TABLE spare ADD private INT"]),
        ("CREATE VIEW other AS SELECT * FROM passing", ["DROP TABLE passing", "CREATE TABLE passing (id INT)"]),
        ("COMMENT ON TABLE spare IS 'Mine'", ["COMMENT ON TABLE spare IS 'Theirs'"]),
    ]:
        print(statement)
        proposal = office.propose(statement)
        db.run(*meanwhile)
        office.assert_is_stale(proposal)


def test_a_register_is_stale_once_its_contract_has_other_columns(office):
    office.db.run(contract("visit", ID), "CREATE TABLE visits WITH ('contract' = 'visit')")
    proposal = office.propose("CREATE TABLE calls WITH ('contract' = 'visit')")
    office.db.run(contract("visit", ID, NOTE))
    office.assert_is_stale(proposal)


def test_a_view_is_stale_once_a_view_further_down_is_replaced(office):
    office.db.run("CREATE VIEW low AS SELECT * FROM balance WHERE owed < 10", "CREATE VIEW middle AS SELECT * FROM low")
    proposal = office.propose("CREATE VIEW high AS SELECT * FROM middle")
    office.db.run("CREATE OR REPLACE VIEW low AS SELECT * FROM balance")
    office.assert_is_stale(proposal)


@pytest.mark.parametrize("rival", ["the same", "another change", "a rejection"])
def test_of_two_decisions_at_once_one_wins(office, rival):
    statement = f"CREATE OR REPLACE {BALANCE} SELECT customer, amount * {{}} AS owed FROM invoices"
    first, second = office.propose(statement.format(2)), office.propose(statement.format(3))
    other, factor = {
        "the same": (f"approve({first.id})", 2),
        "another change": (f"approve({second.id})", 3),
        "a rejection": (f"reject({first.id})", 1),
    }[rival]
    start = Barrier(2)

    def wins(client: Client, call: str) -> bool:
        start.wait()
        try:
            return bool(client.rows(f"CALL system.{call}"))
        except Error:
            return False

    with ThreadPoolExecutor(2) as pool:
        won = list(pool.map(wins, [office.db, office.server.connect()], [f"approve({first.id})", other]))
    assert sorted(won) == [False, True]
    assert office.db.value("SELECT count(*) FROM system.decisions") == 1
    assert office.db.value("SELECT sum(owed) FROM balance") == 412 * (2 if won[0] else factor)


@pytest.mark.parametrize(
    "statement",
    [
        "CALL system.erase('invoices', 'amount = 5', 'asked')",
        "CALL system.erase('invoices', 'amount = 5', 'asked', dry_run => true)",
        "CALL system.retire_history('invoices', now())",
        "GRANT SELECT ON hr.salaries TO scout",
        "REVOKE SELECT ON SCHEMA public FROM scout",
        "CREATE AGENT twin",
        "ALTER PERSON admin ROTATE TOKEN",
        "ALTER AGENT scout VALID UNTIL NULL",
        "DROP AGENT scout",
        "INSERT INTO invoices VALUES ('acme', 1)",
        "DELETE FROM invoices",
        "DROP TABLE balance",
        "DROP SCHEMA hr",
        "CALL system.approve(1)",
        "CALL system.carry_out(1)",
        "CALL system.create_tag('now')",
        "CALL system.set_compatibility('visit', 'NONE')",
        "CALL system.begin_replay('scout', 1)",
        "CALL system.propose_change('CREATE SCHEMA s', 'nested')",
        "SELECT * FROM invoices",
        "BEGIN; CREATE SCHEMA s; GRANT SELECT ON SCHEMA hr TO scout; COMMIT",
        "BEGIN; CREATE SCHEMA s; INSERT INTO invoices VALUES ('acme', 1); COMMIT",
        "BEGIN; CREATE SCHEMA s; CALL system.erase('invoices', 'amount = 5', 'asked'); COMMIT",
    ],
)
def test_what_stays_with_people_cannot_be_proposed(shared, statement):
    assert "Nobody can propose to" in shared.refusal(statement)


@pytest.mark.parametrize(
    ("statement", "why"),
    [
        ("CREATE TABLE copy AS SELECT * FROM invoices", "writes no rows"),
        ("CREATE TABLE IF NOT EXISTS invoices (id INT)", "would change nothing"),
        ("CREATE TABLE invoices (id INT)", "already"),
        ("CREATE TABLE system.mine (id INT)", "system"),
        ("ALTER TABLE invoices DROP amount", "balance"),
        ("CREATE SCHEMA s; DROP TABLE balance", "cannot be proposed"),
        ("CREATE VIEW v AS SELECT ? AS a", "cannot be proposed"),
        ("", "cannot be proposed"),
        pytest.param("COMMENT ON TABLE invoices IS 'a' --" + "x" * 65536, "65536 bytes", id="too long"),
    ],
)
def test_what_cannot_run_is_refused_to_the_proposer(shared, statement, why):
    assert why in shared.refusal(statement)


def test_the_kind_cannot_be_forged(shared):
    call = (
        "CALL system.propose(kind => '{}', subject => 's', payload => 'CREATE TABLE forged (id INT)', evidence => []{})"
    )
    with pytest.raises(Error, match=r"belongs to system\.propose_change"):
        shared.agent.rows(call.format("change", ""))
    with pytest.raises(Error, match="has no argument diff"):
        shared.agent.rows(call.format("change", ", diff => ''"))
    for kind in ("Change", "change "):
        shared.db.rows(f"CALL system.approve({shared.agent.value(call.format(kind, ''))})")
    assert not shared.has("forged")


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE VIEW v AS SELECT * FROM hr.{}",
        "CREATE STATE TABLE s PRIMARY KEY (person) AS SELECT * FROM hr.{}",
        "CALL system.compact('hr.{}')",
        "ALTER TABLE hr.{} ADD note VARCHAR",
        "COMMENT ON COLUMN hr.{}.wrong IS 'a'",
    ],
)
def test_a_hidden_table_is_refused_like_a_missing_one(shared, statement):
    hidden, missing = (shared.refusal(statement.format(name)).replace(name, "") for name in ("salaries", "absent"))
    assert hidden == missing


def test_the_text_of_a_view_that_hides_its_table_is_not_shown(office):
    office.db.run("CREATE VIEW staff AS SELECT person FROM hr.salaries WHERE pay < 9999")
    refusal = office.refusal("CREATE OR REPLACE VIEW staff AS SELECT customer AS person FROM invoices")
    assert "salaries" not in refusal
    assert "9999" not in refusal


def test_the_comment_of_a_hidden_schema_is_not_shown(office):
    office.db.run("COMMENT ON SCHEMA hr IS 'Layoffs in May'")
    assert "Layoffs" not in office.refusal("COMMENT ON SCHEMA hr IS 'a'")


def test_a_hidden_contract_is_not_shown(office):
    office.db.run(contract("review", ID | {"doc": "Layoffs in May"}))
    assert "Layoffs" not in office.refusal(contract("review", ID, NOTE))
    assert "Layoffs" not in office.refusal("CREATE TABLE mine WITH ('contract' = 'review')")


def test_a_hidden_dependant_is_not_named(office):
    office.db.run(
        "CREATE TABLE spare (a INT, b INT)",
        "CREATE VIEW v AS SELECT a FROM spare",
        "CREATE VIEW hr.layoffs AS SELECT b FROM v JOIN spare USING (a)",
    )
    statements = ["ALTER TABLE spare DROP b", "CREATE OR REPLACE VIEW v AS SELECT b, a FROM spare"]
    statements += [f"{sql} CASCADE" for sql in (*statements, "DROP VIEW v")]
    assert [refusal for refusal in map(office.refusal, statements) if "layoffs" in refusal] == []


@pytest.mark.parametrize("table", ["system.principals", "system.inbox", "information_schema.tables"])
def test_no_view_is_proposed_that_would_show_more_once_an_admin_owns_it(shared, table):
    """The dry run would count the proposer's rows, and the approved view give the proposer everyone's."""
    assert "system" in shared.refusal(f"CREATE VIEW window_on AS SELECT * FROM {table}")


@pytest.mark.parametrize(
    ("setting", "shown"), [("schema = 'drafts'", "drafts"), ("TIME ZONE 'Asia/Tokyo'", "Asia/Tokyo")]
)
def test_the_diff_shows_settings_that_change_what_a_query_means(office, setting, shown):
    view = "VIEW public.due AS SELECT customer, CAST(_recorded_at AS DATE) AS day FROM invoices"
    office.db.run(
        f"CREATE {view}",
        "CREATE SCHEMA drafts",
        "CREATE TABLE drafts.invoices (customer VARCHAR)",
        "GRANT SELECT ON SCHEMA drafts TO scout",
    )
    office.agent.run(f"SET {setting}")
    assert shown in office.propose(f"CREATE OR REPLACE {view}").diff


def test_upkeep_runs_on_the_table_that_was_shown(office):
    name = f"CASE WHEN current_commit() > {office.db.head() + 3} THEN 'hr.salaries' ELSE 'invoices' END"
    proposal = office.propose(f"CALL system.compact({name})")
    assert "invoices" in proposal.dry_run
    office.db.run(*["INSERT INTO invoices VALUES ('acme', 1)"] * 4)
    office.assert_is_stale(proposal)


def test_a_dry_run_that_quotes_a_value_to_an_agent_leaves_a_receipt(office):
    refusal = office.refusal("CREATE VIEW v AS SELECT CAST(customer AS INT) AS n FROM balance WHERE owed = 300")
    # A proposal writes the receipts that are waiting.
    office.agent.rows("SELECT count(*) FROM invoices")
    office.agent.rows("CALL system.propose('note', 'flush')")
    assert "cedar" not in refusal or office.db.value("SELECT count(*) FROM system.reads") == 2
