"""MCP through the official client, over stdio and over HTTP."""

import json
import re
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from decimal import Decimal
from http.client import HTTPConnection

import httpx2
import mcp
import pytest
from adbc_driver_manager import Error
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp.client.streamable_http import streamable_http_client

from harness import BINARY, DEADLINE_SECONDS, Client, Reply, Server, asofdb, rows
from test_examples import set_up_releasing

BLOCKED = "SELECT * FROM blocked_orders WHERE customer = ?"
SYSTEM = "_commit, _seq, _recorded_at"
ABOUT = {"kind": "release_order", "subject": "order 1043"}
RELEASE = ABOUT | {"payload": {"order_id": 1043}}


class Model:
    """Calls tools as a language model's host does."""

    def __init__(self, portal: BlockingPortal, client: mcp.Client):
        self.portal, self.client = portal, client

    def start(self, tool: str, **arguments):
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments)

    def call(self, tool: str, **arguments) -> dict:
        result = self.start(tool, **arguments).result()
        [content] = result.content
        assert not result.is_error, content.text
        assert json.loads(content.text) == result.structured_content
        return result.structured_content

    def refusal(self, tool: str, **arguments) -> str:
        result = self.start(tool, **arguments).result()
        [content] = result.content
        assert result.is_error, content.text
        return content.text

    def propose(self, **arguments) -> int:
        return self.call("propose", **RELEASE | arguments)["proposal_id"]


@asynccontextmanager
async def client_of(server: Server, transport: str, mode: str, token: str, headers: dict) -> AsyncIterator[mcp.Client]:
    trust = ssl.create_default_context(cafile=server.certificate.ca) if server.certificate else True
    async with httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {token}"} | headers, timeout=DEADLINE_SECONDS, trust_env=False, verify=trust
    ) as http:
        if transport == "http":
            target = streamable_http_client(f"{server.http}/mcp", http_client=http)
        else:
            env = {"ASOFDB_URL": server.url, "ASOFDB_TOKEN": token}
            target = mcp.StdioServerParameters(command=str(BINARY), args=["mcp"], env=env)
        async with mcp.Client(target, mode=mode, read_timeout_seconds=DEADLINE_SECONDS) as client:
            yield client


@contextmanager
def model_of(server: Server, transport: str, mode: str, token: str, **headers: str) -> Iterator[Model]:
    """The mode "auto" takes the newest revision, and "legacy" the last one with sessions."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(client_of(server, transport, mode, token, headers)) as client,
    ):
        yield Model(portal, client)


@pytest.fixture
def tokens(server, db):
    """Order 1043 is blocked, and acme has since paid enough for it."""
    tokens = set_up_releasing(server)
    db.run(
        "INSERT INTO invoices VALUES (4, 'acme', 9500.00)",
        "INSERT INTO order_events VALUES (1043, 'acme', 1800.00, 'blocked')",
        "CALL system.create_tag('unpaid')",
        "INSERT INTO payments VALUES (3, 'acme', 5000.00)",
    )
    return tokens


# Both remember a client's reads. test_mcp_protocol.py has the other two pairs.
@pytest.fixture(params=[("stdio", "auto"), ("http", "legacy")], ids=["stdio", "http"])
def connect(request, server, tokens):
    return lambda token=tokens["credit_agent"]: model_of(server, *request.param, token)


@pytest.fixture
def model(connect):
    with connect() as model:
        yield model


def cited(db: Client, proposal: int) -> list[int]:
    return [read for (read,) in db.rows("SELECT read_id FROM evidence(?) ORDER BY position", (proposal,))]


def assert_kept(db: Client, proposal: int, position: int, result: dict) -> None:
    """The evidence has the very columns and rows of a tool's result."""
    kept = db.arrow(f"SELECT * FROM evidence_rows({proposal}, {position})")
    assert kept.column_names == [column["name"] for column in result["columns"]]
    assert [[str(cell) if isinstance(cell, Decimal) else cell for cell in row] for row in rows(kept)] == result["rows"]


def pay(db: Client, payments: range) -> int:
    """In one commit, which it gives."""
    db.run("INSERT INTO payments VALUES " + ", ".join(f"({payment}, 'birch', 1.00)" for payment in payments))
    return db.value("SELECT max(_commit) FROM payments")


