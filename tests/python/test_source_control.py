"""Making, changing and dropping a source; who may; its password; and what decisions and erasure make of it."""

import stat

import pytest

from deployment import Relay
from harness import Server, asofdb, wait_until
from origin import IN_URL, PASSWORD, Cluster, Origin, catch_up, refusal

PEOPLE = """CREATE TABLE people (id INT PRIMARY KEY, name TEXT, owed INT);
    INSERT INTO people VALUES (1, 'Ingeborg', 5), (2, 'Ola', 7)"""


def login(server, db, principal: str, *grants: str):
    token = db.value(f"CREATE {principal}")
    db.run(*(f"GRANT {grant} TO {principal.split()[1]}" for grant in grants))
    return server.connect(server.password(token))


def files_with(folder, text: str) -> list[str]:
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_it_says_all_that_must_change_and_leaves_nothing_behind(db):
    with Cluster(wal_level="replica", max_replication_slots=1) as cluster:
        origin = Origin(cluster)
        origin.run(
            "CREATE TABLE theirs (id INT PRIMARY KEY); GRANT SELECT ON theirs TO erp; ALTER ROLE erp NOREPLICATION",
            role="root",
        )
        create = f"CREATE SOURCE erp FROM POSTGRES '{origin.url()}'"
        said = refusal(db, create)
        for advice in ["wal_level = logical", "max_replication_slots", "ALTER ROLE erp REPLICATION", 'GRANT "root"']:
            assert advice in said
        assert "no table nothing" in refusal(db, f"{create} FOR TABLES (nothing)")
        assert "password authentication failed" in refusal(
            db, f"CREATE SOURCE erp FROM POSTGRES '{origin.url('wrong')}'"
        )
        assert "asks for a password" in refusal(db, f"CREATE SOURCE erp FROM POSTGRES '{origin.url(None)}'")
        assert origin.rows("SELECT FROM pg_publication") == []
    assert "Cannot reach" in refusal(db, create)
    assert db.head() == 0


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("'postgresql://u:hunter/2@127.0.0.1/d'", "%2F"),
        ("'postgresql://u:12/hunter@127.0.0.1/d'", "%2F"),
        ("'postgresql://u:hunter@127.0.0.1'", "postgresql://user"),
        ("'postgresql://u:hunter@127.0.0.1/d?passfile=x'", "passfile"),
        ('"postgresql://u:hunter@127.0.0.1/d"', "Write CREATE SOURCE"),
        ("'postgresql://u@127.0.0.1/d' WITH ('password-env' = 'ASOFDB_ADMIN_TOKEN')", "ASOFDB_SECRET_"),
        ("'postgresql://u@127.0.0.1/d' WITH ('password-env' = 'ASOFDB_SECRET_UNSET')", "ASOFDB_SECRET_UNSET"),
        ("'postgresql://u@127.0.0.1/d' WITH ('password' 'hunter')", "Write the options"),
        ("'postgresql://u@127.0.0.1/d' WITH ('slot' = 'x')", "not an option"),
    ],
)
def test_a_wrong_statement_is_refused_without_its_password(db, rest, cause):
    said = refusal(db, f"CREATE SOURCE erp FROM POSTGRES {rest}")
    assert cause in said
    assert "hunter" not in said


def test_tls_is_checked_as_the_url_says(db, certificate):
    with Cluster(certificate=certificate) as cluster:
        origin = Origin(cluster)
        origin.run(PEOPLE)
        create = f"CREATE SOURCE erp FROM POSTGRES '{origin.url()}?{{}}'"
        assert "sslrootcert" in refusal(db, create.format("sslmode=verify-full"))
        assert "sslrootcert" in refusal(db, create.format("sslmode=verify-ca"))
        assert "pg_hba.conf" in refusal(db, create.format("sslmode=disable"))
        db.run(create.format(f"sslmode=verify-full&sslrootcert={certificate.ca}"))
        for mode in [f"verify-ca&sslrootcert={certificate.ca}", "require"]:
            origin.run("UPDATE people SET owed = owed + 1")
            origin.assert_followed(db, "people")
            db.run(f"ALTER SOURCE erp SET ('url' = '{origin.url(None)}?sslmode={mode}')")
        origin.assert_followed(db, "people")


def test_the_password_is_in_one_private_file(origin, server, db, tmp_path):
    origin.run(PEOPLE)
    origin.follow(db)
    asofdb("backup", "--data", server.data, tmp_path / "backup")
    [name] = files_with(tmp_path, "hunter")
    assert stat.S_IMODE((server.data / name).stat().st_mode) == 0o600
    assert db.value("SELECT url FROM system.sources") == origin.url(None)
    db.run("DROP SOURCE erp")
    assert files_with(tmp_path, "hunter") == []
    assert (origin.slots(), origin.rows("SELECT FROM pg_publication")) == ([], [])
    assert len(db.rows("FROM erp.people")) == 2

    origin.run("DELETE FROM people WHERE id = 1")
    origin.follow(db)
    assert db.rows("SELECT _op, id FROM erp_events.people ORDER BY _commit, id") == [
        ("copy", 1),
        ("copy", 2),
        ("delete", 1),
    ]


