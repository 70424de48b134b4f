"""MCP's revisions, the schemas of the tools, and the check of Origin."""

import json

import mcp
import pytest
from jsonschema import Draft202012Validator
from mcp_types.methods import validate_server_result

from harness import Reply, Server
from test_mcp import BLOCKED, INITIALIZE, RELEASE, cited, model_of, send, tokens  # noqa: F401

NEWEST = "2026-07-28"
ANSWER = {"name": "query", "arguments": {"sql": "SELECT 6 * 7"}}


def message(reply: Reply) -> dict:
    """The last one, whether the reply is JSON or a stream of events."""
    return json.loads(reply.text.strip().rpartition("data: ")[2].partition("\n")[0])


def ask(server: Server, method: str, params: dict | None = None, revision=NEWEST, headers: dict | None = None) -> Reply:
    """A request that stands by itself, as from 2026-07-28 on."""
    meta = {"io.modelcontextprotocol/protocolVersion": revision, "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"_meta": meta} | (params or {})
    own = {"MCP-Protocol-Version": revision, "Mcp-Method": method, "Mcp-Name": params.get("name")} | (headers or {})
    request = {"id": 1, "method": method, "params": params}
    return send(server, server.token, request, more={name: value for name, value in own.items() if value})


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(("mode", "revision"), [("auto", NEWEST), ("legacy", "2025-11-25")])
def test_every_tool_keeps_to_its_schemas(server, db, tokens, transport, mode, revision):  # noqa: F811
    db.run("GRANT SELECT ON balance TO credit_agent")
    with model_of(server, transport, mode, tokens["credit_agent"]) as model:
        assert (model.client.protocol_version, model.client.server_info.name) == (revision, "asofdb")
        tools, used = {tool.name: tool for tool in model.portal.call(model.client.list_tools).tools}, set()

        def call(name: str, **arguments) -> dict:
            used.add(name)
            result = model.call(name, **arguments)
            for schema, value in [(tools[name].input_schema, arguments), (tools[name].output_schema, result)]:
                Draft202012Validator.check_schema(schema)
                Draft202012Validator(schema).validate(value)
            assert not Draft202012Validator(tools[name].output_schema).is_valid({})
            return result

        listed = call("list_tables")
        for each in listed["tables"] + listed["proposal_kinds"]:
            assert call("describe_table", table=each["name"])["name"] == each["name"]
        assert call("query", sql="SELECT * FROM payments", max_rows=1)["truncated"]
        assert call("read_changes", table="balance", after_commit=0, max_rows=1)["truncated"]
        read = call("query", sql=BLOCKED, parameters=["acme"])["read_id"]
        hold = {"kind": "credit_hold", "subject": "acme", "payload": {"customer": "acme"}, "evidence": []}
        release = call("propose", **RELEASE, evidence=[read])
        change = call("propose_change", statement="CREATE VIEW one AS SELECT 1 AS n", reason="Handy.")
        call("withdraw", **release)
        db.run("INSERT INTO invoices VALUES (5, 'acme', 9000.00)")
        held = call("propose", **hold)
        controller = server.connect(server.bearer(tokens["controller"]))
        controller.arrow("CALL system.approve(proposal_id => ?, note => 'yes')", (held["proposal_id"],))
        checked = [call("check_proposal", proposal_id=each["proposal_id"]) for each in [release, change, held]]
        assert [each["status"] for each in checked] == ["withdrawn", "open", "approved"]
        assert used == tools.keys()

        # Only a client that the server cannot recognize must name its evidence.
        is_stateless = (transport, revision) == ("http", NEWEST)
        assert ("evidence" in tools["propose"].input_schema["required"]) == is_stateless
        with pytest.raises(mcp.MCPError, match="cursor"):
            model.portal.call(lambda: model.client.list_tools(cursor="2"))


def test_without_a_session_a_proposal_names_its_evidence_and_outlives_its_client(server, db, tokens):  # noqa: F811
    with model_of(server, "http", NEWEST, tokens["credit_agent"]) as model:
        read = model.call("query", sql=BLOCKED, parameters=["acme"])["read_id"]
        assert "Give evidence" in model.refusal("propose", **RELEASE)
    with model_of(server, "http", NEWEST, tokens["credit_agent"]) as model:
        assert cited(db, model.propose(evidence=[read])) == [read]
    with model_of(server, "http", NEWEST, server.token) as other:
        assert f"Read {read} cannot be cited" in other.refusal("propose", **RELEASE, evidence=[read])


def test_results_have_the_form_of_the_newest_revision(server):
    results = {}
    for method, params in [("server/discover", {}), ("tools/list", {}), ("tools/call", ANSWER)]:
        reply = ask(server, method, params)
        assert (reply.status, "mcp-session-id" in reply.headers) == (200, False)
        results[method] = message(reply)["result"]
        validate_server_result(method, NEWEST, results[method])
        assert results[method]["resultType"] == "complete"
    assert max(results["server/discover"]["supportedVersions"]) == NEWEST
    assert all({"ttlMs", "cacheScope"} <= results[method].keys() for method in ["server/discover", "tools/list"])
    assert results["tools/call"]["structuredContent"]["rows"] == [[42]]


def test_wrong_requests_get_the_errors_of_the_newest_revision(server):
    replies = {
        "revision": ask(server, "tools/list", revision="2099-01-01"),
        "other revision": ask(server, "tools/list", headers={"MCP-Protocol-Version": "2025-11-25"}),
        "other method": ask(server, "tools/call", ANSWER, headers={"Mcp-Method": "tools/list"}),
        "no method": ask(server, "tools/call", ANSWER, headers={"Mcp-Method": None}),
        "other name": ask(server, "tools/call", ANSWER, headers={"Mcp-Name": "propose"}),
        "no capabilities": ask(server, "tools/list", {"_meta": {"io.modelcontextprotocol/protocolVersion": NEWEST}}),
        "unknown": ask(server, "tools/sharpen"),
        "removed": ask(server, "ping"),
    }
    assert {name: (reply.status, message(reply).get("error", {}).get("code")) for name, reply in replies.items()} == {
        "revision": (400, mcp.types.UNSUPPORTED_PROTOCOL_VERSION),
        **dict.fromkeys(
            ["other revision", "other method", "no method", "other name"], (400, mcp.types.HEADER_MISMATCH)
        ),
        "no capabilities": (400, mcp.types.INVALID_PARAMS),
        **dict.fromkeys(["unknown", "removed"], (404, mcp.types.METHOD_NOT_FOUND)),
    }
    assert NEWEST in message(replies["revision"])["error"]["data"]["supported"]


def test_older_revisions_are_answered_in_kind(server):
    for revision in ["2025-03-26", "2025-06-18"]:
        reply = send(
            server, server.token, INITIALIZE | {"params": INITIALIZE["params"] | {"protocolVersion": revision}}
        )
        assert message(reply)["result"]["protocolVersion"] == revision
        session, header = reply.headers["mcp-session-id"], {"MCP-Protocol-Version": revision}
        assert send(server, server.token, {"method": "notifications/initialized"}, session, more=header).status == 202
        reply = send(server, server.token, {"id": 2, "method": "tools/call", "params": ANSWER}, session, more=header)
        assert json.loads(message(reply)["result"]["content"][0]["text"])["rows"] == [[42]]


@pytest.mark.parametrize("is_tls", [False, True], ids=["plain", "tls"])
def test_the_client_is_served_only_from_the_servers_own_origin(data, certificate, is_tls):
    with Server(data, certificate if is_tls else None) as server:
        server.start()
        for mode in [NEWEST, "legacy"]:
            with model_of(server, "http", mode, server.token, Origin=server.http) as model:
                assert model.call("query", sql="SELECT 6 * 7")["rows"] == [[42]]
        with (
            model_of(server, "http", NEWEST, server.token, Origin="https://other.example") as model,
            pytest.raises(mcp.MCPError),
        ):
            model.call("query", sql="SELECT 6 * 7")


def test_any_other_origin_is_forbidden(server):
    port = server.http.rpartition(":")[2]
    others = ["null", "http://other.example", "http://127.0.0.1:1", f"https://127.0.0.1:{port}", f"{server.http}0"]
    for origin in others:
        assert ask(server, "tools/call", ANSWER, headers={"Origin": origin}).status == 403, origin
        assert send(server, server.token, INITIALIZE, more={"Origin": origin}).status == 403, origin
    # Without TLS, a name proves nothing, since anyone can point theirs at this address.
    for host, status in [(f"other.example:{port}", 403), (f"localhost:{port}", 200)]:
        assert ask(server, "tools/list", headers={"Host": host, "Origin": f"http://{host}"}).status == status