def first_column(result: dict) -> list:
    return [row[0] for row in result["rows"]]


def test_the_tools_and_tables_explain_themselves(model):
    tools = model.portal.call(model.client.list_tools).tools
    assert {tool.name: (tool.input_schema.get("required", []), tool.annotations.read_only_hint) for tool in tools} == {
        "list_tables": ([], True),
        "describe_table": (["table"], True),
        "query": (["sql"], True),
        "read_changes": (["table"], True),
        "propose": (["kind", "subject"], False),
        "propose_change": (["statement", "reason"], False),
        "check_proposal": (["proposal_id"], True),
        "withdraw": (["proposal_id"], False),
    }
    assert "call propose" in model.client.instructions

    meaning = "Orders that are held because the customer owed more than its credit limit."
    view = {"schema": "public", "name": "blocked_orders", "kind": "view", "meaning": meaning}
    assert [table["name"] for table in model.call("list_tables")["tables"]] == ["blocked_orders", "payments", "inbox"]
    found = model.call("list_tables", search="Credit Limit")
    assert found == {"tables": [view | {"in_sql": "blocked_orders"}], "truncated": False, "proposal_kinds": []}
    kinds = {kind["name"]: kind for kind in model.call("list_tables")["proposal_kinds"]}
    assert kinds.keys() == {"credit_hold", "release_order"}
    assert "order_id BIGINT NOT NULL" in kinds["release_order"].values()
    described = model.call("describe_table", table="blocked_orders")
    assert described.items() >= view.items()
    assert described["columns"][:3] == [
        {"name": "order_id", "type": "BIGINT"},
        {"name": "customer", "type": "VARCHAR"},
        {"name": "amount", "type": "DECIMAL(12,2)"},
    ]


def test_describe_gives_keys_lineage_and_the_meaning_of_columns(model, db):
    assert "no table balance" in model.refusal("describe_table", table="balance")
    db.run("GRANT SELECT ON balance, invoices TO credit_agent")
    described = model.call("describe_table", table="public.balance")
    assert (described["kind"], described["key"]) == ("state", "customer")
    assert described["derived_from"] == "invoices, payments"
    assert described["columns"][1]["meaning"] == "In euros. It is negative when the customer has paid in advance."


def test_the_credit_story_and_its_audit(server, db, tokens, connect):
    controller, desk = (server.connect(server.bearer(tokens[name])) for name in ["controller", "order_desk"])
    paid = db.value("SELECT max(_commit) FROM payments")
    with connect() as model:
        # Finding its way is no evidence.
        model.call("list_tables")
        model.call("describe_table", table="blocked_orders")
        then = model.call("query", sql=BLOCKED, parameters=["acme"], as_of="unpaid")
        now = model.call("query", sql=BLOCKED, parameters=["acme"])
        assert then["rows"] == [[1043, "acme", "1800.00", "11500.00", "10000.00"]]
        assert now["rows"] == [[1043, "acme", "1800.00", "6500.00", "10000.00"]]
        assert (then["at_commit"], now["truncated"]) == (paid - 2, False)
        assert now["at_commit"] >= paid

        proposal = model.propose(reason="It's paid.", rule="within the limit", risk="low")
        checked = model.call("check_proposal", proposal_id=proposal)
        assert checked == {"proposal_id": 1, "status": "open", "approvals_needed": 1} | ABOUT
        [(payload, *shown)] = controller.rows("SELECT payload, proposer, reason, rule, risk FROM system.inbox")
        assert json.loads(payload) == {"order_id": 1043}
        assert shown == ["credit_agent", "It's paid.", "within the limit", "low"]
        assert cited(controller, proposal) == [then["read_id"], now["read_id"]]

        controller.run("CALL system.approve(proposal_id => 1, note => 'checked')")
        checked = model.call("check_proposal", proposal_id=proposal)
        assert (checked["status"], checked["decided_by"], checked["note"]) == ("approved", "controller", "checked")
        assert "carried_out_commit" not in checked
        desk.run(
            "BEGIN; CALL system.carry_out(1); INSERT INTO order_events (order_id, status) VALUES (1043, 'released'); "
            "COMMIT"
        )
        released = db.value("SELECT max(_commit) FROM order_events")
        assert model.call("check_proposal", proposal_id=proposal)["carried_out_commit"] == released

    db.run(
        "INSERT INTO invoices VALUES (5, 'acme', 20000.00)",
        "CALL system.publish()",
        """CREATE OR REPLACE STATE TABLE balance PRIMARY KEY (customer)
           WITH ('merge-engine' = 'aggregation', 'fields.owed.aggregate-function' = 'sum') AS
           SELECT customer, amount AS owed FROM invoices""",
        "CALL system.publish()",
        "CALL system.compact()",
    )
    server.kill()
    auditor = server.start().connect()
    assert auditor.value("SELECT owed FROM balance WHERE customer = 'acme'") == 41_500
    assert_kept(auditor, proposal, 1, then)
    assert_kept(auditor, proposal, 2, now)
    assert auditor.rows("SELECT sql, at_commit, reproduced, changed_since FROM evidence(1) ORDER BY position") == [
        (BLOCKED, then["at_commit"], True, None),
        (BLOCKED, now["at_commit"], True, True),
    ]
    log = "SELECT decision, decided_by, carried_out_commit FROM system.decision_log WHERE subject = 'order 1043'"
    assert auditor.rows(log) == [("approved", "controller", released)]


