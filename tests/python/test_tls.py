"""TLS on both ports, and the refusal to go beyond loopback without it."""

import shutil
import subprocess
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import pyarrow as pa
import pytest
from adbc_driver_flightsql import DatabaseOptions
from adbc_driver_manager import Error

from harness import ANY_PORTS, DEADLINE_SECONDS, Certificate, Client, Server, asofdb
from peers import need

SELECT = ("--format", "csv", "-c", "SELECT 1 AS id")
ANSWER = "id\n1\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory, certificate):
    with Server(tmp_path_factory.mktemp("tls") / "data", certificate) as server:
        yield server.start()


@pytest.fixture
def stranger(tmp_path):
    """From another authority, and for another host."""
    return Certificate(tmp_path / "stranger", "db.example")


def value_at(url: str, options: dict[str, str]):
    client = Client(url, options)
    with client.adbc:
        return client.value("SELECT 1")


@pytest.mark.parametrize("way", ["bearer", "password"])
def test_adbc_reads_and_writes(server, way):
    assert server.url.startswith("grpc+tls://")
    db = server.connect(getattr(server, way)())
    # Many TLS records, in both directions.
    sent = pa.table({"id": range(20_000)})
    assert db.ingest(way, sent) == sent.num_rows
    assert db.arrow(f'SELECT id FROM "{way}" ORDER BY id')["id"] == sent["id"]


@pytest.mark.parametrize("way", ["bearer", "password"])
def test_a_token_is_still_needed(server, way):
    with pytest.raises(Error, match="token is not valid"):
        server.connect(getattr(server, way)("wrong")).value("SELECT 1")


def test_adbc_refuses_a_server_that_its_authority_did_not_sign(server, stranger):
    with pytest.raises(Error, match="certificate"):
        value_at(server.url, server.bearer() | {DatabaseOptions.TLS_ROOT_CERTS.value: stranger.ca.read_text()})


def test_https_serves_health_and_metrics(server):
    assert server.http.startswith("https://")
    assert server.get("/healthz").text == "ok\n"
    assert server.get("/metrics").status == 401
    assert "asofdb_commits_total" in server.get("/metrics", server.token).text


def test_plain_clients_are_refused_and_do_no_harm(server, db):
    plain = server.url.replace("grpc+tls://", "grpc://")
    with pytest.raises(Error, match="Unavailable"):
        value_at(plain, server.bearer())
    assert "grpc+tls://" in asofdb("sql", "--url", plain, "--token", server.token, *SELECT, status=1).stderr
    with closing(HTTPConnection(server.http.removeprefix("https://"), timeout=DEADLINE_SECONDS)) as http:
        http.request("GET", "/healthz")
        with pytest.raises((HTTPException, ConnectionError)):
            http.getresponse()
    assert (db.value("SELECT 1"), server.get("/healthz").status) == (1, 200)


def test_the_command_line_trusts_the_authority_that_it_is_given(server, db, certificate, tmp_path):
    flags = ["--url", server.url, "--token", server.token, "--tls-ca", certificate.ca]
    assert asofdb("sql", *flags, *SELECT).stdout == ANSWER
    (tmp_path / "rows.csv").write_text("id\n7\n")
    variables = {"ASOFDB_URL": server.url, "ASOFDB_TOKEN": server.token, "ASOFDB_TLS_CA": str(certificate.ca)}
    asofdb("load", "loaded", tmp_path / "rows.csv", env=variables)
    assert db.value("SELECT id FROM loaded") == 7


def test_the_command_line_trusts_no_other(server, stranger, tmp_path):
    def refusal(*flags) -> str:
        return asofdb("sql", "--url", server.url, "--token", server.token, *flags, *SELECT, status=1).stderr

    assert "certificate" in refusal()
    assert "certificate" in refusal("--tls-ca", stranger.ca)
    for unusable in tmp_path / "missing.pem", stranger.key:
        assert str(unusable) in refusal("--tls-ca", unusable)


def test_a_self_signed_certificate_is_its_own_authority(data, stranger):
    """As openssl makes it by default: marked as an authority, which some clients refuse in a server's certificate."""
    [openssl] = need("openssl")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *request.split(), "-keyout", stranger.key, "-out", stranger.chain], check=True)
    shutil.copy(stranger.chain, stranger.ca)
    with Server(data, stranger) as server:
        assert server.start().connect().value("SELECT 1") == 1
        flags = ["--url", server.url, "--token", server.token, "--tls-ca", stranger.ca]
        assert asofdb("sql", *flags, *SELECT).stdout == ANSWER


