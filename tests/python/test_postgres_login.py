"""Logging in by PostgreSQL's protocol, and what becomes of broken messages before and after that."""

import random
import socket
import struct

import psycopg
import pytest

from harness import DEADLINE_SECONDS, Server, asofdb
from postgres_client import connect, value

START = struct.pack("!I", 3 << 16) + b"user\0admin\0database\0asofdb\0\0"


def sized(body: bytes) -> bytes:
    return struct.pack("!I", len(body) + 4) + body


def refused(server: Server, *login, **options) -> str:
    with pytest.raises(psycopg.OperationalError) as caught:
        connect(server, *login, **options)
    return str(caught.value)


def reply_to(link: socket.socket, sent: bytes) -> bytes:
    """All that the server says until it closes the connection."""
    link.settimeout(DEADLINE_SECONDS)
    link.sendall(sent)
    with link, link.makefile("rb") as replies:
        return replies.read()


def logged_in(server: Server) -> socket.socket:
    connection = connect(server)
    link = socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
    # Closing it would end the session for the copy too.
    server.kept = [*getattr(server, "kept", []), connection]
    return link


def test_the_token_is_proved_and_never_sent(server, db):
    token = db.value("CREATE PERSON anna")
    for user, own in [("admin", server.token), ("anna", token), ("Anna", token)]:
        with connect(server, user, own, require_auth="scram-sha-256") as connection:
            assert value(connection, "SELECT current_user") == user.lower()
    for user, own in [("anna", server.token), ("anna", "wrong"), ("nobody", token)]:
        assert f"not the token of {user}" in refused(server, user, own)
    new = db.value("ALTER PERSON anna ROTATE TOKEN")
    refused(server, "anna", token)
    connect(server, "anna", new, require_auth="scram-sha-256").close()
    db.run("ALTER PERSON anna VALID UNTIL '2001-01-01'")
    assert "expired" in refused(server, "anna", new)


def test_a_token_with_no_verifier_is_a_password(server):
    (server.data / "admin.token").unlink()
    connect(server, require_auth="password").close()
    assert "not the token" in refused(server, "admin", "wrong")


def test_a_bad_database_or_option_is_named(server):
    assert "Connect to asofdb" in refused(server, dbname="postgres")
    assert "q9" in refused(server, dbname="asofdb@q9")
    assert "as_of is empty" in refused(server, dbname="asofdb@")
    assert "no setting asof" in refused(server, options="-c asof=1")
    assert "only be UTF8" in refused(server, client_encoding="LATIN1")


def test_with_a_certificate_it_takes_only_tls(data, certificate):
    with Server(data, certificate) as server:
        server.start()
        for way in ["postgres", "direct"]:
            with connect(server, sslnegotiation=way) as connection:
                assert connection.pgconn.ssl_in_use
        assert "only TLS" in refused(server, sslmode="disable")


def test_plain_text_is_refused_beyond_loopback(data):
    ports = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    assert (
        "--pg 0.0.0.0:0 can be reached" in asofdb("serve", "--data", data, *ports, "--pg", "0.0.0.0:0", status=1).stderr
    )


def test_a_broken_or_oversized_message_gets_an_error(server):
    def new() -> socket.socket:
        return socket.create_connection(("127.0.0.1", server.postgres_port))

    for sent, code in [
        (struct.pack("!I", 1 << 30), b"08P01"),
        (sized(struct.pack("!I", 2 << 16)), b"0A000"),
        (sized(START[:-3]), b"08P01"),
        (sized(START) + b"p" + struct.pack("!I", 1 << 30), b"53400"),
        (sized(START) + b"Q" + sized(b"SELECT 1\0"), b"08P01"),
    ]:
        assert b"C" + code in reply_to(new(), sent), sent
    for sent, code in [
        (b"Q" + struct.pack("!I", 1 << 30), b"53400"),
        (b"Q" + struct.pack("!I", 2), b"08P01"),
        (b"?" + sized(b""), b"08P01"),
        (b"Q" + sized(b"SELECT '\xff'\0") + b"X" + sized(b""), b"22021"),
    ]:
        assert b"C" + code in reply_to(logged_in(server), sent), sent


def test_no_damage_to_a_message_is_more_than_an_error(server):
    choose, types = random.Random(1), [16, 17, 21, 700, 1082, 1083, 1184, 1186, 1700, 2950, 3802, 1007, 1231]
    messages = []
    for _ in range(400):
        parse = b"\0SELECT $1\0" + struct.pack("!hI", 1, choose.choice(types))
        given = bytes(choose.choice([0, 0, 1, 127, 255]) for _ in range(choose.choice([1, 2, 4, 8, 10, 16, 20])))
        bind = b"\0\0" + struct.pack("!hhhi", 1, 1, 1, len(given)) + given + struct.pack("!hh", 1, choose.randrange(2))
        for tag, body in [(b"P", parse), (b"B", bind), (b"D", b"P\0"), (b"E", b"\0\0\0\0\0")]:
            own = bytearray(body)
            if choose.random() < 0.1:
                own[choose.randrange(len(own)) :] = choose.randbytes(choose.randrange(4))
            messages.append(tag + sized(own))
        messages.append(b"S" + sized(b""))
    reply = reply_to(logged_in(server), b"".join(messages) + b"X" + sized(b""))
    assert reply.count(b"Z\0\0\0\x05I") == 400
    assert b"CXX000" not in reply