def test_as_of_takes_a_commit_or_a_time_for_one_query(model, db):
    [(commit, time)] = db.rows("SELECT _commit, _recorded_at FROM order_events WHERE order_id = 1043")
    for point in [commit, str(commit), time.isoformat()]:
        result = model.call("query", sql="SELECT owed FROM blocked_orders", as_of=point)
        assert (result["rows"], result["at_commit"]) == ([["11500.00"]], commit)
    assert model.call("query", sql="SELECT owed FROM blocked_orders")["rows"] == [["6500.00"]]


def test_named_evidence_and_holds_while(model, server, db, tokens):
    controller = server.connect(server.bearer(tokens["controller"]))
    assert "has read nothing" in model.refusal("propose", **RELEASE)
    order = model.call("query", sql=BLOCKED, parameters=["acme"])
    model.call("query", sql="SELECT count(*) FROM payments")
    holds = "SELECT owed <= 6500 FROM blocked_orders WHERE order_id = 1043"
    strict = model.propose(evidence=[order["read_id"]], holds_while=holds)
    lenient = model.propose(evidence=[order["read_id"]])
    assert cited(db, strict) == cited(db, lenient) == [order["read_id"]]
    assert cited(db, model.propose(evidence=[])) == []
    assert "Read again" in model.refusal("propose", **RELEASE, evidence=[987_654_321])

    db.run("INSERT INTO invoices VALUES (5, 'acme', 1.00)")
    with pytest.raises(Error, match="its holds_while is not true now"):
        controller.arrow("CALL system.approve(?)", (strict,))
    controller.arrow("CALL system.approve(?)", (lenient,))
    model.propose(evidence=[], supersedes=strict, expires_at="2999-01-01 00:00Z")
    statuses = [model.call("check_proposal", proposal_id=proposal)["status"] for proposal in [strict, lenient]]
    assert statuses == ["superseded", "approved"]


def test_a_cut_result_says_so_and_its_evidence_is_what_was_sent(model, db):
    pay(db, range(4, 1201))
    sql = "SELECT payment_id, amount FROM payments ORDER BY 1"
    results = [
        model.call("query", sql=sql),
        model.call("query", sql=sql, max_rows=7),
        model.call("query", sql=sql, max_rows=5000),
        model.call("query", sql="SELECT payment_id, repeat('x', 10000) AS wide FROM payments ORDER BY 1"),
    ]
    whole = model.call("query", sql=f"{sql} LIMIT 7", max_rows=7)
    assert (len(whole["rows"]), whole["truncated"], "note" in whole) == (7, False, False)
    proposal = model.propose()
    for position, (result, count) in enumerate(zip(results, [100, 7, 1000, 6], strict=True), 1):
        assert first_column(result) == list(range(1, count + 1))
        assert result["truncated"]
        assert f"cut after {count} rows" in result["note"]
        assert_kept(db, proposal, position, result)
    evidence = db.rows("SELECT row_count, reproduced, changed_since FROM evidence(?) ORDER BY position", (proposal,))
    assert evidence == [(count, True, False) for count in [100, 7, 1000, 6, 7]]