def test_a_backup_that_is_served_leaves_the_slot_alone(origin, server, db, tmp_path):
    origin.run(PEOPLE)
    origin.follow(db)
    asofdb("backup", "--data", server.data, tmp_path / "backup")
    origin.run("DELETE FROM people WHERE id = 1")
    origin.assert_followed(db, "people")
    with Server(tmp_path / "backup") as restored:
        copy = restored.start(env={"ASOFDB_ADMIN_TOKEN": server.token}).connect()
        assert copy.value("SELECT state FROM system.sources") == "paused"
        assert "RESUME" in refusal(copy, "CALL system.await_source('erp')")
        copy.run("DROP SOURCE erp")
    origin.run("DELETE FROM people")
    origin.assert_followed(db, "people")


def test_a_restored_backup_says_that_it_has_missed_changes(origin, server, db, tmp_path):
    origin.run(PEOPLE)
    origin.follow(db)
    asofdb("backup", "--data", server.data, tmp_path / "backup")
    origin.run("DELETE FROM people WHERE id = 1")
    catch_up(db)
    position = db.value("SELECT position FROM system.sources").split()[0]
    wait_until(
        lambda: origin.rows(
            f"""SELECT FROM pg_replication_slots WHERE database = current_database()
                AND confirmed_flush_lsn >= '{position}'"""
        ),
        "it is confirmed",
    )
    server.stop()
    with Server(tmp_path / "backup") as restored:
        copy = restored.start(env={"ASOFDB_ADMIN_TOKEN": server.token}).connect()
        copy.run(f"ALTER SOURCE erp SET ('password' = '{PASSWORD}')", "ALTER SOURCE erp RESUME")
        assert "COPY AGAIN" in refusal(copy, "CALL system.await_source('erp')")
        copy.run("ALTER SOURCE erp COPY AGAIN")
        origin.assert_followed(copy, "people")


def test_followed_tables_are_the_source_s_alone_and_others_see_only_what_they_read(origin, server, db):
    origin.run(f"{PEOPLE}; CREATE TABLE salaries (id INT PRIMARY KEY)")
    origin.follow(db)
    for sql in [
        "INSERT INTO erp_events.people (id) VALUES (9)",
        "ALTER TABLE erp_events.people ADD x INT",
        "DROP TABLE erp.people",
        "CREATE OR REPLACE STATE TABLE erp.people PRIMARY KEY (id) AS SELECT id FROM erp_events.people",
    ]:
        assert "follows the source erp" in refusal(db, sql)
    db.run("ALTER TABLE erp_events.people SET ('freshness' = '1 hour')")
    origin.run("UPDATE people SET owed = 0")
    origin.assert_followed(db, "people")
    reader, stranger = login(server, db, "AGENT reader", "SELECT ON erp.people"), login(server, db, "PERSON stranger")
    assert reader.rows("SELECT name, state, url, slot, position FROM system.sources") == [
        ("erp", "following", None, None, None)
    ]
    assert reader.rows("SELECT source_table FROM system.source_tables") == [("people",)]
    assert catch_up(reader) > 0
    assert stranger.rows("FROM system.sources") == stranger.rows("FROM system.source_tables") == []
    assert "no source" in refusal(stranger, "CALL system.await_source('erp')")


def test_an_agent_proposes_a_source_and_the_approver_gives_the_password(origin, server, db):
    origin.run(PEOPLE)
    relay, agent = Relay(origin.cluster.port), login(server, db, "AGENT scout")
    propose = "CALL system.propose_change('CREATE SOURCE erp FROM POSTGRES ''{}''', 'for the history')"
    assert "no password" in refusal(agent, propose.format(origin.url(port=relay.port)))
    [(proposal, diff, _)] = agent.rows(propose.format(origin.url(None, relay.port)))
    assert f"+CREATE SOURCE erp FROM POSTGRES '{origin.url(None, relay.port)}'" in diff
    assert db.rows(f"SELECT changed_since FROM check_proposal({proposal})") == [(False,)]
    assert relay.sockets == []
    assert "asks for a password" in refusal(db, f"CALL system.approve({proposal})")
    db.run(f"CALL system.approve({proposal}, password => '{PASSWORD}')")
    origin.assert_followed(db, "people")
    relay.stop()
    server.stop()
    assert [name.endswith(".password") for name in files_with(server.data.parent, "hunter")] == [True]
    assert files_with(server.data.parent, IN_URL) == []