def test_the_command_line_passes_on_a_refusal_in_the_servers_words(server):
    message = asofdb("sql", "--data", server.data, "--token", "wrong", *SELECT, status=1).stderr
    assert message.startswith("error: The token is not valid.")


def test_an_authority_with_a_plain_url_is_a_mistake(server, certificate):
    plain = server.url.replace("grpc+tls://", "grpc://")
    done = asofdb("sql", "--url", plain, "--token", server.token, "--tls-ca", certificate.ca, *SELECT, status=1)
    assert "--tls-ca needs" in done.stderr


def test_the_data_folder_vouches_for_a_certificate_that_names_another_host(data, stranger):
    with Server(data, stranger) as server:
        server.start()
        assert asofdb("sql", "--data", data, *SELECT).stdout == ANSWER
        by_url = asofdb("sql", "--url", server.url, "--token", server.token, "--tls-ca", stranger.ca, *SELECT, status=1)
        assert "not valid for name" in by_url.stderr
        named = {DatabaseOptions.TLS_OVERRIDE_HOSTNAME.value: "db.example"}
        assert server.connect(server.bearer() | named).value("SELECT 1") == 1


@pytest.mark.parametrize("flag", ["--tls-cert", "--tls-key"])
@pytest.mark.parametrize("fault", ["missing", "empty", "not PEM", "cut short", "the other file"])
def test_a_bad_file_is_named(data, certificate, tmp_path, flag, fault):
    files = {"--tls-cert": certificate.chain, "--tls-key": certificate.key}
    [other] = [path for name, path in files.items() if name != flag]
    texts = {
        "empty": "",
        "not PEM": "hello",
        "cut short": files[flag].read_text()[:100],
        "the other file": other.read_text(),
    }
    bad = tmp_path / "bad.pem"
    if fault != "missing":
        bad.write_text(texts[fault])
    flags = [f"{name}={path}" for name, path in (files | {flag: bad}).items()]
    message = asofdb("serve", "--data", data, *ANY_PORTS, *flags, status=1).stderr
    assert f"{bad} for {flag}" in message
    assert not data.exists()


def test_the_key_must_be_the_certificates_own(data, certificate, stranger):
    serve = ["serve", "--data", data, *ANY_PORTS, "--tls-cert", certificate.chain]
    assert "--tls-key" in asofdb(*serve, status=2).stderr
    assert "do not work together" in asofdb(*serve, "--tls-key", stranger.key, status=1).stderr
    assert not data.exists()


def beyond_loopback(server: Server, flag: str) -> list[str]:
    """The port is one that is taken, so that a server that failed to refuse still could not listen."""
    ports = {"--listen": "127.0.0.1:0", "--http": "127.0.0.1:0", flag: f"0.0.0.0:{server.url.rpartition(':')[2]}"}
    return [f"{name}={address}" for name, address in ports.items()]


@pytest.mark.parametrize("command", [["serve"], ["demo", "--serve"]], ids=" ".join)
@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_other_machines_are_not_served_in_the_clear(server, data, command, flag):
    message = asofdb(*command, "--data", data, *beyond_loopback(server, flag), status=1).stderr
    assert f"{flag} 0.0.0.0" in message
    assert "--tls-cert" in message
    assert "--allow-unencrypted" in message
    assert not data.exists()


def test_tls_or_the_flag_lifts_that_refusal(server, certificate):
    # The folder is in use, which is found after the addresses are checked and before any is bound.
    serve = ["serve", "--data", server.data, *beyond_loopback(server, "--listen")]
    allowed = asofdb(*serve, "--allow-unencrypted", status=1).stderr
    encrypted = asofdb(*serve, "--tls-cert", certificate.chain, "--tls-key", certificate.key, status=1).stderr
    assert ["in use" in message for message in (allowed, encrypted)] == [True, True]
    assert ["not encrypted" in message for message in (allowed, encrypted)] == [True, False]
    assert "--allow-unencrypted" in asofdb(*serve, env={"ASOFDB_ALLOW_UNENCRYPTED": "0"}, status=1).stderr
