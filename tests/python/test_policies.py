"""Row policies, on every way to a row."""

import pytest
from adbc_driver_manager import Error

import postgres_client
from team import HOLD, propose, refusal, status_after

FORMS = {
    "a list": "region IN (SELECT region FROM entitled WHERE person = current_user)",
    "a view": "region IN (SELECT region FROM my_regions)",
    "a correlation": "EXISTS (SELECT 1 FROM entitled e WHERE e.person = current_user AND e.region = {table}.region)",
}


def limit(team, form="a list"):
    db = team.db
    db.run(
        "CREATE TABLE given (person VARCHAR, region VARCHAR)",
        "CREATE STATE TABLE entitled PRIMARY KEY (person) AS SELECT person, region FROM given",
        "INSERT INTO given VALUES ('anna', 'north'), ('ben', 'south'), ('scout', 'north')",
        "CREATE VIEW my_regions AS SELECT region FROM entitled WHERE person = current_user",
        "CREATE ROLE analysts",
        "GRANT SELECT ON sales, latest TO analysts",
    )
    for table in ("sales", "latest"):
        db.run(f"CREATE POLICY own_region ON {table} TO analysts USING ({FORMS[form].format(table=table)})")
    return team.add("PERSON anna", "analysts")


@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_a_row(team, form):
    db, early = team.db, team.db.head()
    anna = limit(team, form)
    db.run("INSERT INTO sales VALUES (1, 'north', '12', 11), (2, 'south', 'zz-later', 21)")
    lookup = (
        f"SELECT value, l.amount FROM range(1, 4) {{}} JOIN latest VERSION AS OF value * 0 + {early} l ON id = value"
    )
    for sql, expected in {
        "SELECT amount FROM sales ORDER BY 1": [(10,), (11,)],
        "SELECT count(*), max(amount) FROM latest": [(1, 11)],
        "SELECT amount FROM latest WHERE id = 2": [],
        "SELECT amount FROM latest WHERE id = 1": [(11,)],
        "SELECT amount FROM range(1, 4) JOIN latest ON id = value": [(11,)],
        f"AS OF VERSION {early} SELECT amount FROM latest": [(10,)],
        f"SELECT amount FROM sales VERSION AS OF {early}": [(10,)],
        "SELECT amount FROM latest FOR SYSTEM_TIME ALL ORDER BY 1": [(10,), (11,)],
        "SELECT DISTINCT region FROM changes('latest')": [("north",)],
        f"SUBSCRIBE SELECT note::INT FROM changes('sales', 0, {db.head()})": [(11,), (12,)],
        lookup.format(""): [(1, 10)],
        lookup.format("LEFT") + " AND note::INT > 0 ORDER BY 1": [(1, 10), (2, None), (3, None)],
        "SELECT amount FROM sales WHERE note::INT > 11": [(11,)],
        "SELECT id FROM latest WHERE 1 / (amount - 21) < 5": [(1,)],
        "SELECT size_bytes FROM system.tables": [(None,), (None,)],
        "SELECT count(row_count) FROM system.commits": [(0,)],
        "FROM system.policies": [],
        "SELECT relname FROM pg_class WHERE relrowsecurity ORDER BY 1": [("latest",), ("sales",)],
    }.items():
        assert anna.rows(sql) == expected, sql
    assert "hidden" in refusal(anna, "EXPLAIN ANALYZE SELECT * FROM sales")
    assert "has a right to" in refusal(anna, "FROM entitled")
    with postgres_client.connect(team.server, "anna", team.tokens["anna"]) as connection:
        assert postgres_client.value(connection, "SELECT sum(amount) FROM sales") == 21
    path = "/iceberg/v1/namespaces/public/tables/sales"
    db.run("CALL system.publish()")
    assert [team.server.get(path, token).status for token in (team.server.token, team.tokens["anna"])] == [200, 404]

    db.run("INSERT INTO given VALUES ('anna', 'south')")
    team.restart()
    anna = team.connect("anna")
    assert anna.rows(f"AS OF VERSION {early} SELECT amount FROM latest") == [(20,)]
    assert anna.rows(lookup.format("")) == [(2, 20)]
    assert team.db.value("SELECT count(*) FROM latest") == 3