def test_a_cut_read_in_an_order_has_changed_once_other_rows_come_first(model, db):
    model.call("query", sql="SELECT payment_id FROM payments ORDER BY 1 DESC", max_rows=2)
    check = f"SELECT reproduced, changed_since FROM evidence({model.propose()})"
    pay(db, range(1))
    assert db.rows(check) == [(True, False)]
    pay(db, range(99, 100))
    assert db.rows(check) == [(True, True)]


def test_read_changes_waits_for_a_commit(model, db):
    idle = model.call("read_changes", table="payments", wait_seconds=0.5)
    assert (idle["rows"], idle["truncated"]) == ([], False)
    waiting = model.start("read_changes", table="payments", after_commit=idle["through_commit"], wait_seconds=50)
    # The same client is served meanwhile, and a commit to another table does not end the wait.
    db.run("INSERT INTO invoices VALUES (5, 'birch', 1.00)")
    assert model.call("query", sql="SELECT count(*) FROM payments")["rows"] == [[3]]
    assert not waiting.done()
    commit = pay(db, range(4, 5))
    result = waiting.result().structured_content
    assert [column["name"] for column in result["columns"]][3:5] == ["_kind", "_commit"]
    assert [row[:5] for row in result["rows"]] == [[4, "birch", "1.00", "+I", commit]]
    assert result["through_commit"] >= commit
    proposal = model.propose(evidence=[result["read_id"]])
    assert db.rows(f"SELECT payment_id, _commit FROM evidence_rows({proposal}, 1)") == [(4, commit)]


def test_resuming_from_through_commit_misses_and_repeats_nothing(model, db):
    for payments in [range(4, 6), range(6, 9), range(9, 10), range(10, 12), range(12, 15)]:
        pay(db, payments)
        db.run("INSERT INTO invoices VALUES (5, 'birch', 1.00)")
    seen, after = [], 0
    while len(seen) < 14:
        page = model.call("read_changes", table="payments", after_commit=after, max_rows=3, wait_seconds=50)
        assert 1 <= len(page["rows"]) <= 3
        seen, after = seen + first_column(page), page["through_commit"]
        assert page["truncated"] == (len(seen) < 14)
    assert seen == list(range(1, 15))
    last = model.call("read_changes", table="payments", after_commit=after)
    assert last["rows"] == []
    assert last["through_commit"] >= after
    proposal = model.propose()
    positions = range(1, len(cited(db, proposal)) + 1)
    kept = [db.rows(f"SELECT payment_id FROM evidence_rows({proposal}, {position})") for position in positions]
    assert [payment for page in kept for (payment,) in page] == seen


def test_the_cursor_goes_through_a_large_commit_and_skips_nothing(model, db):
    before = db.head()
    large, _ = pay(db, range(4, 14)), pay(db, range(14, 15))
    pages = [model.call("read_changes", table="payments", after_commit=before, max_rows=4)]
    while pages[-1]["truncated"]:
        assert pages[-1]["through_commit"] < large
        pages.append(model.call("read_changes", table="payments", cursor=pages[-1]["cursor"], max_rows=4))
    assert [first_column(page) for page in pages] == [[4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14]]
    assert model.call("read_changes", table="payments", cursor=pages[-1]["cursor"])["rows"] == []
    proposal = model.propose()
    assert db.rows(f"SELECT payment_id FROM evidence_rows({proposal}, 2)") == [(8,), (9,), (10,), (11,)]
    verdicts = db.rows("SELECT row_count, reproduced, changed_since FROM evidence(?) ORDER BY position", (proposal,))
    assert verdicts == [(4, True, None), (4, True, None), (3, True, None)]

    # With fewer rows before it, the cursor's place in the commit would lie further on.
    db.rows("CALL system.erase('payments', 'payment_id = 5', 'asked')")
    assert first_column(model.call("read_changes", table="payments", cursor=pages[0]["cursor"], max_rows=4)) == [
        4,
        6,
        7,
        8,
    ]


