//! Runs the files in `tests/slt` over Flight SQL. Each runs as it is, with every write published at once under shrunk
//! limits, and that way on PostgreSQL and S3, where a replica is asked too. The answers must be the same.
//!
//! In a file, `@time(3)` is commit 3's time, and the statement `RESTART` is a `kill -9` and a new
//! connection. An error is matched as `Code: message`. The label `published` marks the later runs.

use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};
use sqllogictest::{default_column_validator, default_normalizer, default_validator};
use tonic::Status;

use crate::harness::{Client, Rows, Server};

struct Database {
    server: Server,
    client: Client,
    publishes: bool,
    /// It goes on while the server is killed.
    replica: Option<(Server, Client)>,
}

/// These tell of one process, of the moment, or of the writer's own bookkeeping.
const OF_ONE_SERVER: [&str; 9] = [
    "now()",
    "current_date",
    "current_time",
    "random(",
    "uuid(",
    "EXPLAIN",
    "system.queries",
    "system.skipped",
    "system.tables",
];

#[derive(Debug)]
struct Refusal(Status);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.0.code(), self.0.message())
    }
}

impl std::error::Error for Refusal {}

impl Database {
    async fn with_times(&self, sql: &str) -> String {
        let mut filled = sql.to_owned();
        while let Some(start) = filled.find("@time(") {
            let end = start + filled[start..].find(')').unwrap();
            let sql = format!("SELECT committed_at FROM system.commits WHERE commit = {}", &filled[start + 6..end]);
            filled.replace_range(start..=end, &self.server.client().await.value(&sql).await);
        }
        filled
    }

    async fn head(&self) -> String {
        self.server.client().await.value("SELECT current_commit()").await
    }
}

#[async_trait::async_trait]
impl AsyncDB for Database {
    type Error = Refusal;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Refusal> {
        if sql == "RESTART" {
            self.server.crash_and_restart().await;
            self.client = self.server.client().await;
            if let Some((replica, client)) = &mut self.replica {
                *client = replica.client().await;
            }
            return Ok(DBOutput::StatementComplete(0));
        }
        let (sql, before) = (self.with_times(sql).await, self.head().await);
        let outcome = self.client.try_run(&sql).await;
        let has_committed = self.head().await != before;
        assert!(outcome.is_ok() || !has_committed, "a refused statement left a commit: {sql}");
        if let Some((_, replica)) = &mut self.replica {
            match (replica.try_run(&sql).await, &outcome) {
                (Err(refusal), _) if refusal.message().contains("read-only replica") => {}
                _ if OF_ONE_SERVER.iter().any(|word| sql.contains(word)) => {}
                (Ok(rows), Ok(own)) => assert_eq!(sorted(rows), sorted(own.clone()), "on the replica: {sql}"),
                (Err(refusal), Err(own)) => assert_eq!(refusal.code(), own.code(), "on the replica: {sql}\n{refusal}"),
                (other, own) => panic!("{sql}\nThe replica gave {other:?}, and the writer {own:?}"),
            }
        }
        if has_committed && self.publishes {
            self.server.client().await.run("CALL system.publish()").await;
        }
        let rows = outcome.map_err(Refusal)?;
        Ok(DBOutput::Rows { types: vec![DefaultColumnType::Any; rows.first().map_or(0, Vec::len)], rows })
    }

    async fn shutdown(&mut self) {
        self.server.client().await.assert_verified().await;
    }
}

fn sorted(mut rows: Rows) -> Rows {
    rows.sort();
    rows
}

fn path_of(name: &str) -> String {
    format!("{}/tests/slt/{name}.slt", env!("CARGO_MANIFEST_DIR"))
}

/// Writes the server's answers into the file, where they differ from those that it has.
async fn complete(name: &str) {
    let server = Server::start().await;
    let mut database = Some(Database { client: server.client().await, server, publishes: false, replica: None });
    let mut runner = Runner::new(move || std::future::ready(Ok(database.take().unwrap())));
    runner
        .update_test_file(path_of(name), " ", default_validator, default_normalizer, default_column_validator)
        .await
        .unwrap();
}

async fn run_file(name: &str, server: Server, publishes: bool, replica: Option<Server>) {
    let replica = match replica {
        Some(replica) => Some(replica.client().await).map(|client| (replica, client)),
        None => None,
    };
    let mut database = Some(Database { client: server.client().await, server, publishes, replica });
    let mut runner = Runner::new(move || std::future::ready(Ok(database.take().unwrap())));
    if publishes {
        runner.add_label("published");
    }
    let mut failures = Vec::new();
    for record in sqllogictest::parse_file(path_of(name)).unwrap() {
        failures.extend(runner.run_async(record).await.err().map(|error| error.display(false).to_string()));
    }
    assert!(failures.is_empty(), "published: {publishes}\n{}", failures.join("\n"));
    runner.shutdown_async().await;
}

macro_rules! files {
    ($($name:ident),*) => {
        $(
            #[tokio::test]
            async fn $name() {
                if std::env::var_os("ASOFDB_COMPLETE").is_some() {
                    complete(stringify!($name)).await;
                }
                run_file(stringify!($name), Server::start().await, false, None).await;
                run_file(stringify!($name), Server::start_shrunk().await, true, None).await;
            }
        )*

        mod on_postgres_and_s3 {
            $(
                #[tokio::test]
                async fn $name() {
                    if let Some(server) = super::Server::start_shared().await {
                        let replica = server.start_replica().await;
                        super::run_file(stringify!($name), server, true, Some(replica)).await;
                    }
                }
            )*
        }

        #[test]
        fn every_file_is_run() {
            for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slt")).unwrap() {
                let name = file.unwrap().file_name();
                assert!([$(concat!(stringify!($name), ".slt")),*].contains(&name.to_str().unwrap()), "{name:?}");
            }
        }
    };
}

files!(
    altering,
    catalog,
    changes,
    commits,
    erasing,
    expressions,
    feeds,
    functions,
    joins,
    key_joins,
    key_reads,
    lookup_joins,
    materialized,
    merging,
    principals,
    refusals,
    registers,
    replacing,
    retiring,
    retractions,
    right_answers,
    samples,
    spellings,
    state_tables,
    time_travel,
    time_zones,
    types,
    views
);