def test_a_late_source_blinds_the_check_of_evidence(origin, server, db):
    origin.run(PEOPLE)
    origin.follow(db, "WITH ('freshness' = '1 day')")
    agent, proposals = login(server, db, "AGENT clerk", "SELECT ON erp.people"), []
    for subject in "abc":
        agent.rows("SELECT owed FROM erp.people WHERE id = 1")
        proposals.append(agent.value(f"CALL system.propose('remind', '{subject}')"))
    early, accepted, waiting = proposals
    db.run(f"CALL system.approve({early})")
    assert db.rows(f"SELECT source_lag_seconds < 3600, blind_because FROM check_proposal({waiting})") == [(True, None)]
    assert 'asofdb_source_late{source="erp"} 0' in server.get("/metrics", server.token).text

    db.run("ALTER SOURCE erp PAUSE", "ALTER SOURCE erp SET ('freshness' = '1 millisecond')")
    assert 'asofdb_source_late{source="erp"} 1' in server.get("/metrics", server.token).text
    said = refusal(db, f"CALL system.approve({accepted})")
    assert "seconds behind" in said
    assert "accept_changed" in said
    assert "caught up" in refusal(db, f"CALL system.carry_out({early})")
    db.run(f"CALL system.approve({accepted}, accept_changed => true)", f"CALL system.carry_out({accepted})")

    db.run("ALTER SOURCE erp SET ('freshness' = '1 day')", "ALTER SOURCE erp RESUME")
    db.run(f"CALL system.carry_out({early})", f"CALL system.approve({waiting})")


def test_a_table_that_is_no_longer_followed_blinds_it_too(origin, server, db):
    origin.run(PEOPLE)
    origin.follow(db, "WITH ('freshness' = '1 day')")
    agent = login(server, db, "AGENT clerk", "SELECT ON erp_events.people")
    agent.rows("SELECT owed FROM erp_events.people WHERE id = 1")
    proposal = agent.value("CALL system.propose('remind', 'a')")
    origin.run("ALTER TABLE people RENAME TO persons; UPDATE persons SET owed = 0")
    catch_up(db)
    assert "not being followed" in refusal(db, f"CALL system.approve({proposal})")


def test_only_what_the_source_no_longer_has_can_be_erased(origin, server, db):
    origin.run(PEOPLE)
    origin.follow(db)
    erase = "CALL system.erase('erp_events.people', '{}', 'asked'{})"
    for predicate, rest in [("id = 1", ""), ("name = ''Ola''", ", columns => 'name'")]:
        assert "at the source first" in refusal(db, erase.format(predicate, rest))
    origin.run("DELETE FROM people WHERE id = 1; UPDATE people SET name = NULL")
    catch_up(db)
    assert "at the source first" in refusal(db, erase.format("_op = ''delete''", ""))
    db.run(erase.format("id = 1", ""), erase.format("id = 2", ", columns => 'name'"))
    db.run("ALTER SOURCE erp COPY AGAIN")
    origin.assert_followed(db, "people")
    assert db.rows("SELECT DISTINCT id, name FROM erp.people FOR SYSTEM_TIME ALL") == [(2, None)]
    assert files_with(server.data, "Ingeborg") == []


def test_a_new_column_after_retention_loses_no_row(origin, db):
    origin.run(PEOPLE)
    origin.follow(db)
    origin.run("UPDATE people SET owed = 0 WHERE id = 1")
    catch_up(db)
    db.run("CALL system.retire_history('erp_events.people', now())")
    origin.run("ALTER TABLE people ADD city TEXT; UPDATE people SET city = 'Oslo' WHERE id = 1")
    origin.assert_followed(db, "people")


@pytest.mark.parametrize(
    ("removal", "cause"),
    [
        ("CALL system.erase('erp_events.log', 'true', 'asked')", "were erased here"),
        ("CALL system.retire_history('erp_events.log', now())", "were retired here"),
        ("ALTER TABLE log ADD seen BOOLEAN DEFAULT true", "before its columns changed"),
    ],
)
def test_a_copy_of_a_growing_table_brings_back_nothing_unasked(origin, db, removal, cause):
    origin.run("CREATE TABLE log (said TEXT); INSERT INTO log VALUES ('Ingeborg')")
    origin.follow(db, "WITH ('register-only' = 'log')")
    (db if removal.startswith("CALL") else origin).run(removal)
    catch_up(db)
    said = "SELECT said FROM erp_events.log ORDER BY said"
    before = db.rows(said)
    db.run("ALTER SOURCE erp COPY AGAIN")
    message = refusal(db, "CALL system.await_source('erp')")
    assert "lacks 1 of the source's rows" in message
    assert cause in message
    db.run("ALTER SOURCE erp COPY AGAIN log SKIP MISSING")
    catch_up(db)
    assert db.rows(said) == before
    db.run("ALTER SOURCE erp DROP TABLE log")
    origin.run("DELETE FROM log; INSERT INTO log VALUES ('unseen')")
    db.run("ALTER SOURCE erp ADD TABLE log")
    assert cause in refusal(db, "CALL system.await_source('erp')")
    db.run("ALTER SOURCE erp COPY AGAIN log ADD MISSING")
    catch_up(db)
    assert db.rows(said) == [*before, ("unseen",)]