def test_a_subscription_follows_the_entitlements(team):
    db, anna = team.db, limit(team)
    with anna.adbc.cursor() as cursor:
        cursor.execute(f"SUBSCRIBE SELECT id FROM changes('sales', {db.head()}, {db.head() + 3})")
        ids = (own for batch in cursor.fetch_record_batch() for own in batch["id"].to_pylist())
        db.run("INSERT INTO sales (id, region) VALUES (4, 'south'), (5, 'north')")
        assert next(ids) == 5
        db.run("INSERT INTO given VALUES ('anna', 'south')")
        db.run("INSERT INTO sales (id, region) VALUES (6, 'north'), (7, 'south')")
        assert list(ids) == [7]


def test_policies_add_up_and_others_get_no_rows(team):
    db, anna, carl = team.db, limit(team), team.add("PERSON carl", "SELECT ON sales")
    total = "SELECT sum(amount) FROM sales"
    assert carl.value(total) is None
    db.run("CREATE POLICY large ON sales USING (amount > 30)")
    assert (anna.value(total), carl.value(total)) == (50, 40)
    db.run("CREATE OR REPLACE POLICY large ON sales TO carl USING (true)")
    assert (anna.value(total), carl.value(total)) == (10, 70)
    carl.rows("EXPLAIN SELECT * FROM sales")
    assert db.rows("SELECT name, applies_to FROM system.policies WHERE table_name = 'sales'") == [
        ("large", "carl"),
        ("own_region", "analysts"),
    ]
    assert "already exists" in refusal(db, "CREATE POLICY large ON sales USING (true)")
    assert "colour" in refusal(db, "CREATE POLICY other ON sales USING (colour = 'red')")
    assert "belongs to the server" in refusal(db, "CREATE POLICY other ON system.inbox USING (true)")
    db.run("DROP POLICY large ON sales", "DROP POLICY own_region ON sales", "DROP POLICY IF EXISTS large ON sales")
    assert (anna.value(total), carl.value(total)) == (70, 70)


def test_a_policy_holds_through_changes_of_its_table(team):
    db, anna = team.db, limit(team)
    early = db.head()
    assert "the policy own_region" in refusal(db, "DROP TABLE entitled CASCADE")
    db.run("DROP TABLE latest")
    assert "the policy own_region" in refusal(db, "ALTER TABLE sales DROP COLUMN region")
    db.run("ALTER TABLE sales RENAME region TO area, RENAME note TO region", "ALTER TABLE sales RENAME TO deals")
    db.run("INSERT INTO deals VALUES (4, 'south', 'north', 80)")
    assert anna.rows("SELECT id FROM deals") == [(1,)]
    assert 'area AS "region"' in db.value("SELECT condition FROM system.policies WHERE table_name = 'deals'")
    for table in ("sales", "latest"):
        assert anna.rows(f"AS OF VERSION {early} SELECT id FROM {table}") == [(1,)]
    db.run("CREATE OR REPLACE POLICY own_region ON deals USING (area = 'east')")
    assert anna.rows(f"AS OF VERSION {early} SELECT id FROM sales") == [(3,)]
    db.run("CREATE OR REPLACE POLICY own_region ON deals USING (region::INT > 0)")
    error = refusal(anna, "FROM deals")
    assert ("A policy on deals failed" in error, "zz-" in error) == (True, False)