def test_rows_that_fill_a_result_are_cut_and_one_that_is_too_large_is_named(model, db):
    db.run("CREATE TABLE notes (id INT, text VARCHAR)", "GRANT SELECT ON notes TO credit_agent")
    db.run(*(f"INSERT INTO notes VALUES ({n}, repeat('x', {70000 if n == 40 else 1900}))" for n in range(42)))
    first = model.call("read_changes", table="notes", after_commit=0)
    second = model.call("read_changes", table="notes", cursor=first["cursor"])
    assert (first["truncated"], second["truncated"]) == (True, True)
    assert first_column(first) + first_column(second) == list(range(40))
    refusal = model.refusal("read_changes", table="notes", cursor=second["cursor"])
    [cursor] = re.findall(r"the cursor ([\d.]+)\.", refusal)
    assert first_column(model.call("read_changes", table="notes", cursor=cursor)) == [41]


def test_the_reads_of_a_persons_token_are_recorded_too(server, db, connect):
    with connect(server.token) as model:
        result = model.call("query", sql="SELECT count(*) FROM payments")
        assert_kept(db, model.propose(), 1, result)
    assert db.rows("SELECT read_id, actor FROM system.reads") == [(result["read_id"], "admin")]


def test_as_of_the_latest_commit_is_a_read_of_the_present(model, db):
    model.call("query", sql="SELECT count(*) FROM payments", as_of=str(db.head()))
    model.call("query", sql="SELECT count(*) FROM payments", as_of="unpaid")
    proposal = model.propose()
    pay(db, range(4, 5))
    assert db.rows("SELECT changed_since FROM evidence(?) ORDER BY position", (proposal,)) == [(True,), (None,)]


def test_read_changes_gives_what_is_there_however_short_the_wait(model, db):
    before = db.head()
    db.run("INSERT INTO payments SELECT value, 'birch', 1.00 FROM generate_series(10, 300000)")
    page = model.call("read_changes", table="payments", after_commit=before)
    assert (len(page["rows"]), page["truncated"]) == (100, True)


def test_values_keep_their_types(model):
    sql = "SELECT ? AS a, ? AS b, ? AS c, ? AS d, 0.10 AS e, CAST(NULL AS INT) AS f, CAST('NaN' AS DOUBLE) AS g"
    result = model.call("query", sql=sql, parameters=[2**53 + 1, 0.5, True, "it's 1"])
    assert result["rows"] == [[str(2**53 + 1), 0.5, True, "it's 1", "0.10", None, "NaN"]]
    nested = model.call("query", sql="SELECT ['a, b', NULL], {n: [9007199254740991, -9007199254740993], d: 0.10}")
    assert nested["rows"] == [[["a, b", None], {"n": [2**53 - 1, str(-(2**53) - 1)], "d": "0.10"}]]
    found = model.call("query", sql="SELECT payment_id FROM payments WHERE amount > ?", parameters=[5999.5])
    assert found["rows"] == [[1]]


def test_errors_say_how_to_mend_the_call(model):
    mistakes = [
        ("query", {"sql": "SELECT * FROM orders"}, ["no table orders", "list_tables"]),
        ("query", {"sql": "SELECT * FROM balance"}, ["no table balance", "list_tables"]),
        ("query", {"sql": "SELECT amout FROM payments"}, ["amout", "amount", "describe_table"]),
        ("query", {"sql": 'SELECT * FROM payments WHERE customer = "acme"'}, ["acme", "'single quotes'"]),
        ("query", {"sql": "SELECT * FORM payments"}, ["FORM"]),
        ("query", {"sql": BLOCKED}, ["parameter"]),
        ("query", {"sql": BLOCKED, "parameters": [["acme"]]}, ["A parameter is text, a number"]),
        ("query", {"sql": "SELECT 1", "as_of": "2999-01-01"}, ["as_of", "in the future", "can be read from"]),
        ("query", {"query": "SELECT 1"}, ["unknown field `query`", "`sql`"]),
        ("describe_table", {"table": "orders"}, ["no table orders", "list_tables"]),
        ("read_changes", {"table": "blocked_orders"}, ["blocked_orders", "view"]),
        ("read_changes", {"table": "payments", "after_commit": 9999}, ["9999", "future"]),
        ("propose", {"kind": "release_order"}, ["missing field `subject`"]),
        ("propose", RELEASE | {"evidence": [], "holds_while": "SELECT x FROM payments"}, ["holds_while", "x"]),
        ("check_proposal", {"proposal_id": 7}, ["no proposal 7"]),
        ("approve", {"proposal_id": 7}, ["no tool approve", "check_proposal"]),
    ]
    refusals = [(model.refusal(tool, **arguments), words) for tool, arguments, words in mistakes]
    assert [(text, words) for text, words in refusals if not all(word in text for word in words)] == []


