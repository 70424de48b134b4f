//! Every kind of statement, by every Flight call and PostgreSQL's two queries, from every kind of principal, with and without grants.

use asofdb_sql::parse::kind::StatementKind;
use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch};
use arrow_flight::FlightDescriptor;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::{
    CommandGetDbSchemas, CommandGetPrimaryKeys, CommandGetTables, CommandStatementIngest, CommandStatementQuery,
    ProstMessageExt, TableDefinitionOptions, TableExistsOption, TableNotExistOption,
};
use prost::Message;
use sqlx::{AssertSqlSafe, PgConnection};
use tonic::{Code, Request, Status};

use crate::harness::{Client, Server, rows, status};

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Nothing,
    Select,
    Describe,
    Insert,
    Proposing,
    Contracts,
    Approve,
    CarryOut,
    Create,
    Audit,
    Export,
    Admin,
}

const PROPOSE: &str = "CALL system.propose('fix', '#', evidence => [])";

/// A kind, what it needs, what the admin runs first, and the statement. `#` makes a name unique, and `@` is the
/// proposal that the admin has made.
const STATEMENTS: &[(&str, Needs, &str, &str)] = &[
    ("query", Needs::Nothing, "", "SELECT 1"),
    ("query", Needs::Select, "", "SELECT * FROM s.t"),
    ("query", Needs::Select, "", "SELECT * FROM s.v VERSION AS OF 3"),
    ("query", Needs::Select, "", "SELECT (SELECT max(n) FROM changes('s.k'))"),
    ("query", Needs::Select, "", "WITH c AS (SELECT * FROM s.k FOR SYSTEM_TIME ALL) SELECT * FROM c"),
    ("query", Needs::Select, "", "SELECT 1 FROM range(3) JOIN s.k VERSION AS OF value ON n = value"),
    ("query", Needs::Select, "", "EXPLAIN ANALYZE SELECT * FROM s.k"),
    ("subscribe", Needs::Select, "", "SUBSCRIBE SELECT * FROM changes('s.t', 0, 1)"),
    ("describe", Needs::Describe, "", "DESCRIBE s.k"),
    ("show_create", Needs::Describe, "", "SHOW CREATE TABLE s.k"),
    ("set", Needs::Nothing, "", "SET TIME ZONE 'UTC'"),
    ("show", Needs::Nothing, "", "SHOW as_of"),
    ("insert", Needs::Insert, "", "INSERT INTO s.t VALUES (1)"),
    ("insert", Needs::Admin, "", "INSERT INTO s.t SELECT n FROM secret"),
    ("script", Needs::Insert, "", "BEGIN; INSERT INTO s.t VALUES (1); COMMIT"),
    ("script", Needs::Admin, "", "BEGIN; INSERT INTO s.t VALUES (1); INSERT INTO secret VALUES (1); COMMIT"),
    ("script", Needs::Admin, "", "BEGIN; INSERT INTO s.t VALUES (1); CREATE SCHEMA x#; COMMIT"),
    ("mutate", Needs::Insert, "", "DELETE FROM s.t"),
    ("create_register", Needs::Admin, "", "CREATE TABLE r# AS SELECT 1 AS n"),
    ("alter_table", Needs::Admin, "", "ALTER TABLE secret SET ('freshness' = '# days')"),
    (
        "register_contract",
        Needs::Admin,
        "",
        r#"CALL system.register_contract('c#', '{"type": "record", "name": "r", "fields": [{"name": "n", "type": "int"}]}')"#,
    ),
    ("set_compatibility", Needs::Admin, "", "CALL system.set_compatibility('m#', 'NONE')"),
    (
        "check_contract",
        Needs::Contracts,
        "",
        r#"CALL system.check_contract('c', '{"type": "record", "name": "r", "fields": [{"name": "n", "type": "int"}]}')"#,
    ),
    ("create_state", Needs::Admin, "", "CREATE STATE TABLE k# PRIMARY KEY (n) AS SELECT * FROM secret"),
    ("create_view", Needs::Admin, "", "CREATE VIEW v# AS SELECT 1 AS n"),
    ("create_register", Needs::Create, "", "CREATE TABLE box.r# AS SELECT 1 AS n"),
    ("create_view", Needs::Create, "", "CREATE VIEW box.v# AS SELECT 1 AS n"),
    ("create_view", Needs::Admin, "", "CREATE VIEW box.s# AS SELECT * FROM secret"),
    ("create_role", Needs::Admin, "", "CREATE ROLE r#"),
    ("drop_role", Needs::Admin, "CREATE ROLE d#", "DROP ROLE d#"),
    ("grant", Needs::Admin, "CREATE ROLE g#", "GRANT g# TO other"),
    ("create_policy", Needs::Admin, "", "CREATE POLICY p# ON secret USING (n = 1)"),
    ("drop_policy", Needs::Admin, "CREATE POLICY d# ON secret USING (n = 1)", "DROP POLICY d# ON secret"),
    ("query", Needs::Audit, "", "SELECT count(*) FROM system.access_log VERSION AS OF 1"),
    ("export_decision", Needs::Export, PROPOSE, "CALL system.export_decision(@)"),
    ("create_schema", Needs::Admin, "", "CREATE SCHEMA s#"),
    ("drop", Needs::Admin, "CREATE VIEW d# AS SELECT 1 AS n", "DROP VIEW d#"),
    ("drop_schema", Needs::Admin, "CREATE SCHEMA d#", "DROP SCHEMA d#"),
    ("comment", Needs::Admin, "", "COMMENT ON TABLE s.t IS '#'"),
    ("create_principal", Needs::Admin, "", "CREATE AGENT a#"),
    ("alter_principal", Needs::Admin, "", "ALTER PERSON other ROTATE TOKEN"),
    ("alter_principal", Needs::Admin, "", "ALTER PERSON other VALID UNTIL NULL"),
    ("drop_principal", Needs::Admin, "CREATE AGENT d#", "DROP AGENT d#"),
    ("grant", Needs::Admin, "", "GRANT SELECT ON secret TO other"),
    ("revoke", Needs::Admin, "", "REVOKE SELECT ON secret FROM other"),
    ("cancel", Needs::Admin, "", "CALL system.cancel(0)"),
    ("compact", Needs::Admin, "", "CALL system.compact('secret')"),
    ("rebuild", Needs::Admin, "", "CALL system.rebuild()"),
    ("expire_snapshots", Needs::Admin, "", "CALL system.expire_snapshots('secret')"),
    ("erase", Needs::Admin, "", "CALL system.erase('secret', 'false', 'asked')"),
    ("script", Needs::Admin, "", "BEGIN; CALL system.erase('secret', 'false', 'asked'); COMMIT"),
    ("retire_history", Needs::Admin, "", "CALL system.retire_history('secret', '2001-01-01')"),
    ("revert", Needs::Admin, "", "CALL system.revert(1, 'a mistake')"),
    ("dump_schema", Needs::Audit, "", "CALL system.dump_schema()"),
    ("dump_queries", Needs::Admin, "", "CALL system.dump_queries()"),
    ("apply", Needs::Admin, "", "CALL system.apply('CREATE SCHEMA a#')"),
    ("verify", Needs::Audit, "", "CALL system.verify()"),
    ("query", Needs::Admin, "CALL system.publish('s.t')", r#"SELECT * FROM s."t$snapshots""#),
    ("propose_change", Needs::Proposing, "", "CALL system.propose_change('CREATE SCHEMA p#', 'tidier')"),
    ("publish", Needs::Admin, "", "CALL system.publish('secret')"),
    ("create_tag", Needs::Admin, "", "CALL system.create_tag('t#', 1)"),
    ("delete_tag", Needs::Admin, "CALL system.create_tag('d#', 1)", "CALL system.delete_tag('d#')"),
    ("query", Needs::Admin, "", "SELECT * FROM system.kept_reads"),
    ("insert", Needs::Admin, "", "INSERT INTO s.t SELECT 1 FROM system.kept_reads"),
    ("propose", Needs::Proposing, "", "CALL system.propose('fix', '#', evidence => [])"),
    ("withdraw", Needs::Admin, PROPOSE, "CALL system.withdraw(@)"),
    ("approve", Needs::Approve, PROPOSE, "CALL system.approve(@)"),
    ("reject", Needs::Approve, PROPOSE, "CALL system.reject(@)"),
    ("revoke_approval", Needs::Approve, PROPOSE, "CALL system.revoke_approval(@)"),
    ("create_proposal_kind", Needs::Admin, "", "CREATE PROPOSAL KIND k#"),
    ("drop_proposal_kind", Needs::Admin, "CREATE PROPOSAL KIND d#", "DROP PROPOSAL KIND d#"),
    ("alter_view", Needs::Admin, "", "ALTER VIEW s.v SET ('past' = 'open')"),
    ("accept_skipped", Needs::Admin, "", "CALL system.accept_skipped('s.k')"),
    ("create_source", Needs::Admin, "", "CREATE SOURCE e# FROM POSTGRES 'mysql://u@localhost/d'"),
    ("alter_source", Needs::Admin, "", "ALTER SOURCE e PAUSE"),
    ("drop_source", Needs::Admin, "", "DROP SOURCE IF EXISTS e"),
    ("await_source", Needs::Nothing, "", "CALL system.await_source('e')"),
    ("carry_out", Needs::CarryOut, PROPOSE, "CALL system.carry_out(@)"),
    ("begin_replay", Needs::Admin, "", "CALL system.begin_replay('agent', 1)"),
    ("end_replay", Needs::Admin, "", "CALL system.end_replay('none')"),
];

/// Kinds that fail for everyone, and how they do so for one who has the right.
const FAILING: [(&str, &str); 9] = [
    ("export_decision", "nobody has decided"),
    ("revert", "wrote no rows"),
    ("create_source", "postgresql://"),
    ("alter_source", "no source e"),
    ("await_source", "no source e"),
    ("revoke_approval", "no approval"),
    ("end_replay", "has ended"),
    ("mutate", "keeps every row"),
    ("cancel", "No query 0"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    GetSchema,
    Prepare,
    Query,
    Update,
    PreparedQuery,
    PreparedUpdate,
    SimpleQuery,
    ExtendedQuery,
}

const CALLS: [Call; 8] = {
    use Call::*;
    [GetSchema, Prepare, Query, Update, PreparedQuery, PreparedUpdate, SimpleQuery, ExtendedQuery]
};

struct Who {
    name: &'static str,
    client: Client,
    postgres: PgConnection,
    has: Vec<Needs>,
}

async fn everyone(server: &Server) -> Vec<Who> {
    let mut admin = server.client().await;
    admin
        .run("BEGIN; CREATE SCHEMA s; CREATE SCHEMA box; CREATE TABLE s.t (n INT); CREATE TABLE secret (n INT); COMMIT")
        .await;
    admin.run("CREATE STATE TABLE s.k PRIMARY KEY (n) AS SELECT * FROM s.t").await;
    admin.run("CREATE VIEW s.v AS SELECT * FROM secret").await;
    admin.run("CREATE PERSON other").await;
    admin
        .run("BEGIN; CREATE ROLE staff; GRANT ALL ON SCHEMA s TO staff; GRANT CREATE ON SCHEMA box TO staff; COMMIT")
        .await;
    admin.run("GRANT APPROVE ON PROPOSAL 'fix' TO staff").await;
    let mut all = Vec::new();
    for (kind, name, grants, has) in [
        ("PERSON", "person", "", vec![]),
        ("MODULE", "module", "", vec![]),
        ("AGENT", "agent", "", vec![]),
        ("PERSON", "granted_person", "ALL ON SCHEMA s", vec![Needs::Select, Needs::Insert]),
        ("MODULE", "granted_module", "ALL ON s.t, s.k, s.v", vec![Needs::Select, Needs::Insert]),
        ("AGENT", "granted_agent", "SELECT ON SCHEMA s", vec![Needs::Select]),
        ("PERSON", "reader", "SELECT ON s.t, s.k, s.v", vec![Needs::Select]),
        ("MODULE", "writer", "INSERT ON SCHEMA s", vec![Needs::Insert]),
        ("PERSON", "decider", "APPROVE ON PROPOSAL 'fix'", vec![Needs::Approve, Needs::Export]),
        (
            "PERSON",
            "person_in_role",
            "staff",
            vec![Needs::Select, Needs::Insert, Needs::Create, Needs::Approve, Needs::Export],
        ),
        ("AGENT", "agent_in_role", "staff", vec![Needs::Select]),
        ("PERSON", "auditor", "AUDIT", vec![Needs::Describe, Needs::Audit, Needs::Export]),
        ("MODULE", "doer", "CARRY_OUT ON PROPOSAL 'fix'", vec![Needs::CarryOut]),
        (
            "PERSON",
            "second_admin",
            "ADMIN",
            vec![
                Needs::Select,
                Needs::Insert,
                Needs::Approve,
                Needs::CarryOut,
                Needs::Create,
                Needs::Audit,
                Needs::Export,
                Needs::Admin,
            ],
        ),
    ] {
        let token = admin.value(&format!("CREATE {kind} {name}")).await;
        all.push(Who {
            name,
            client: server.client_with(&token).await,
            postgres: server.postgres(name, &token).await,
            has: has
                .iter()
                .copied()
                .chain([Needs::Nothing])
                .chain(has.contains(&Needs::Select).then_some(Needs::Describe))
                .chain((kind != "MODULE").then_some(Needs::Proposing))
                .chain((kind == "MODULE" || ["ADMIN", "AUDIT"].contains(&grants)).then_some(Needs::Contracts))
                .collect(),
        });
        if !grants.is_empty() {
            admin.run(&format!("GRANT {grants} TO {name}")).await;
        }
    }
    all
}

fn as_status(error: sqlx::Error) -> Status {
    let error = error.into_database_error().unwrap();
    let code = match &*error.code().unwrap() {
        "42501" => Code::PermissionDenied,
        "42P01" => Code::NotFound,
        _ => Code::Unknown,
    };
    Status::new(code, error.message())
}

async fn send(server: &Server, Who { client, postgres, .. }: &mut Who, call: Call, sql: &str) -> Result<(), Status> {
    match call {
        Call::SimpleQuery => sqlx::raw_sql(AssertSqlSafe(sql)).execute(postgres).await.map(drop).map_err(as_status),
        Call::ExtendedQuery => sqlx::query(AssertSqlSafe(sql)).execute(postgres).await.map(drop).map_err(as_status),
        Call::GetSchema => {
            let command = CommandStatementQuery { query: sql.to_owned(), transaction_id: None };
            let mut request = Request::new(FlightDescriptor::new_cmd(command.as_any().encode_to_vec()));
            request
                .metadata_mut()
                .insert("authorization", format!("Bearer {}", client.0.token().unwrap()).parse().unwrap());
            FlightServiceClient::new(server.channel().await).get_schema(request).await.map(drop)
        }
        Call::Query => client.try_run(sql).await.map(drop),
        Call::Update => client.0.execute_update(sql.to_owned(), None).await.map(drop).map_err(status),
        Call::Prepare | Call::PreparedQuery | Call::PreparedUpdate => {
            let mut prepared = client.0.prepare(sql.to_owned(), None).await.map_err(status)?;
            match call {
                Call::PreparedQuery => client.fetch(prepared.execute().await.map_err(status)?).await.map(drop),
                Call::PreparedUpdate => prepared.execute_update().await.map(drop).map_err(status),
                _ => Ok(()),
            }
        }
    }
}

fn is_of_tables(kind: &str) -> bool {
    [
        "insert",
        "script",
        "create_register",
        "alter_table",
        "create_state",
        "create_view",
        "alter_view",
        "drop",
        "comment",
    ]
    .contains(&kind)
}

fn assert_refused(outcome: Result<(), Status>, what: &str) {
    let error = outcome.expect_err(what);
    let is_hidden = ["There is no table", "The ticket"].iter().any(|text| error.message().starts_with(text));
    assert!(error.code() == Code::PermissionDenied || (error.code() == Code::NotFound && is_hidden), "{what}: {error}");
}

#[test]
fn every_kind_of_statement_is_in_the_table() {
    let tested: BTreeSet<&str> =
        STATEMENTS.iter().map(|statement| statement.0).chain(["ingest", "backup", "transaction"]).collect();
    assert_eq!(tested, StatementKind::ALL.iter().map(|kind| kind.name()).collect());
}

#[tokio::test(flavor = "multi_thread")]
async fn statements() {
    let server = Server::start().await;
    let (all, mut admin, mut number) = (everyone(&server).await, server.client().await, 0);
    let mut approver = server.principal("PERSON approver").await;
    admin.run("GRANT APPROVE ON PROPOSAL 'fix' TO approver").await;
    for mut who in all {
        let own_commits = format!("SELECT count(*) FROM system.commits WHERE actor = '{}'", who.name);
        for (kind, needs, setup, sql) in STATEMENTS {
            let (before, is_allowed) = (admin.value(&own_commits).await, who.has.contains(needs));
            for call in CALLS {
                number += 1;
                let is_of_proposal = *setup == PROPOSE;
                let [setup, mut sql] = [setup, sql].map(|text| text.replace('#', &number.to_string()));
                if is_of_proposal {
                    let id = admin.value(&setup).await;
                    sql = sql.replace('@', &id);
                    if *kind == "carry_out" {
                        approver.run(&format!("CALL system.approve({id})")).await;
                    }
                } else if is_allowed && !setup.is_empty() {
                    admin.run(&setup).await;
                }
                let (outcome, what) =
                    (send(&server, &mut who, call, &sql).await, format!("{} {call:?} {sql}", who.name));
                let is_update = matches!(call, Call::Update | Call::PreparedUpdate);
                let failure = FAILING.iter().find(|(failing, _)| failing == kind).map(|(_, text)| *text);
                let needs_rows = is_update && (*kind == "subscribe" || sql.contains("ROTATE"));
                match (outcome, failure.or(needs_rows.then_some("as a query"))) {
                    // Which right it takes depends on the proposal or contract, which preparing does not look at.
                    (Ok(()), _)
                        if (is_of_proposal || *needs == Needs::Contracts)
                            && matches!(call, Call::GetSchema | Call::Prepare) => {}
                    // Preparing a definition does not plan it.
                    (Ok(()), _)
                        if who.has.contains(&Needs::Create)
                            && is_of_tables(kind)
                            && matches!(call, Call::GetSchema | Call::Prepare) => {}
                    (outcome, _) if !is_allowed => assert_refused(outcome, &what),
                    (Err(error), Some(text)) => assert!(error.message().contains(text), "{what}: {error}"),
                    (Ok(()), Some(_)) => assert!(matches!(call, Call::GetSchema | Call::Prepare), "{what}"),
                    (outcome, None) => outcome.unwrap_or_else(|error| panic!("{what}: {error}")),
                }
            }
            assert!(is_allowed || admin.value(&own_commits).await == before, "{} {sql}", who.name);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ingest_listings_and_the_tickets_of_others() {
    let server = Server::start().await;
    let (all, mut admin) = (everyone(&server).await, server.client().await);
    for Who { name, mut client, has, .. } in all {
        for (schema, table, needs) in
            [("s", "t", Needs::Insert), ("public", "secret", Needs::Admin), ("s", name, Needs::Admin)]
        {
            let batch = RecordBatch::try_from_iter([("n", Arc::new(Int32Array::from(vec![1])) as _)]).unwrap();
            let options = TableDefinitionOptions {
                if_not_exist: TableNotExistOption::Create.into(),
                if_exists: TableExistsOption::Append.into(),
            };
            let command = CommandStatementIngest {
                schema: Some(schema.into()),
                table: table.into(),
                table_definition_options: Some(options),
                ..Default::default()
            };
            let outcome = client.0.execute_ingest(command, futures::stream::iter([Ok(batch)])).await.map_err(status);
            match has.contains(&needs) {
                true => assert_eq!(outcome.unwrap(), 1),
                false => assert_refused(outcome.map(drop), &format!("{name} ingests into {table}")),
            }
        }

        let has_table = has.contains(&Needs::Describe) || has.contains(&Needs::Insert);
        let tables =
            client.0.get_tables(CommandGetTables { include_schema: true, ..Default::default() }).await.unwrap();
        let schemas = client.0.get_db_schemas(CommandGetDbSchemas::default()).await.unwrap();
        let keys =
            client.0.get_primary_keys(CommandGetPrimaryKeys { table: "k".into(), ..Default::default() }).await.unwrap();
        let mut listings = vec![rows(&client.fetch(tables).await.unwrap())];
        for sql in [
            "SHOW TABLES",
            "FROM information_schema.columns",
            "FROM system.tables",
            "FROM pg_class",
            "SELECT attrelid::regclass FROM pg_attribute",
            "SELECT unnest(tables) FROM system.commits",
        ] {
            listings.push(client.run(sql).await);
        }
        for listing in listings {
            let shows = |table: &str| listing.iter().flatten().any(|cell| cell.trim_start_matches("s.") == table);
            let mut expected = [Needs::Describe, Needs::Audit].map(|needs| has.contains(&needs));
            // A driver must know the columns of a register that it writes.
            expected[0] |= has_table && shows("pg_class");
            assert_eq!([shows("t"), shows("secret")], expected, "{name}: {listing:?}");
        }
        assert_eq!(
            rows(&client.fetch(keys).await.unwrap()).len(),
            usize::from(has.contains(&Needs::Describe)),
            "{name}"
        );
        let has_box = has.contains(&Needs::Create) || has.contains(&Needs::Audit);
        assert_eq!(
            rows(&client.fetch(schemas).await.unwrap()).len(),
            2 + usize::from(has_table) + usize::from(has_box),
            "{name}"
        );
        assert_eq!(client.try_run("SET schema = 's'").await.is_ok(), has_table, "{name}");

        let ticket = admin.0.execute("SELECT * FROM secret".into(), None).await.unwrap();
        assert_refused(client.fetch(ticket.clone()).await.map(drop), "another's ticket");
        admin.fetch(ticket).await.unwrap();
        let mut prepared = admin.0.prepare("SELECT * FROM secret".into(), None).await.unwrap();
        let command = prepared.execute().await.unwrap().flight_descriptor.unwrap();
        let mut request = Request::new(command);
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {}", client.0.token().unwrap()).parse().unwrap());
        let borrowed = FlightServiceClient::new(server.channel().await).get_flight_info(request).await.unwrap_err();
        assert!(borrowed.message().starts_with("The prepared statement"), "{name}: {borrowed}");
    }
}
