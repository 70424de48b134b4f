"""Trino reads registers and exposed state through the REST catalog."""

from engines import Trino, running
from life import follow


def test_it_follows_a_register_and_state_through_their_life(server, db, tmp_path):
    settings = {
        "iceberg.catalog.type": "rest",
        "iceberg.rest-catalog.uri": f"{server.http}/iceberg",
        "iceberg.rest-catalog.security": "OAUTH2",
        "iceberg.rest-catalog.oauth2.token": server.token,
        "fs.native-local.enabled": "true",
        "local.location": "/",
    }
    with running(Trino, tmp_path, ["trino"]) as trino:
        lake = trino.catalog(settings)

        def read(table, tag):
            return trino.rows(f"SELECT * FROM {lake}.public.{table}" + (f" FOR VERSION AS OF '{tag}'" if tag else ""))

        follow(db, read, ["events", "latest"])
        assert trino.rows(f"SHOW TABLES FROM {lake}.public") == [("events",), ("latest",), ("samples",)]