def test_an_argument_of_the_wrong_type_is_named(model):
    assert "max_rows" in model.refusal("query", sql="SELECT 1", max_rows="ten")


def test_query_only_reads_even_for_an_admin(server, db, connect):
    with connect() as agent, connect(server.token) as admin:
        agent.propose(evidence=[])
        head = db.head()
        for sql in [
            "INSERT INTO payments VALUES (9, 'acme', 1.00)",
            "BEGIN; INSERT INTO payments VALUES (9, 'acme', 1.00); COMMIT",
            "SELECT 1; INSERT INTO payments VALUES (9, 'acme', 1.00)",
            "EXPLAIN ANALYZE INSERT INTO payments VALUES (9, 'acme', 1.00)",
            "SELECT * INTO copied FROM payments",
            "DROP VIEW blocked_orders",
            "CALL system.approve(proposal_id => 1)",
            "SET as_of = 'unpaid'",
            "SUBSCRIBE SELECT * FROM changes('payments', 0)",
        ]:
            for model in [agent, admin]:
                assert "propose" in model.refusal("query", sql=sql)
    assert db.rows("SELECT kind FROM system.commits WHERE commit > ? AND actor IS NOT NULL", (head,)) == []


def test_two_clients_of_one_agent_cite_only_their_own_reads(model, connect, db):
    with connect() as twin:
        own = model.call("query", sql=BLOCKED, parameters=["acme"])
        assert "has read nothing" in twin.refusal("propose", **RELEASE)
        twins = twin.call("query", sql="SELECT count(*) FROM payments")
        assert cited(db, model.propose()) == [own["read_id"]]
        assert cited(db, twin.propose()) == [twins["read_id"]]


def test_another_agent_has_neither_the_reads_nor_the_proposals(model, connect, db):
    read = model.call("query", sql=BLOCKED, parameters=["acme"])["read_id"]
    proposal = model.propose()
    with connect(db.value("CREATE AGENT scout")) as scout:
        db.run("GRANT PROPOSE ON PROPOSAL 'release_order' TO scout")
        assert f"Read {read} cannot be cited" in scout.refusal("propose", **RELEASE, evidence=[read])
        assert f"no proposal {proposal}" in scout.refusal("check_proposal", proposal_id=proposal)


def test_only_its_proposer_withdraws_a_proposal_and_only_once(model, connect, db):
    proposal = model.propose(evidence=[])
    with connect(db.value("CREATE AGENT scout")) as scout:
        assert f"no proposal {proposal}" in scout.refusal("withdraw", proposal_id=proposal)
    read = model.call("query", sql=BLOCKED, parameters=["acme"])["read_id"]
    withdrawn = model.call("withdraw", proposal_id=proposal)
    assert (withdrawn["proposal_id"], withdrawn["status"]) == (proposal, "withdrawn")
    assert model.call("check_proposal", proposal_id=proposal)["status"] == "withdrawn"
    assert db.rows("SELECT status, closed_by FROM system.inbox") == [("withdrawn", "credit_agent")]
    assert "withdrawn" in model.refusal("withdraw", proposal_id=proposal)
    assert cited(db, model.propose()) == [read]


