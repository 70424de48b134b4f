"""Single sign-on, against a real provider."""

import base64
import json
import re
import subprocess
import time

import psycopg
import pytest
from adbc_driver_manager import Error

import postgres_client
from browsing import Browser
from harness import BINARY, DEADLINE_SECONDS, Server, asofdb, environment, wait_until
from identity_provider import AUDIENCE, Arrived, Provider, encoded
from team import Team, propose, refusal, status_after

ANNA = "u-1", "Anna@example.com"


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    own = Provider(tmp_path_factory.mktemp("provider"))
    try:
        own.start_with_new_key()
        yield own
    finally:
        own.stop()


@pytest.fixture
def team(data, provider):
    with Server(data) as server:
        own = Team(server.start("serve", *provider.flags, "--oidc-audience", AUDIENCE))
        assert own.db.value("CREATE PERSON anna IDENTIFIED BY 'anna@example.com'") is None
        own.db.run(
            """BEGIN; CREATE ROLE controllers; CREATE MODULE billing IDENTIFIED BY 'billing';
               GRANT ALL ON sales TO controllers; GRANT APPROVE ON PROPOSAL 'fix' TO controllers; COMMIT"""
        )
        provider.seat(*ANNA, "Controllers", "choir")
        yield own


def test_an_access_token_works_on_every_way_in(team, provider):
    server, token = team.server, provider.persons_token()
    for login in (server.bearer(token), server.password(token)):
        assert server.connect(login).rows("SELECT current_user, count(*) FROM sales") == [("anna", 3)]
    for user in ("anna", "anna@example.com"):
        with postgres_client.connect(server, user, token) as connection:
            assert postgres_client.value(connection, "SELECT current_user") == "anna"
    with pytest.raises(psycopg.OperationalError):
        postgres_client.connect(server, "billing", token)
    assert server.get("/iceberg/v1/namespaces", provider.persons_token()).status == 200

    number = propose(team.db, kind="fix")
    assert status_after(server.connect(server.bearer(token)), f"approve({number})") == "approved"
    verified = f"Anna@example.com (u-1 at {provider.url})"
    assert team.db.rows("SELECT decided_by, decided_identity FROM system.decision_log") == [("anna", verified)]
    logins = "SELECT DISTINCT kind, verified_identity FROM system.access_log WHERE principal = 'anna' ORDER BY 1"
    assert team.db.rows(logins) == [(way, verified) for way in ("flight_sql", "http", "postgres")]
    team.db.run("ALTER PERSON anna IDENTIFIED BY NULL")
    assert "No person" in server.get("/metrics", token).text


def test_groups_become_roles_by_commits(team, provider):
    server, older, unused = team.server, provider.persons_token(), provider.persons_token()
    anna = server.connect(server.bearer(older))
    assert anna.rows("SELECT role, is_from_group FROM system.role_members") == [("controllers", True)]
    assert "identity provider" in refusal(team.db, "REVOKE controllers FROM anna")
    provider.seat(*ANNA, "choir")
    for token in (provider.persons_token(), unused, provider.persons_token()):
        assert server.get("/metrics", token).status == 200
        assert "has a right to" in refusal(anna, "FROM sales")
    time.sleep(1)
    provider.seat(*ANNA, "controllers")
    assert server.get("/metrics", provider.persons_token()).status == 200
    assert anna.value("SELECT count(*) FROM sales") == 3
    assert team.db.value("SELECT count(*) FROM system.commits WHERE kind = 'sign_on'") == 3


def test_an_older_token_gives_no_role_that_a_newer_one_lacks(team, provider):
    older = provider.persons_token()
    time.sleep(1)
    provider.seat(*ANNA)
    for token in (provider.persons_token(), older):
        assert "has a right to" in refusal(team.server.connect(team.server.bearer(token)), "FROM sales")


def test_an_older_token_gives_no_role_after_a_restart_either(team, provider):
    server, older = team.server, provider.persons_token()
    time.sleep(1)
    provider.seat(*ANNA)
    assert server.get("/metrics", provider.persons_token()).status == 200
    server.stop()
    server.start("serve", *provider.flags, "--oidc-audience", AUDIENCE)
    assert "has a right to" in refusal(server.connect(server.bearer(older)), "FROM sales")
    provider.seat(*ANNA, "controllers")
    assert server.connect(server.bearer(provider.persons_token())).value("SELECT count(*) FROM sales") == 3


