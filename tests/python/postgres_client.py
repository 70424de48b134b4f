"""Connections to the server by PostgreSQL's protocol, through psycopg."""

import psycopg
import pytest

from harness import Server


def connect(server: Server, user: str = "admin", token: str | None = None, **options) -> psycopg.Connection:
    tls = {"sslmode": "verify-full", "sslrootcert": server.certificate.ca} if server.certificate else {}
    login = {"host": "127.0.0.1", "port": server.postgres_port, "dbname": "asofdb", "password": token or server.token}
    return psycopg.connect(user=user, **{"autocommit": True} | login | tls | options)


def variables(server: Server, user: str = "admin", token: str | None = None) -> dict[str, str]:
    """What libpq's programs, and others, take from their environment."""
    place = {"PGHOST": "127.0.0.1", "PGPORT": str(server.postgres_port), "PGDATABASE": "asofdb"}
    return place | {"PGUSER": user, "PGPASSWORD": token or server.token}


def rows(connection: psycopg.Connection, sql: str, parameters=None, **options) -> list[tuple]:
    return connection.execute(sql, parameters, **options).fetchall()


def value(connection: psycopg.Connection, sql: str, parameters=None, **options):
    [(only,)] = rows(connection, sql, parameters, **options)
    return only


def refusal(connection: psycopg.Connection, sql: str, parameters=None) -> tuple[str, str]:
    """The SQLSTATE and the message."""
    with pytest.raises(psycopg.Error) as caught:
        connection.execute(sql, parameters)
    return caught.value.sqlstate, str(caught.value)