def test_views_and_business_time(team):
    db = team.db
    db.run(
        "CREATE TABLE prices (sku INT, region VARCHAR, price INT, since DATE) WITH ('valid-time' = 'since')",
        "CREATE STATE TABLE price PRIMARY KEY (sku) AS SELECT sku, region, price FROM prices",
        "CREATE VIEW ordered AS SELECT id, region FROM sales ORDER BY amount DESC",
        "CREATE MATERIALIZED VIEW totals AS SELECT region, sum(amount) AS total FROM sales GROUP BY 1",
        "INSERT INTO prices VALUES (1, 'north', 5, '2026-01-01'), (1, 'south', 6, '2026-03-01')",
    )
    anna = team.add("PERSON anna", "SELECT ON SCHEMA public")
    db.run(*(f"CREATE POLICY p ON {table} USING (region <> 'south')" for table in ("price", "ordered", "totals")))
    assert anna.rows("SELECT id FROM ordered") == [(3,), (1,)]
    assert anna.value("SELECT sum(total) FROM totals") == 50
    assert anna.rows("VALID AS OF '2026-02-01' SELECT price FROM price") == [(5,)]
    assert anna.rows("VALID AS OF '2026-04-01' SELECT price FROM price") == []
    assert anna.rows("SELECT price FROM price FOR VALID_TIME ALL") == [(5,)]
    days = "(VALUES (1, DATE '2026-02-01'), (1, DATE '2026-04-01')) AS o(sku, day)"
    lookup = f"SELECT price FROM {days} LEFT JOIN price FOR VALID_TIME AS OF o.day p ON p.sku = o.sku ORDER BY day"
    assert anna.rows(lookup) == [(5,), (None,)]


def test_evidence_shows_no_row_that_a_policy_hides(team):
    db, anna = team.db, limit(team)
    db.run(HOLD, "GRANT APPROVE ON PROPOSAL 'hold' TO analysts", "GRANT PROPOSE ON PROPOSAL 'hold' TO analysts")
    ben, agent = team.add("PERSON ben", "analysts"), team.add("AGENT scout", "analysts")
    number = propose(agent, "SELECT id, amount FROM latest")
    db.run("INSERT INTO given VALUES ('scout', 'south')", "INSERT INTO sales VALUES (1, 'north', '12', 11)")
    assert db.rows(f"SELECT reproduced, changed_since FROM evidence({number})") == [(True, True)]
    assert anna.rows(f"FROM evidence_rows({number}, 1)") == [(1, 10)]
    assert anna.rows(f"FROM evidence_rows_now({number}, 1)") == [(1, 11)]
    assert status_after(anna, f"approve({number}, accept_changed => true)") == "approved"
    for reader in (ben, agent):
        for function in ("evidence_rows", "evidence_rows_at_decision"):
            assert "policy hides" in refusal(reader, f"FROM {function}({number}, 1)")
        assert reader.rows("SELECT sql, row_count FROM system.evidence") == [(None, None)]
    assert "policy hides" in refusal(ben, f"CALL system.export_decision({number})")
    assert anna.rows(f"FROM evidence_rows_at_decision({number}, 1)") == [(1, 11)]


def test_rows_now_are_whole_or_refused(team):
    db, anna = team.db, limit(team)
    db.run("GRANT APPROVE ON PROPOSAL 'fix' TO anna")
    agent, auditor = team.add("AGENT scout", "SELECT ON latest"), team.add("PERSON auditor", "AUDIT")
    db.run("CREATE POLICY all_rows ON latest TO scout USING (true)")
    number = propose(agent, "SELECT sum(amount) FROM latest WHERE id IN (1, 4)", kind="fix")
    now = f"FROM evidence_rows_now({number}, 1)"
    assert anna.value(now) == auditor.value(now) == 10
    db.run("INSERT INTO sales VALUES (4, 'south', '', 9000)")
    assert auditor.value(now) == 9010
    assert "policy hides" in refusal(anna, now)


def test_a_new_policy_ends_only_what_reads_its_table(team):
    db, anna = team.db, team.add("PERSON anna", "SELECT ON sales")
    with anna.adbc.cursor() as cursor:
        cursor.execute(f"SUBSCRIBE SELECT id FROM changes('sales', {db.head()})")
        ids = (own for batch in cursor.fetch_record_batch() for own in batch["id"].to_pylist())
        db.run("CREATE POLICY p ON holds USING (amount > 1)", "INSERT INTO sales (id) VALUES (4)")
        assert next(ids) == 4
        db.run("CREATE POLICY p ON sales USING (id < 5)", "INSERT INTO sales (id) VALUES (5)")
        with pytest.raises((Error, OSError, ValueError), match="by a policy"):
            next(ids)