def test_the_pages_sign_on_by_code_and_export_the_decision(team, provider, chromium, tmp_path):
    number, browser = propose(team.db, kind="fix"), Browser(chromium, team.server.http)
    browser.open(f"/proposals/{number}")
    browser.click("#sign-on")
    assert chromium.current_url == f"{team.server.http}/proposals/{number}"
    browser.click("button[value=approve]")
    assert f"Anna@example.com (u-1 at {provider.url})" in browser.texts("main")[0]
    chromium.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    browser.find("#export button").click()
    wait_until((tmp_path / f"decision-{number}.zip").exists, "the file is there")
    asofdb("verify", "--bundle", tmp_path / f"decision-{number}.zip")
    assert team.db.rows("SELECT kind FROM system.access_log WHERE principal = 'anna' AND event = 'login'") == [
        ("page",)
    ]

    # Another browser has come back from the provider, and its address is sent to this one.
    with pytest.raises(Arrived) as arrived:
        provider.browser()(f"{team.server.http}/sign-in/start")
    chromium.delete_all_cookies()
    chromium.get(str(arrived.value))
    assert "did not begin here" in browser.texts(".notice")[0]
    provider.seat("u-3", "stranger@example.com")
    browser.click("#sign-on")
    assert "No person is IDENTIFIED BY 'stranger@example.com'" in browser.texts(".notice")[0]


def test_a_machines_token_is_never_a_person(team, provider):
    server = team.server
    provider.seat("anna@example.com", "anna@example.com", "controllers")
    assert "No module or agent" in server.get("/metrics", provider.machine_token("anna@example.com")).text
    provider.seat("billing", "anna@example.com", "controllers")
    module = server.connect(server.bearer(provider.machine_token("billing")))
    module.run("INSERT INTO sales (id) VALUES (4)")
    assert "is a module" in refusal(module, f"CALL system.approve({propose(team.db, kind='fix')})")
    assert "No person" in server.get("/metrics", provider.persons_token()).text


def test_wrong_tokens_and_new_keys(team, provider):
    server, unused = team.server, provider.persons_token()
    header, claims, signature = provider.persons_token().split(".")
    decoded = json.loads(base64.urlsafe_b64decode(claims + "=="))
    forged = encoded(json.dumps(decoded | {"groups": ["admins"]}).encode())
    provider.seat("u-2", "anna@example.com", email_verified=False)
    for token, cause in {
        f"{header}.{forged}.{signature}": "signature is wrong",
        f"""{encoded(b'{"alg":"none"}')}.{claims}.""": "not valid",
        provider.machine_token("billing", "urn:other"): "another audience",
        provider.persons_token(): "No person is IDENTIFIED BY 'u-2'",
    }.items():
        reply = server.get("/metrics", token)
        assert (reply.status, cause in reply.text) == (401, True), reply.text
        with pytest.raises(Error, match=cause):
            server.connect(server.bearer(token)).rows("SELECT 1")

    team.db.run("CREATE PERSON carl IDENTIFIED BY 'u-9'")
    provider.seat("u-3", "u-9")
    assert server.get("/metrics", provider.persons_token()).status == 401

    provider.seat(*ANNA)
    provider.start_with_new_key()
    assert server.get("/metrics", provider.persons_token()).status == 200
    assert "no such key" in server.get("/metrics", unused).text
    provider.stop()
    assert server.get("/metrics", unused).status == 503
    assert server.get("/metrics", server.token).status == 200
    provider.start_with_new_key()


def test_the_shell_signs_on_by_device_code(team, provider):
    command = [
        BINARY,
        "sql",
        "--url",
        team.server.url,
        *provider.flags,
        "-c",
        "SELECT current_user, count(*) FROM sales",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment(None)
    ) as shell:
        try:
            [(url, code)] = re.findall(r"open (\S+) and enter the code (\S+)", shell.stderr.readline())
            provider.confirm_device(url, code)
            output, errors = shell.communicate(timeout=DEADLINE_SECONDS)
        finally:
            shell.kill()
    assert re.search(r"anna\W+3", output), errors


def test_a_provider_in_the_clear_is_refused(data):
    flags = "--oidc-issuer", "http://provider.invalid", "--oidc-client-id", "asofdb"
    assert "https://" in asofdb("serve", "--data", data, *flags, status=1).stderr