def test_a_proposed_change_takes_effect_once_it_is_approved(model, db):
    view = "CREATE VIEW large AS SELECT payment_id FROM payments WHERE amount > 5999"
    for wrong, words in [
        ("DROP VIEW blocked_orders", "propose"),
        ("CREATE VIEW v AS SELECT * FROM balance", "balance"),
    ]:
        assert words in model.refusal("propose_change", statement=wrong, reason="Why not?")
    change = model.call("propose_change", statement=view, reason="Often asked.")
    assert "amount > 5999" in change["diff"]
    assert "1 row" in change["dry_run"]
    assert db.rows("SELECT proposal_id, reason FROM system.inbox") == [(change["proposal_id"], "Often asked.")]
    with pytest.raises(Error, match="no table large"):
        db.rows("SELECT * FROM large")
    db.arrow("CALL system.approve(?)", (change["proposal_id"],))
    assert db.rows("SELECT * FROM large") == [(1,)]
    checked = model.call("check_proposal", proposal_id=change["proposal_id"])
    assert (checked["kind"], checked["status"], "carried_out_commit" in checked) == ("change", "approved", True)


def test_every_name_that_is_listed_can_be_described_and_read(server, db, connect):
    names = ["mixed", '"Mixed"', '"a.b"', '"say ""hi"""', '"it\'s"', '"two words"', '"select"', '"blåbær"']
    names += ["sales.leads", 'sales."Won.Lost"', '"Odd.One"."T"', "sales.twin", '"Odd.One".twin']
    db.run("CREATE SCHEMA sales", 'CREATE SCHEMA "Odd.One"')
    agent = db.value("CREATE AGENT scout")
    for number, name in enumerate(names):
        db.run(f"CREATE TABLE {name} AS SELECT {number} AS c{number}")
    db.run(f"GRANT SELECT ON {', '.join(names)} TO scout")
    with connect(agent) as model:
        listed, seen = [table for table in model.call("list_tables")["tables"] if table["schema"] != "system"], []
        for table in listed:
            [[number]] = model.call("query", sql=f"SELECT * EXCEPT ({SYSTEM}) FROM {table['in_sql']}")["rows"]
            seen.append(number)
            bare = [] if table["name"] == "twin" else [table["name"]]
            for name in [table["in_sql"], f"{table['schema']}.{table['name']}", *bare]:
                assert model.call("describe_table", table=name)["columns"][0]["name"] == f"c{number}", name
                assert first_column(model.call("read_changes", table=name, after_commit=0)) == [number], name
        assert sorted(seen) == list(range(len(names)))
        assert "Odd.One, sales" in model.refusal("describe_table", table="twin")
        assert model.call("describe_table", table="inbox")["schema"] == "system"
    with connect() as model:
        assert model.call("describe_table", table="release_order")["columns"] == [
            {"name": "order_id", "type": "BIGINT"}
        ]


def test_long_listings_come_in_pages(model, db):
    def pages(tool: str, key: str, **arguments) -> list[str]:
        page = model.call(tool, **arguments)
        assert page["truncated"]
        found = page[key]
        while "next_cursor" in page:
            page = model.call(tool, **arguments, cursor=page["next_cursor"])
            found += page[key]
        assert not page["truncated"]
        assert "not a cursor" in model.refusal(tool, **arguments, cursor="soon")
        return [each["name"] for each in found]

    names, meaning = [f"wide{number:02}" for number in range(40)], "x" * 4000
    steps = [f"CREATE TABLE {name} (n INT)" for name in names[1:]]
    steps += [f"CREATE TABLE wide00 ({', '.join(f'{name} INT' for name in names)})"]
    steps += [f"COMMENT ON {what}{name} IS '{meaning}'" for what in ["TABLE ", "COLUMN wide00."] for name in names]
    db.run(f"BEGIN; {'; '.join(steps[:40])}; COMMIT", f"BEGIN; {'; '.join(steps[40:])}; COMMIT")
    db.run(f"GRANT SELECT ON {', '.join(names)} TO credit_agent")
    assert pages("list_tables", "tables") == ["blocked_orders", "payments", *names, "inbox"]
    assert pages("list_tables", "tables", search="wide") == names
    assert pages("describe_table", "columns", table="wide00") == [*names, *SYSTEM.split(", ")]


def test_read_changes_follows_a_materialized_view(model, db):
    db.run(
        "CREATE MATERIALIZED VIEW paid AS SELECT customer, sum(amount) AS total FROM payments GROUP BY customer",
        "GRANT SELECT ON paid TO credit_agent",
    )
    before = db.value("SELECT total FROM paid WHERE customer = 'acme'")
    cursor = model.call("read_changes", table="paid")["cursor"]
    db.run("INSERT INTO payments VALUES (4, 'acme', 1.00), (5, 'cedar', 2.00)")
    commit = db.value("SELECT max(_commit) FROM payments")
    result = model.call("read_changes", table="paid", cursor=cursor, wait_seconds=50)
    assert sorted(row[:4] for row in result["rows"]) == [
        ["acme", str(before), "-U", commit],
        ["acme", str(before + 1), "+U", commit],
        ["cedar", "2.00", "+I", commit],
    ]
    assert model.call("read_changes", table="paid", cursor=result["cursor"])["rows"] == []
    proposal = model.propose(evidence=[result["read_id"]])
    assert db.rows("SELECT row_count, reproduced FROM evidence(?)", (proposal,)) == [(3, True)]


def send(server: Server, token: str | None, message: dict | None, session=None, method="POST", more=None) -> Reply:
    """For requests that the official client would not make."""
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    headers |= {"Mcp-Session-Id": session} if session else {}
    headers |= more or {}
    with closing(HTTPConnection(server.http.partition("://")[2], timeout=DEADLINE_SECONDS)) as connection:
        connection.request(method, "/mcp", message and json.dumps({"jsonrpc": "2.0"} | message), headers)
        reply = connection.getresponse()
        return Reply(reply.status, dict(reply.getheaders()), reply.read().decode())


INITIALIZE = {
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}},
}


def test_there_is_no_way_in_without_a_token(server):
    for token in [None, "wrong"]:
        reply = send(server, token, INITIALIZE)
        assert reply.status == 401
        assert reply.headers["www-authenticate"].startswith("Bearer")
    done = asofdb("mcp", "--url", server.url, "--token", "wrong", status=1)
    assert done.stdout == ""
    assert "token" in done.stderr


def test_a_session_belongs_to_the_token_that_opened_it(server, db):
    owner, other = db.value("CREATE AGENT first"), db.value("CREATE AGENT second")
    session = send(server, owner, INITIALIZE).headers["mcp-session-id"]
    assert send(server, owner, {"method": "notifications/initialized"}, session).status == 202
    call = {"id": 2, "method": "tools/call", "params": {"name": "query", "arguments": {"sql": "SELECT 6 * 7"}}}
    for token, status in [(None, 401), (other, 404), (server.token, 404)]:
        assert send(server, token, call, session).status == status
        assert send(server, token, None, session, method="DELETE").status == status
    assert '"rows":[[42]]' in send(server, owner, call, session).text
    db.run("DROP AGENT first")
    assert send(server, owner, call, session).status == 401


def test_idle_clients_leave_the_port_to_others(server, db):
    token, address = db.value("CREATE AGENT idler"), server.http.partition("://")[2]
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    with ExitStack() as stack:
        for _ in range(120):
            idle = stack.enter_context(closing(HTTPConnection(address, timeout=DEADLINE_SECONDS)))
            message = json.dumps({"jsonrpc": "2.0"} | INITIALIZE)
            idle.request("POST", "/mcp", message, headers | {"Authorization": f"Bearer {token}"})
            reply = idle.getresponse()
            assert (reply.status, "serverInfo" in reply.read().decode()) == (200, True)
        assert send(server, token, None, reply.headers["mcp-session-id"], method="GET").status == 405
        assert server.get("/healthz").status == 200


def test_the_command_logs_in_again_after_a_restart(server, tokens):
    command = mcp.StdioServerParameters(
        command=str(BINARY), args=["mcp", "--data", str(server.data)], env={"ASOFDB_TOKEN": tokens["credit_agent"]}
    )
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(mcp.Client(command)) as client:
        model = Model(portal, client)
        before = model.call("query", sql=BLOCKED, parameters=["acme"])["rows"]
        server.kill()
        assert model.refusal("list_tables")
        db = server.start().connect()
        assert "lost the reads from before" in model.refusal("propose", **RELEASE)
        after = model.call("query", sql=BLOCKED, parameters=["acme"])
        assert after["rows"] == before
        assert cited(db, model.propose()) == [after["read_id"]]
